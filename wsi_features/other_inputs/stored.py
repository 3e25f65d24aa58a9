"""Folders of images, prompts or shards, as `status` and `verify` see them."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.base.errors import RunError, UnitError, parsing
from wsi_features.engine.events import Outcome, Words
from wsi_features.engine.notes import read_note
from wsi_features.engine.task import outcome_of
from wsi_features.features.feature_sets import StoredOutput, stored_recipe
from wsi_features.features.tiled_slides import RERUN
from wsi_features.other_inputs.groups import Origin, current_stamp, group_ids, item_key, recorded_losses
from wsi_features.other_inputs.images.source import image_is_unchanged
from wsi_features.other_inputs.shards.receipts import Shard
from wsi_features.other_inputs.shards.source import shards_in
from wsi_features.other_inputs.shards.tars import Tar
from wsi_features.store.feature_files import map_pt
from wsi_features.store.files import read_json
from wsi_features.store.folder import EncoderFolder, OutputFolder


def open_stored(out: OutputFolder, folder: EncoderFolder) -> StoredOutput:
    """Open what one encoder has made of images, prompts or shards."""
    if folder.stored_input() == "shards":
        return _StoredShards(out, folder)
    return _StoredItems(out, folder)


def _input_path(folder: EncoderFolder) -> Path | None:
    origin = read_json(folder.origin_path)
    return Path(origin["input"]) if isinstance(origin, dict) and origin.get("input") else None


def _unfinished(folder: EncoderFolder, item: str, key: str, exists: bool) -> Outcome:
    """Make the outcome of an item that is not done. `exists` says that it has a file all the same."""
    mark = read_json(folder.fault(key))
    reason = ""
    if mark:
        reason = mark["reason"]
    elif exists:
        reason = "Its file is damaged or out of date."
    return Outcome(item, folder.name, "pending", reason=reason, remedy=RERUN if reason else "")


def _require_finite(values: Any) -> None:
    if not np.isfinite(np.asarray(values)).all():
        raise UnitError("It holds NaN or infinite values.")


class _StoredItems(StoredOutput):
    """The files of images or of prompts."""

    def __init__(self, out: OutputFolder, folder: EncoderFolder) -> None:
        self.name = folder.name
        self.out = out
        self._folder = folder
        self._recipe = stored_recipe(folder)
        index = read_json(folder.index_path)
        if not isinstance(index, dict):
            raise RunError(f"{folder.index_path} is missing or damaged.", f"{RERUN} It rewrites the index.")
        self._files: dict[str, str | None] = index
        self.words = Words(None, str(self._recipe.input).removesuffix("s"))
        self.units = dict(zip(index, group_ids(self.words.item, len(index)), strict=True))
        self._root = _input_path(folder)
        self._losses = recorded_losses(folder)

    def outcome(self, item: str) -> Outcome:
        file = self._files[item]
        if current_stamp(self._folder, self._recipe, item, file, self._is_unchanged):
            return Outcome(item, self.name, "done", 1)
        if item in self._losses:
            return Outcome(item, self.name, "failed", reason=self._losses[item])
        note = read_note(self._folder, self.units[item])
        if note:
            return Outcome(item, self.name, "failed", reason=note.reason, remedy=note.remedy)
        exists = bool(file and (self._folder.root / file).exists())
        return _unfinished(self._folder, item, item_key(item), exists)

    def _is_unchanged(self, item: str, origin: Origin) -> bool:
        return not self._root or image_is_unchanged(self._root / item, origin)

    def read_through(self, item: str) -> None:
        path = self._folder.root / str(self._files[item])
        with parsing(UnitError, "Its file is damaged", RERUN):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():
                    raise UnitError("The values in its file do not match their checksum.")
            stored = map_pt(path)
            if not isinstance(stored, dict):
                _require_finite(stored)
                return
            if stored.pop("prompt") != item:
                raise UnitError("Its file holds another prompt.")
            for tensor in stored.values():
                _require_finite(tensor)

    def mark(self, item: str, reason: str) -> None:
        self._folder.mark_faulty(item_key(item), reason)


class _StoredShards(StoredOutput):
    words = Words("shard", "sample")

    def __init__(self, out: OutputFolder, folder: EncoderFolder) -> None:
        self.name = folder.name
        self.out = out
        self._folder = folder
        self._recipe = stored_recipe(folder)
        src = _input_path(folder)
        self._sources = {path.name: path for path in shards_in(src)} if src else {}
        made = [path.name for path in folder.root.glob("shards/*")]
        noted = [path.stem for path in folder.root.glob("outcomes/*.json")]
        self.units = {name: name for name in sorted({*self._sources, *made, *noted})}

    def outcome(self, item: str) -> Outcome:
        shard = self._shard(item)
        try:
            outcome = read_note(self._folder, item) or shard.status(self._folder, self._recipe, {})
        except (UnitError, OSError) as error:
            return outcome_of(error, item, self.name)
        if outcome and outcome.state == "done":
            return Outcome(item, self.name, "done", outcome.patches, outcome.lost)
        return outcome or _unfinished(self._folder, item, item, shard.copy.exists())

    def read_through(self, item: str) -> None:
        shard = self._shard(item)
        count = 0
        checksum = 0
        receipt = shard.receipt(self._folder) or {}
        with parsing(UnitError, "Its copy is damaged", RERUN):
            for content in _embeddings(shard.copy, receipt["origin"]["member"]):
                _require_finite(np.load(io.BytesIO(content)))
                count += 1
                checksum = zlib.crc32(content, checksum)
        if (count, checksum) != (receipt["samples"], receipt.get("crc32", checksum)):
            raise UnitError("The embeddings in its copy do not match their checksum.")
        if shard.source.is_file() and not shard.has_same_members(self._folder):
            raise UnitError(f"The other members of its copy are not those of {shard.source}.")

    def mark(self, item: str, reason: str) -> None:
        self._folder.mark_faulty(item, reason)

    def _shard(self, item: str) -> Shard:
        return Shard(self._sources.get(item, Path()), self.out.root.parent / item, self.out)


def _embeddings(copy: Path, extension: str) -> Iterator[bytes]:
    with closing(Tar(copy, None)) as tar:
        for sample in tar.samples():
            for member in sample:
                if member.extension == extension:
                    yield tar.read(member)
