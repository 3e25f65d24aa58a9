"""Bags of features. Training takes patches from their pools, and all else reads their files in blocks."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from wsi_features.base.errors import RunError, UnitError
from wsi_features.engine.events import Emit, LeftOut, stepping
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.shared_tissue import Outline, sharing_tissue
from wsi_features.store.identity import digest
from wsi_features.training.cases import Cases
from wsi_features.training.models.attention import UNUSUAL
from wsi_features.training.models.protocol import PatchPool
from wsi_features.training.pools import PoolBuilder, Pools
from wsi_features.vectors.reading import current_table

_HELD_BYTES = 256 << 20  # of one bag. Each model reads a larger one again at once, which the page cache serves.
Held = dict[str, list[np.ndarray]]  # the blocks of a bag's slides, while several models look at it


class Moments(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    fingerprints: list[str]  # of a slide's features, and then of its file if that is known


SlideMoments = dict[tuple[FeatureSet, str], Moments]  # it is kept between the labels of one run


@contextmanager
def one_core_each(*, with_torch: bool = False) -> Iterator[None]:
    """Keep the libraries from starting threads, whose number would change the results."""
    from scipy import optimize  # noqa: F401  its own BLAS must be loaded before it can be limited
    from threadpoolctl import threadpool_limits

    with ExitStack() as restoring:
        if with_torch:
            import torch

            restoring.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        restoring.enter_context(threadpool_limits(1, "blas"))
        yield


def read_through(cases: Cases, moments: SlideMoments, emit: Emit, pools: Pools | None = None) -> list[LeftOut]:
    """Read every value once, into `moments` and `pools`, and list the slides of the cases that prove to be damaged."""
    damaged = {}
    for features, files in cases.files.items():
        for case, slides in stepping(emit, f"Reading {features.label}", enumerate(cases.slides), len(cases)):
            try:
                for slide_id in slides:
                    key = (features, slide_id)
                    if key in moments:
                        continue
                    builder = PoolBuilder(files[slide_id].count) if pools else None
                    moments[key] = _moments(files[slide_id], builder)
                    if pools and builder:
                        pools.keep(key, builder)
            except UnitError as error:
                damaged[case] = error.cause
    left_out = []
    for case, cause in damaged.items():
        left_out += [LeftOut(slide_id, cause, is_fault=True) for slide_id in cases.slides[case]]
    return left_out


class FeatureBags:
    """One encoder's features of a study, as a bag for each case."""

    def __init__(self, features: FeatureSet, cases: Cases, moments: SlideMoments, pools: Pools | None = None) -> None:
        self.features = features
        self.slides = cases.slides
        self._moments = moments
        self.files = cases.files[features]
        self.fingerprints = {slide_id: moments[features, slide_id].fingerprints for slide_id in cases.slide_ids}
        self.counts = np.array([sum(self.files[slide_id].count for slide_id in slides) for slides in cases.slides])
        self.width = self.files[cases.slides[0][0]].width
        self.means = np.empty((len(cases), self.width), np.float32)
        self._variances = np.empty_like(self.means)
        for case, slides in enumerate(cases.slides):
            means = np.array([moments[features, slide_id].mean for slide_id in slides])
            variances = np.array([moments[features, slide_id].variance for slide_id in slides])
            counts = [self.files[slide_id].count for slide_id in slides]
            self.means[case], self._variances[case] = _combined_moments(means, variances, counts)
        self._pools = pools or Pools()
        self._held: Held | None = None

    def slide_means(self, case: int) -> np.ndarray:
        return np.stack([self._moments[self.features, slide_id].mean for slide_id in self.slides[case]])

    def scaling(self, cases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation of those cases' patches, in which each case counts alike."""
        mean, variance = _combined_moments(self.means[cases], self._variances[cases], None)
        return mean, np.where(variance > 1e-12 * (1 + mean**2), np.sqrt(variance), 1)

    def holding(self, held: Held | None) -> "FeatureBags":
        """Return these bags, such that what is read of one stays in `held`, if that is given."""
        bags = copy.copy(self)
        bags._held = held
        return bags

    def blocks(self, case: int) -> Iterator[np.ndarray]:
        """Yield all of a case's patches, slide by slide."""
        for slide_id in self.slides[case]:
            file = self.files[slide_id]
            pool = self._pools.slides.get((self.features, slide_id))
            if pool and pool.scaling is None:  # it is the whole slide, exactly
                yield self._pools.take((self.features, slide_id), np.arange(file.count))
            elif self._held is None or 4 * self.counts[case] * self.width > _HELD_BYTES:
                yield from file.blocks()
            else:
                if slide_id not in self._held:
                    self._held[slide_id] = [block.copy() for block in file.blocks()]
                yield from self._held[slide_id]

    def pool(self, case: int) -> PatchPool:
        """Join the pools of a case's slides. Each slide's most unusual patch comes before any slide's second."""
        stands_for = []
        ranks_and_rows: list[tuple[int, int]] = []
        start = 0
        for slide_id in self.slides[case]:
            pool = self._pools.slides[self.features, slide_id]
            usual_weight = (self.files[slide_id].count - len(pool.unusual)) / (pool.size - len(pool.unusual))
            weights = np.full(pool.size, usual_weight)
            weights[pool.unusual] = 1
            stands_for.append(weights)
            ranks_and_rows += enumerate((start + pool.unusual).tolist())
            start += pool.size
        unusual = [row for _, row in sorted(ranks_and_rows)[:UNUSUAL]]
        return PatchPool(np.concatenate(stands_for), np.array(unusual, int))

    def take(self, case: int, rows: np.ndarray) -> np.ndarray:
        """Copy those ascending rows of a case's pool."""
        parts = []
        start = 0
        for slide_id in self.slides[case]:
            key = (self.features, slide_id)
            size = self._pools.slides[key].size
            is_on_slide = (start <= rows) & (rows < start + size)
            parts.append(self._pools.take(key, rows[is_on_slide] - start))
            start += size
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def slide_vectors(cohort: Cohort, bags: FeatureBags, method: str) -> tuple[np.ndarray, dict[str, Any]]:
    """Average, for each case, the slide vectors that `aggregate` made with that method. Also say how they were made."""
    features = bags.features
    if not features.vectors(method).table.exists():
        raise RunError(
            f"{features.label} has no vectors of {method}.", f"Run aggregate --with {method}, or choose with --encoder."
        )
    table, _ = current_table(cohort, features, features.vectors(method))
    vectors = dict(zip(table.ids, table.features, strict=True))
    missing = [slide_id for slides in bags.slides for slide_id in slides if slide_id not in vectors]
    if missing:
        raise RunError(
            f"{len(missing):,} slide(s) have no vector of {method}, such as {missing[0]}.", "Run aggregate again."
        )
    made_with = {name: value for name, value in table.recipe.items() if name not in ("features", "own_list")}
    means = [np.mean([vectors[slide_id] for slide_id in slides], axis=0) for slides in bags.slides]
    return np.stack(means), made_with


def duplicates(cases: Cases, moments: SlideMoments) -> list[LeftOut]:
    """List the slides that a case has twice. A slide that is in two cases is refused."""
    case_of = {slide_id: case for case, slides in enumerate(cases.slides) for slide_id in slides}
    pairs = _duplicate_pairs(cases, moments)
    across = [(first, other) for first, other in pairs if case_of[first] != case_of[other]]
    if across:
        listed = "; ".join(" and ".join(pair) for pair in across[:10])
        if len(across) > 10:
            listed += "; ..."
        whose = "" if cases.per_slide else " of two patients"
        raise RunError(
            f"{len(across):,} pair(s) of slides{whose} are the same file and share tissue, or have the same "
            f"features: {listed}.",
            "Such a duplicate would be counted twice. Correct the patients, or leave one out with `exclude`.",
        )
    first_of = {other: first for first, other in reversed(pairs)}
    return [LeftOut(other, f"It is a duplicate of {first}.") for other, first in sorted(first_of.items())]


def _duplicate_pairs(cases: Cases, moments: SlideMoments) -> list[tuple[str, str]]:
    """List the pairs of slides that have the same features or share tissue, with the one to keep first."""
    slide_ids = dict.fromkeys(cases.slide_ids)
    by_fingerprint = defaultdict(list)
    for (features, slide_id), slide_moments in moments.items():
        if slide_id in slide_ids:
            by_fingerprint[features, slide_moments.fingerprints[0]].append(slide_id)
    pairs: set[tuple[str, str]] = set()
    for alike in by_fingerprint.values():
        first, *others = sorted(alike)
        pairs.update((first, other) for other in others)
    for files in cases.files.values():
        for larger, smaller in _overlapping({slide_id: files[slide_id] for slide_id in slide_ids}):
            if (smaller, larger) not in pairs:
                pairs.add((larger, smaller))
    return sorted(pairs)


def _overlapping(files: Mapping[str, FeatureFile]) -> Iterator[tuple[str, str]]:
    """Yield the pairs of slides that share tissue, with the larger one first."""
    sources = {slide_id: file.slide_digest for slide_id, file in files.items()}
    for slide_id, others in sharing_tissue(sources, lambda slide_id: Outline.of_file(files[slide_id])):
        for other in others:
            if (-files[slide_id].source.count, slide_id) < (-files[other].source.count, other):
                yield slide_id, other


def fingerprints_of(file: FeatureFile) -> list[str]:
    return _moments(file).fingerprints


def _moments(file: FeatureFile, builder: PoolBuilder | None = None) -> Moments:
    """Read a slide's features once, and pass each block on to the builder of its pool."""
    origin = np.empty(0)
    total = np.zeros(file.width)
    squares = np.zeros(file.width)
    with np.errstate(all="ignore"):
        for block in file.blocks():
            if not len(origin):
                origin = block[0].copy()  # so that float32 keeps a small variance
            shifted = block - origin
            total += shifted.sum(axis=0)
            squares += np.einsum("nd,nd->d", shifted, shifted)
            if builder and np.isfinite(squares).all():
                builder.add(block)
    if not np.isfinite(squares).all():
        raise UnitError(f"{file.path} holds NaN or infinite values.", file.remedy)
    shifted_mean = total / file.count
    mean = origin + shifted_mean
    variance = np.maximum(squares / file.count - shifted_mean**2, 0)
    fingerprints = [digest([file.count, mean.tolist()])]
    if file.slide_digest:
        fingerprints.append(file.slide_digest)
    return Moments(mean, variance, [text[:16] for text in fingerprints])


def _combined_moments(
    means: np.ndarray, variances: np.ndarray, weights: list[int] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the mean and the variance of several groups of patches taken together."""
    mean = np.average(means.astype(np.float64), 0, weights)
    return mean, np.average(variances + (means - mean) ** 2, 0, weights)
