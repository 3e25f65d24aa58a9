"""A folder of WebDataset shards as units."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wsi_features.encoders.resolve import resolve
from wsi_features.engine.events import Words
from wsi_features.engine.items import Target
from wsi_features.errors import RunError
from wsi_features.job import Job, Shards
from wsi_features.sources.pictures import with_centre_crop
from wsi_features.sources.shard_unit import ShardRun, ShardUnit
from wsi_features.store.folder import EncoderFolder, OutputFolder

_SUFFIXES = (".tar", ".tar.gz", ".tgz")


class ShardSource:
    words = Words("shard", "sample")

    def __init__(self, job: Job, shards: Shards) -> None:
        self._out = OutputFolder(job.out)
        if shards.key is not None and len(set(job.models.encoders)) > 1:
            raise RunError("--key names one encoder's member.", "With several encoders, leave it out.")
        if shards.key is not None and not re.fullmatch(r"\w[\w.+-]*", shards.key):
            raise RunError(f"--key cannot be {shards.key!r}.", "Use letters, digits, _, - and dots.")
        self._paths = _chosen(_find(shards), shards.shard_id)[: job.inputs.limit]
        self.encoders = list(map(with_centre_crop, resolve(job.models)))
        key = shards.key and shards.key.removesuffix(".npy")
        extensions = {item.name: f"{key or item.name}.npy" for item in self.encoders}
        self._run = ShardRun(shards, self._out, extensions, job.redo_changed)

    def folder(self, encoder: str) -> EncoderFolder:
        return self._out.encoder(encoder)

    def recipe(self, in_use: bool) -> dict[str, Any]:
        return {"input": "shards"}

    def record(self, targets: Sequence[Target]) -> None:
        pass

    def units(self) -> list[ShardUnit]:
        return [ShardUnit(path, self._run) for path in self._paths]


def _find(shards: Shards) -> list[Path]:
    src = shards.src
    if not src.exists():
        raise RunError(f"{src} does not exist.", "Give --src the folder of the shards.")
    paths = [src] if src.is_file() else sorted(src.iterdir())
    paths = [path for path in paths if path.name.lower().endswith(_SUFFIXES) and not path.name.startswith(".")]
    if not paths:
        raise RunError(f"There is no .tar, .tar.gz or .tgz file in {src}.", "Give --src the folder of the shards.")
    if any(path.resolve() == (shards.dest / path.name).resolve() for path in paths):
        raise RunError(f"The copies in {shards.dest} would replace the originals.", "Give --dest another folder.")
    return paths


def _chosen(paths: list[Path], shard_id: int | None) -> list[Path]:
    """By the number that ends the names, if that tells all apart, and otherwise by position."""
    if shard_id is None:
        return paths
    matches = {path: re.search(r"(\d+)(-of-\d+)?\D*$", path.name) for path in paths}
    numbered = {int(match[1]): path for path, match in matches.items() if match}
    if len(numbered) < len(paths):
        numbered = dict(enumerate(paths))
    if shard_id not in numbered:
        first, last = min(numbered), max(numbered)
        raise RunError(
            f"There is no shard {shard_id}.",
            f"--shard-id runs from {first} ({numbered[first].name}) to {last} ({numbered[last].name}).",
        )
    return [numbered[shard_id]]
