"""Units for inputs in which every item gets a file of its own: images and prompts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from wsi_features.encoders.preprocessing import Shape
from wsi_features.engine.events import Outcome, Receipt, Words
from wsi_features.engine.items import Target, UnitOfItems
from wsi_features.errors import RunError
from wsi_features.store.files import read_json, refresh, update_json
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.stamped import is_foreign, read_stamp, save_stamped

_GROUP_SIZE = 256
_ENDINGS = (".pt", ".pth")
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


def groups_of(collection: Collection, names: Sequence[str]) -> list[Group]:
    return [Group(collection, start, names[start : start + _GROUP_SIZE]) for start in range(0, len(names), _GROUP_SIZE)]


def record_index(folder: EncoderFolder, collection: Collection, names: Iterable[str]) -> None:
    """This list's items in its order, finished or not, and then what earlier lists have left in the folder."""
    stored = read_json(folder.index_path) or {}
    if not isinstance(stored, dict) or not all(
        file is None or str(file).endswith(_ENDINGS) for file in stored.values()
    ):
        raise RunError(f"{folder.index_path} is not an index that we wrote.", "Move it away, or choose another --out.")
    index = {name: collection.file(name) for name in names}
    for name, file in stored.items():
        if name not in index and file and (folder.root / file).exists():
            index[name] = file
    update_json(folder.index_path, index, folder.work)


class Group(UnitOfItems):
    """Done is judged item by item, so a changed list costs only its new items."""

    def __init__(self, collection: Collection, start: int, names: Sequence[str]) -> None:
        self.id = f"{collection.words.item} {start + 1} to {start + len(names)}"
        self.weight = len(names)
        self.collection, self.names = collection, names

    def path(self, target: Target, name: str) -> Path | None:
        return target.folder.root / file if (file := self.collection.file(name)) else None

    def has(self, target: Target, name: str) -> bool:
        stamp = read_stamp(path) if (path := self.path(target, name)) else None
        if stamp is None or stamp["recipe"] != target.recipe.digest or target.redo not in (None, stamp["redo"]):
            return False
        return self.collection.is_unchanged(name, stamp["origin"])

    def finished(self, target: Target) -> Outcome | None:
        if all(self.has(target, name) for name in self.names):
            return Receipt(self.id, target.name, "done", len(self.names), skipped=True)
        return None

    def mend(self, target: Target) -> None:
        refresh(*sorted({path.parent for name in self.names if (path := self.path(target, name))}))

    def open(self) -> _Members:
        return _Members(self)


class _Members:
    unrelated = True

    def __init__(self, group: Group) -> None:
        self.group = group
        self.count, self.shape = len(group.names), group.collection.shape
        self.origins: dict[int, Origin] = {}
        self.writers = ThreadPoolExecutor(_WRITERS, "writer")

    def sink(self, target: Target) -> _Files:
        return _Files(self, target)

    def start_at(self, position: int) -> None:
        pass

    def load(self, position: int) -> Any:
        item, self.origins[position] = self.group.collection.load(self.group.names[position])
        return item

    def name(self, position: int) -> str:
        return self.group.collection.label(self.group.names[position])

    def close(self) -> None:
        self.writers.shutdown()


class _Files:
    """Each row is published as it comes, so there is nothing to seal."""

    def __init__(self, members: _Members, target: Target) -> None:
        self._members, self._group, self._target = members, members.group, target
        self.needed: Sequence[int] = [
            position for position, name in enumerate(self._group.names) if not self._group.has(target, name)
        ]
        self._written = 0
        self._losses: dict[int, str] = {}

    def append(self, stop: int, positions: np.ndarray, rows: np.ndarray, losses: Mapping[int, str]) -> None:
        self._target.folder.confirm(self._target.recipe)
        self._losses |= {position: reason for position, reason in losses.items() if position in self.needed}
        self._written += sum(self._members.writers.map(self._write, positions.tolist(), rows))

    def seal(self) -> None:
        pass

    def finish(self) -> Outcome:
        group = self._group
        losses = tuple((self._members.name(position), reason) for position, reason in sorted(self._losses.items()))
        kept = len(group.names) - len(losses)
        return Receipt(group.id, self._target.name, "done", kept, len(losses), embedded=self._written, losses=losses)

    def _write(self, position: int, row: np.ndarray) -> bool:
        import torch

        group, target, name = self._group, self._target, self._group.names[position]
        path = group.path(target, name)
        assert path
        if path.is_dir() or (not target.redo and is_foreign(path)):
            self._losses[position] = f"{path} is there already, and we did not write it. Move it, or add --overwrite."
            return False
        stamp = {"recipe": target.recipe.digest, "origin": self._members.origins[position], "redo": target.redo}
        content = group.collection.content(name, torch.from_numpy(row).clone())
        save_stamped(path, content, stamp, target.folder.unfinished(group.id))
        return True
