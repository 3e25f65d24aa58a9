"""The two passes over the features that all folds of a command share, one before they are fitted and one after.

Each goes case by case, so a file is read once in it, however many labels, repeats and folds need it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.engine.events import Emit, stepping
from wsi_features.training.bags import FeatureBags, Held, one_core_each
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.models import extremes
from wsi_features.training.models.calibration import mean_answer
from wsi_features.training.models.protocol import Extremes, FittingTask, Model, ModelInputs, ModelOutput, State
from wsi_features.training.sample_testing import SAMPLED, samples_to_test


@dataclass(eq=False)
class PendingAttention:
    """Each case's outputs from the `count` folds that answer together. Their mean is saved once all are in."""

    count: int = 1
    by_case: dict[int, list[tuple[ModelOutput, State]]] = field(default_factory=dict)


@dataclass(kw_only=True, eq=False)
class Fold:
    """One model's work on one of the study's folds.

    Its state is empty until it is fitted, and has `tested` once it has been tested.
    """

    record: Mapping[str, Any]
    model: Model
    title: str  # in messages
    name: str  # of the fold, as in predictions.csv
    repeat: int
    is_first: bool  # it is of the first repeat, and neither holds sites out a second time nor is of a learning curve
    is_sampled: bool  # it is tested on samples too, which one fold does for each case
    folder: ModelFolder
    path: Path
    stamp: str
    task: FittingTask
    inputs: ModelInputs
    bags: FeatureBags | None
    tested: np.ndarray  # the cases
    state: State
    pending: PendingAttention = field(default_factory=PendingAttention)

    @property
    def is_shown(self) -> bool:
        """Whether its attention is saved."""
        return self.is_first and self.model.uses_patches

    @property
    def outputs(self) -> np.ndarray:
        """Return its outputs by case, as far as they are known, which the models that build on it see too."""
        return self.inputs.outputs[self.model.name]

    @property
    def sampled(self) -> dict[int, np.ndarray]:
        """Return its outputs for samples of the test bags, which those models see too."""
        return self.inputs.sampled[self.model.name]

    def save(self) -> None:
        if not all(np.isfinite(self.state.get(name, 0)).all() for name in ("held_out", "tested")):
            raise RunError(f"{self.title} gave values that are not finite.", "Check the features and the labels.")
        self.folder.save_fold(self.path, self.state, self.stamp)


def measure_extremes(folds: Sequence[Fold], threads: int, emit: Emit) -> None:
    """Give each fold that is still to be fitted its own whitening, and its training bags' extremes under it."""

    def whiten(fold: Fold) -> None:
        assert fold.bags
        whitening = extremes.fit_whitening(fold.bags, fold.task)
        if whitening:
            values = np.full((len(fold.bags.counts), 2 * whitening["axes"].shape[1]), np.nan, np.float32)
            fold.inputs = replace(fold.inputs, extremes=Extremes(whitening, values))

    def measure(fold: Fold, case: int, held: Held | None) -> None:
        assert fold.bags
        assert fold.inputs.extremes
        whitening, values = fold.inputs.extremes
        values[case] = extremes.measure(whitening, fold.bags.holding(held).blocks(case))

    unfitted = [fold for fold in folds if fold.model.uses_patches and not fold.state]
    _side_by_side("Preparing the folds", whiten, unfitted, threads, emit)
    wanted = {fold: np.union1d(fold.task.fitted, fold.task.held_out) for fold in unfitted if fold.inputs.extremes}
    _visit_by_case("Measuring the extremes", measure, wanted, threads, emit)


def answer_tested(folds: Sequence[Fold], threads: int, emit: Emit) -> None:
    """Answer for the test cases of the folds that lack that, and save them. A model follows those that it builds on."""
    untested = [fold for fold in folds if "tested" not in fold.state]
    _answer_without_bags([fold for fold in untested if not fold.bags and not fold.inputs.members])
    _visit_by_case("Testing", _answer, {fold: fold.tested for fold in untested if fold.bags}, threads, emit)
    _answer_without_bags([fold for fold in untested if fold.inputs.members])
    for fold in untested:
        fold.state["tested"] = fold.outputs[fold.tested]
        if len(fold.sampled) == len(fold.tested):
            fold.state[SAMPLED] = np.stack([fold.sampled[case] for case in fold.tested.tolist()])
        fold.save()


def _answer_without_bags(folds: Sequence[Fold]) -> None:
    for fold in folds:
        for case in fold.tested.tolist():
            _answer(fold, case, None)


def _answer(fold: Fold, case: int, held: Held | None) -> None:
    inputs = replace(fold.inputs, bags=fold.bags.holding(held)) if fold.bags else fold.inputs
    samples = samples_to_test(fold.bags, case) if fold.is_sampled else []
    answer = fold.model.apply(fold.state, inputs, case, samples=samples)
    if answer.sampled is not None:
        fold.sampled[case] = answer.sampled
    fold.outputs[case] = answer.outputs
    if fold.bags and fold.is_shown and answer.evidence is not None:
        answers = fold.pending.by_case.setdefault(case, [])
        answers.append((answer, fold.state))
        if len(answers) == fold.pending.count:
            mean = mean_answer(fold.pending.by_case.pop(case), fold.task.target)
            fold.folder.save_attention(fold.bags, case, mean, fold.name)


def _visit_by_case(
    title: str,
    visit: Callable[[Fold, int, Held | None], None],
    wanted: Mapping[Fold, np.ndarray],
    threads: int,
    emit: Emit,
) -> None:
    """Visit each fold's wanted cases. The visits to the same slides come together, in the order of the folds."""
    visits = defaultdict(list)
    for fold, cases in wanted.items():
        assert fold.bags
        for case in cases.tolist():
            visits[fold.bags.features, tuple(fold.bags.slides[case])].append((fold, case))

    def visit_all(of_one_bag: Sequence[tuple[Fold, int]]) -> None:
        held: Held | None = {} if len(of_one_bag) > 1 else None
        for fold, case in of_one_bag:
            visit(fold, case, held)

    _side_by_side(title, visit_all, list(visits.values()), threads, emit)


def _side_by_side(title: str, work: Callable[[Any], None], items: Sequence[Any], threads: int, emit: Emit) -> None:
    if not items:
        return
    with one_core_each(), ThreadPoolExecutor(threads) as workers:
        try:
            list(stepping(emit, title, workers.map(work, items), len(items)))
        finally:
            workers.shutdown(cancel_futures=True)
