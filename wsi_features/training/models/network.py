"""Training one gated-attention network, and stopping it by its loss on held-out bags."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from wsi_features.encoders.backends.devices import using_device
from wsi_features.training.models import attention as settings
from wsi_features.training.models.calibration import TargetScale
from wsi_features.training.models.extremes import are_large
from wsi_features.training.models.protocol import Bags, Fit, FittingTask

_LEAST_STEPS = 8  # in an epoch, so that a small cohort gets enough of them
_LEAST_BATCH = {"classification": 1, "regression": 1, "survival": 16}  # Cox's loss compares the bags of a step


class AttentionNetwork(nn.Module):
    """A network that pools a bag's patches by gated attention.

    It draws only from its own generator, so that several can be trained side by side.
    """

    def __init__(self, inputs: int, outputs: int, seed: int, device: str, width: int = settings.WIDTH) -> None:
        super().__init__()
        self._generator = torch.Generator(device).manual_seed(seed)
        self.embed = self._layer(inputs, width)
        self.gate = self._layer(width, 2 * settings.GATE)
        self.score = self._layer(settings.GATE, 1)
        self.head = self._layer(width, outputs)

    def _layer(self, inputs: int, outputs: int) -> nn.Linear:
        layer = nn.Linear(inputs, outputs, device="meta").to_empty(device=self._generator.device)
        for values in layer.parameters():
            nn.init.uniform_(values, -(inputs**-0.5), inputs**-0.5, generator=self._generator)
        return layer

    def forward(self, rows: Tensor, log_weights: Tensor | int, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the outputs of the bags that lie end to end in `rows`, and each row's score."""
        # Dropping the weights of some features costs less than dropping values of every patch.
        weight = self.embed.weight * self._dropout_mask(rows.shape[1])
        hidden = nn.functional.linear(rows, weight, self.embed.bias).relu_()
        first, second = self.gate(hidden).chunk(2, dim=1)
        scores = self.score(first.tanh() * second.sigmoid())[:, 0]
        pooled = _attention_by_bag(scores + log_weights, sizes) @ hidden
        return self.head(pooled * self._dropout_mask(*pooled.shape)), scores.detach()

    def _dropout_mask(self, *shape: int) -> Tensor | float:
        if not self.training:
            return 1
        chances = torch.rand(shape, generator=self._generator, device=self._generator.device)
        return (chances >= settings.DROPOUT) / (1 - settings.DROPOUT)


def _attention_by_bag(scores: Tensor, sizes: Sequence[int]) -> Tensor:
    """Return a matrix (bags, rows) with the softmax of each bag's scores, and 0 for the rows of other bags.

    Pooling by a product with it always adds in one order. On a GPU, `index_add` does not, so no run would repeat.
    """
    bags = np.arange(len(sizes))
    bag_of_row = torch.from_numpy(bags.repeat(sizes)).to(scores.device)
    is_member = bag_of_row == torch.from_numpy(bags[:, None]).to(scores.device)
    return torch.where(is_member, scores, -math.inf).softmax(dim=1)


