"""A folder of WebDataset shards as units."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import Models, Shards
from wsi_features.encoders.vision.resolve import resolve
from wsi_features.engine.batches.items import EncoderOutput
from wsi_features.engine.events import Words
from wsi_features.extraction.pictures import with_centre_crop
from wsi_features.other_inputs.shards.unit import ShardRun, ShardUnit
from wsi_features.store.folder import EncoderFolder, OutputFolder

_SUFFIXES = (".tar", ".tar.gz", ".tgz")


class ShardSource:
    """The shards of a folder, each copied with its samples' embeddings added."""

    words = Words("shard", "sample")

    def __init__(
        self, shards: Shards, models: Models, out: OutputFolder, limit: int | None, redo_changed: bool
    ) -> None:
        self._out = out
        self.location = shards.src
        if shards.key is not None and len(set(models.encoders)) > 1:
            raise RunError("--key names one encoder's member.", "With several encoders, leave it out.")
        if shards.key is not None and not re.fullmatch(r"\w[\w.+-]*", shards.key):
            raise RunError(f"--key cannot be {shards.key!r}.", "Use letters, digits, _, - and dots.")
        self._paths = _chosen(_find(shards), shards.shard_id)[:limit]
        self.encoders = [with_centre_crop(spec) for spec in resolve(models)]
        key = shards.key.removesuffix(".npy") if shards.key else None
        extensions = {spec.name: f"{key or spec.name}.npy" for spec in self.encoders}
        self._run = ShardRun(shards, self._out, extensions, redo_changed)

    def folder(self, encoder: str) -> EncoderFolder:
        return self._out.encoder(encoder)

    def recipe(self) -> dict[str, Any]:
        return {"input": "shards"}

    def record(self, outputs: Sequence[EncoderOutput]) -> None:
        pass

    def units(self) -> list[ShardUnit]:
        return [ShardUnit(path, self._run) for path in self._paths]


def shards_in(src: Path) -> list[Path]:
    paths = [src] if src.is_file() else sorted(src.glob("*"))
    return [path for path in paths if path.name.lower().endswith(_SUFFIXES) and not path.name.startswith(".")]


def _find(shards: Shards) -> list[Path]:
    src = shards.src
    if not src.exists():
        raise RunError(f"{src} does not exist.", "Give --src the folder of the shards.")
    paths = shards_in(src)
    if not paths:
        raise RunError(f"There is no .tar, .tar.gz or .tgz file in {src}.", "Give --src the folder of the shards.")
    if any(path.resolve() == (shards.dest / path.name).resolve() for path in paths):
        raise RunError(f"The copies in {shards.dest} would replace the originals.", "Give --dest another folder.")
    return paths


def _chosen(paths: list[Path], shard_id: int | None) -> list[Path]:
    """Choose a shard by the number that ends the names, if that tells all apart, and otherwise by position."""
    if shard_id is None:
        return paths
    matches = {path: re.search(r"(\d+)(-of-\d+)?\D*$", path.name) for path in paths}
    numbered = {int(match[1]): path for path, match in matches.items() if match}
    if len(numbered) < len(paths):
        numbered = dict(enumerate(paths))
    if shard_id not in numbered:
        first = min(numbered)
        last = max(numbered)
        raise RunError(
            f"There is no shard {shard_id}.",
            f"--shard-id runs from {first} ({numbered[first].name}) to {last} ({numbered[last].name}).",
        )
    return [numbered[shard_id]]
