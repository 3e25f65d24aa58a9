"""What every model is given, and what it must do."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from wsi_features.training.targets import Target

State = dict[str, np.ndarray]  # a fitted model, as it is saved
Samples = Sequence[np.ndarray]  # subsets of a bag, each as ascending row numbers


class PatchPool(NamedTuple):
    """The patches of a bag that can be trained on. A small bag has all of its own in it."""

    stands_for: np.ndarray  # how many of the bag's patches each one represents
    unusual: np.ndarray  # the places of the most unusual ones

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Draw ascending places, as if among all of the bag's patches."""
        keys = random.exponential(size=len(self.stands_for)) / self.stands_for
        return np.sort(np.argsort(keys)[:count])


class Extremes(NamedTuple):
    whitening: State  # fitted to one fold's training bags
    values: np.ndarray  # by case, with NaN for all other cases


class Bags(Protocol):
    """A bag of patches for each case, which is known by its number."""

    counts: np.ndarray  # of each bag's patches
    means: np.ndarray

    def scaling(self, cases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation of those cases' patches."""

    def blocks(self, case: int) -> Iterator[np.ndarray]: ...

    def pool(self, case: int) -> PatchPool: ...

    def take(self, case: int, rows: np.ndarray) -> np.ndarray:
        """Copy the patches at those ascending places of the case's pool."""


@dataclass(frozen=True, kw_only=True)
class ModelInputs:
    """All that a model may look at, by case. Each takes what it needs."""

    bags: Bags | None = None
    vectors: np.ndarray | None = None  # from a slide encoder, in place of the bags' means
    extremes: Extremes | None = None  # only for fitting, and only if the bags are large
    covariates: np.ndarray | None = None  # NaN where one is not known
    outputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # of this fold's other models, by name
    sampled: Mapping[str, dict[int, np.ndarray]] = field(default_factory=dict)  # their `ModelOutput.sampled`, by case
    members: Sequence[np.ndarray] = ()  # for an ensemble: the outputs of this fold of each encoder's model


class InnerSplit(NamedTuple):
    """Training cases, of which some are held out to stop, tune and calibrate on."""

    fitted: np.ndarray
    held_out: np.ndarray


@dataclass(frozen=True, kw_only=True)
class FittingTask:
    """One fold's training. The target's values for other cases than those of `splits` must not be looked at."""

    target: Target
    splits: Sequence[InnerSplit]
    seed: int = 0
    epochs: int | None = None
    device: str = "cpu"
    run_all: Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]] = map  # may work side by side
    on_step: Callable[[], None] = lambda: None

    @property
    def fitted(self) -> np.ndarray:
        return np.unique(np.concatenate([split.fitted for split in self.splits]))

    @property
    def held_out(self) -> np.ndarray:
        return np.unique(np.concatenate([split.held_out for split in self.splits]))

    def gathered(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Average what each split's model gave for its held-out cases, in the order of `held_out`."""
        held_out = self.held_out
        total = np.zeros((len(held_out), *outputs[0].shape[1:]))
        counts = np.zeros(len(held_out))
        for split, split_outputs in zip(self.splits, outputs, strict=True):
            rows = held_out.searchsorted(split.held_out)
            total[rows] += split_outputs
            counts[rows] += 1
        return total / counts[:, None]


class Fit(NamedTuple):
    state: State
    held_out: np.ndarray  # the outputs for the task's `held_out`, each from weights that were fitted without that case


class ModelOutput(NamedTuple):
    outputs: np.ndarray
    scores: np.ndarray | None = None  # the log of each patch's attention
    evidence: np.ndarray | None = None  # (N, K): the outputs that a bag of each patch alone would get
    sampled: np.ndarray | None = None  # (S, K): the outputs that each of the samples alone would get


class Model(Protocol):
    name: str
    uses_patches: bool  # it reads whole bags, has attention, and can train on a GPU

    def fit(self, inputs: ModelInputs, task: FittingTask) -> Fit: ...

    def apply(
        self, state: State, inputs: ModelInputs, case: int, *, explains: bool = False, samples: Samples = ()
    ) -> ModelOutput:
        """Answer for one case. With `explains`, add the patches' values even where that takes reading them.

        The `samples` are answered from the same reading. A model that looks at no patch leaves `sampled` empty.
        """

    def describe(self, settings: Mapping[str, Any]) -> str:
        """Say what it is and how it is trained, for a paper's methods."""
