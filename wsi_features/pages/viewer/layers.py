"""What can be laid over one slide: outlines, and maps with a colour for each patch."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageColor

from wsi_features.cohort.attention import attention_of, ranking
from wsi_features.cohort.pictures.drawing import Placed, heat_colours
from wsi_features.cohort.pictures.feature_space import CLUSTERS, FeatureSpace
from wsi_features.cohort.reader import Cohort
from wsi_features.cohort.slide import CohortSlide
from wsi_features.pages.rendering import COLOURS, map_layer
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.annotations import read_annotations
from wsi_features.slides.tissue.masks import read_mask
from wsi_features.slides.tissue.regions import Region

Layer = dict[str, Any]
_TISSUE, _TILED, _LOST = "#00803c", "#00be5a", "#e5484d"
_RGB = np.array([ImageColor.getrgb(colour) for colour in COLOURS], np.uint8)


class SlideLayers:
    """Without `info` the slide is missing. Outlines cannot be placed then, so each patch's shares stand for them."""

    def __init__(
        self,
        cohort: Cohort,
        slide: CohortSlide,
        info: SlideInfo | None,
        space: FeatureSpace | None,
        models: Mapping[str, Path],
    ) -> None:
        self.slide = slide
        self._cohort, self._info, self._space, self._models = cohort, info, space, models
        self._entry, self._contours = slide.entry, slide.patch_set.out.contours(slide.id)

    @cached_property
    def offered(self) -> dict[str, Callable[[], Layer]]:
        """The layers by title, each with the way to make it."""
        slide, measures, layers = self.slide, self.slide.measures, dict[str, Callable[[], Layer]]()
        if self._info and (self._entry.mask or self._contours.exists()):
            layers["Tissue"] = self._tissue
        elif measures:
            layers["Tissue"] = partial(self._heat, measures.tissue_share, "no tissue", "all tissue", ranked=False)
        coords, lost = slide.places
        if slide.placed and len(coords):
            layers["Patches"] = partial(self._squares, coords, "tiled", _TILED)
        if len(lost):
            layers["Lost patches"] = partial(self._squares, lost, "unreadable", _LOST)
        if self._info and self._entry.annotations:
            layers["Annotations"] = self._annotations
        elif measures and measures.class_shares:
            layers["Annotations"] = partial(self._classes, measures.class_shares)
        if slide.placed and slide.file:
            layers |= {"Features": self._features, "Clusters": self._clusters}
            if measures:
                layers["Sharpness"] = partial(self._heat, measures.sharpness, "0", "1", ranked=False)
            for name, arrays in attention_of(self._cohort, slide, self._models).items():
                layers[f"Attention of {name}"] = partial(self._heat, ranking(arrays), "least", "most", ranked=True)
        return layers

    def _tissue(self) -> Layer:
        assert self._info
        region = read_mask(self._entry.mask or self._contours, self._info)
        return {"outlines": [[_TISSUE, _rings(region)]], "legend": [["the tissue's outline", _TISSUE]]}

    def _annotations(self) -> Layer:
        assert self._info and self._entry.annotations
        drawn = read_annotations(self._entry.annotations, self._info, lambda _: None)
        legend = list(zip(drawn.classes, cycle(COLOURS)))
        return {
            "outlines": [[colour, _rings(drawn.region([name]))] for name, colour in legend],
            "legend": legend,
            "filled": True,
        }

    def _classes(self, shares: dict[str, np.ndarray]) -> Layer:
        table = np.column_stack(list(shares.values()))
        colours = np.column_stack([_RGB[table.argmax(axis=1) % len(_RGB)], 255 * table.max(axis=1)])
        return self._map(colours) | {"legend": list(zip(shares, cycle(COLOURS)))}

    def _squares(self, coords: np.ndarray, words: str, colour: str) -> Layer:
        placed = self._placed._replace(coords=coords)
        squares = {
            "corners": coords.ravel().tolist(),
            "side": placed.side,
            "colour": colour,
            "legend": [[words, colour]],
        }
        return map_layer(placed, np.tile(ImageColor.getrgb(colour), (len(coords), 1))) | squares

    def _heat(self, values: np.ndarray, low: str, high: str, *, ranked: bool) -> Layer:
        return self._map(heat_colours(values, None if ranked else (0, 1))) | {
            "ramp": [low, f"{high}, by rank" if ranked else high]
        }

    def _features(self) -> Layer:
        note = "Patches of one colour have similar features."
        assert self._space
        return self._map(self._space.colours(self._points)) | {"note": note}

    def _clusters(self) -> Layer:
        assert self._space
        clusters = self._space.clusters(self._points) - 1
        shares = np.bincount(clusters, minlength=CLUSTERS) / len(clusters)
        legend = [[f"{number + 1}: {share:.0%}", COLOURS[number]] for number, share in enumerate(shares)]
        return self._map(_RGB[clusters]) | {"legend": legend, "note": "A cluster is the same on every slide."}

    @cached_property
    def _points(self) -> np.ndarray:
        assert self._space and self.slide.file
        return self._space.project(self.slide.file)[0]

    def _map(self, colours: np.ndarray) -> Layer:
        return map_layer(self._placed, colours)

    @property
    def _placed(self) -> Placed:
        assert self.slide.placed
        return self.slide.placed


def _rings(region: Region) -> list[list[int]]:
    rings = (ring for polygon in region.polygons() for ring in (polygon.exterior, *polygon.interiors))
    return [np.array(ring.coords)[:, :2].round().astype(int).ravel().tolist() for ring in rings]
