"""Fitting each fold's model. A fold is saved as soon as it is trained, so a kill loses only those that are running."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.engine.events import Emit, Note, stepping
from wsi_features.errors import RunError
from wsi_features.store.identity import digest
from wsi_features.training.bags import FeatureBags
from wsi_features.training.folds import Folds
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.models import model_called
from wsi_features.training.models.calibration import Scale, as_evidence, class_shares, priors_of, threshold_of
from wsi_features.training.models.protocol import Inputs, State, Task
from wsi_features.training.predictions import Arm
from wsi_features.training.trained import NO_ENCODER


class _Stopped(Exception):
    """Another fold has failed, or the user has interrupted the run."""


class CrossValidation:
    """Folds and networks run side by side, on one core each.

    The libraries' own threads wait for each other at every step, and all but stop when another job shares the cores.
    """

    def __init__(
        self,
        folder: ModelFolder,
        task: Task,
        folds: Folds,
        patients: np.ndarray,
        threads: int,
        emit: Emit,
        *,
        new_sites: bool = False,
    ) -> None:
        """With `new_sites`, the folds only give a second figure: they are saved apart, and explain no slide."""
        self._new_sites = new_sites
        self._folder, self._task, self._folds, self._patients = folder, task, folds, patients
        self._threads, self._emit = threads, emit
        self._numbers = folds.numbers
        self._stop = threading.Event()
        self.count = len(folds.assigned) * len(folds.names)
        self._outputs: dict[tuple[str, int], dict[str, np.ndarray]] = {}  # by encoder and fold, and then by model

    def run(self, record: Mapping[str, Any], inputs: Inputs, bags: FeatureBags | None, needs_held_out: bool) -> Arm:
        """Train the folds that an arm still lacks. `needs_held_out` says that another model builds on it."""
        saved = [self._saved(record, bags, needs_held_out, number) for number in range(self.count)]
        with (
            _one_core_each(with_torch=model_called(record["model"]).uses_patches and not all(saved)),
            ThreadPoolExecutor(self._threads) as networks,
            ThreadPoolExecutor(self._threads) as folds,
        ):
            task = replace(self._task, run_all=networks.map, on_step=self._require_going_on)
            try:
                run_fold = partial(self._fold, record, inputs, bags, task, needs_held_out)
                coming = folds.map(run_fold, range(self.count), saved)
                states = list(stepping(self._emit, f"Training {self._title(record)}", coming, self.count))
            except BaseException:
                self._stop.set()
                folds.shutdown(cancel_futures=True)
                raise
        return self._arm(record, states, bags)

    def _title(self, record: Mapping[str, Any]) -> str:
        return f"{record['encoder']}, {record['model']}" + (", with sites held out" if self._new_sites else "")

    def _path(self, record: Mapping[str, Any], number: int) -> Path:
        return self._folder.fold(record["encoder"], record["model"], number, new_sites=self._new_sites)

    def _stamp(self, record: Mapping[str, Any], repeat: int) -> str:
        if not self._new_sites:
            return record["stamp"]
        return digest([record["stamp"], self._folds.assigned[repeat].tolist(), self._folds.groups.tolist()])

    def _tested(self, number: int) -> tuple[int, np.ndarray]:
        repeat, fold = divmod(number, len(self._folds.names))
        return repeat, self._numbers[repeat] == fold

    def _arm(self, record: Mapping[str, Any], states: list[State], bags: FeatureBags | None) -> Arm:
        target = self._task.target
        predictions = np.full((*self._numbers.shape, target.width), np.nan)
        thresholds = np.zeros(self._numbers.shape)
        priors = np.full(predictions.shape, np.nan) if len(target.classes) > 2 else None
        for number, state in enumerate(states):
            if priors is not None:
                priors[self._tested(number)] = priors_of(state, target)
            predictions[self._tested(number)] = target.predictions(state["tested"])
            thresholds[self._tested(number)] = threshold_of(state, target)
        is_older = any("held_out" not in state for state in states)
        return Arm(
            record=record, bags=bags, predictions=predictions, thresholds=thresholds, priors=priors, is_older=is_older
        )

    def _saved(
        self, record: Mapping[str, Any], bags: FeatureBags | None, needs_held_out: bool, number: int
    ) -> State | None:
        """Load a fold that an earlier command finished, with all that this one needs of it."""
        encoder, (repeat, is_tested) = record["encoder"], self._tested(number)
        state = self._folder.finished_fold(self._path(record, number), self._stamp(record, repeat))
        if not state or (needs_held_out and "held_out" not in state):
            return None
        if bags and model_called(record["model"]).uses_patches and not repeat and not self._new_sites:
            slides = (name for bag in np.flatnonzero(is_tested) for name in bags.slides[bag])
            if not all(self._folder.attention(encoder, name).exists() for name in slides):
                return None
        return state

    def _fold(
        self,
        record: Mapping[str, Any],
        inputs: Inputs,
        bags: FeatureBags | None,
        task: Task,
        needs_held_out: bool,
        number: int,
        state: State | None,
    ) -> State:
        encoder, model, folder = record["encoder"], model_called(record["model"]), self._folder
        repeat, is_tested = self._tested(number)
        tested, seed = np.flatnonzero(is_tested), task.seed + number
        task = replace(
            task,
            splits=self._folds.inner_splits(np.flatnonzero(~is_tested), task.target, self._patients, seed),
            seed=seed,
        )
        outputs = self._outputs.setdefault((encoder, number), {})
        inputs = replace(inputs, outputs=self._outputs.get((NO_ENCODER, number), {}) | outputs)
        title = f"{self._title(record)}: fold {number + 1} of {self.count}"
        shown = bags if model.uses_patches and not repeat and not self._new_sites else None
        if state:
            self._emit(Note(f"{title} is done already"))
        else:
            fit, answers = model.fit(inputs, task), []
            state = fit.state | {"held_out": fit.held_out, "target_scale": np.array(Scale.of(task), float)}
            state |= {"class_shares": class_shares(task)} if task.target.classes else {}
            for bag in tested.tolist():
                self._require_going_on()
                answer = model.apply(fit.state, inputs, bag)
                answers.append(answer.outputs)
                if shown and answer.evidence is not None:
                    answer = answer._replace(evidence=as_evidence(answer.evidence, state, task.target))
                    folder.save_attention(shown, bag, answer, self._folds.assigned[repeat, bag].item())
            state["tested"] = np.stack(answers)
            if not np.isfinite(state["tested"]).all():
                raise RunError(f"{title} gave values that are not finite.", "Check the features and the labels.")
            folder.save_fold(self._path(record, number), state, self._stamp(record, repeat))
            self._emit(Note(f"{title} is trained"))
        if needs_held_out:
            own = outputs[model.name] = np.full((len(is_tested), task.target.width), np.nan)
            own[task.held_out], own[tested] = state["held_out"], state["tested"]
        return state

    def _require_going_on(self) -> None:
        if self._stop.is_set():
            raise _Stopped


@contextmanager
def _one_core_each(*, with_torch: bool) -> Iterator[None]:
    from scipy import optimize  # noqa: F401  its own BLAS must be loaded before it can be limited
    from threadpoolctl import threadpool_limits

    with ExitStack() as restoring:
        if with_torch:
            import torch

            restoring.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        restoring.enter_context(threadpool_limits(1, "blas"))
        yield
