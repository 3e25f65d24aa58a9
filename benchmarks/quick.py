"""How often `predict --quick`'s rule changes a call, on simulated bags whose every patch has a known score.

Each trial makes a rule from one small training, and applies it to new slides of 10,000 patches.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.measure import print_table
from wsi_features.training import quick_rule

SLIDE_PATCHES = 10_000
# The area of CAMELYON16's tumours in patches. The two ends are assumed.
_PERCENTILES = (0, 10, 25, 50, 90, 100)
_LESIONS = (1, 2, 9, 98, 1800, 5000)

Scores = Callable[[np.random.Generator, bool, int], np.ndarray]
Pooling = Callable[[np.ndarray], float]


def everywhere(rng: np.random.Generator, is_positive: bool, count: int) -> np.ndarray:
    """Patients overlap, at an AUROC of 0.96, and one patch says little."""
    return rng.normal(2.5 if is_positive else -2.5, 2) + rng.normal(0, 5, count)


def in_a_part(rng: np.random.Generator, is_positive: bool, count: int) -> np.ndarray:
    """A tenth to a half of a positive slide is tumour."""
    return _with_lesion(rng, count, round(count * rng.uniform(0.1, 0.5)) * is_positive)


def small_lesions(rng: np.random.Generator, is_positive: bool, count: int) -> np.ndarray:
    size = np.exp(np.interp(rng.uniform(0, 100), _PERCENTILES, np.log(_LESIONS)))
    return _with_lesion(rng, count, min(round(size), count // 2) * is_positive)


def _with_lesion(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    scores = rng.normal(rng.normal(-4, 0.5), 0.7, count)
    scores[rng.choice(count, size, replace=False)] += 9
    return scores


def mean(scores: np.ndarray) -> float:
    return scores.mean()


def attention(scores: np.ndarray) -> float:
    return np.average(scores, weights=np.exp(scores))


def largest(scores: np.ndarray) -> float:
    return scores.max()


def tested(rng: np.random.Generator, sign: Scores, pooling: Pooling, counts: np.ndarray) -> quick_rule.Tested:
    """Answer bags of which every other one is positive. Their patches are in a random order."""
    outputs = []
    for number, count in enumerate(counts):
        scores = sign(rng, bool(number % 2), count)
        probes = np.split(scores[: quick_rule.LEAST_PATCHES], len(quick_rule.SIZES) - len(quick_rule.LADDER))
        outputs.append([pooling(part) for part in [scores, *probes, *(scores[:size] for size in quick_rule.LADDER)]])
    margins = np.array(outputs)[..., None] * [-1, 1]
    return quick_rule.Tested(margins[:, 0], margins[:, 1:], counts, np.arange(len(counts)))


class Outcome(NamedTuple):
    changed: float  # the share of the calls
    missed: float  # the share of the whole run's positive calls
    used: float  # the share of the patches
    reported: float  # the share of changed calls that the model's file states


def simulate(sign: Scores, pooling: Pooling, patients: int, patches: int, trials: int, slides: int) -> Outcome:
    rng = np.random.default_rng(0)
    new = tested(rng, sign, pooling, np.full(slides, SLIDE_PATCHES))
    is_positive = new.whole.argmax(axis=1) == 1
    outcomes = []
    for _ in range(trials):
        rule = quick_rule.stopping_rule(tested(rng, sign, pooling, np.full(patients, patches)))
        limits = rule.get("limits", [None, None])
        changed, used = np.array([quick_rule.replay(limits, new, bag) for bag in range(slides)]).T
        reported = rule.get("changed", 0) / patients
        outcomes.append([changed.mean(), changed[is_positive].mean(), used.mean(), reported])
    return Outcome(*np.mean(outcomes, axis=0))


def quick(root, arguments) -> None:
    trials = arguments.trials or 40
    designs = [
        (everywhere, mean),
        (in_a_part, attention),
        (in_a_part, largest),
        (small_lesions, attention),
        (small_lesions, largest),
    ]
    rows = []
    for sign, pooling in designs:
        for patients, patches in [(60, 1000), (120, 1000), (60, 4000)]:
            outcome = simulate(sign, pooling, patients, patches, trials, slides=1000)
            rows.append([sign.__name__, pooling.__name__, patients, patches, *(f"{share:.2%}" for share in outcome)])
    header = ["Sign", "Pooling", "Patients", "Patches"]
    header += ["Calls changed", "Positive calls lost", "Patches used", "Calls changed, as reported"]
    print_table(f"--quick, {trials} trainings", header, rows)
