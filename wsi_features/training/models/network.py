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


class Network(nn.Module):
    """The network pools a bag's patches by gated attention.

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
        hidden = nn.functional.linear(rows, self.embed.weight * self._kept(rows.shape[1]), self.embed.bias).relu_()
        first, second = self.gate(hidden).chunk(2, dim=1)
        scores = self.score(first.tanh() * second.sigmoid())[:, 0]
        pooled = _attention_by_bag(scores + log_weights, sizes) @ hidden
        return self.head(pooled * self._kept(*pooled.shape)), scores.detach()

    def _kept(self, *shape: int) -> Tensor | float:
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
    """A Sampler draws patches from the pools of large bags.

    The most unusual and the most attended are always drawn, so rare ones are seen.

    In training all the drawn patches weigh alike, which strengthens the signal of the rare ones. In validation each
    random one stands for several, so that a sample gives about what the whole bag would.
    """

    def __init__(self, bags: Bags, mean: np.ndarray, std: np.ndarray, random: np.random.Generator, size: int) -> None:
        self._size = size
        self._bags, self._random = bags, random
        self._mean, self._std = torch.from_numpy(mean), torch.from_numpy(std)
        self._attended: dict[int, np.ndarray] = {}

    def run(self, network: Network, bags: np.ndarray) -> Tensor:
        drawn, log_weights = zip(*map(self._draw, bags.tolist()), strict=True)
        device, sizes = network.head.weight.device, [len(rows) for rows in drawn]
        rows = torch.from_numpy(np.concatenate(list(map(self._bags.take, bags.tolist(), drawn)))).to(device)
        rows.sub_(self._mean.to(device)).div_(self._std.to(device)).clamp_(-settings.LARGEST_Z, settings.LARGEST_Z)
        offsets = 0 if network.training else torch.from_numpy(np.concatenate(log_weights)).to(device)
        outputs, scores = network(rows, offsets, sizes)
        by_bag = np.split(scores.cpu().numpy(), np.cumsum(sizes)[:-1])
        for bag, places, bag_scores in zip(bags.tolist(), drawn, by_bag, strict=True):
            if len(places) < self._bags.counts[bag]:
                self._attended[bag] = places[np.argsort(bag_scores)[-settings.ATTENDED :]]
        return outputs

    def _draw(self, bag: int) -> tuple[np.ndarray, np.ndarray]:
        count = self._bags.counts[bag]
        if count <= self._size:
            return np.arange(count), np.zeros(count, np.float32)
        pool = self._bags.pool(bag)
        sure = np.union1d(pool.unusual, self._attended.get(bag, pool.unusual))
        rows = np.union1d(sure, pool.draw(self._size - len(sure), self._random))
        stands_for = (count - len(sure)) / (len(rows) - len(sure))
        return rows, np.where(np.isin(rows, sure), 0, np.log(stands_for)).astype(np.float32)


def train_network(bags: Bags, task: FittingTask, mean: np.ndarray, std: np.ndarray, number: int) -> Fit:
    """Train on that one of the task's splits, with the features standardised by `mean` and `std`."""
    with using_device(task.device):
        return _train(bags, task, mean, std, number)


def _train(bags: Bags, task: FittingTask, mean: np.ndarray, std: np.ndarray, number: int) -> Fit:
    (fitted, held_out), target = task.splits[number], TargetScale.of(task).standardised(task.target)
    random = np.random.default_rng([task.seed, number])
    is_large = are_large(bags, task)
    width = settings.NARROW_WIDTH if is_large else settings.WIDTH
    network = Network(len(mean), target.width, int(random.integers(2**31)), task.device, width)
    optimiser = torch.optim.AdamW(
        network.parameters(), settings.LEARNING_RATE, weight_decay=settings.WEIGHT_DECAY, fused=True
    )
    sampler = Sampler(bags, mean, std, random, settings.SAMPLE_SIZE if is_large else settings.POOL_SIZE)
    weights = _class_weights(task, fitted)
    size = np.clip(len(fitted) // _LEAST_STEPS, _LEAST_BATCH[target.task], settings.BATCH_SIZE)
    best, best_loss, best_epoch = None, math.inf, 0
    for epoch in range(task.epochs or settings.EPOCHS):
        network.train()
        for batch in np.array_split(random.permutation(fitted), math.ceil(len(fitted) / size)):
            outputs = sampler.run(network, batch)
            gradient = target.of(batch).loss(outputs.detach().cpu().numpy(), weights[batch])[1] / len(batch)
            optimiser.zero_grad()
            outputs.backward(torch.from_numpy(gradient).to(outputs))
            optimiser.step()
            task.on_step()
        with torch.no_grad():
            batches = np.array_split(held_out, math.ceil(len(held_out) / settings.BATCH_SIZE))
            answers = torch.cat([sampler.run(network.eval(), batch) for batch in batches]).cpu().numpy()
        loss = target.of(held_out).loss(answers, weights[held_out])[0]
        if best is None or loss < best_loss:
            state = {name: copy.deepcopy(values.cpu().numpy()) for name, values in network.state_dict().items()}
            best, best_loss, best_epoch = Fit(state, answers), loss, epoch
        elif epoch - best_epoch >= settings.PATIENCE:
            break
    assert best
    if target.task == "survival":  # a risk has no natural zero, and the networks' risks are compared
        best.state["head.bias"] -= best.held_out.mean()
        return Fit(best.state, best.held_out - best.held_out.mean())
    return best


def _class_weights(task: FittingTask, fitted: np.ndarray) -> np.ndarray:
    """Weigh each bag so that every class counts alike in the loss."""
    target = task.target
    if not target.classes:
        return np.ones(len(target.values))
    counts = np.bincount(target.values[fitted], minlength=target.width)
    return (len(fitted) / target.width / np.maximum(counts, 1))[target.values]
