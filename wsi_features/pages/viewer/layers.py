"""What can be laid over one slide: outlines, and maps with a colour for each patch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageColor

from wsi_features.cohort.attention import Attention, attention_of
from wsi_features.cohort.feature_sets import FeatureSet
from wsi_features.cohort.maps.atlas import BoundMap
from wsi_features.cohort.maps.patch_map import Scores
from wsi_features.cohort.pictures import scales
from wsi_features.cohort.pictures.drawing import Placed
from wsi_features.cohort.pictures.feature_space import CLUSTERS, FeatureSpace
from wsi_features.cohort.reader import Cohort
from wsi_features.cohort.slide import CohortSlide
from wsi_features.errors import UnitError
from wsi_features.pages.rendering import COLOURS, map_layer, scale_for_page
from wsi_features.pages.viewer.predictions import Prediction
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.annotations import class_key, read_annotations
from wsi_features.slides.tissue.masks import read_mask
from wsi_features.slides.tissue.regions import Region

Layer = dict[str, Any]
_TISSUE, _TILED, _LOST = "#00803c", "#00be5a", "#e5484d"
_TISSUE_SHARE = scales.Scale("", (0, 1), ("no tissue", "", "all tissue"))
_SHARPNESS = scales.Scale("", (0, 1), ("0", "", "1"))
_RGB = np.array([ImageColor.getrgb(colour) for colour in COLOURS], np.uint8)


class Palette:
    """A Palette gives a class the same colour on every slide, and in every layer."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def legend(self, classes: Iterable[str]) -> list[tuple[str, str]]:
        numbers, keys = self._numbers, dict[str, str]()
        names = list(classes)
        for name in dict.fromkeys(names):
            # An earlier release's map may have two classes that differ only in case.
            keys[name] = f"\0{name}" if class_key(name) in keys.values() else class_key(name)
        return [(name, COLOURS[numbers.setdefault(keys[name], len(numbers)) % len(COLOURS)]) for name in names]

    def colours(self, classes: Iterable[str]) -> np.ndarray:
        return np.array([ImageColor.getrgb(colour) for _, colour in self.legend(classes)], np.uint8)


