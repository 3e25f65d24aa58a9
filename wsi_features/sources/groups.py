"""Units for inputs in which every item gets a file of its own: images and prompts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from wsi_features.encoders.preprocessing import Shape
from wsi_features.engine.events import Outcome, Receipt, Words
from wsi_features.engine.units import Target
from wsi_features.errors import ItemError
from wsi_features.store.files import read_json, update_json
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.stamped import read_stamp, save_stamped

_GROUP_SIZE = 256
_WRITERS = 8  # their waits for the disk overlap

Origin = dict[str, str]


class Collection(Protocol):
    """Items, each known by a name."""

    words: Words
    shape: Shape

    def file(self, name: str) -> str | None:
        """Where in an encoder's folder its result goes; None if it can have none, for a reason that `load` gives."""

    def load(self, name: str) -> tuple[Any, Origin]:
        """The item, and what tells later whether it has changed. Raises ItemError."""

    def is_unchanged(self, name: str, origin: Origin) -> bool: ...

    def label(self, name: str) -> str:
        """The name, as a message shows it."""

    def content(self, name: str, row: Any) -> object:
        """What the file holds, given the item's tensor."""


def groups_of(collection: Collection, names: Sequence[str], redo: str | None) -> list[Group]:
    return [
        Group(collection, start, names[start : start + _GROUP_SIZE], redo)
        for start in range(0, len(names), _GROUP_SIZE)
    ]


def record_index(folder: EncoderFolder, collection: Collection, names: Iterable[str]) -> None:
    """This list's items in its order, finished or not, and then what earlier lists have left in the folder."""
    index = {name: collection.file(name) for name in names}
    for name, file in (read_json(folder.index_path) or {}).items():
        if name not in index and file and (folder.root / file).exists():
            index[name] = file
    update_json(folder.index_path, index, folder.work)


class Group:
    """Done is judged item by item, so a changed list costs only its new items."""

    def __init__(self, collection: Collection, start: int, names: Sequence[str], redo: str | None) -> None:
        self.id = f"{collection.words.item} {start + 1} to {start + len(names)}"
        self.weight = len(names)
        self.collection, self.names, self.redo = collection, names, redo

    def has(self, target: Target, name: str) -> bool:
        file = self.collection.file(name)
        stamp = read_stamp(target.folder.root / file) if file else None
        if stamp is None or stamp["recipe"] != target.recipe.digest or self.redo not in (None, stamp["redo"]):
            return False
        return self.collection.is_unchanged(name, stamp["origin"])

    def settled(self, target: Target) -> Outcome | None:
        if all(self.has(target, name) for name in self.names):
            return Receipt(self.id, target.name, "done", len(self.names), skipped=True)
        return None

    def vet(self) -> None:
        pass

    def use_copy(self, copy: Callable[[list[Path]], Path]) -> None:
        pass

    def open(self) -> _Members:
        return _Members(self)


class _Members:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.count, self.shape = len(group.names), group.collection.shape
        self.origins: dict[int, Origin] = {}
        self.reasons: dict[int, str] = {}
        self.writers = ThreadPoolExecutor(_WRITERS, "writer")

    def sink(self, target: Target) -> _Files:
        return _Files(self, target)

    def start_at(self, position: int) -> None:
        pass

    def load(self, position: int) -> Any:
        try:
            item, self.origins[position] = self.group.collection.load(self.group.names[position])
        except ItemError as error:
            self.reasons[position] = error.cause
            raise
        return item

    def close(self) -> None:
        self.writers.shutdown()


class _Files:
    """Each row is published as it comes, so there is nothing to seal."""

    def __init__(self, members: _Members, target: Target) -> None:
        self._members, self._group, self._target = members, members.group, target
        self.needed: Sequence[int] = [
            position for position, name in enumerate(self._group.names) if not self._group.has(target, name)
        ]
        self._written: set[int] = set()

    def append(self, stop: int, positions: np.ndarray, rows: np.ndarray) -> None:
        self._target.folder.confirm(self._target.recipe)
        self._written.update(self._members.writers.map(self._write, positions.tolist(), rows))

    def seal(self) -> None:
        pass

    def finish(self) -> Outcome:
        group, losses = self._group, []
        for position in sorted(set(self.needed) - self._written):
            losses.append((group.collection.label(group.names[position]), self._members.reasons[position]))
        return Receipt(
            group.id,
            self._target.name,
            "done",
            len(group.names) - len(losses),
            len(losses),
            embedded=len(self._written),
            losses=tuple(losses),
        )

    def _write(self, position: int, row: np.ndarray) -> int:
        import torch

        group, folder, name = self._group, self._target.folder, self._group.names[position]
        stamp = {"recipe": self._target.recipe.digest, "origin": self._members.origins[position], "redo": group.redo}
        content = group.collection.content(name, torch.from_numpy(row).clone())
        save_stamped(folder.root / str(group.collection.file(name)), content, stamp, folder.unfinished(group.id))
        return position
