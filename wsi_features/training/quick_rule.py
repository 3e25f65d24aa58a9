"""When a sample of a slide's patches has settled a call, as measured on patients that the model was not fitted to.

A call's *margin* is how far it leads the next one, in log odds or in risk. Its *fall* is how much of a sample's margin
is gone once the whole bag is seen. A sample settles a call if its margin exceeds nearly every fall that testing showed,
scaled to the sizes of that sample and that bag, so a training on small bags serves large slides too. That scaling
holds only for a sign that is spread over the tissue. A call that a sample gave because it missed a small lesion
therefore gets no limit, and is never settled early.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wsi_features.slides.sampling import sampling_order
from wsi_features.training.targets import Target

LADDER = (256, 1024, 4096)  # the samples that a prediction tries
_PROBE = 128
_PROBES = 4  # disjoint samples of that size, so that a few dozen patients show whether lesions are missed
SIZES = (_PROBE,) * _PROBES + LADDER  # the samples of a bag in testing
LEAST_PATCHES = _PROBE * _PROBES
LEAST_PATIENTS = 50
_LEAST_OTHERS = 15  # patients with another call, among whom small lesions would show
_LEAST_CALLED = 5
_COVERED = 0.995  # of the falls at each size
_MISS_DEVIATIONS = 4  # a fall that is this far beyond those of the call's own patients is no sampling noise
_TOLERATED = 0.01  # of the patients
_CHECKS = 10  # parts of the patients, each of which is tested with limits from the others


class Limit(NamedTuple):
    """The margin that settles a call. `drift` is for a model whose answer moves steadily as a bag grows."""

    noise: float
    drift: float

    def at(self, size: int, count: int) -> float:
        return float(self.noise * np.sqrt(1 / size - 1 / count) + self.drift * np.log(count / size))


class Tested(NamedTuple):
    """Held-out bags, with each call's margin on the whole bag (N, C) and on its samples (N, S, C)."""

    whole: np.ndarray
    sampled: np.ndarray
    counts: np.ndarray
    patients: np.ndarray

    def of(self, is_chosen: np.ndarray) -> "Tested":
        return Tested(*(values[is_chosen] for values in self))