@dataclass(kw_only=True, eq=False)
class SlideLayers:
    """The viewer's layers for one slide are made when they are asked for.

    Without `info` the slide is missing. Outlines cannot be placed then, so each patch's shares stand for them.
    """

    cohort: Cohort
    slide: CohortSlide
    info: SlideInfo | None
    space: FeatureSpace | None
    models: Mapping[str, Path]
    predictions: list[Prediction]
    palette: Palette

    @cached_property
    def offered(self) -> dict[str, Callable[[], Layer]]:
        """Return the layers by title, each with the way to make it."""
        slide, measures, layers = self.slide, self.slide.measures, dict[str, Callable[[], Layer]]()
        if self.info and (slide.entry.mask or self._contours.exists()):
            layers["Tissue"] = self._tissue
        elif measures:
            layers["Tissue"] = partial(self._heat, _TISSUE_SHARE, measures.tissue_share)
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
            layers |= {f"Map {name}": partial(self._stored_map, name) for name in self._maps}
            if measures:
                layers["Sharpness"] = partial(self._heat, _SHARPNESS, measures.sharpness)
            layers |= {title: partial(self._heat, scale, values) for title, scale, values in self._of_models()}
        return layers

    def values_of(self, row: int) -> Iterator[tuple[str, str]]:
        """Yield all that is known of one patch, in words."""
        for name, arrays in self._attention.items():
            if "attention" in arrays and np.isfinite(share := arrays["attention"][row]):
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
        if measures := self.slide.measures:
            yield from ((f"Drawn as {name}", f"{own[row]:.0%}") for name, own in measures.class_shares.items())
            yield "Tissue", f"{measures.tissue_share[row]:.0%}"
            yield "Sharpness", f"{measures.sharpness[row]:.2f}"

    def is_outdated(self, prediction: Prediction) -> bool:
        """Whether the model has patches' values of this slide, but from features that it no longer has."""
        path = self.models[prediction.folder] / "attention" / self.slide.patch_set.label / f"{self.slide.id}.h5"
        is_current = {prediction.folder, f"{prediction.folder} (model)"} & self._attention.keys()
        return path.exists() and self.slide.placed is not None and not is_current

    @cached_property
    def _attention(self) -> dict[str, Attention]:
        return attention_of(self.cohort, self.slide, self.models)

    @cached_property
    def _maps(self) -> dict[str, BoundMap]:
        features = self.slide.patch_set
        return self.cohort.atlas.of(features) if isinstance(features, FeatureSet) else {}

    @property
    def _contours(self) -> Path:
        return self.slide.patch_set.out.contours(self.slide.id)

    def _of_models(self) -> Iterator[tuple[str, scales.Scale, np.ndarray]]:
        for name, arrays in self._attention.items():
            if "attention" in arrays:
                yield f"Attention of {name}", scales.ATTENTION, scales.doublings(arrays)
            of_folder = [item for item in self.predictions if item.folder == name.removesuffix(" (model)")]
            of_model = [item for item in self.predictions if name == f"{item.folder} ({item.model[1]})"]
            said = next(iter(of_folder or of_model), None)
            if said and "evidence" in arrays:
                shown = said.positive or said.call  # of two classes, red is always the positive one
                scale = scales.evidence(shown or "a higher value", is_class=bool(shown))
                column = said.classes.index(shown) if shown else 0
                yield f"Evidence of {name}", scale, arrays["evidence"][:, column]

    def _scores(self, name: str) -> Scores:
        assert self.slide.file
        return self.cohort.atlas.scores(self._maps[name], self.slide.id, self.slide.file)

    def _stored_map(self, name: str) -> Layer:
        scores = self._scores(name)
        shares = np.bincount(scores.labels, minlength=len(scores.classes)) / len(scores.labels)
        named = zip(self.palette.legend(scores.classes), shares, strict=True)
        legend = [(f"{own}: {share:.0%}", colour) for (own, colour), share in named]
        return self._map(self.palette.colours(scores.classes)[scores.labels]) | {"legend": legend}

    def _tissue(self) -> Layer:
        assert self.info
        region = read_mask(self.slide.entry.mask or self._contours, self.info)
        return {"outlines": [[_TISSUE, _rings(region)]], "legend": [["the tissue's outline", _TISSUE]]}

    def _annotations(self) -> Layer:
        assert self.info and self.slide.entry.annotations
        drawn = read_annotations(self.slide.entry.annotations, self.info, lambda _: None)
        legend = self.palette.legend(drawn.classes)
        return {
            "outlines": [[colour, _rings(drawn.region([name]))] for name, colour in legend],
            "legend": legend,
            "filled": True,
        }

    def _classes(self, shares: dict[str, np.ndarray]) -> Layer:
        table = np.column_stack(list(shares.values()))
        colours = np.column_stack([self.palette.colours(shares)[table.argmax(axis=1)], 255 * table.max(axis=1)])
        return self._map(colours) | {"legend": self.palette.legend(shares)}

    def _squares(self, coords: np.ndarray, words: str, colour: str) -> Layer:
        placed = self._placed._replace(coords=coords)
        squares = {
            "corners": coords.ravel().tolist(),
            "side": placed.side,
            "colour": colour,
            "legend": [[words, colour]],
        }
        return map_layer(placed, np.tile(ImageColor.getrgb(colour), (len(coords), 1))) | squares

    def _heat(self, scale: scales.Scale, values: np.ndarray) -> Layer:
        return self._map(scale.colours(values)) | scale_for_page(scale) | {"note": scale.title}

    def _features(self) -> Layer:
        note = "Patches of one colour have similar features."
        assert self.space
        return self._map(self.space.colours(self._points)) | {"note": note}

    def _clusters(self) -> Layer:
        assert self.space
        clusters = self.space.clusters(self._points) - 1
        note = "A cluster is the same on every slide. `map --clusters` stores clusters that you can name."
        shares = np.bincount(clusters, minlength=CLUSTERS) / len(clusters)
        legend = [[f"{number + 1}: {share:.0%}", COLOURS[number]] for number, share in enumerate(shares)]
        return self._map(_RGB[clusters]) | {"legend": legend, "note": note}

    @cached_property
    def _points(self) -> np.ndarray:
        assert self.space and self.slide.file
        return self.space.project(self.slide.file)[0]

    def _map(self, colours: np.ndarray) -> Layer:
        return map_layer(self._placed, colours)

    @property
    def _placed(self) -> Placed:
        assert self.slide.placed
        return self.slide.placed


def _rings(region: Region) -> list[list[int]]:
    rings = (ring for polygon in region.polygons() for ring in (polygon.exterior, *polygon.interiors))
    return [np.array(ring.coords)[:, :2].round().astype(int).ravel().tolist() for ring in rings]
