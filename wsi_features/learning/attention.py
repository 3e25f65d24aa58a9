"""Gated-attention MIL: each patch gets a weight, and the weighted mean of the bag is classified."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from wsi_features.engine.prefetch import Prefetcher
from wsi_features.learning.targets import Target

WIDTH, GATE, DROPOUT = 256, 128, 0.25
SAMPLED_PATCHES = 2048
RATE, DECAY = 1e-3, 0.05
EPOCHS, LEAST_STEPS = 20, 300
BAGS_A_STEP = {"classification": 8, "regression": 8, "survival": 16}  # Cox's loss compares the patients of a step
_LARGEST_Z = 8  # a value that hardly varies in training must not swamp the rest later


class Bags(Protocol):
    def sample(self, patient: int, limit: int, random: np.random.Generator) -> np.ndarray: ...


class Network(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, inputs: int, outputs: int, width: int = 0, gate: int = 0) -> None:
        super().__init__()
        width, gate = width or WIDTH, gate or GATE
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("deviation", torch.ones(inputs))
        self.embed, self.gate = nn.Linear(inputs, width), nn.Linear(width, 2 * gate)
        self.score, self.head = nn.Linear(gate, 1), nn.Linear(width, outputs)

    @classmethod
    def restored(cls, state: Mapping[str, np.ndarray], device: str) -> "Network":
        outputs, width = state["head.weight"].shape
        network = cls(len(state["mean"]), outputs, width, state["score.weight"].shape[1])
        network.load_state_dict({name: torch.tensor(values) for name, values in state.items()})
        return network.eval().to(device)

    def patches(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Each patch's hidden values, and its score."""
        scaled = (torch.from_numpy(rows).to(self.mean.device) - self.mean).div_(self.deviation)
        hidden = self.embed(scaled.clamp_(-_LARGEST_Z, _LARGEST_Z)).relu_()
        first, second = self.gate(hidden).chunk(2, dim=1)
        return hidden, self.score(first.tanh() * second.sigmoid())[:, 0]

    def forward(self, bags: Sequence[np.ndarray]) -> Tensor:
        sizes = [len(bag) for bag in bags]
        hidden, scores = (values.split(sizes) for values in self.patches(np.concatenate(bags)))
        pooled = torch.stack([own.softmax(0) @ values for own, values in zip(scores, hidden, strict=True)])
        return self.head(functional.dropout(pooled, DROPOUT, self.training))

    @torch.inference_mode()
    def apply_to(self, blocks: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The outputs for a whole bag of any size, and each patch's score."""
        means, totals, every_score = [], [], []
        for block in blocks:
            hidden, scores = self.patches(block)
            means.append(scores.softmax(0) @ hidden)
            totals.append(scores.logsumexp(0))
            every_score.append(scores)
        outputs = self.head(torch.stack(totals).softmax(0) @ torch.stack(means))
        return outputs.cpu().numpy(), torch.cat(every_score).cpu().numpy()


def epochs_for(patients: int, task: str) -> int:
    """Fixed beforehand: on a few dozen patients, stopping by a validation set is mostly luck."""
    return max(EPOCHS, math.ceil(LEAST_STEPS / math.ceil(patients / BAGS_A_STEP[task])))


def fit(
    bags: Bags,
    patients: np.ndarray,
    target: Target,
    scaling: tuple[np.ndarray, np.ndarray],
    epochs: int,
    seed: int,
    device: str,
    on_epoch: Callable[[], None],
) -> dict[str, np.ndarray]:
    """`target` and `scaling`, the features' mean and deviation, are of these patients alone."""
    steps = math.ceil(len(patients) / BAGS_A_STEP[target.task])
    centre, spread = (target.values.mean(), target.values.std() or 1) if target.task == "regression" else (0, 1)

    def batches() -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        random = np.random.default_rng(seed)
        for _ in range(epochs):
            for chosen in np.array_split(random.permutation(len(patients)), steps):
                yield chosen, [bags.sample(patient, SAMPLED_PATCHES, random) for patient in patients[chosen]]

    with torch.random.fork_rng([device] if device.startswith("cuda") else []):
        torch.manual_seed(seed)
        network = Network(len(scaling[0]), len(target.classes) or 1)
        network.mean, network.deviation = (torch.tensor(values, dtype=torch.float32) for values in scaling)
        optimiser = torch.optim.AdamW(network.to(device).parameters(), RATE, weight_decay=DECAY, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs * steps)
        loss_of, latest = _loss(target, centre, spread, device), torch.zeros(len(patients), device=device)
        coming = Prefetcher(batches(), budget=2)
        try:
            for step, (chosen, rows) in enumerate(coming, 1):
                outputs = network(rows)
                optimiser.zero_grad()
                loss_of(outputs, chosen).backward()
                optimiser.step()
                schedule.step()
                latest[chosen] = outputs.detach()[:, 0]
                if step % steps == 0:
                    on_epoch()
        finally:
            coming.cancel()
    state = {name: values.cpu().numpy() for name, values in network.state_dict().items()}
    if target.task == "survival":  # a risk has no natural zero, and the folds' risks are compared
        centre = -latest.mean().item()
    state["head.weight"], state["head.bias"] = state["head.weight"] * spread, state["head.bias"] * spread + centre
    return {name: values.astype(np.float32) for name, values in state.items()}


def _loss(target: Target, centre: float, spread: float, device: str) -> Callable[[Tensor, np.ndarray], Tensor]:
    if target.task == "classification":
        labels = torch.tensor(target.values, device=device)
        weights = len(labels) / len(target.classes) / labels.bincount()[labels]
        return lambda outputs, rows: (
            functional.cross_entropy(outputs, labels[rows], reduction="none") * weights[rows]
        ).mean()
    values = torch.tensor((target.values - centre) / spread, dtype=torch.float32, device=device)
    if target.task == "regression":
        return lambda outputs, rows: functional.huber_loss(outputs[:, 0], values[rows])
    events = torch.tensor(target.events, device=device)
    return lambda outputs, rows: cox_loss(outputs[:, 0], values[rows], events[rows]) / len(rows)


def cox_loss(risks: Tensor, times: Tensor, events: Tensor) -> Tensor:
    """The negative log of the partial likelihood, with Breslow's handling of ties."""
    ascending, order = times.sort()
    at_risk = risks[order].flip(0).logcumsumexp(0).flip(0)[torch.searchsorted(ascending, times)]
    return ((at_risk - risks) * events).sum()
