"""Each class's colour. It follows from the cohort and the map alone, and stays when a map's class is renamed."""

import threading
import zlib
from collections.abc import Iterable

from wsi_features.features.feature_sets import PatchSet
from wsi_features.features.maps.patch_map import PatchMap
from wsi_features.features.slide import CohortSlide
from wsi_features.slides.tissue.annotations import class_key

_FIRST_OF_A_MAP = 10  # so that a cluster is not taken for a drawn class


class Palette:
    """The colours of classes. Drawn classes take them in the order in which the cohort's list meets them."""

    def __init__(self, patch_set: PatchSet, colours: list[str]) -> None:
        self._colours = colours
        self._unread = (CohortSlide(patch_set, slide_id) for slide_id in patch_set.all_ids)
        self._drawn: dict[str, int] = {}
        self._reading = threading.Lock()

    def of_drawn(self, names: Iterable[str]) -> list[str]:
        colours = []
        for name in names:
            number = self._number(name)
            if number is None:  # no bag records it
                number = zlib.crc32(class_key(name).encode(errors="replace"))
            colours.append(self._colour(number))
        return colours

    def of_rows(self, count: int) -> list[str]:
        """Colour clusters or prompts by their place."""
        return [self._colour(_FIRST_OF_A_MAP + row) for row in range(count)]

    def of_map(self, patch_map: PatchMap) -> list[str]:
        """Colour a map's classes. One that was learned has the colour of its drawing."""
        names = patch_map.about["classes"]
        by_row = self.of_rows(len(names))
        if patch_map.is_learned:
            for row, name in enumerate(patch_map.first_names):
                number = self._number(name)
                by_row[row] = self._colour(-1 - row if number is None else number)
        return [by_row[names.index(name)] for name in patch_map.classes]

    def _colour(self, number: int) -> str:
        return self._colours[number % len(self._colours)]

    def _number(self, name: str) -> int | None:
        """Read the drawn slides' bags only as far as the first that has this class."""
        key = class_key(name)
        with self._reading:
            while key not in self._drawn:
                slide = next(self._unread, None)
                if slide is None:
                    return None
                if slide.entry.annotations and slide.bag and slide.bag.measures:
                    for drawn_key in sorted(class_key(drawn) for drawn in slide.bag.measures.class_shares):
                        self._drawn.setdefault(drawn_key, len(self._drawn))
            return self._drawn[key]
