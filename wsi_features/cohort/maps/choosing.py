"""--inside and --outside for stored features: a set that shows only some of each slide's rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from wsi_features.cohort.feature_file import FeatureFile
from wsi_features.cohort.feature_sets import FeatureSet
from wsi_features.cohort.maps.atlas import Atlas
from wsi_features.cohort.slide import CohortSlide
from wsi_features.encoders.slide.rows import chosen_blocks
from wsi_features.engine.events import Outcome
from wsi_features.engine.units import Empty
from wsi_features.errors import RunError
from wsi_features.slides.tissue.annotations import class_key
from wsi_features.store.identity import digest
from wsi_features.store.index import Index

MOSTLY = 0.5  # a patch lies in a drawn class if at least this share of it does


@dataclass(frozen=True, kw_only=True, eq=False)
class ChosenRows(FeatureFile):
    all_rows: FeatureFile
    packed: np.ndarray  # a bit for each of its rows

    @classmethod
    def of(cls, file: FeatureFile, is_chosen: np.ndarray) -> "ChosenRows":
        packed, same = np.packbits(is_chosen), {item.name: getattr(file, item.name) for item in fields(FeatureFile)}
        identity = [*file.identity, digest(packed.tobytes().hex())]
        own: dict[str, Any] = {"count": int(is_chosen.sum()), "offset": None, "identity": identity}
        return cls(**same | own, all_rows=file, packed=packed)

    @property
    def source(self) -> FeatureFile:
        return self.all_rows

    @property
    def rows_of_source(self) -> np.ndarray:
        return np.flatnonzero(np.unpackbits(self.packed))

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        coords, lost = self.all_rows.places()
        return coords[self.rows_of_source], lost

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.all_rows.take(self.rows_of_source[rows])

    @contextmanager
    def _array(self) -> Iterator[Any]:
        yield self

    def _blocks(self, block_bytes: int) -> Iterator[np.ndarray]:
        return chosen_blocks(self.all_rows.blocks(block_bytes), np.unpackbits(self.packed).astype(bool))

    def _checked(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        return blocks  # all the rows are checked as they are read


class ChosenFeatures(FeatureSet):
    """The patches that lie in any class of `inside`, and in none of `outside`."""

    def __init__(self, whole: FeatureSet, atlas: Atlas, inside: Sequence[str], outside: Sequence[str]) -> None:
        self._whole, self._atlas = whole, atlas
        self.name, self.grid, self.out, self.folder = whole.name, whole.grid, whole.out, whole.folder
        self.recipe, self.is_ours, self.all_ids = whole.recipe, whole.is_ours, whole.all_ids
        self.choose(whole.slide_ids, whole.entry)
        self.choice = {key: sorted(names) for key, names in (("inside", inside), ("outside", outside)) if names}
        self._inside, self._outside = inside, outside
        self._in_maps = {text: atlas.find(whole, text) for text in (*inside, *outside)}
        self._files: dict[str, ChosenRows] = {}
        self._require_drawn([text for text, found in self._in_maps.items() if found is None])

    @property
    def whole(self) -> FeatureSet:
        return self._whole

    @property
    def identity(self) -> dict[str, Any]:
        return self._whole.identity

    @property
    def index(self) -> Index | None:
        return self._whole.index

    def stored_ids(self) -> list[str]:
        return self._whole.stored_ids()

    def outcome(self, item: str) -> Outcome:
        return self._whole.outcome(item)

    def file(self, slide_id: str) -> FeatureFile:
        file, known = self._whole.file(slide_id), self._files.get(slide_id)
        if known is None or (known.source.identity, known.modified) != (file.identity, file.modified):
            slide = CohortSlide(self._whole, slide_id, file)
            is_inside = self._in_any(self._inside, slide, file) if self._inside else np.ones(file.count, bool)
            known = self._files[slide_id] = ChosenRows.of(file, is_inside & ~self._in_any(self._outside, slide, file))
        if not known.count:
            where = " and ".join(f"{key} {' or '.join(names)}" for key, names in self.choice.items())
            raise Empty(f"It has no patch {where}.")
        return known

    def _in_any(self, names: Sequence[str], slide: CohortSlide, file: FeatureFile) -> np.ndarray:
        shares = np.zeros(file.count)
        for name in names:
            if found := self._in_maps[name]:
                shares += self._atlas.scores(found[0], slide.id, file).labels == found[1]
            elif slide.measures:
                drawn = slide.measures.class_shares
                shares += sum(values for own, values in drawn.items() if class_key(own) == class_key(name))
        return shares >= MOSTLY

    def _require_drawn(self, names: list[str]) -> None:
        """Refuse a class that no slide has. It looks only as far as the first slide that has each."""
        wanted, seen = {class_key(name): name for name in names}, dict[str, str]()
        for slide_id in self.all_ids:
            if wanted.keys() <= seen.keys():
                return
            bag = CohortSlide(self._whole, slide_id).bag
            seen |= {class_key(name): name for name in (bag.measures.class_shares if bag and bag.measures else ())}
        if missing := [name for key, name in wanted.items() if key not in seen]:
            maps = self._atlas.of(self._whole).values()
            known = [*seen.values(), *(f"{item.map.name}:{name}" for item in maps for name in item.map.classes)]
            raise RunError(
                f"No slide of {self.out.root} has the drawn class {missing[0]!r}, and no map has it.",
                f"There are: {', '.join(known)}." if known else "Give extract the --annotations, or make a map.",
            )
