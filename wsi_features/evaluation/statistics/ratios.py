"""Hazard ratios by Cox's model, and odds ratios by logistic regression, with Wald's intervals."""

from typing import Any, NamedTuple

import numpy as np

from wsi_features.training.targets import Target

FEWEST_EVENTS = 5
_FEWEST_EVENTS_A_TERM = 3
_QUANTILE = 1.959963984540054
# A coefficient that runs to infinity is stopped where the likelihood is flat. Its error, for one standard deviation of
# its column, is then in the hundreds.
_LARGEST_ERROR = 20
# Short of that, Wald's interval widens as the effect grows, until it calls an almost perfect predictor useless
# (Hauck and Donner). At this error, its ends lie over 100,000 times apart.
_LARGEST_USABLE_ERROR = 3


class Ratio(NamedTuple):
    """A hazard ratio or an odds ratio, with its 95% interval and its p-value."""

    value: float
    low: float
    high: float
    p: float

    def __str__(self) -> str:
        if self.high > 1e4:
            return f"{_three_digits(self.value)} ({_three_digits(self.low)} to {_three_digits(self.high)})"
        # A ratio for one day of age needs more decimals to differ from 1.
        width = self.high - self.low or 1
        decimals = int(np.clip(np.ceil(-np.log10(width)) + 1, 2, 8))
        return f"{self.value:.{decimals}f} ({self.low:.{decimals}f} to {self.high:.{decimals}f})"

    @property
    def p_in_words(self) -> str:
        return "<0.001" if self.p < 0.001 else f"{self.p:#.2g}"


def _three_digits(number: float) -> str:
    rounded = float(f"{number:.3g}")
    return f"{rounded:,g}"


class Coefficient(NamedTuple):
    """The logarithm of a ratio, and its standard error."""

    value: float
    error: float

    def ratio(self, variance_factor: float = 1) -> Ratio:
        from scipy.special import ndtr

        error = self.error * np.sqrt(variance_factor)
        with np.errstate(over="ignore"):
            value, low, high = np.exp(self.value + _QUANTILE * np.array([0, -error, error])).tolist()
        return Ratio(value, low, high, float(2 * ndtr(-abs(self.value) / error)))


def has_event(target: Target) -> np.ndarray:
    """Whether each case has had the event, or is of the positive class."""
    return target.events if target.task == "survival" else target.values == target.positive


def limiting_count(target: Target) -> int:
    """Count what limits a regression: the events, or the cases of the rarer class."""
    events = int(has_event(target).sum())
    return events if target.task == "survival" else min(events, len(target.values) - events)


def coefficients(target: Target, columns: np.ndarray) -> list[Coefficient | str]:
    """Fit one model of all the columns. Give each one's coefficient, or the reason why it has none."""
    width = columns.shape[1]
    if limiting_count(target) < max(FEWEST_EVENTS, _FEWEST_EVENTS_A_TERM * width):
        lacking = "events" if target.task == "survival" else "patients of the rarer class"
        for_terms = f" for {width} terms" if width > 1 else ""
        return [f"too few {lacking}{for_terms}"] * width
    varies = np.ptp(columns, axis=0) > 0
    deviations = np.where(varies, columns.std(axis=0), np.inf)
    scaled = (columns - columns.mean(axis=0)) / deviations
    kept: list[int] = []
    for column in range(width):
        if _rank(scaled[:, [*kept, column]]) > len(kept):
            kept.append(column)
    values = np.full(width, np.nan)
    errors = np.full(width, np.nan)
    if kept:
        values[kept], errors[kept] = _fit(target, scaled[:, kept])
    results: list[Coefficient | str] = []
    for column in range(width):
        if not varies[column]:
            results.append("it does not vary")
        elif _rank(np.delete(scaled, column, axis=1)) == len(kept):
            results.append("other terms repeat it")
        elif np.isnan(errors[column]) or errors[column] >= _LARGEST_ERROR:
            results.append("no finite ratio, as when a group has only one outcome")
        elif errors[column] > _LARGEST_USABLE_ERROR:
            results.append("no usable ratio, as when the outcomes are almost separated or other terms almost repeat it")
        else:
            results.append(Coefficient(values[column] / deviations[column], errors[column] / deviations[column]))
    return results


def _rank(scaled: np.ndarray) -> int:
    if not scaled.size:
        return 0
    return int(np.linalg.matrix_rank(scaled, tol=1e-6 * np.sqrt(len(scaled))))


def _fit(target: Target, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Maximise statsmodels' likelihood within a trust region, since its own Newton steps overshoot on skewed data."""
    from scipy.optimize import minimize

    model = _model(target, columns)
    width = columns.shape[1]
    with np.errstate(all="ignore"):
        try:
            best = minimize(
                lambda values: -np.nan_to_num(model.loglike(values), nan=-np.inf, posinf=-np.inf, neginf=-np.inf),
                np.zeros(model.exog.shape[1]),
                jac=lambda values: -model.score(values),
                hess=lambda values: -model.hessian(values),
                method="trust-exact",
                options={"gtol": 1e-5, "maxiter": 100},
            )
            errors = np.sqrt(np.diag(np.linalg.inv(best.hess)))
        except (np.linalg.LinAlgError, ValueError):  # the outcomes are separated so well that the likelihood overflows
            return np.full(width, np.nan), np.full(width, np.nan)
    has_converged = abs(best.jac).max() < 1e-3
    return best.x[:width], np.where(has_converged, errors[:width], np.nan)


def _model(target: Target, columns: np.ndarray) -> Any:
    if target.task == "survival":
        from statsmodels.duration.hazard_regression import PHReg

        return PHReg(target.values.astype(float), columns, target.events.astype(int), ties="efron")
    from statsmodels.discrete.discrete_model import Logit

    return Logit(has_event(target).astype(float), np.column_stack([columns, np.ones(len(columns))]))
