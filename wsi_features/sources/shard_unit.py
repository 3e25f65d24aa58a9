"""A WebDataset shard as a unit for the engine.

A copy holds nothing but the original's members and the embeddings. What it was made from is in a receipt, which is
written first and is named after the copy's fingerprint, so that no kill or second worker can pair the wrong two.
"""

from __future__ import annotations

import glob
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import reduce
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from wsi_features.encoders.preprocessing import Picture
from wsi_features.engine.events import Outcome, Receipt
from wsi_features.engine.gathering import Gathering
from wsi_features.engine.items import Target, UnitOfItems
from wsi_features.errors import ItemError, UnitError
from wsi_features.job import Shards
from wsi_features.sources.pictures import MAX_BYTES, SUFFIXES, USUAL_SHAPE, decode_picture
from wsi_features.sources.tars import Member, Tar
from wsi_features.store.files import (
    InputWatch,
    fingerprint,
    fingerprint_of_open,
    last_seen,
    publish,
    read_json,
    refresh,
    whole_digest,
    write_json,
)
from wsi_features.store.folder import OutputFolder

_REDO = "Choose another --dest, or replace it with --overwrite."
_ROWS_AT_ONCE = 16
_RECEIPT_KEYS = {"origin", "redo", "samples", "bad_samples"}


@dataclass(frozen=True)
class ShardRun:
    """What the shards of one run share. `extensions` has the ending of each encoder's member."""

    options: Shards
    out: OutputFolder
    extensions: dict[str, str]
    redo_changed: bool = False


class ShardUnit(UnitOfItems):
    def __init__(self, path: Path, run: ShardRun) -> None:
        self.id = path.name
        self.weight = path.stat().st_size if path.exists() else 0
        self.copy = run.options.dest / path.name
        self.run, self.image_key, self.extensions = run, run.options.image_key, run.extensions
        self._source = self._path = path
        self._watch: InputWatch | None = None
        self._content = {"seen": "", "digest": ""}

    @property
    def identity(self) -> dict[str, str | None]:
        return {"shard": fingerprint(self._path), "image_key": self.image_key}

    @property
    def content(self) -> dict[str, str]:
        """A digest of every byte, since a corrected label changes neither the size nor, as a rule, the samples."""
        if (seen := last_seen(self._source.stat())) != self._content["seen"]:
            self._content = {"seen": seen, "digest": whole_digest(self._path)}
        return self._content

    def origin(self, target: Target) -> dict[str, Any]:
        return {"recipe": target.recipe.digest, "member": self.extensions[target.name], **self.identity}

    def receipt_path(self, target: Target, copy_fingerprint: str) -> Path:
        return target.folder.root / "shards" / self.id / f"{copy_fingerprint}.json"

    def finished(self, target: Target) -> Outcome | None:
        if not self.copy.exists():
            return None
        path = self.receipt_path(target, fingerprint(self.copy))
        receipt = stored if isinstance(stored := read_json(path), dict) and stored.keys() >= _RECEIPT_KEYS else None
        if target.redo and (receipt is None or receipt["redo"] != target.redo):
            return None
        if receipt is None:
            others = self.run.out.root.glob(f"*/shards/{glob.escape(self.id)}/{path.name}")
            if path.parent.exists() and all(other == path for other in others):  # ours, but damaged since
                return None
            raise UnitError(
                f"{self.copy} exists, and was not made with {target.name}.", f"To add to it, give it as --src. {_REDO}"
            )
        origin = self.origin(target)
        if receipt["origin"] | {"shard": None} != origin | {"shard": None}:
            raise UnitError(f"{self.copy} was made with other options.", _REDO)
        if receipt["origin"] != origin or not self._has_same_content(receipt, path):
            if self.run.redo_changed:
                return None
            raise UnitError(
                f"{self.copy} was made from another shard than {self._source} now is.",
                "Add --redo-changed to redo only such shards (--overwrite redoes all), or choose another --dest.",
            )
        losses = tuple((f"{self.id}: {key}", reason) for key, reason in receipt["bad_samples"])
        return Receipt(self.id, target.name, "done", receipt["samples"], len(losses), skipped=True, losses=losses)

    def mend(self, target: Target) -> None:
        receipts = self.receipt_path(target, "").parent
        refresh(self.copy.parent, receipts.parent, receipts)

    def use_copy(self, copy: Callable[[list[Path]], Path]) -> None:
        self._watch = InputWatch([self._source])
        self._path = copy([self._source])

    def open(self) -> _Samples:
        watch = self._watch or InputWatch([self._source])
        with ExitStack() as cleanup:
            tar = cleanup.enter_context(closing(Tar(self._path, self.run.out.work)))
            samples = _Samples(self, tar, list(map(self._sample, tar.samples())), watch)
            cleanup.pop_all()
        return samples

    def _has_same_content(self, receipt: dict[str, Any], path: Path) -> bool:
        status = self._source.stat()
        if stored := receipt.get("content"):
            return stored["seen"] == last_seen(status) or stored["digest"] == self.content["digest"]
        if status.st_ctime < path.stat().st_mtime:
            return True
        # An early receipt has no digest of the whole, but the copy holds every member.
        others = self.run.out.root.glob(f"*/shards/{glob.escape(self.id)}/{path.name}")
        added = [read_json(other)["origin"]["member"] for other in others]
        with closing(Tar(self._path, None)) as source, closing(Tar(self.copy, None)) as copy:
            return all(ours == theirs for ours, theirs in zip_longest(source.contents(), copy.contents(added)))

    def _sample(self, members: list[Member]) -> _Sample:
        by_extension = {member.extension.lower(): member for member in members}
        for extension in self.extensions.values():
            if extension.lower() in by_extension:
                raise UnitError(f"{self.id} has {members[0].key}.{extension} already.", "Choose another --key.")
        if self.image_key:
            wanted = [self.image_key.lower().lstrip(".")]
        else:  # `a.jpg` goes before `a.mask.png`
            wanted = [name for name in by_extension if name in SUFFIXES]
            wanted = wanted or [name for name in by_extension if name.rpartition(".")[2] in SUFFIXES]
        return _Sample([by_extension[name] for name in wanted if name in by_extension], members[-1])


