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
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from wsi_features.encoders.preprocessing import Picture
from wsi_features.engine.events import Outcome, Receipt
from wsi_features.engine.gathering import Gathering
from wsi_features.engine.units import Target
from wsi_features.errors import ItemError, UnitError
from wsi_features.job import Job, Shards
from wsi_features.sources.pictures import MAX_BYTES, SUFFIXES, USUAL_SHAPE, decode_picture
from wsi_features.sources.tars import Member, Tar
from wsi_features.store.files import fingerprint, fingerprint_of_open, publish, read_json, write_json
from wsi_features.store.folder import OutputFolder

_REDO = "Choose another --dest, or replace it with --overwrite."
_ROWS_AT_ONCE = 16


class ShardUnit:
    """`extensions` has the ending of each encoder's member."""

    def __init__(self, path: Path, job: Job, shards: Shards, extensions: dict[str, str]) -> None:
        self.id = path.name
        self.weight = path.stat().st_size if path.exists() else 0
        self.copy = shards.dest / path.name
        self.job, self.image_key, self.extensions = job, shards.image_key, extensions
        self._path = path

    @cached_property
    def identity(self) -> dict[str, str | None]:
        return {"shard": fingerprint(self._path), "image_key": self.image_key}

    def origin(self, target: Target) -> dict[str, Any]:
        return {"recipe": target.recipe.digest, "member": self.extensions[target.name], **self.identity}

    def receipt_path(self, target: Target, copy_fingerprint: str) -> Path:
        return target.folder.root / "shards" / self.id / f"{copy_fingerprint}.json"

    def settled(self, target: Target) -> Outcome | None:
        if not self.copy.exists():
            return None
        path = self.receipt_path(target, fingerprint(self.copy))
        receipt = read_json(path)
        if self.job.redo and (receipt is None or receipt["redo"] != self.job.redo):
            return None
        if receipt is None:
            is_anothers = any(self.job.out.glob(f"*/shards/{glob.escape(self.id)}/{path.name}"))
            if path.parent.exists() and not is_anothers:  # ours, but damaged since
                return None
            raise UnitError(
                f"{self.copy} exists, and was not made with {target.name}.", f"To add to it, give it as --src. {_REDO}"
            )
        if receipt["origin"] != self.origin(target):
            raise UnitError(f"{self.copy} was made from another shard, or with other options.", _REDO)
        losses = tuple((f"{self.id}: {key}", reason) for key, reason in receipt["bad_samples"])
        return Receipt(self.id, target.name, "done", receipt["samples"], len(losses), skipped=True, losses=losses)

    def vet(self) -> None:
        pass

    def use_copy(self, copy: Callable[[list[Path]], Path]) -> None:
        self._path = copy([self._path])

    def open(self) -> _Samples:
        work = OutputFolder(self.job.out).work
        with ExitStack() as cleanup:
            tar = cleanup.enter_context(closing(Tar(self._path, work)))
            samples = list(map(self._sample, tar.samples()))
            cleanup.pop_all()
        return _Samples(self, tar, samples)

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

    def __init__(self, unit: ShardUnit, tar: Tar, samples: list[_Sample]) -> None:
        self.unit, self._tar, self._samples = unit, tar, samples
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

    def publish(self, target: Target) -> Outcome:
        """The first encoder to finish writes the copy, for all."""
        unit = self.unit
        if not self._published and unit.settled(target) is None:
            if len(self._sinks) < len(unit.extensions) or any(sink.covered < self.count for sink in self._sinks):
                raise UnitError(
                    "Another encoder has failed on it, or has made its copy.", "Mend that, or run them apart."
                )
            publish(unit.copy, self._write, target.folder.unfinished(unit.id))
            self._published = True
        if (outcome := unit.settled(target)) is None:
            raise UnitError(f"{unit.copy} does not read back as it was written.", "Check the storage.")
        return replace(outcome, skipped=False)

    def close(self) -> None:
        self._tar.close()

    def _write(self, file: BinaryIO) -> None:
        unit = self.unit
        kept = self._sinks[0].rows().positions if self._sinks[0].kept else np.empty(0, np.int64)
        bad = [(self._samples[place].last.key, self._why(place)) for place in np.setdiff1d(np.arange(self.count), kept)]
        if bad and not len(kept):
            raise UnitError(f"None of its {self.count:,} samples has a usable image. {bad[0][0]}: {bad[0][1]}")
        self._tar.copy(file, self._additions(kept))
        file.flush()
        copy_fingerprint = fingerprint_of_open(file.fileno())
        for sink in self._sinks:
            receipt = {
                "origin": unit.origin(sink.target),
                "redo": unit.job.redo,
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

    def _why(self, position: int) -> str:
        """Found anew, since an earlier run may have been the one that met it."""
        try:
            self.load(position)
        except ItemError as error:
            return error.cause
        for sink in self._sinks:
            sink.target.folder.clear_unfinished(self.unit.id)
        raise UnitError("A sample was unreadable at first, and is readable now.", "Check the storage, then run again.")


class _ShardSink(Gathering):
    def __init__(self, samples: _Samples, target: Target) -> None:
        super().__init__(target, samples.unit.id, samples.unit.identity, samples.count)
        self._samples = samples

    def finish(self) -> Outcome:
        return self._samples.publish(self.target)
