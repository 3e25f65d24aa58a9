"""Loading one slide's features, for Python programs."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from wsi_features.base.errors import RunError, UnitError
from wsi_features.base.options.declaring import build, home_expanded, takes
from wsi_features.base.options.reading import Reading
from wsi_features.engine.units import Empty
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.pictures import drawing
from wsi_features.features.pictures.patches import PatchPictures
from wsi_features.features.slide import CohortSlide


class _Origin(NamedTuple):
    root: Path
    options: Reading
    label: str
    slide_id: str
    identity: list[Any]


@dataclass(frozen=True, eq=False, repr=False)
class Features:
    """One slide's features (N, D), and the level-0 x and y of each row's patch (N, 2).

    `tissue_share`, `sharpness` and each class in `class_shares` have a value for each row, if the bag records them.
    `maps` has, by map and class, each row's probability. If the rows are only a sample of the slide's patches,
    `sample_of` counts all of those.
    """

    features: np.ndarray
    coords: np.ndarray
    failed_coords: np.ndarray
    patch_size_level0: int
    mpp: float | None
    recipe: dict[str, Any]
    tissue_share: np.ndarray | None = None
    sharpness: np.ndarray | None = None
    class_shares: dict[str, np.ndarray] = field(default_factory=dict)
    _origin: _Origin | None = None
    maps: dict[str, dict[str, np.ndarray]] = field(default_factory=dict)
    sample_of: int | None = None

    def picture(self, row: int) -> Image.Image:
        """Read that row's patch from the slide."""
        slide = self._slide()
        if slide.entry.tiles:
            return slide.tile(row)
        patches = PatchPictures(slide)
        with patches:
            matches = np.flatnonzero((patches.coords == self.coords[row]).all(axis=1))
            position = matches[0] if len(matches) == 1 else patches.pixels.positions[row]
            return patches.picture(int(position))

    def heatmap(
        self, values: ArrayLike, *, ranked: bool = False, opacity: float = 0.6, size: int = 1024
    ) -> Image.Image:
        """Draw a value for each row over the slide, from violet for the lowest to yellow for the highest.

        With `ranked`, the colour goes by the values' ranks. `size` is the picture's longer side, in pixels.
        """
        numbers = np.asarray(values, float).ravel()
        if numbers.shape != (len(self.coords),):
            raise RunError(f"There are {numbers.size:,} values for {len(self.coords):,} patches.", "Give one for each.")
        known = numbers[np.isfinite(numbers)]
        limits = None if ranked or not len(known) else (known.min(), known.max())
        colours = drawing.heat_colours(numbers, limits)
        slide = self._slide()
        background = slide.thumbnail(size)
        if slide.placed is None:
            raise RunError(f"The file of {slide.id} does not say where its patches lie.", "Keep its coordinates too.")
        return drawing.painted(background, slide.placed._replace(coords=self.coords), colours, opacity, size)

    def __repr__(self) -> str:
        scale = f" at {self.mpp:.3g} µm/px" if self.mpp else ""
        sample = f", a sample of {self.sample_of:,} patches" if self.sample_of else ""
        return f"<Features: {self.features.shape} from {self.recipe.get('encoder')}{scale}{sample}>"

    def _slide(self) -> CohortSlide:
        if self._origin is None:
            raise RunError("These features are not from an output folder.", "Get them with load_features.")
        root, options, label, slide_id, identity = self._origin
        slide = _load(_feature_set(root, options, label, slide_id), slide_id)
        if slide.file is None or slide.file.identity != identity:
            raise RunError(f"The features of {slide_id} have changed since they were loaded.", "Load them again.")
        return slide


@takes(Reading)
def load_features(out: str | os.PathLike[str], slide_id: str, encoder: str | None = None, **options: Any) -> Features:
    """Load one slide's features from our output folder or another tool's, and check them.

    `encoder` is needed only if the folder has several.
    """
    root = home_expanded(out).absolute()
    reading = build(Reading, options)
    features = _feature_set(root, reading, encoder, slide_id)
    require_in_cohort(_kept_cohort(root, reading), slide_id)
    slide = _load(features, slide_id)
    assert slide.file
    coords, failed_coords = slide.places
    map_set = _kept_cohort(root, reading).map_set
    maps = {}
    for name, bound in map_set.of(features).items():
        with suppress(UnitError):  # another encoder's map, whose features of this slide are not finished
            scores = map_set.scores(bound, slide_id, slide.file)
            maps[name] = dict(zip(scores.classes, scores.probabilities.T, strict=True))
    return Features(
        maps=maps,
        features=slide.file.whole(),
        coords=coords,
        failed_coords=failed_coords,
        patch_size_level0=slide.attributes["patch_size_level0"],
        mpp=slide.attributes.get("mpp"),
        recipe=features.recipe.as_stored(slide.file.sample),
        sample_of=slide.file.sampled_from,
        **(slide.measures._asdict() if slide.measures else {}),
        _origin=_Origin(root, reading, features.label, slide_id, slide.file.identity),
    )


def require_in_cohort(cohort: Cohort, slide_id: str) -> None:
    """Refuse a slide that is asked for by name, if it is excluded, is not in the list, or fails a condition."""
    if cohort.options.csv and slide_id not in cohort.listed_ids:
        raise UnitError(f"{slide_id} is left out. The list does not have it.", "Add it, or leave out `csv`.")
    for slide in chain.from_iterable(cohort.left_out.values()):
        if slide.slide_id == slide_id:
            remedy = "Change `where`, or take the slide back with `wsi-features exclude --undo`."
            raise UnitError(f"{slide_id} is left out. {slide.reason}", remedy)


def _load(features: FeatureSet, slide_id: str) -> CohortSlide:
    try:
        return CohortSlide(features, slide_id, features.file(slide_id))
    except (Empty, UnitError) as error:
        outcome = features.outcome(slide_id)
        if outcome.state == "done":
            raise UnitError(f"{slide_id} cannot be loaded. {error}", "Check `inside` and `outside`.") from error
    raise UnitError(
        f"{slide_id} is {outcome.state} in {features.folder.root}, and cannot be loaded. {outcome.reason}".strip(),
        outcome.remedy or "See `wsi-features status`.",
    )


def _feature_set(root: Path, options: Reading, encoder: str | None, slide_id: str) -> FeatureSet:
    cohort = _kept_cohort(root, options)
    if not cohort.is_current() or slide_id not in cohort.table.columns:
        _kept_cohort.cache_clear()
        cohort = _kept_cohort(root, options)
    return cohort.feature_set(encoder)


@lru_cache(maxsize=2)
def _kept_cohort(root: Path, options: Reading) -> Cohort:
    # It is kept between calls, or a loop over a cohort would read its table once for each slide.
    return Cohort(root, options)