class Sampler:
    """Draws patches from the pools of large bags, and runs a network on them.

    The most unusual and the most attended are always drawn, so rare ones are seen.

    In training all the drawn patches weigh alike, which strengthens the signal of the rare ones. In validation each
    random one stands for several, so that a sample gives about what the whole bag would.
    """

    def __init__(self, bags: Bags, mean: np.ndarray, std: np.ndarray, random: np.random.Generator, size: int) -> None:
        self._size = size
        self._bags = bags
        self._random = random
        self._mean = torch.from_numpy(mean)
        self._std = torch.from_numpy(std)
        self._attended: dict[int, np.ndarray] = {}

    def run(self, network: AttentionNetwork, batch: np.ndarray) -> Tensor:
        """Return the outputs for these cases, and remember which of their patches had the most attention."""
        cases = batch.tolist()
        drawn = []
        log_weights = []
        for case in cases:
            places, case_log_weights = self._draw(case)
            drawn.append(places)
            log_weights.append(case_log_weights)
        device = network.head.weight.device
        sizes = [len(places) for places in drawn]
        patches = np.concatenate([self._bags.take(case, places) for case, places in zip(cases, drawn, strict=True)])
        rows = torch.from_numpy(patches).to(device)
        rows.sub_(self._mean.to(device)).div_(self._std.to(device)).clamp_(-settings.LARGEST_Z, settings.LARGEST_Z)
        offsets = 0 if network.training else torch.from_numpy(np.concatenate(log_weights)).to(device)
        outputs, scores = network(rows, offsets, sizes)
        by_case = np.split(scores.cpu().numpy(), np.cumsum(sizes)[:-1])
        for case, places, case_scores in zip(cases, drawn, by_case, strict=True):
            if len(places) < self._bags.counts[case]:
                self._attended[case] = places[np.argsort(case_scores)[-settings.ATTENDED :]]
        return outputs

    def _draw(self, case: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw places in a case's pool, each with the log of how many patches it stands for."""
        count = self._bags.counts[case]
        if count <= self._size:
            return np.arange(count), np.zeros(count, np.float32)
        pool = self._bags.pool(case)
        always = np.union1d(pool.unusual, self._attended.get(case, pool.unusual))
        places = np.union1d(always, pool.draw(self._size - len(always), self._random))
        stands_for = (count - len(always)) / (len(places) - len(always))
        return places, np.where(np.isin(places, always), 0, np.log(stands_for)).astype(np.float32)


def train_network(bags: Bags, task: FittingTask, mean: np.ndarray, std: np.ndarray, number: int) -> Fit:
    """Train on that one of the task's splits, with the features standardised by `mean` and `std`."""
    with using_device(task.device):
        return _train(bags, task, mean, std, number)


def _train(bags: Bags, task: FittingTask, mean: np.ndarray, std: np.ndarray, number: int) -> Fit:
    fitted, held_out = task.splits[number]
    target = TargetScale.of(task).standardised(task.target)
    random = np.random.default_rng([task.seed, number])
    is_large = are_large(bags, task)
    width = settings.NARROW_WIDTH if is_large else settings.WIDTH
    network = AttentionNetwork(len(mean), target.width, int(random.integers(2**31)), task.device, width)
    optimiser = torch.optim.AdamW(
        network.parameters(), settings.LEARNING_RATE, weight_decay=settings.WEIGHT_DECAY, fused=True
    )
    sampler = Sampler(bags, mean, std, random, settings.SAMPLE_SIZE if is_large else settings.POOL_SIZE)
    weights = _class_weights(task, fitted)
    batch_size = np.clip(len(fitted) // _LEAST_STEPS, _LEAST_BATCH[target.task], settings.BATCH_SIZE)
    best = None
    best_loss = math.inf
    best_epoch = 0
    for epoch in range(task.epochs or settings.EPOCHS):
        network.train()
        for batch in np.array_split(random.permutation(fitted), math.ceil(len(fitted) / batch_size)):
            outputs = sampler.run(network, batch)
            _, gradient = target.of(batch).loss(outputs.detach().cpu().numpy(), weights[batch])
            optimiser.zero_grad()
            outputs.backward(torch.from_numpy(gradient / len(batch)).to(outputs))
            optimiser.step()
            task.on_step()
        network.eval()
        with torch.no_grad():
            batches = np.array_split(held_out, math.ceil(len(held_out) / settings.BATCH_SIZE))
            answers = torch.cat([sampler.run(network, batch) for batch in batches]).cpu().numpy()
        loss, _ = target.of(held_out).loss(answers, weights[held_out])
        if best is None or loss < best_loss:
            state = {name: copy.deepcopy(values.cpu().numpy()) for name, values in network.state_dict().items()}
            best = Fit(state, answers)
            best_loss = loss
            best_epoch = epoch
        elif epoch - best_epoch >= settings.PATIENCE:
            break
    assert best
    if target.task == "survival":  # a risk has no natural zero, and the networks' risks are compared
        best.state["head.bias"] -= best.held_out.mean()
        return Fit(best.state, best.held_out - best.held_out.mean())
    return best


def _class_weights(task: FittingTask, fitted: np.ndarray) -> np.ndarray:
    """Weigh each case so that every class counts alike in the loss."""
    target = task.target
    if not target.classes:
        return np.ones(len(target.values))
    counts = np.bincount(target.values[fitted], minlength=target.width)
    by_class = len(fitted) / target.width / np.maximum(counts, 1)
    return by_class[target.values]
