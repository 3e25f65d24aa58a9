"""A WebDataset shard as a unit for the engine."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import BinaryIO

import numpy as np

from wsi_features.base.errors import ItemError, UnitError
from wsi_features.base.options.extracting import Shards
from wsi_features.base.pixels import Picture
from wsi_features.engine.batches.gathering import Gathering
from wsi_features.engine.batches.items import EncoderOutput, Items, UnitOfItems
from wsi_features.engine.events import Outcome
from wsi_features.engine.units import Copy
from wsi_features.extraction.pictures import MAX_BYTES, SUFFIXES, USUAL_SHAPE, decode_picture
from wsi_features.other_inputs.shards.receipts import Shard, ShardChanged
from wsi_features.other_inputs.shards.tars import Member, Tar
from wsi_features.store.files import publish, read_json, refresh, write_json
from wsi_features.store.folder import OutputFolder
from wsi_features.store.gone import remove
from wsi_features.store.identity import InputWatch, fingerprint, fingerprint_of_open

_ROWS_AT_ONCE = 16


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
        self.shard = Shard(path, run.options.dest / path.name, run.out)
        self.run = run
        self.image_key = run.options.image_key
        self.extensions = run.extensions
        self._watch: InputWatch | None = None

    @property
    def identity(self) -> dict[str, str | None]:
        return {"shard": fingerprint(self.shard.path), "image_key": self.image_key}

    def options(self, output: EncoderOutput) -> dict[str, str | None]:
        return {"member": self.extensions[output.name], "image_key": self.image_key}

    def finished(self, output: EncoderOutput) -> Outcome | None:
        if output.redo:
            receipt = self.shard.receipt(output.folder)
            if not receipt or receipt["redo"] != output.redo:
                return None
        try:
            return self.shard.status(output.folder, output.recipe, self.options(output))
        except ShardChanged:
            if self.run.redo_changed:
                return None
            raise

    def repair(self, output: EncoderOutput) -> None:
        receipts = self.shard.receipt_path(output.folder, "").parent
        refresh(self.shard.copy.parent, receipts.parent, receipts)

    def use_copy(self, copy: Copy) -> None:
        self._watch = InputWatch([self.shard.source])
        self.shard.path = copy([self.shard.source])

    def open(self) -> _Samples:
        watch = self._watch or InputWatch([self.shard.source])
        with ExitStack() as cleanup:
            tar = cleanup.enter_context(closing(Tar(self.shard.path, self.run.out.work)))
            samples = [self._sample(members) for members in tar.samples()]
            opened = _Samples(self, tar, samples, watch)
            cleanup.pop_all()
        return opened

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


class _Samples(Items):
    read_shape = USUAL_SHAPE
    unrelated = False

    def __init__(self, unit: ShardUnit, tar: Tar, samples: list[_Sample], watch: InputWatch) -> None:
        self.unit = unit
        self.watch = watch
        self._tar = tar
        self._samples = samples
        self.content = unit.shard.content
        self.count = len(samples)
        self._sinks: list[_ShardSink] = []
        self._published = False

    def sink(self, output: EncoderOutput) -> _ShardSink:
        sink = _ShardSink(self, output)
        self._sinks.append(sink)
        return sink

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

    def publish(self, output: EncoderOutput) -> Outcome:
        """Publish the copy. The first encoder to finish writes the copy, for all."""
        unit = self.unit
        if not self._published and unit.finished(output) is None:
            if len(self._sinks) < len(unit.extensions) or any(sink.covered < self.count for sink in self._sinks):
                raise UnitError(
                    "Another encoder has failed on it, or has made its copy.", "Mend that, or run them apart."
                )
            publish(unit.shard.copy, self._write, output.folder.unfinished(unit.id))
            self._published = True
            for sink in self._sinks:
                remove(sink.output.folder.fault(unit.id))
        outcome = unit.finished(output)
        if outcome is None:
            raise UnitError(f"{unit.shard.copy} does not read back as it was written.", "Check the storage.")
        return replace(outcome, skipped=False)

    def close(self) -> None:
        self._tar.close()

    def _write(self, file: BinaryIO) -> None:
        """Write the copy, with the embeddings of the samples that every encoder has embedded, and then its receipts."""
        unit = self.unit
        nothing = np.empty(0, np.int64)
        embedded = [sink.rows().positions if sink.kept else nothing for sink in self._sinks]
        kept = reduce(np.intersect1d, embedded)
        lost = np.setdiff1d(np.arange(self.count), kept).tolist()
        bad = [(self._samples[position].last.key, self._sinks[0].reason(position)) for position in lost]
        if bad and not len(kept):
            key, reason = bad[0]
            raise UnitError(f"None of its {self.count:,} samples has a usable image. {key}: {reason}")
        checksums = dict.fromkeys(unit.extensions.values(), 0)
        self._tar.copy(file, self._additions(kept, checksums))
        file.flush()
        self._sinks[0].require_unchanged()
        copy_fingerprint = fingerprint_of_open(file.fileno())
        for sink in self._sinks:
            stored = read_json(unit.shard.receipt_path(sink.output.folder, copy_fingerprint))
            if isinstance(stored, dict) and stored.get("content", {}).get("digest") != self.content["digest"]:
                remove(unit.shard.copy)  # after a kill, the new receipt would pass for the old copy's
        for sink in self._sinks:
            receipt = {
                "origin": {"recipe": sink.output.recipe.digest, **unit.options(sink.output), **unit.identity},
                "content": self.content,
                "redo": sink.output.redo,
                "samples": len(kept),
                "crc32": checksums[unit.extensions[sink.output.name]],
                "bad_samples": bad,
            }
            write_json(unit.shard.receipt_path(sink.output.folder, copy_fingerprint), receipt, sink.output.folder.work)

    def _additions(self, kept: np.ndarray, checksums: dict[str, int]) -> Iterator[tuple[Member, str, bytes]]:
        """Yield the members to add, and update each encoder's checksum in `checksums`."""
        rows = {self.unit.extensions[sink.output.name]: sink.rows() for sink in self._sinks if sink.kept}
        for start in range(0, len(kept), _ROWS_AT_ONCE):
            positions = kept[start : start + _ROWS_AT_ONCE]
            blocks = {extension: stored.take(positions) for extension, stored in rows.items()}
            for number, position in enumerate(positions):
                for extension, block in blocks.items():
                    content = io.BytesIO()
                    np.save(content, block[number])
                    checksums[extension] = zlib.crc32(content.getvalue(), checksums[extension])
                    yield self._samples[position].last, extension, content.getvalue()


class _ShardSink(Gathering):
    def __init__(self, samples: _Samples, output: EncoderOutput) -> None:
        unit = samples.unit
        identity = [unit.identity, samples.content["digest"]]
        super().__init__(output, unit.id, identity, samples.count, samples.watch)
        self._samples = samples

    def finish(self) -> Outcome:
        return self._samples.publish(self.output)