def samples_of(coords: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Choose the rows of a bag's samples, from the positions on each of its slides. Each slide gets its share."""
    quantiles = [(np.argsort(sampling_order(positions)) + 0.5) / len(positions) for positions in coords]
    order = np.argsort(np.concatenate(quantiles), kind="stable")
    if len(order) < LEAST_PATCHES:
        return [np.arange(len(order))] * len(SIZES)
    probes = np.split(order[:LEAST_PATCHES], _PROBES)
    steps = [order[:size] for size in LADDER]
    return [np.sort(rows) for rows in [*probes, *steps]]


def margins(target: Target, predictions: np.ndarray, threshold: float, priors: np.ndarray | None) -> np.ndarray:
    """Say by how much each call leads the best other one. The calls of survival are low and high risk."""
    if target.task == "survival":
        return (predictions - threshold) * [-1, 1]
    if priors is None:
        priors = np.where(np.arange(2) == target.positive, threshold, 1 - threshold)
    scores = np.log(np.maximum(predictions, 1e-300) / priors)
    others = [np.delete(scores, call, axis=-1).max(axis=-1) for call in range(target.width)]
    return scores - np.stack(others, axis=-1)


def is_settled(limits: Sequence[Sequence[float] | None], margin: np.ndarray, size: int, count: int) -> bool:
    """Whether a sample of that size, from a bag of `count` patches, has settled the call that it gives."""
    if size >= count:
        return True
    limit = limits[int(margin.argmax())]
    return limit is not None and bool(margin.max() > Limit(*limit).at(size, count))


def stopping_rule(tested: Tested) -> dict[str, Any]:
    """Make the rule for a model's file: its `limits` by call and how they did, or else `why_not`."""
    tested = tested.of(tested.counts >= LEAST_PATCHES)
    _, patients = np.unique(tested.patients, return_inverse=True)
    count = len(set(patients))
    if count < LEAST_PATIENTS:
        return {"why_not": too_few(count)}
    limits = _limits(tested)
    if not any(limits):
        return {"why_not": "no call was safe from a sample in testing, or too few patients had each call to tell"}
    outcomes = []
    for part in range(_CHECKS):
        is_checked = patients % _CHECKS == part
        # A call that is never settled in the end must not count here either.
        others = _limits(tested.of(~is_checked), asks_enough=False)
        allowed = [other if limit else None for limit, other in zip(limits, others, strict=True)]
        outcomes += [replay(allowed, tested, case) for case in np.flatnonzero(is_checked).tolist()]
    changed = sum(is_changed for is_changed, _ in outcomes)
    if changed > 1 + _TOLERATED * len(outcomes):
        return {"why_not": f"stopping early changed {changed:,} of {len(outcomes):,} calls in testing"}
    stopped = sum(share < 1 for _, share in outcomes)
    return {"limits": limits, "calls": len(outcomes), "stopped": stopped, "changed": changed}


def too_few(patients: int) -> str:
    return (
        f"{patients:,} of its held-out patients had {LEAST_PATCHES} patches or more, and it takes {LEAST_PATIENTS} "
        "to tell whether a sample is safe"
    )


def replay(limits: Sequence[Limit | None], tested: Tested, case: int) -> tuple[bool, float]:
    """Climb the ladder as a prediction does. Return whether the call changed, and the share of the patches used."""
    count = int(tested.counts[case])
    for size, margin in zip(LADDER, tested.sampled[case, _PROBES:], strict=True):
        if size < count and is_settled(limits, margin, size, count):
            return bool(margin.argmax() != tested.whole[case].argmax()), size / count
    return False, 1


def _limits(tested: Tested, *, asks_enough: bool = True) -> list[Limit | None]:
    least_called = _LEAST_CALLED if asks_enough else 1
    least_others = _LEAST_OTHERS if asks_enough else 1
    limits: list[Limit | None] = []
    for call in range(tested.whole.shape[1]):
        has_call = tested.whole.argmax(axis=1) == call
        called = len(set(tested.patients[has_call]))
        others = len(set(tested.patients[~has_call]))
        is_enough = called >= least_called and others >= least_others
        limits.append(_limit(tested, call, has_call) if is_enough else None)
    return limits


def _limit(tested: Tested, call: int, has_call: np.ndarray) -> Limit | None:
    whole = tested.whole[:, call]
    falls = tested.sampled[..., call] - whole[:, None]
    usual_margin = np.median(whole[has_call])

    # A miss: a sample of a bag with another call looks like this call's own, and noise cannot explain that.
    usual_falls = falls[has_call, :_PROBES]
    is_beyond_noise = falls > usual_falls.mean() + _MISS_DEVIATIONS * usual_falls.std()
    is_missed = is_beyond_noise & (tested.sampled[..., call] > usual_margin / 2)
    if is_missed[~has_call].any(axis=1).mean() > _TOLERATED:
        return None

    sizes = np.array(SIZES)
    growth = np.log(tested.counts[:, None] / sizes)
    drift = max(0.0, float(usual_falls.sum() / growth[has_call, :_PROBES].sum()))
    is_far_from_change = whole > usual_margin  # what such a bag loses is no danger, and is often large
    noise = 0.0
    for size in set(SIZES):
        is_used = ~is_far_from_change & (tested.counts >= 2 * size)
        if is_used.any():
            rest = (falls - drift * growth)[is_used][:, sizes == size]
            scaled = rest / np.sqrt(1 / size - 1 / tested.counts[is_used, None])
            noise = max(noise, float(np.quantile(scaled, _COVERED)))
    return Limit(noise, drift)
