"""Ridge-penalised logistic, linear and Cox regression on one vector for each case."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wsi_features.training.models.calibration import TargetScale, calibrate
from wsi_features.training.models.protocol import Fit, FittingTask, ModelInputs, ModelOutput, Samples, State
from wsi_features.training.targets import Target

PENALTIES = np.logspace(2, -4, 13)  # for each case's loss, on standardised values; the strongest first


class Linear:
    name = "linear"
    uses_patches = False

    def fit(self, inputs: ModelInputs, task: FittingTask) -> Fit:
        state, held_out = fit_tuned(self.vectors(inputs), task)
        blend = calibrate([held_out], task, usual=1)
        state |= {"weight": blend.weights[0] * state["weight"], "bias": blend.apply([state["bias"]])}
        return Fit(state, blend.apply([held_out]))

    def apply(
        self, state: State, inputs: ModelInputs, case: int, *, explains: bool = False, samples: Samples = ()
    ) -> ModelOutput:
        outputs = apply_to(state, self.vectors(inputs)[case])
        if not (explains or samples) or not inputs.bags or inputs.vectors is not None:
            return ModelOutput(outputs)
        by_patch = np.concatenate([apply_to_patches(state, rows) for rows in inputs.bags.blocks(case)])
        sampled = np.stack([by_patch[rows].mean(axis=0) for rows in samples]) if samples else None
        return ModelOutput(outputs, None, by_patch if explains else None, sampled)

    def describe(self, settings: Mapping[str, Any]) -> str:
        source = f"slide vector ({settings['vectors']})" if settings.get("vectors") else "patch"
        return f"a ridge-penalised linear model on each bag's standardised mean {source}. {TUNING}"

    def vectors(self, inputs: ModelInputs) -> np.ndarray:
        assert inputs.bags
        return inputs.bags.means if inputs.vectors is None else inputs.vectors


TUNING = (
    f"Its solutions for {len(PENALTIES)} penalties were averaged, each weighted by its likelihood on held-out "
    "training patients"
)


def apply_to(state: Mapping[str, np.ndarray], vectors: np.ndarray) -> np.ndarray:
    """Compute the outputs. A value that is not known counts as the training patients' mean."""
    return np.nan_to_num((vectors - state["mean"]) / state["deviation"]) @ state["weight"].T + state["bias"]


def apply_to_patches(state: Mapping[str, np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Do as `apply_to` does for many finite rows, in their own precision, which is several times as fast."""
    centre = state["mean"].astype(rows.dtype)
    weights = (state["weight"] / state["deviation"]).T.astype(rows.dtype)
    return (rows - centre) @ weights + apply_to(state, centre)


def fit_tuned(vectors: np.ndarray, task: FittingTask) -> Fit:
    """Fit to the standardised target, and choose the penalty on the held-out cases. The outputs are not calibrated."""
    target = TargetScale.of(task).standardised(task.target)
    known = np.ma.masked_invalid(vectors[task.fitted].astype(np.float64))
    mean = known.mean(axis=0).filled(0)
    std = known.std(axis=0).filled(1)
    std[std <= 1e-7 * (1 + abs(mean))] = 1
    _, axes = principal_axes(((known - mean) / std).filled(0))

    def design_matrix(cases: np.ndarray) -> np.ndarray:
        components = np.nan_to_num((vectors[cases] - mean) / std) @ axes
        return np.column_stack([components, np.ones(len(cases))])

    by_split = []  # the held-out outputs, each (penalties, cases, outputs)
    losses = np.zeros(len(PENALTIES))
    for fitted, held_out in task.splits:
        by_penalty = design_matrix(held_out) @ ridge_path(design_matrix(fitted), target.of(fitted), PENALTIES)
        by_split.append(by_penalty)
        losses += [target.of(held_out).loss(outputs)[0] for outputs in by_penalty]
    repeats = sum(len(split.held_out) for split in task.splits) / len(task.held_out)
    shares = np.exp((losses.min() - losses) / repeats)
    shares /= shares.sum()
    needed = np.flatnonzero(shares > 1e-3).max() + 1
    path = ridge_path(design_matrix(task.fitted), target.of(task.fitted), PENALTIES[:needed])
    weights = np.tensordot(shares[:needed], path, 1)
    state = {"mean": mean, "deviation": std, "weight": (axes @ weights[:-1]).T, "bias": weights[-1]}
    return Fit(state, task.gathered([np.tensordot(shares, outputs, 1) for outputs in by_split]))


def ridge_path(rows: np.ndarray, target: Target, penalties: np.ndarray) -> np.ndarray:
    """Minimise the mean loss plus each penalty times half the squared weights. The last column is the intercept."""
    from scipy.optimize import minimize

    weights = np.zeros((rows.shape[1], target.width))
    path = []
    curvatures = (rows**2).mean(axis=0)[:, None] / 8
    for penalty in penalties:
        strengths = np.append(np.full(len(weights) - 1, penalty), 1e-6)[:, None]
        steps = (curvatures + strengths) ** -0.5  # so that all directions converge alike

        def loss(flat: np.ndarray, steps: np.ndarray = steps, strengths: np.ndarray = strengths) -> tuple[float, Any]:
            tried = flat.reshape(len(steps), -1) * steps
            total, gradient = target.loss(rows @ tried)
            slope = (rows.T @ gradient / len(rows) + strengths * tried) * steps
            return total / len(rows) + (strengths * tried**2).sum() / 2, slope.ravel()

        start = (weights / steps).ravel()
        result = minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-8, "maxiter": 200})
        weights = result.x.reshape(len(steps), -1) * steps
        path.append(weights)
    return np.array(path)


def principal_axes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the ascending variances of centred rows, and the orthonormal directions (D, count) that have them."""
    # Not scikit-learn's PCA, which takes two to three times as long for fewer rows than columns.
    is_tall = len(rows) > rows.shape[1]
    variances, axes = np.linalg.eigh(rows.T @ rows if is_tall else rows @ rows.T)
    varies = variances > 1e-9 * max(variances.max(), 1)
    directions = axes[:, varies] if is_tall else rows.T @ axes[:, varies] / np.sqrt(variances[varies])
    return variances[varies] / len(rows), directions
