"""Whether two rows of a slide list that name the same scan share tissue. The cores of a microarray do not."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import shapely

from wsi_features.features.feature_file import FeatureFile


@dataclass(frozen=True)
class Outline:
    """The part of a slide that one row's patches cover, in level-0 pixels."""

    shape: Any
    side: int
    bag: str | None = None  # its digest, which two samples of one bag have in common

    @classmethod
    def of_patches(cls, coords: np.ndarray, side: int, bag: str | None = None) -> "Outline":
        if not len(coords):
            return cls(shapely.Polygon(), side, bag)
        xs, ys = coords[np.lexsort(coords.T)].T
        starts = np.flatnonzero(np.r_[True, (np.diff(ys) != 0) | (np.diff(xs) > side + 1)])
        ends = np.r_[starts[1:], len(xs)] - 1
        # One pixel more, since a grid's step may be rounded up.
        runs = shapely.box(xs[starts], ys[starts], xs[ends] + side + 1, ys[starts] + side + 1)
        return cls(shapely.union_all(runs).simplify(0), side, bag)

    @classmethod
    def of_file(cls, file: FeatureFile) -> "Outline":
        coords = np.vstack(file.source.places())
        return cls.of_patches(coords, int(file.attributes["patch_size_level0"]), file.bag_digest)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Outline":
        return cls(shapely.from_wkt(stored["shape"]), stored["side"], stored["bag"])

    def to_json(self) -> dict[str, Any]:
        return {"shape": self.shape.wkt, "side": self.side, "bag": self.bag}

    @cached_property
    def _inner(self) -> Any:
        return self.shape.buffer(-self.side - 2, join_style="mitre")

    def shares_tissue(self, other: "Outline") -> bool:
        """Say whether they have more in common than the patches along their rims, as close neighbours may."""
        if self.bag and self.bag == other.bag:
            return True
        if self._inner.intersects(other.shape) or other._inner.intersects(self.shape):
            return True
        common = self.shape.intersection(other.shape).area
        return bool(common > 0.6 * min(self.shape.area, other.shape.area))


def sharing_tissue(
    sources: Mapping[str, str | None], outline_of: Callable[[str], Outline]
) -> Iterator[tuple[str, Iterator[str]]]:
    """Yield the rows whose file others have too, each with those that share its tissue.

    `sources` has the digest of each row's file.
    """
    by_source = defaultdict(list)
    for slide_id, source in sources.items():
        if source:
            by_source[source].append(slide_id)
    for slide_ids in by_source.values():
        if len(slide_ids) > 1:
            outlines = [outline_of(slide_id) for slide_id in slide_ids]
            tree = shapely.STRtree([outline.shape for outline in outlines])
            for index, slide_id in enumerate(slide_ids):
                yield slide_id, _partners(index, slide_ids, outlines, tree)


def _partners(index: int, slide_ids: list[str], outlines: list[Outline], tree: Any) -> Iterator[str]:
    outline = outlines[index]
    near = set(tree.query(outline.shape).tolist())
    for other_index, other in enumerate(outlines):
        if other_index == index:
            continue
        may_share = other_index in near or other.bag == outline.bag
        if may_share and outline.shares_tissue(other):
            yield slide_ids[other_index]
