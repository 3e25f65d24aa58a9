"""Units for inputs in which every item gets a file of its own: images and prompts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.base.pixels import Shape
from wsi_features.engine.batches.items import EncoderOutput, Items, UnitOfItems
from wsi_features.engine.events import Outcome, Receipt, Words
from wsi_features.store.files import read_json, refresh, update_json, write_json
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.gone import remove
from wsi_features.store.identity import digest
from wsi_features.store.recipe import Recipe
from wsi_features.store.stamped_pt import is_foreign, read_stamp, save_stamped

_GROUP_SIZE = 256
_ENDINGS = (".pt", ".pth")
_WRITERS = 8  # their waits for the disk overlap

Origin = dict[str, str]


class ItemCollection(Protocol):
    """Items, each known by a name."""

    words: Words
    shape: Shape

    def file(self, name: str) -> str | None:
        """Say where in an encoder's folder an item's result goes.

        Return None if it can have none; `load` then says why.
        """

    def load(self, name: str) -> tuple[Any, Origin]:
        """Load the item, with what tells later whether it has changed. Raises ItemError."""

    def is_unchanged(self, name: str, origin: Origin) -> bool: ...

    def label(self, name: str) -> str:
        """Return the name, as a message shows it."""

    def content(self, name: str, row: Any) -> object:
        """Return what the file holds, given the item's tensor."""


def groups_of(collection: ItemCollection, names: Sequence[str]) -> list[ItemGroup]:
    return [
        ItemGroup(collection, start, names[start : start + _GROUP_SIZE]) for start in range(0, len(names), _GROUP_SIZE)
    ]


def group_ids(item: str, count: int) -> list[str]:
    """Name, for each of a list's items, the unit that it is claimed in."""
    ids: list[str] = []
    for start in range(0, count, _GROUP_SIZE):
        size = min(_GROUP_SIZE, count - start)
        ids += [_group_id(item, start, size)] * size
    return ids


def _group_id(item: str, start: int, count: int) -> str:
    return f"{item} {start + 1} to {start + count}"


def item_key(name: str) -> str:
    """Make the name of a file about an item, whose own name may be any text."""
    return digest(name)[:20]


def current_stamp(
    folder: EncoderFolder, recipe: Recipe, name: str, file: str | None, is_unchanged: Callable[[str, Origin], bool]
) -> dict[str, Any] | None:
    """Return the stamp of an item's file, if the item is done. Every command asks this one function."""
    stamp = read_stamp(folder.root / file) if file else None
    if stamp is None or stamp["recipe"] != recipe.digest or folder.fault(item_key(name)).exists():
        return None
    return stamp if is_unchanged(name, stamp["origin"]) else None


def recorded_losses(folder: EncoderFolder) -> dict[str, str]:
    """Say by item why a run left it out."""
    losses: dict[str, str] = {}
    for path in sorted(folder.root.glob("outcomes/*.losses")):
        record = read_json(path)
        if isinstance(record, dict):
            losses.update(record)
    return losses


def record_index(folder: EncoderFolder, collection: ItemCollection, names: Iterable[str]) -> None:
    """Record this list's items in its order, finished or not, and then what earlier lists have left in the folder."""
    stored = read_json(folder.index_path) or {}
    if not _is_index(stored):
        raise RunError(f"{folder.index_path} is not an index that we wrote.", "Move it away, or choose another --out.")
    index = {name: collection.file(name) for name in names}
    for name, file in stored.items():
        if name not in index and file and (folder.root / file).exists():
            index[name] = file
    update_json(folder.index_path, index, folder.work)


def _is_index(stored: object) -> bool:
    if not isinstance(stored, dict):
        return False
    return all(file is None or str(file).endswith(_ENDINGS) for file in stored.values())


