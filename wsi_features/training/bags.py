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
    """Read every value once, into `moments` and `pools`, and list the slides of the bags that prove to be damaged."""
    damaged = {}
    for features, files in cases.files.items():
        for bag, slides in stepping(emit, f"Reading {features.label}", enumerate(cases.slides), len(cases)):
            try:
                for name in (name for name in slides if (features, name) not in moments):
                    gathering = PoolBuilder(files[name].count) if pools else None
                    moments[features, name] = _moments(files[name], gathering)
                    if pools and gathering:
                        pools.keep((features, name), gathering)
            except UnitError as error:
                damaged[bag] = error.cause
    return [LeftOut(name, cause, is_fault=True) for bag, cause in damaged.items() for name in cases.slides[bag]]


class FeatureBags:
    """One encoder's features of the cases."""

    def __init__(self, features: FeatureSet, cases: Cases, moments: SlideMoments, pools: Pools | None = None) -> None:
        self.features = features
        self.slides = cases.slides
        self._moments = moments
        self.files = cases.files[features]
        self.fingerprints = {name: moments[features, name].fingerprints for own in cases.slides for name in own}
        self.counts = np.array([sum(self.files[name].count for name in own) for own in cases.slides])
        self.width = self.files[cases.slides[0][0]].width
        self.means, self._variances = np.empty((2, len(cases), self.width), np.float32)
        for bag, names in enumerate(cases.slides):
            means, variances = np.swapaxes([moments[features, name][:2] for name in names], 0, 1)
            self.means[bag], self._variances[bag] = _pooled(
                means, variances, [self.files[name].count for name in names]
            )
        self._pools = pools or Pools()
        self._held: Held | None = None

    def slide_means(self, bag: int) -> np.ndarray:
        return np.stack([self._moments[self.features, name].mean for name in self.slides[bag]])

    def scaling(self, bags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation of those bags' patches, in which each bag counts alike."""
        mean, variance = _pooled(self.means[bags], self._variances[bags], None)
        return mean, np.where(variance > 1e-12 * (1 + mean**2), np.sqrt(variance), 1)

    def holding(self, held: Held | None) -> "FeatureBags":
        """Return these bags, such that what is read of one stays in `held`, if that is given."""
        bags = copy.copy(self)
        bags._held = held
        return bags

    def blocks(self, bag: int) -> Iterator[np.ndarray]:
        for name in self.slides[bag]:
            file = self.files[name]
            pool = self._pools.slides.get((self.features, name))
            if pool and pool.scaling is None:  # it is the whole slide, exactly
                yield self._pools.take((self.features, name), np.arange(file.count))
            elif self._held is None or 4 * self.counts[bag] * self.width > _HELD_BYTES:
                yield from file.blocks()
            else:
                if name not in self._held:
                    self._held[name] = [block.copy() for block in file.blocks()]
                yield from self._held[name]

    def pool(self, bag: int) -> PatchPool:
        """Join the pools of the bag's slides, which take turns in naming the unusual patches."""
        stands_for = []
        unusual: list[tuple[int, int]] = []
        start = 0
        for name in self.slides[bag]:
            pool = self._pools.slides[self.features, name]
            others = (self.files[name].count - len(pool.unusual)) / (pool.size - len(pool.unusual))
            stands_for.append(np.full(pool.size, others))
            stands_for[-1][pool.unusual] = 1
            unusual += enumerate((start + pool.unusual).tolist())
            start += pool.size
        return PatchPool(np.concatenate(stands_for), np.array([place for _, place in sorted(unusual)[:UNUSUAL]], int))

    def take(self, bag: int, rows: np.ndarray) -> np.ndarray:
        parts = []
        start = 0
        for key in ((self.features, name) for name in self.slides[bag]):
            size = self._pools.slides[key].size
            parts.append(self._pools.take(key, rows[(start <= rows) & (rows < start + size)] - start))
            start += size
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def slide_vectors(cohort: Cohort, bags: FeatureBags, method: str) -> tuple[np.ndarray, dict[str, Any]]:
    """Average, for each bag, the slide vectors that `aggregate` made with that method. Also say how they were made."""
    features = bags.features
    if not features.vectors(method).table.exists():
        raise RunError(
            f"{features.label} has no vectors of {method}.", f"Run aggregate --with {method}, or choose with --encoder."
        )
    table, _ = current_table(cohort, features, features.vectors(method))
    vectors = dict(zip(table.ids, table.features, strict=True))
    if missing := [name for own in bags.slides for name in own if name not in vectors]:
        raise RunError(
            f"{len(missing):,} slide(s) have no vector of {method}, such as {missing[0]}.", "Run aggregate again."
        )
    made_with = {name: value for name, value in table.recipe.items() if name not in ("features", "own_list")}
    return np.stack([np.mean([vectors[name] for name in own], axis=0) for own in bags.slides]), made_with


def duplicates(cases: Cases, moments: SlideMoments) -> list[LeftOut]:
    """List the slides that a bag has twice. A slide that is in two bags is refused."""
    bag_of = {slide_id: bag for bag, slides in enumerate(cases.slides) for slide_id in slides}
    alike = defaultdict(list)
    for (features, slide_id), found in moments.items():
        if slide_id in bag_of:
            alike[features, found.fingerprints[0]].append(slide_id)
    found_pairs = {(first, other) for first, *others in map(sorted, alike.values()) for other in others}
    for files in cases.files.values():
        overlapping = _overlapping({slide_id: files[slide_id] for slide_id in bag_of})
        found_pairs.update(pair for pair in overlapping if pair[::-1] not in found_pairs)
    pairs = sorted(found_pairs)
    if across := [pair for pair in pairs if bag_of[pair[0]] != bag_of[pair[1]]]:
        listed = "; ".join(" and ".join(pair) for pair in across[:10]) + ("; ..." if len(across) > 10 else "")
        whose = "" if cases.per_slide else " of two patients"
        raise RunError(
            f"{len(across):,} pair(s) of slides{whose} are the same file and share tissue, or have the same "
            f"features: {listed}.",
            "Such a duplicate would be counted twice. Correct the patients, or leave one out with `exclude`.",
        )
    first_of = {other: first for first, other in reversed(pairs)}
    return [LeftOut(other, f"It is a duplicate of {first}.") for other, first in sorted(first_of.items())]


def _overlapping(files: Mapping[str, FeatureFile]) -> Iterator[tuple[str, str]]:
    """Yield the pairs of slides that share tissue, with the larger one first."""
    sources = {slide_id: file.slide_digest for slide_id, file in files.items()}
    for slide_id, others in sharing_tissue(sources, lambda slide_id: Outline.of_file(files[slide_id])):
        for other in others:
            if (-files[slide_id].source.count, slide_id) < (-files[other].source.count, other):
                yield slide_id, other


def fingerprints_of(file: FeatureFile) -> list[str]:
    return _moments(file).fingerprints


def _moments(file: FeatureFile, gathering: PoolBuilder | None = None) -> Moments:
    origin, total, squares = np.empty(0), np.zeros(file.width), np.zeros(file.width)
    with np.errstate(all="ignore"):
        for block in file.blocks():
            origin = origin if len(origin) else block[0].copy()  # so that float32 keeps a small variance
            shifted = block - origin
            total += shifted.sum(axis=0)
            squares += np.einsum("nd,nd->d", shifted, shifted)
            if gathering and np.isfinite(squares).all():
                gathering.add(block)
    if not np.isfinite(squares).all():
        raise UnitError(f"{file.path} holds NaN or infinite values.", file.remedy)
    mean, variance = origin + total / file.count, np.maximum(squares / file.count - (total / file.count) ** 2, 0)
    fingerprints = [digest([file.count, mean.tolist()]), *filter(None, [file.slide_digest])]
    return Moments(mean, variance, [text[:16] for text in fingerprints])


def _pooled(means: np.ndarray, variances: np.ndarray, weights: list[int] | None) -> tuple[np.ndarray, np.ndarray]:
    mean = np.average(means.astype(np.float64), 0, weights)
    return mean, np.average(variances + (means - mean) ** 2, 0, weights)
