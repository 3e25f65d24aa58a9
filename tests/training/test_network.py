"""The attention network's pooling, which must add in one order on every device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from wsi_features.training.models.network import AttentionNetwork

SIZES = [5, 1, 9]


def rows():
    return torch.randn(sum(SIZES), 6, generator=torch.Generator().manual_seed(0))


def test_bags_that_lie_end_to_end_give_what_each_gives_alone():
    network = AttentionNetwork(6, 2, seed=0, device="cpu").eval()
    log_weights = torch.linspace(-200, 200, sum(SIZES))
    alone = [
        network(bag, weights, [len(bag)])[0]
        for bag, weights in zip(rows().split(SIZES), log_weights.split(SIZES), strict=True)
    ]
    torch.testing.assert_close(network(rows(), log_weights, SIZES)[0], torch.cat(alone))


def test_a_step_uses_no_operation_whose_order_varies_on_a_gpu():
    used = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            used.add(function.__name__)
            return function(*args, **(kwargs or {}))

    network = AttentionNetwork(6, 2, seed=0, device="cpu")
    with Recorder():
        network(rows(), 0, SIZES)[0].sum().backward()

    assert "_softmax_backward_data.default" in used
    # The families that `torch.use_deterministic_algorithms` lists, and that a network like this might use.
    risky = ("index", "scatter", "gather", "put", "cumsum", "repeat_interleave", "embedding")
    assert [name for name in used if any(word in name for word in risky)] == []
