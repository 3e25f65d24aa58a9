"""Fitting each fold's model. A fold is saved as soon as it is trained, so a kill loses only those that are running."""

import threading
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from wsi_features.engine.events import Emit, Note, stepping
from wsi_features.store.identity import digest
from wsi_features.training.bags import FeatureBags, one_core_each
from wsi_features.training.baseline import BASELINE, fit_baseline, hazard_by
from wsi_features.training.folds import Folds
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.models import model_of
from wsi_features.training.models.attention import POOL_SIZE
from wsi_features.training.models.calibration import TargetScale, class_shares, mean_priors, mean_threshold
from wsi_features.training.models.ensemble import MEAN_OF
from wsi_features.training.models.extremes import are_large
from wsi_features.training.models.protocol import FittingTask, ModelInputs, State
from wsi_features.training.passes import Fold, PendingAttention
from wsi_features.training.predictions import ModelPredictions
from wsi_features.training.sample_testing import SAMPLED
from wsi_features.training.trained import NO_ENCODER


class _Stopped(Exception):
    """Another fold has failed, or the user has interrupted the run."""


class CrossValidation:
    """Fits the models of one set of folds. Folds and networks run side by side, on one core each.

    The libraries' own threads wait for each other at every step, and all but stop when another job shares the cores.
    """

    def __init__(
        self,
        folder: ModelFolder,
        task: FittingTask,
        folds: Folds,
        patients: np.ndarray,
        threads: int,
        emit: Emit,
        *,
        new_sites: bool = False,
    ) -> None:
        """With `new_sites`, the folds only give a second figure: they are saved apart, and explain no slide.

        So do those of a learning curve.
        """
        self._new_sites = new_sites
        self._folder = folder
        self._task = task
        self._folds = folds
        self._patients = patients
        self._threads = threads
        self._emit = emit
        self._numbers = folds.numbers
        self._stop = threading.Event()
        self.count = len(folds.parts)
        self.is_whole = folds.percent == 100
        # By encoder and fold, and then by model.
        self._outputs: dict[tuple[str, int], dict[str, np.ndarray]] = defaultdict(dict)
        self._sampled: dict[tuple[str, int], dict[str, dict[int, np.ndarray]]] = defaultdict(dict)

    def plan(
        self, record: Mapping[str, Any], inputs: ModelInputs, bags: FeatureBags | None, needs_held_out: bool
    ) -> list[Fold]:
        """List a model's folds, with what is saved of them.

        With `needs_held_out`, a fold that was saved without its held-out outputs is trained again.
        """
        folds = [self._fold(record, inputs, bags, needs_held_out, number) for number in range(self.count)]
        for group in self._answering_together(folds):
            is_tested = all("tested" in fold.state for fold in group)
            pending = PendingAttention(len(group))
            for fold in group:
                fold.pending = pending
                if not is_tested:  # the attention that is saved is their mean, so it takes all of them
                    fold.state.pop("tested", None)
        return folds

    def run(self, folds: Sequence[Fold]) -> None:
        """Train those of a model's folds that are not saved."""
        needs_torch = any(fold.model.uses_patches and not fold.state for fold in folds)
        with (
            one_core_each(with_torch=needs_torch),
            ThreadPoolExecutor(self._threads) as networks,
            ThreadPoolExecutor(self._threads) as workers,
        ):
            try:
                fits = workers.map(partial(self._fit, networks), folds)
                list(stepping(self._emit, f"Training {self._title(folds[0].record)}", fits, self.count))
            except BaseException:
                self._stop.set()
                workers.shutdown(cancel_futures=True)
                raise

    def predictions(self, folds: Sequence[Fold], horizon: float | None = None) -> ModelPredictions:
        """Gather the predictions of a model whose folds have been tested."""
        target = self._task.target
        predictions = np.full((*self._numbers.shape, target.width), np.nan)
        thresholds = np.zeros(self._numbers.shape)
        hazards = np.zeros(self._numbers.shape)
        priors = np.full(predictions.shape, np.nan) if len(target.classes) > 2 else None
        for group in self._answering_together(folds):
            states = [fold.state for fold in group]
            rows = (group[0].repeat, group[0].tested)
            if priors is not None:
                priors[rows] = mean_priors(states, target)
            predictions[rows] = target.mean_predictions(state["tested"] for state in states)
            thresholds[rows] = mean_threshold(states, target)
            if horizon:
                hazards[rows] = hazard_by(states, horizon)
        return ModelPredictions(
            record=folds[0].record,
            bags=folds[0].bags,
            predictions=predictions,
            thresholds=thresholds,
            priors=priors,
            hazards=hazards if horizon else None,
            is_older=any(_is_older(fold) for fold in folds),
        )

    def _title(self, record: Mapping[str, Any]) -> str:
        title: str = record["model"]
        if record["encoder"] != NO_ENCODER:
            title = f"{record['encoder']}, {title}"
        if not self.is_whole:
            return f"{title}, on {self._folds.percent}% of the patients"
        return f"{title}, with sites held out" if self._new_sites else title

    def _stamp(self, record: Mapping[str, Any], repeat: int) -> str:
        if self.is_whole and not self._new_sites:
            return record["stamp"]
        known = [part.known.tolist() for part in self._folds.parts if part.repeat == repeat]
        if not self.is_whole:
            return digest([record["stamp"], known])
        design = [record["stamp"], self._folds.assigned[repeat].tolist(), self._folds.groups.tolist()]
        if self._folds.trained_on:
            design.append(known)
        return digest(design)

    def _answering_together(self, folds: Sequence[Fold]) -> list[Sequence[Fold]]:
        """Group the folds that give one answer. In a fixed split that is all of them, as in `predict`."""
        return [folds] if self._folds.is_fixed else [[fold] for fold in folds]

    def _fold(
        self,
        record: Mapping[str, Any],
        inputs: ModelInputs,
        bags: FeatureBags | None,
        needs_held_out: bool,
        number: int,
    ) -> Fold:
        encoder = record["encoder"]
        model = model_of(record)
        repeat, known, tested = self._folds.parts[number]
        seed = self._task.seed + number
        splits = self._folds.inner_splits(known, self._task.target, self._patients, seed)
        outputs = self._outputs[encoder, number]
        outputs[model.name] = np.full((len(self._patients), self._task.target.width), np.nan)
        sampled = self._sampled[encoder, number]
        sampled[model.name] = {}
        path = self._folder.fold(encoder, model.name, number, new_sites=self._new_sites, percent=self._folds.percent)
        stamp = self._stamp(record, repeat)
        state: State = self._folder.finished_fold(path, stamp) or {}
        if MEAN_OF in record:  # it costs nothing, and is made again in case a member has been
            state = {}
            inputs = ModelInputs(members=[self._outputs[member, number][model.name] for member in record[MEAN_OF]])
        if needs_held_out and "held_out" not in state:
            state = {}
        is_first = repeat == 0 and not self._new_sites and self.is_whole
        fold = Fold(
            record=record,
            model=model,
            title=f"{self._title(record)}: fold {number + 1} of {self.count}",
            name=self._folds.assigned[repeat, tested[0]].item(),
            repeat=repeat,
            is_first=is_first,
            is_sampled=is_first and number < len(self._folds.names),
            folder=self._folder,
            path=path,
            stamp=stamp,
            task=replace(self._task, splits=splits, seed=seed),
            inputs=replace(inputs, outputs=ChainMap(outputs, self._outputs[NO_ENCODER, number]), sampled=sampled),
            bags=bags,
            tested=tested,
            state=state,
        )
        if bags and fold.is_shown:
            slide_ids = (slide_id for case in tested for slide_id in bags.slides[case])
            if not all(self._folder.attention(encoder, slide_id).exists() for slide_id in slide_ids):
                fold.state.pop("tested", None)
        return fold

    def _note(self, text: str) -> None:
        """Print a line, unless the folds are a learning curve's: those are three times as many, and the bar counts."""
        if self.is_whole:
            self._emit(Note(text))

    def _fit(self, networks: ThreadPoolExecutor, fold: Fold) -> None:
        """Train a fold unless it is saved, and pass its outputs on to the models that build on it."""
        task = replace(fold.task, run_all=networks.map, on_step=self._raise_if_stopped)
        if fold.state:
            self._note(f"{fold.title} is done already")
        else:
            fold.state = _trained_state(fold, task)
            fold.save()
            self._note(f"{fold.title} is trained")
        if "held_out" in fold.state and len(fold.state["held_out"]) == len(task.held_out):
            fold.outputs[task.held_out] = fold.state["held_out"]
            if task.target.task == "survival" and BASELINE not in fold.state:  # an earlier release's fold gains it too
                cases = task.held_out
                risks = fold.outputs[cases, 0]
                fold.state[BASELINE] = fit_baseline(task.target.of(cases), risks, self._patients[cases])
                fold.save()
        if "tested" in fold.state:
            fold.outputs[fold.tested] = fold.state["tested"]
        if SAMPLED in fold.state:
            fold.sampled.update(zip(fold.tested.tolist(), fold.state[SAMPLED], strict=True))

    def _raise_if_stopped(self) -> None:
        if self._stop.is_set():
            raise _Stopped


def _trained_state(fold: Fold, task: FittingTask) -> State:
    """Fit the fold's model, and return all that is saved of it."""
    fit = fold.model.fit(fold.inputs, task)
    state = fit.state | {"held_out": fit.held_out, "target_scale": np.array(TargetScale.of(task), float)}
    if task.target.classes:
        state["class_shares"] = class_shares(task)
    # As it would be loaded, since an array's layout decides the last digits of a product.
    return {name: np.ascontiguousarray(values) for name, values in state.items()}


def _is_older(fold: Fold) -> bool:
    """Say whether an earlier release trained it otherwise than `describe` says. Small bags are trained on as before."""
    bags = fold.bags
    if bags and fold.model.uses_patches and (are_large(bags, fold.task) or bags.counts.max() > POOL_SIZE):
        return "pool_size" not in fold.state
    return "held_out" not in fold.state