@dataclass(frozen=True, slots=True)
class _Sample:
    images: list[Member]
    last: Member


class _Samples:
    shape = USUAL_SHAPE
    unrelated = False

    def __init__(self, unit: ShardUnit, tar: Tar, samples: list[_Sample], watch: InputWatch) -> None:
        self.unit, self._tar, self._samples, self.watch = unit, tar, samples, watch
        self.content = unit.content
        self.count = len(samples)
        self._sinks: list[_ShardSink] = []
        self._published = False

    def sink(self, target: Target) -> _ShardSink:
        self._sinks.append(_ShardSink(self, target))
        return self._sinks[-1]

    def start_at(self, position: int) -> None:
        pass

    def load(self, position: int) -> Picture:
        images = self._samples[position].images
        if len(images) > 1:
            listed = ", ".join(image.extension for image in images)
            raise ItemError(f"It has several images ({listed}); choose one with --image-key.")
        if not images or images[0].size > MAX_BYTES:
            raise ItemError(f"It has no {self.unit.image_key or 'image'}, or one of over {MAX_BYTES >> 30} GiB.")
        return decode_picture(self._tar.read(images[0]))

    def name(self, position: int) -> str:
        return f"the sample {self._samples[position].last.key}"

    def publish(self, target: Target) -> Outcome:
        """The first encoder to finish writes the copy, for all."""
        unit = self.unit
        if not self._published and unit.finished(target) is None:
            if len(self._sinks) < len(unit.extensions) or any(sink.covered < self.count for sink in self._sinks):
                raise UnitError(
                    "Another encoder has failed on it, or has made its copy.", "Mend that, or run them apart."
                )
            publish(unit.copy, self._write, target.folder.unfinished(unit.id))
            self._published = True
        if (outcome := unit.finished(target)) is None:
            raise UnitError(f"{unit.copy} does not read back as it was written.", "Check the storage.")
        return replace(outcome, skipped=False)

    def close(self) -> None:
        self._tar.close()

    def _write(self, file: BinaryIO) -> None:
        unit = self.unit
        nothing = np.empty(0, np.int64)
        kept = reduce(np.intersect1d, (sink.rows().positions if sink.kept else nothing for sink in self._sinks))
        lost = np.setdiff1d(np.arange(self.count), kept).tolist()
        bad = [(self._samples[position].last.key, self._sinks[0].reason(position)) for position in lost]
        if bad and not len(kept):
            raise UnitError(f"None of its {self.count:,} samples has a usable image. {bad[0][0]}: {bad[0][1]}")
        self._tar.copy(file, self._additions(kept))
        file.flush()
        self._sinks[0].require_unchanged()
        copy_fingerprint = fingerprint_of_open(file.fileno())
        for sink in self._sinks:
            stored = read_json(unit.receipt_path(sink.target, copy_fingerprint))
            if isinstance(stored, dict) and stored.get("content", {}).get("digest") != self.content["digest"]:
                unit.copy.unlink(missing_ok=True)  # after a kill, the new receipt would pass for the old copy's
        for sink in self._sinks:
            receipt = {
                "origin": unit.origin(sink.target),
                "content": self.content,
                "redo": sink.target.redo,
                "samples": len(kept),
                "bad_samples": bad,
            }
            write_json(unit.receipt_path(sink.target, copy_fingerprint), receipt, sink.target.folder.work)

    def _additions(self, kept: np.ndarray) -> Iterator[tuple[Member, str, bytes]]:
        rows = {self.unit.extensions[sink.target.name]: sink.rows() for sink in self._sinks if sink.kept}
        for start in range(0, len(kept), _ROWS_AT_ONCE):
            positions = kept[start : start + _ROWS_AT_ONCE]
            blocks = {extension: stored.take(positions) for extension, stored in rows.items()}
            for number, position in enumerate(positions):
                for extension, block in blocks.items():
                    content = io.BytesIO()
                    np.save(content, block[number])
                    yield self._samples[position].last, extension, content.getvalue()


class _ShardSink(Gathering):
    def __init__(self, samples: _Samples, target: Target) -> None:
        unit = samples.unit
        identity = [unit.identity, samples.content["digest"]]
        super().__init__(target, unit.id, identity, samples.count, samples.watch, old_identity=unit.identity)
        self._samples = samples

    def finish(self) -> Outcome:
        return self._samples.publish(self.target)