class ItemGroup(UnitOfItems):
    """A unit of several items. Done is judged item by item, so a changed list costs only its new items."""

    def __init__(self, collection: ItemCollection, start: int, names: Sequence[str]) -> None:
        self.id = _group_id(collection.words.item, start, len(names))
        self.weight = len(names)
        self.collection = collection
        self.names = names

    def path(self, output: EncoderOutput, name: str) -> Path | None:
        file = self.collection.file(name)
        return output.folder.root / file if file else None

    def has(self, output: EncoderOutput, name: str) -> bool:
        stamp = current_stamp(
            output.folder, output.recipe, name, self.collection.file(name), self.collection.is_unchanged
        )
        return stamp is not None and output.redo in (None, stamp["redo"])

    def finished(self, output: EncoderOutput) -> Outcome | None:
        if all(self.has(output, name) for name in self.names):
            return Receipt(self.id, output.name, "done", len(self.names), skipped=True)
        return None

    def repair(self, output: EncoderOutput) -> None:
        paths = [self.path(output, name) for name in self.names]
        folders = {path.parent for path in paths if path}
        refresh(*sorted(folders))

    def open(self) -> _Members:
        return _Members(self)


class _Members(Items):
    unrelated = True

    def __init__(self, group: ItemGroup) -> None:
        self.group = group
        self.count = len(group.names)
        self.read_shape = group.collection.shape
        self.origins: dict[int, Origin] = {}
        self.writers = ThreadPoolExecutor(_WRITERS, "writer")

    def sink(self, output: EncoderOutput) -> _Files:
        return _Files(self, output)

    def start_at(self, position: int) -> None:
        pass

    def load(self, position: int) -> Any:
        item, origin = self.group.collection.load(self.group.names[position])
        self.origins[position] = origin
        return item

    def name(self, position: int) -> str:
        return self.group.collection.label(self.group.names[position])

    def close(self) -> None:
        self.writers.shutdown()


class _Files:
    """The sink of a group. Each row is published as it comes, so there is nothing to seal."""

    def __init__(self, members: _Members, output: EncoderOutput) -> None:
        self._members = members
        self._group = members.group
        self._output = output
        self.needed: Sequence[int] = [
            position for position, name in enumerate(self._group.names) if not self._group.has(output, name)
        ]
        self._written = 0
        self._losses: dict[int, str] = {}

    def append(self, stop: int, positions: np.ndarray, rows: np.ndarray, losses: Mapping[int, str]) -> None:
        self._output.folder.confirm(self._output.recipe)
        self._losses |= {position: reason for position, reason in losses.items() if position in self.needed}
        were_written = list(self._members.writers.map(self._write, positions.tolist(), rows))
        self._written += were_written.count(True)

    def seal(self) -> None:
        pass

    def finish(self) -> Outcome:
        group = self._group
        losses = tuple((self._members.name(position), reason) for position, reason in sorted(self._losses.items()))
        folder = self._output.folder
        kept = len(group.names) - len(losses)
        record = folder.note(group.id).with_suffix(".losses")
        if losses:
            write_json(record, {group.names[position]: why for position, why in self._losses.items()}, folder.work)
        else:
            remove(record)
        return Receipt(group.id, self._output.name, "done", kept, len(losses), embedded=self._written, losses=losses)

    def _write(self, position: int, row: np.ndarray) -> bool:
        """Write an item's file, and say whether that was allowed."""
        import torch

        group = self._group
        output = self._output
        name = group.names[position]
        path = group.path(output, name)
        assert path
        if path.is_dir() or (not output.redo and is_foreign(path)):
            self._losses[position] = f"{path} is there already, and we did not write it. Move it, or add --overwrite."
            return False
        stamp = {"recipe": output.recipe.digest, "origin": self._members.origins[position], "redo": output.redo}
        content = group.collection.content(name, torch.from_numpy(row).clone())
        save_stamped(path, content, stamp, output.folder.unfinished(group.id))
        remove(output.folder.fault(item_key(name)))
        return True
