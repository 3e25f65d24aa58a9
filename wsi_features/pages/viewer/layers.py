"""What can be laid over one slide: outlines, and maps with a colour for each patch."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageColor

from wsi_features.cohort import pictures
from wsi_features.cohort.attention import attention_of, ranking
from wsi_features.cohort.feature_space import CLUSTERS
from wsi_features.cohort.features import measures_of
from wsi_features.engine.events import Outcome
from wsi_features.pages.rendering import COLOURS
from wsi_features.pages.subjects import Subject, map_layer
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.annotations import read_annotations
from wsi_features.slides.tissue.masks import read_mask
from wsi_features.slides.tissue.regions import Region

Layer = dict[str, Any]
_TISSUE, _TILED, _LOST = "#00803c", "#00be5a", "#e5484d"
_RGB = np.array([ImageColor.getrgb(colour) for colour in COLOURS], np.uint8)


class SlideLayers:
    """Without `info` the slide is missing. Outlines cannot be placed then, so each patch's shares stand for them."""

    def __init__(self, subject: Subject, outcome: Outcome, info: SlideInfo | None, models: Sequence[Path]) -> None:
        self._subject, self._id, self._info, self._models = subject, outcome.id, info, models
        self._entry, self.patches = subject.cohort.entry(outcome.id), subject.patches(outcome)

    @cached_property
    def offered(self) -> dict[str, Callable[[], Layer]]:
        """By title, each with the way to make it."""
        subject, patches, layers = self._subject, self.patches, dict[str, Callable[[], Layer]]()
        out, header = subject.cohort.out, patches and patches.header
        measures = measures_of(out, self._id, header, patches.lost) if patches and header else None
        if self._info and (self._entry.mask or out.contours(self._id).exists()):
            layers["Tissue"] = self._tissue
        elif measures:
            layers["Tissue"] = partial(self._heat, measures.tissue_share, "no tissue", "all tissue", ranked=False)
        if patches and len(patches.placed.coords):
            layers["Patches"] = partial(self._squares, patches.placed.coords, "tiled", _TILED)
        if patches and len(patches.lost):
            layers["Lost patches"] = partial(self._squares, patches.lost, "unreadable", _LOST)
        if self._info and self._entry.annotations:
            layers["Annotations"] = self._annotations
        elif measures and measures.class_shares:
            layers["Annotations"] = partial(self._classes, measures.class_shares)
        if patches and header and subject.folder:
            layers |= {"Features": self._features, "Clusters": self._clusters}
            if measures:
                layers["Sharpness"] = partial(self._heat, measures.sharpness, "0", "1", ranked=False)
            for name, arrays in attention_of(
                subject.cohort, subject.folder, self._id, patches.placed.coords, self._models
            ).items():
                layers[f"Attention of {name}"] = partial(self._heat, ranking(arrays), "least", "most", ranked=True)
        return layers

    def _tissue(self) -> Layer:
        assert self._info
        region = read_mask(self._entry.mask or self._subject.cohort.out.contours(self._id), self._info)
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
        assert self.patches
        placed = self.patches.placed._replace(coords=coords)
        squares = {
            "corners": coords.ravel().tolist(),
            "side": placed.side,
            "colour": colour,
            "legend": [[words, colour]],
        }
        return map_layer(placed, np.tile(ImageColor.getrgb(colour), (len(coords), 1))) | squares

    def _heat(self, values: np.ndarray, low: str, high: str, *, ranked: bool) -> Layer:
        return self._map(pictures.heat_colours(values, None if ranked else (0, 1))) | {
            "ramp": [low, f"{high}, by rank" if ranked else high]
        }

    def _features(self) -> Layer:
        note = "Patches of one colour have similar features."
        return self._map(self._subject.space.colours(self._points)) | {"note": note}

    def _clusters(self) -> Layer:
        clusters = self._subject.space.clusters(self._points) - 1
        shares = np.bincount(clusters, minlength=CLUSTERS) / len(clusters)
        legend = [[f"{number + 1}: {share:.0%}", COLOURS[number]] for number, share in enumerate(shares)]
        return self._map(_RGB[clusters]) | {"legend": legend, "note": "A cluster is the same on every slide."}

    @cached_property
    def _points(self) -> np.ndarray:
        return self._subject.space.project(self._id)[0]

    def _map(self, colours: np.ndarray) -> Layer:
        assert self.patches
        return map_layer(self.patches.placed, colours)


def _rings(region: Region) -> list[list[int]]:
    rings = (ring for polygon in region.polygons() for ring in (polygon.exterior, *polygon.interiors))
    return [np.array(ring.coords)[:, :2].round().astype(int).ravel().tolist() for ring in rings]
