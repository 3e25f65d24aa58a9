"""--inside and --outside for stored features: a set that shows only some of each slide's rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.encoders.slide.rows import chosen_blocks
from wsi_features.engine.events import Outcome
from wsi_features.engine.reasons import some_of
from wsi_features.engine.units import Empty
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.maps.map_set import MapSet
from wsi_features.features.maps.names import twins_of
from wsi_features.features.slide import CohortSlide
from wsi_features.slides.tissue.annotations import class_key
from wsi_features.store.folder import VectorFolder
from wsi_features.store.identity import digest
from wsi_features.store.index import Index

MOSTLY = 0.5  # a patch lies in a drawn class if at least this share of it does


@dataclass(frozen=True, kw_only=True, eq=False)
class ChosenRows(FeatureFile):
    """Some of a file's rows, which are read as if they were a file."""

    all_rows: FeatureFile
    packed: np.ndarray  # a bit for each of its rows

    @classmethod
    def of(cls, file: FeatureFile, is_chosen: np.ndarray) -> "ChosenRows":
        packed = np.packbits(is_chosen)
        values = {field.name: getattr(file, field.name) for field in fields(FeatureFile)}
        values["count"] = int(is_chosen.sum())
        values["offset"] = None
        values["identity"] = [*file.identity, digest(packed.tobytes().hex())]
        return cls(**values, all_rows=file, packed=packed)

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

    def __init__(self, whole: FeatureSet, map_set: MapSet, inside: Sequence[str], outside: Sequence[str]) -> None:
        self._whole = whole
        self._map_set = map_set
        self.name = whole.name
        self.grid = whole.grid
        self.out = whole.out
        self.folder = whole.folder
        self.recipe = whole.recipe
        self.is_ours = whole.is_ours
        self.all_ids = whole.all_ids
        self.choose(whole.slide_ids, whole.entry)
        self.choice = {key: sorted(names) for key, names in (("inside", inside), ("outside", outside)) if names}
        self._inside = inside
        self._outside = outside
        # Each class's map and its number there, or None for a drawn class.
        self._in_maps = {text: map_set.find(whole, text) for text in (*inside, *outside)}
        self._files: dict[str, ChosenRows] = {}
        self._require_drawn([text for text, map_class in self._in_maps.items() if map_class is None])

    @property
    def whole(self) -> FeatureSet:
        return self._whole

    @property
    def identity(self) -> dict[str, Any]:
        return self._whole.identity

    @property
    def index(self) -> Index | None:
        return self._whole.index

    @property
    def meaning(self) -> dict[str, list[str]]:
        return {key: sorted({self._meaning_of(name) for name in names}) for key, names in self.choice.items()}

    def vectors(self, name: str) -> VectorFolder:
        folder = super().vectors(name)
        if any(self._has_twin(text) for text in self._in_maps):  # the folder's name has no case
            return self.folder.vectors(f"{folder.root.name}-{digest(self.meaning)[:6]}")
        return folder

    def stored_ids(self) -> list[str]:
        return self._whole.stored_ids()

    def outcome(self, item: str) -> Outcome:
        return self._whole.outcome(item)

    def file(self, slide_id: str) -> FeatureFile:
        file = self._whole.file(slide_id)
        known = self._files.get(slide_id)
        if known is None or (known.source.identity, known.modified) != (file.identity, file.modified):
            slide = CohortSlide(self._whole, slide_id, file)
            is_inside = self._in_any(self._inside, slide, file) if self._inside else np.ones(file.count, bool)
            is_outside = self._in_any(self._outside, slide, file)
            known = ChosenRows.of(file, is_inside & ~is_outside)
            self._files[slide_id] = known
        if not known.count:
            where = " and ".join(f"{key} {' or '.join(names)}" for key, names in self.choice.items())
            raise Empty(f"It has no patch {where}.")
        return known

    def _in_any(self, names: Sequence[str], slide: CohortSlide, file: FeatureFile) -> np.ndarray:
        """Say for each row whether its patch lies in any of these classes."""
        map_classes = set()
        drawn = set()
        for name in names:
            map_class = self._in_maps[name]
            if map_class:
                map_classes.add(map_class)
            else:
                drawn.add(class_key(name))
        shares = np.zeros(file.count)
        for bound, number in map_classes:
            labels = self._map_set.scores(bound, slide.id, file).labels
            shares[labels == number] += 1
        if drawn:
            shares += sum(values for name, values in slide.drawn_shares().items() if class_key(name) in drawn)
        return shares >= MOSTLY

    def _meaning_of(self, text: str) -> str:
        """Spell a class in one way, however it was typed."""
        map_class = self._in_maps[text]
        if map_class is None:
            return class_key(text)
        bound, number = map_class
        return f"{bound.map.name}:{bound.map.classes[number]}"

    def _has_twin(self, text: str) -> bool:
        """Whether it names a map or a class from which another differs only in case."""
        map_class = self._in_maps[text]
        if map_class is None:
            return False
        bound, number = map_class
        classes = bound.map.classes
        return bool(twins_of(bound.map.name, self._map_set.of(self._whole)) or twins_of(classes[number], classes))

    def _require_drawn(self, names: list[str]) -> None:
        """Refuse a class that no slide has. It looks only as far as the first slide that has each."""
        wanted = {class_key(name): name for name in names}
        seen: dict[str, str] = {}
        unread = []
        for slide_id in self.all_ids:
            if wanted.keys() <= seen.keys():
                return
            slide = CohortSlide(self._whole, slide_id)
            bag = slide.bag
            if slide.entry.annotations and bag is None:
                unread.append(slide_id)
            if bag and bag.measures:
                seen |= {class_key(name): name for name in bag.measures.class_shares}
        missing = [name for key, name in wanted.items() if key not in seen]
        if not missing:
            return
        if unread:
            raise RunError(
                f"No bag has the class {missing[0]!r}, but those of {some_of(unread)} are missing or damaged.",
                "Run extract again, which restores them.",
            )
        known = list(seen.values())
        for bound in self._map_set.of(self._whole).values():
            known += [f"{bound.map.name}:{name}" for name in bound.map.classes]
        raise RunError(
            f"No slide of {self.out.root} has the drawn class {missing[0]!r}, and no map has it.",
            f"There are: {', '.join(known)}." if known else "Give extract the --annotations, or make a map.",
        )
