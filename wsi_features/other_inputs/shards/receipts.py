"""Whether a shard's copy is done for an encoder.

A copy holds nothing but the original's members and the embeddings. What it was made from is in a receipt, which is
written first and is named after the copy's fingerprint, so that no kill or second worker can pair the wrong two.
"""

import glob
from contextlib import closing
from itertools import zip_longest
from pathlib import Path
from typing import Any

from wsi_features.base.errors import UnitError
from wsi_features.engine.events import Receipt
from wsi_features.other_inputs.shards.tars import Tar
from wsi_features.store.files import read_json
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.identity import fingerprint, last_seen, whole_digest
from wsi_features.store.recipe import Recipe

_REDO = "Choose another --dest, or replace it with --overwrite."
_KEYS = {"origin", "redo", "samples", "bad_samples"}


class ShardChanged(UnitError):
    """The copy is ours, but the original is no longer what it was made from."""


class Shard:
    """An original and its copy. `path` is where the original is read, which may be on scratch. This only reads."""

    def __init__(self, source: Path, copy: Path, out: OutputFolder) -> None:
        self.source = source
        self.path = source
        self.copy = copy
        self._out = out
        self._content = {"seen": "", "digest": ""}

    @property
    def content(self) -> dict[str, str]:
        """Digest every byte, since a corrected label changes neither the size nor, as a rule, the samples."""
        seen = last_seen(self.source.stat())
        if seen != self._content["seen"]:
            self._content = {"seen": seen, "digest": whole_digest(self.path)}
        return self._content

    def receipt_path(self, folder: EncoderFolder, copy_fingerprint: str) -> Path:
        return folder.root / "shards" / self.copy.name / f"{copy_fingerprint}.json"

    def receipt(self, folder: EncoderFolder) -> dict[str, Any] | None:
        """Read this encoder's receipt for the copy as it is now, if there is a whole one."""
        if not self.copy.exists():
            return None
        stored = read_json(self.receipt_path(folder, fingerprint(self.copy)))
        return stored if isinstance(stored, dict) and stored.keys() >= _KEYS else None

    def status(self, folder: EncoderFolder, recipe: Recipe, options: dict[str, Any]) -> Receipt | None:
        """Return the outcome of a finished copy, or None if it is still to be made.

        Raises UnitError if one for other inputs or `options` is in the way.
        """
        if not self.copy.exists():
            return None
        path = self.receipt_path(folder, fingerprint(self.copy))
        receipt = self.receipt(folder)
        if receipt is None:
            if path.parent.exists() and all(other == path for other in self._all_receipts(path)):
                return None  # ours, but damaged since
            raise UnitError(
                f"{self.copy} exists, and was not made with {folder.name}.", f"To add to it, give it as --src. {_REDO}"
            )
        wanted_origin = receipt["origin"] | options | {"recipe": recipe.digest}
        if wanted_origin != receipt["origin"]:
            raise UnitError(f"{self.copy} was made with other options.", _REDO)
        if folder.fault(self.copy.name).exists():
            return None
        if self.source.is_file() and not self._is_unchanged(receipt, path):
            raise ShardChanged(
                f"{self.copy} was made from another shard than {self.source} now is.",
                "Add --redo-changed to redo only such shards (--overwrite redoes all), or choose another --dest.",
            )
        name = self.copy.name
        losses = tuple((f"{name}: {key}", reason) for key, reason in receipt["bad_samples"])
        return Receipt(name, folder.name, "done", receipt["samples"], len(losses), skipped=True, losses=losses)

    def has_same_members(self, folder: EncoderFolder) -> bool:
        """Whether the copy, less its embeddings, is the original. This reads both."""
        receipts = self._all_receipts(self.receipt_path(folder, fingerprint(self.copy)))
        added = [read_json(path)["origin"]["member"] for path in receipts]
        with closing(Tar(self.path, None)) as source, closing(Tar(self.copy, None)) as copy:
            return all(ours == theirs for ours, theirs in zip_longest(source.contents(), copy.contents(added)))

    def _all_receipts(self, path: Path) -> list[Path]:
        """List every encoder's receipt for the copy that this one is for."""
        return list(self._out.root.glob(f"*/shards/{glob.escape(self.copy.name)}/{path.name}"))

    def _is_unchanged(self, receipt: dict[str, Any], path: Path) -> bool:
        status = self.source.stat()
        stored = receipt.get("content")
        if stored:
            return stored["seen"] == last_seen(status) or stored["digest"] == self.content["digest"]
        # An early receipt has only samples of the original, but the copy holds every member.
        if receipt["origin"]["shard"] != fingerprint(self.path):
            return False
        if status.st_ctime < path.stat().st_mtime:
            return True
        encoder = path.parents[2].name
        return self.has_same_members(self._out.encoder(encoder))
