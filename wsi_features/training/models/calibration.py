"""Weighing and calibrating models' outputs on training bags that those models were not fitted to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wsi_features.store import migration
from wsi_features.training.models.protocol import FittingTask, ModelOutput, State
from wsi_features.training.targets import Target

_LEAST_WEIGHT = 0.02  # so that a model which seems to know nothing still ranks the bags
_PULL = 2.0  # towards the usual weights, which decides where there are few bags


class TargetScale(NamedTuple):
    """Numbers are standardised for training, and outputs are taken back to their own unit."""

    mean: float
    std: float

    @classmethod
    def of(cls, task: FittingTask) -> "TargetScale":
        if task.target.task != "regression":
            return cls(0, 1)
        values = task.target.values[task.fitted]
        return cls(values.mean(), values.std() or 1)

    def standardised(self, target: Target) -> Target:
        if target.task != "regression":
            return target
        return replace(target, values=(target.values - self.mean) / self.std)


class Blend(NamedTuple):
    """A weight for each part's outputs, and a bias that is added to their sum."""

    weights: np.ndarray
    bias: np.ndarray

    def apply(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return np.tensordot(self.weights, np.asarray(parts), 1) + self.bias


def calibrate(parts: Sequence[np.ndarray], task: FittingTask, usual: float, pull: float = _PULL) -> Blend:
    """Fit a Blend to outputs for `task.held_out`, which are on the standardised scale. It answers in the target's unit.

    Probabilities then match how common each class is, and the median risk is 0.
    """
    from scipy.optimize import minimize

    scale = TargetScale.of(task)
    stacked = np.asarray(parts, np.float64)
    target = scale.standardised(task.target).of(task.held_out)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = np.split(values, [len(parts)])
        total, gradient = target.loss(Blend(weights, bias).apply(parts))
        total += (pull * ((weights - usual) ** 2).sum() + bias @ bias / 100) / 2
        by_weight = np.tensordot(stacked, gradient, 2) + pull * (weights - usual)
        return total, np.append(by_weight, gradient.sum(axis=0) + bias / 100)

    start = np.append(np.full(len(parts), usual), np.zeros(target.width))
    bounds = [(_LEAST_WEIGHT, None)] * len(parts) + [(None, None)] * target.width
    result = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds)
    weights, bias = np.split(result.x, [len(parts)])
    if target.task == "survival":
        bias -= np.median(Blend(weights, bias).apply(parts))
    return Blend(weights * scale.std, bias * scale.std + scale.mean)


def class_shares(task: FittingTask) -> np.ndarray:
    """Estimate how common each class is among the cases that the probabilities were calibrated on."""
    counts = np.bincount(task.target.values[task.held_out], minlength=task.target.width) + 0.5
    return counts / counts.sum()


def threshold_of(state: State, target: Target) -> float:
    """Return the probability from which the positive class is called, or the risk from which it counts as high.

    For calibrated probabilities, sensitivity plus specificity is largest at that class's share of the cases.
    """
    if "median_risk" in state:
        return float(state["median_risk"][0])
    if not target.is_binary:
        return 0
    return float(migration.class_shares(state, target.width)[target.positive])


def priors_of(state: State, target: Target) -> np.ndarray | None:
    """Return what the probabilities of three or more classes are divided by, before the largest is called.

    For calibrated probabilities, the classes' shares give the best balanced accuracy, as with two classes.
    """
    if len(target.classes) < 3:
        return None
    return migration.class_shares(state, target.width)


def mean_threshold(states: Sequence[State], target: Target) -> float:
    """Return the threshold of folds that answer together."""
    return float(np.mean([threshold_of(state, target) for state in states]))


def mean_priors(states: Sequence[State], target: Target) -> np.ndarray:
    """Return the priors of folds that answer together, for three or more classes."""
    return np.array([priors_of(state, target) for state in states]).mean(axis=0)


def mean_answer(by_fold: Sequence[tuple[ModelOutput, State]], target: Target) -> ModelOutput:
    """Average the attention and the evidence that several folds give to one bag's patches."""
    scores = [answer.scores for answer, _ in by_fold if answer.scores is not None]
    mean_scores = None
    if scores:
        mean_scores = np.logaddexp.reduce(scores, axis=0) - np.float32(np.log(len(scores)))
    evidence = [as_evidence(np.asarray(answer.evidence), state, target) for answer, state in by_fold]
    outputs = np.mean([answer.outputs for answer, _ in by_fold], axis=0)
    return ModelOutput(outputs, mean_scores, np.mean(evidence, axis=0))


def as_evidence(outputs: np.ndarray, state: State, target: Target) -> np.ndarray:
    """Put patches' outputs (N, K) on one scale for all slides, on which 0 speaks neither for nor against.

    For a class it is how far the log odds lie from those of that class's share in training. For a number it is
    standard deviations from the training mean, and a risk stays as it is.
    """
    if not target.classes:
        mean, std = migration.target_scale(state, outputs)
        return (outputs - mean) / std
    shares = migration.class_shares(state, target.width)
    others = [np.logaddexp.reduce(np.delete(outputs, number, axis=1), axis=1) for number in range(target.width)]
    return outputs - np.column_stack(others) - np.log(shares / (1 - shares))
