"""What can be laid over one slide: outlines, and maps with a colour for each patch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageColor

from wsi_features.base.errors import UnitError
from wsi_features.evaluation.slide_answers import ShownPrediction, prediction_behind
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.maps.areas import areas_of
from wsi_features.features.maps.colours import Palette
from wsi_features.features.maps.map_set import BoundMap
from wsi_features.features.maps.patch_map import Scores
from wsi_features.features.pictures import scales
from wsi_features.features.pictures.drawing import Placed
from wsi_features.features.pictures.feature_space import CLUSTERS, FeatureSpace
from wsi_features.features.slide import CohortSlide
from wsi_features.pages.rendering import map_layer, scale_for_page
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.annotations import read_annotations
from wsi_features.slides.tissue.masks import read_mask
from wsi_features.slides.tissue.regions import Region
from wsi_features.vectors.attention import Attention, attention_of

LayerJson = dict[str, Any]  # a layer as the page's script gets it
_TISSUE = "#00803c"
_TILED = "#00be5a"
_LOST = "#e5484d"
_TISSUE_SHARE = scales.ColourScale("", (0, 1), ("no tissue", "", "all tissue"))
_SHARPNESS = scales.ColourScale("", (0, 1), ("0", "", "1"))


@dataclass(kw_only=True, eq=False)
class SlideLayers:
    """The layers of one slide, each made when it is asked for.

    Without `info` the slide is missing. Outlines cannot be placed then, so each patch's shares stand for them.
    """

    cohort: Cohort
    slide: CohortSlide
    info: SlideInfo | None
    space: FeatureSpace | None
    models: Mapping[str, Path]
    predictions: list[ShownPrediction]
    palette: Palette

    @cached_property
    def offered(self) -> dict[str, Callable[[], LayerJson]]:
        """Return the layers by title, each with the way to make it."""
        slide = self.slide
        measures = slide.measures
        layers: dict[str, Callable[[], LayerJson]] = {}
        if self.info and (self._mask or self._contours.exists()):
            layers["Tissue"] = self._tissue
        elif measures:
            layers["Share of tissue"] = partial(self._heat, _TISSUE_SHARE, measures.tissue_share)
        coords, lost = slide.places
        if slide.placed and len(coords):
            layers["Patches"] = partial(self._squares, coords, "tiled", _TILED)
        if len(lost):
            layers["Lost patches"] = partial(self._squares, lost, "unreadable", _LOST)
        if self.info and slide.entry.annotations:
            layers["Annotations"] = self._annotations
        elif measures and measures.class_shares:
            layers["Annotations"] = partial(self._classes, measures.class_shares)
        if slide.placed and slide.file:
            layers["Features"] = self._features
            if not any(bound.map.about["method"] == "clusters" for bound in self._maps.values()):
                layers["Clusters"] = self._clusters
            for name in self._maps:
                layers[f"Map {name}"] = partial(self._stored_map, name)
            if measures:
                layers["Sharpness"] = partial(self._heat, _SHARPNESS, measures.sharpness)
            for title, scale, values in self._of_models():
                layers[title] = partial(self._heat, scale, values)
        return layers

    def values_of(self, row: int) -> Iterator[tuple[str, str]]:
        """Yield all that is known of one patch, in words."""
        for name, arrays in self.attention.items():
            if "attention" in arrays and np.isfinite(arrays["attention"][row]):
                share = arrays["attention"][row]
                times = 2 ** scales.doublings(arrays)[row]
                yield f"Attention of {name}", f"{share:.2%}, or {times:.2g} times an even share"
        for title, scale, values in self._of_models():
            if scale is not scales.ATTENTION and np.isfinite(values[row]):
                yield title, f"{values[row]:+.2f} ({scale.title.partition(' ')[2]})"
        for name in self._maps:
            with suppress(UnitError):  # its layer says why
                scores = self._scores(name)
                label = scores.labels[row]
                yield f"Map {name}", f"{scores.classes[label]} ({scores.probabilities[row, label]:.2f})"
        measures = self.slide.measures
        if measures:
            for name, shares in measures.class_shares.items():
                yield f"Drawn as {name}", f"{shares[row]:.0%}"
            yield "Tissue", f"{measures.tissue_share[row]:.0%}"
            yield "Sharpness", f"{measures.sharpness[row]:.2f}"

    @cached_property
    def attention(self) -> dict[str, Attention]:
        return attention_of(self.cohort, self.slide, self.models)

    @cached_property
    def _maps(self) -> dict[str, BoundMap]:
        features = self.slide.patch_set
        return self.cohort.map_set.of(features) if isinstance(features, FeatureSet) else {}

    @property
    def _contours(self) -> Path:
        return self.slide.patch_set.out.contours(self.slide.id)

    def _of_models(self) -> Iterator[tuple[str, scales.ColourScale, np.ndarray]]:
        """Yield the title, the colour scale and the values of each layer of attention or evidence."""
        for name, arrays in self.attention.items():
            if "attention" in arrays:
                yield f"Attention of {name}", scales.ATTENTION, scales.doublings(arrays)
            prediction = prediction_behind(name, self.predictions)
            if prediction and "evidence" in arrays:
                yield from _evidence(f"Evidence of {name}", prediction, arrays["evidence"])

    def _scores(self, name: str) -> Scores:
        assert self.slide.file
        return self.cohort.map_set.scores(self._maps[name], self.slide.id, self.slide.file)

    def _stored_map(self, name: str) -> LayerJson:
        bound = self._maps[name]
        scores = self._scores(name)
        layer = self._measured(scores, self.palette.of_map(bound.map))
        return layer | {"naming": {"command": bound.command, "classes": scores.classes}}

    def _measured(self, scores: Scores, colours: list[str]) -> LayerJson:
        """Draw each patch's class, with the areas that areas.csv has."""
        layer = self._map(_rgb(colours)[scores.labels])
        try:
            areas = areas_of(self.slide, scores).in_words()
            words = [f"{name}: {area}" for name, area in zip(scores.classes, areas, strict=True)]
        except UnitError as error:
            words = scores.classes
            layer["note"] = f"The areas cannot be measured. {error.cause}"
        return layer | {"legend": list(zip(words, colours, strict=True))}

    def _drawn_legend(self, names: list[str]) -> list[tuple[str, str]]:
        return list(zip(names, self.palette.of_drawn(names), strict=True))

    @property
    def _mask(self) -> Path | None:
        # An array's file outlines all of its cores, and not this one's tissue.
        return None if self.slide.entry.core else self.slide.entry.mask

    def _tissue(self) -> LayerJson:
        assert self.info
        region = read_mask(self._mask or self._contours, self.info)
        return {"outlines": [[_TISSUE, _rings(region)]], "legend": [["the tissue's outline", _TISSUE]]}

    def _annotations(self) -> LayerJson:
        assert self.info
        assert self.slide.entry.annotations
        drawn = read_annotations(self.slide.entry.annotations, self.info, lambda _: None, self.slide.entry.core)
        legend = self._drawn_legend(list(drawn.classes))
        return {
            "outlines": [[colour, _rings(drawn.region([name]))] for name, colour in legend],
            "legend": legend,
            "filled": True,
        }

    def _classes(self, shares: dict[str, np.ndarray]) -> LayerJson:
        table = np.column_stack(list(shares.values()))
        class_colours = _rgb(self.palette.of_drawn(shares))
        opacity = 255 * table.max(axis=1)
        colours = np.column_stack([class_colours[table.argmax(axis=1)], opacity])
        return self._map(colours) | {"legend": self._drawn_legend(list(shares))}

    def _squares(self, coords: np.ndarray, words: str, colour: str) -> LayerJson:
        placed = self._placed._replace(coords=coords)
        squares = {
            "corners": coords.ravel().tolist(),
            "side": placed.side,
            "colour": colour,
            "legend": [[words, colour]],
        }
        return map_layer(placed, np.tile(ImageColor.getrgb(colour), (len(coords), 1))) | squares

    def _heat(self, scale: scales.ColourScale, values: np.ndarray) -> LayerJson:
        return self._map(scale.colours(values)) | scale_for_page(scale) | {"note": scale.title}

    def _features(self) -> LayerJson:
        note = "Patches of one colour have similar features."
        assert self.space
        return self._map(self.space.colours(self._points)) | {"note": note}

    def _clusters(self) -> LayerJson:
        assert self.space
        clusters = self.space.clusters(self._points) - 1
        note = "A cluster is the same on every slide. `map --clusters` stores clusters that you can name."
        names = [str(number + 1) for number in range(CLUSTERS)]
        scores = Scores(names, np.eye(CLUSTERS)[clusters], clusters)
        return {"note": note} | self._measured(scores, self.palette.of_rows(CLUSTERS))

    @cached_property
    def _points(self) -> np.ndarray:
        assert self.space
        assert self.slide.file
        return self.space.project(self.slide.file)[0]

    def _map(self, colours: np.ndarray) -> LayerJson:
        return map_layer(self._placed, colours)

    @property
    def _placed(self) -> Placed:
        assert self.slide.placed
        return self.slide.placed


def _evidence(
    title: str, prediction: ShownPrediction, values: np.ndarray
) -> Iterator[tuple[str, scales.ColourScale, np.ndarray]]:
    """Yield layers in which red means the same on every slide, whatever the model called it."""
    columns = prediction.evidence_columns
    for name, column in columns.items():
        scale = scales.evidence(name or "a higher value", is_class=name is not None)
        yield (f"{title} for {name}" if len(columns) > 1 else title), scale, values[:, column]


def _rgb(colours: list[str]) -> np.ndarray:
    return np.array([ImageColor.getrgb(colour) for colour in colours], np.uint8)


def _rings(region: Region) -> list[list[int]]:
    """Return each outline and hole as a flat list of x and y."""
    rings = []
    for polygon in region.polygons():
        for ring in (polygon.exterior, *polygon.interiors):
            points = np.array(ring.coords)[:, :2].round().astype(int)
            rings.append(points.ravel().tolist())
    return rings
