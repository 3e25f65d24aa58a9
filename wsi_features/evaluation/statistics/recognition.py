"""Whether the features give a column away, as they do a site with its own stain. `report` and `train` both use it."""

from typing import NamedTuple

import numpy as np

from wsi_features.features.pictures.feature_space import Components

_COMPONENTS = 32
_NEIGHBOURS = 5
_MOST_SLIDES = 2000
_FEWEST_PATIENTS = 3  # with a value, and without it
_SHUFFLES = 200
_SIGNIFICANCE = 0.05
_HIGH_SCORE = 0.5
_MOST_NAMED = 3


class Recognition(NamedTuple):
    """How well the features give a column away.

    `score` is 0 by chance, and 1 if it is perfect. `values` are those that stand out, the clearest first.
    `untested` are those that too few patients have, of which the score says nothing.
    """

    score: float
    values: list[str]
    is_flagged: bool
    untested: tuple[str, ...] = ()

    @property
    def is_open(self) -> bool:
        """Whether there were too few patients for an answer, in all or for some value."""
        return not self.is_flagged and (self.score >= _HIGH_SCORE or bool(self.untested))

    def verdict(self, title: str) -> str:
        finding = self._finding(title)
        if not self.untested:
            return finding
        names = " and ".join(self.untested) if len(self.untested) <= _MOST_NAMED else f"{len(self.untested):,} values"
        return f"{finding} Too few patients have {names} to test; a value needs {_FEWEST_PATIENTS}."

    def _finding(self, title: str) -> str:
        scale = f"a score of {self.score:.2f}, where 0 is chance and 1 is perfect"
        if self.is_flagged and self.values:
            return f"The features give {title} away: they tell {' and '.join(self.values)} from the rest, with {scale}."
        if self.is_flagged:
            return f"The features predict {title}, with {scale}."
        if self.score >= _HIGH_SCORE:
            return f"It is open whether the features give {title} away: it has {scale}, but that could be luck."
        if self.untested:
            return f"It is open whether the features give {title} away. The values that were tested reach {scale}."
        return f"Nothing shows that the features give {title} away: at best it has {scale}."


def not_tested(title: str) -> str:
    """Say why a column that varies has no Recognition."""
    return (
        f"Too few patients to test whether the features give {title} away: "
        f"that needs {_FEWEST_PATIENTS} with a value, and {_FEWEST_PATIENTS} with others."
    )


class Neighbourhood:
    """Each slide's distance from the slides of other patients, by their mean features."""

    def __init__(self, means: np.ndarray, patients: np.ndarray) -> None:
        self._rows = slice(None, None, len(means) // _MOST_SLIDES + 1)
        self._patients = np.unique(patients[self._rows], return_inverse=True)[1]
        means = means[self._rows].astype(np.float64)
        points = Components.fit(means, _COMPONENTS).project(means)
        squares = (points**2).sum(axis=1)
        self._distances = squares + squares[:, None] - 2 * points @ points.T
        self._distances[self._patients == self._patients[:, None]] = np.inf

    def recognition(self, values: np.ndarray, is_known: np.ndarray, *, is_amount: bool = False) -> Recognition | None:
        """Score each value against the rest by its share of a slide's neighbours. Return None for too few slides."""
        first = self._clearest(values, is_known, is_amount)
        if not first or is_amount:
            return first
        untested = self._untested(values, is_known)
        # A site that stands out makes all the others look distinct too, so they are judged again without it.
        standing_out = list(first.values)
        while 0 < len(standing_out) < _MOST_NAMED:
            is_known = is_known & (values != standing_out[-1])
            among_rest = self._clearest(values, is_known, is_amount)
            if not among_rest or not among_rest.values:
                break
            standing_out += among_rest.values
        return first._replace(values=standing_out, untested=untested)

    def _untested(self, values: np.ndarray, is_known: np.ndarray) -> tuple[str, ...]:
        known = is_known[self._rows]
        sampled = values[self._rows][known]
        patients = self._patients[known]
        names = np.unique(values[is_known])
        return tuple(str(name) for name in names if len(set(patients[sampled == name])) < _FEWEST_PATIENTS)

    def _clearest(self, values: np.ndarray, is_known: np.ndarray, is_amount: bool) -> Recognition | None:
        """Score the value that stands out most, and test it against shuffled values. It names at most that one."""
        known = np.flatnonzero(is_known[self._rows])
        values = values[self._rows][known]
        patients = self._patients[known]
        patient_count = len(set(patients))
        if patient_count < 2 * _FEWEST_PATIENTS:
            return None
        if is_amount:
            if not np.ptp(values):
                return None
            names: list[str] = []
            table = values[:, None].astype(float)
        else:
            names = [name for name in np.unique(values) if _is_common(values == name, patients)]
            if not names:
                return None
            table = values[:, None] == np.array(names)

        neighbour_count = min(_NEIGHBOURS, patient_count // 3)
        nearest = np.argsort(self._distances[np.ix_(known, known)], axis=1)[:, :neighbour_count]
        score = _explained if is_amount else _separated
        scores = score(table, nearest)
        best = float(scores.max())
        is_clear = False
        if best >= _HIGH_SCORE:
            random = np.random.default_rng(0)
            by_chance = [score(random.permutation(table), nearest).max() for _ in range(_SHUFFLES)]
            is_clear = bool(best > np.quantile(by_chance, 1 - _SIGNIFICANCE))
        clearest = [str(names[scores.argmax()])] if is_clear and names else []
        return Recognition(round(max(best, 0), 2), clearest, is_clear)


def _is_common(is_value: np.ndarray, patients: np.ndarray) -> bool:
    return min(len(set(patients[is_value])), len(set(patients[~is_value]))) >= _FEWEST_PATIENTS


def _explained(amounts: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """Compute R² of predicting each amount by the mean of its neighbours'."""
    return 1 - ((amounts[nearest].mean(axis=1) - amounts) ** 2).mean(axis=0) / amounts.var(axis=0)


def _separated(has_value: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """Compute, for each value, the best sensitivity plus specificity minus 1 of its votes among the neighbours."""
    votes = has_value[nearest].sum(axis=1)
    positives = has_value.sum(axis=0)
    negatives = len(has_value) - positives
    best = np.zeros(has_value.shape[1])
    for least in range(1, nearest.shape[1] + 1):
        is_called = votes >= least
        true_positives = (is_called & has_value).sum(axis=0)
        false_positives = is_called.sum(axis=0) - true_positives
        best = np.maximum(best, true_positives / positives - false_positives / negatives)
    return best
