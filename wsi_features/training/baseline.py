"""The baseline hazard, which turns a survival model's risk into the probability of the event by a given time."""

from collections.abc import Iterable, Sequence

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.training.folds import Folds
from wsi_features.training.models.protocol import State
from wsi_features.training.targets import Target

BASELINE = "baseline"  # in a fold's state: a row of times, and one of the cumulative hazard at a risk of 0
FEWEST_FOLLOWED = 5  # patients who must have been followed up to a horizon
_MOST_TIMES = 1000


def fit_baseline(target: Target, risks: np.ndarray, patients: np.ndarray) -> np.ndarray:
    """Estimate the cumulative hazard as Breslow does, with Efron's handling of ties.

    The risks must come from weights that were fitted without these patients. The curve is kept at round times, and so
    holds no patient's own time.
    """
    times, time_numbers = np.unique(target.values, return_inverse=True)
    ratios = np.exp(risks.astype(np.float64))
    at_risk = np.bincount(time_numbers, ratios)[::-1].cumsum()[::-1]
    with_event = np.bincount(time_numbers, ratios * target.events)
    events = np.sort(time_numbers[target.events])
    rank_in_tie = np.arange(len(events)) - events.searchsorted(events)
    share_gone = rank_in_tie / np.bincount(events)[events]
    steps = 1 / (at_risk[events] - share_gone * with_event[events])
    hazard = np.append(0, np.cumsum(steps))
    kept_times = _round_times(follow_up(target, patients))
    return np.stack([kept_times, hazard[times[events].searchsorted(kept_times, "right")]])


def follow_up(target: Target, patients: np.ndarray) -> float:
    """Return the latest time up to which enough patients were followed."""
    latest_first = np.argsort(-target.values, kind="stable")
    _, first_rows = np.unique(patients[latest_first], return_index=True)
    one_per_patient = latest_first[np.sort(first_rows)]
    if len(one_per_patient) < FEWEST_FOLLOWED:
        return 0
    return float(target.values[one_per_patient[FEWEST_FOLLOWED - 1]])


def _round_times(last: float) -> np.ndarray:
    if last <= 0:
        return np.zeros(1)
    decimals = -int(np.ceil(np.log10(last / _MOST_TIMES)))
    times = np.round(np.arange(_MOST_TIMES + 1) * 10.0**-decimals, decimals)
    return times[times <= last]


def hazard_by(states: Sequence[State], horizon: float) -> float:
    """Return the cumulative hazard that goes with the mean of these folds' risks."""
    return float(np.mean([np.interp(horizon, *state[BASELINE]) for state in states]))


def event_chance(risk: float, hazard: float) -> float:
    return float(-np.expm1(-hazard * np.exp(risk)))


def require_survival(task: str) -> None:
    if task != "survival":
        raise RunError("--horizon is for survival.", "Leave it out.")


def require_followed(horizon: float, baselines: Iterable[np.ndarray]) -> None:
    """Refuse a horizon of which some fold's training patients tell nothing."""
    earliest = 0.0
    latest = np.inf
    for times, hazard in baselines:
        earliest = max(earliest, times[hazard > 0].min(initial=np.inf))
        latest = min(latest, times[-1])
    if earliest <= horizon <= latest:
        return
    remedy = f"Give a time from {earliest:g} to {latest:g}, in the unit of the training's times."
    if earliest > latest:
        remedy = "These patients are too few for any horizon, so leave it out."
    if horizon > latest:
        raise RunError(
            f"--horizon {horizon:g} is past the follow-up: fewer than {FEWEST_FOLLOWED} of a model's training patients "
            "were followed for so long.",
            remedy,
        )
    raise RunError(f"--horizon {horizon:g} is before the first event among a model's training patients.", remedy)


def checked_horizon(
    horizon: float | None, target: Target, patients: np.ndarray, fold_sets: Iterable[Folds | None]
) -> float | None:
    """Refuse, before any training, a horizon that the baseline of some fold would not reach."""
    if horizon is None:
        return None
    require_survival(target.task)
    baselines = []
    for folds in fold_sets:
        if folds is None:
            continue
        validation = folds.with_role("val") if folds.is_fixed else np.empty(0, int)
        for part in folds.parts:
            cases = validation if len(validation) else part.known
            baselines.append(fit_baseline(target.of(cases), np.zeros(len(cases)), patients[cases]))
    require_followed(horizon, baselines)
    return float(horizon)
