"""Reading every stored value, to know that a finished folder is right."""

from __future__ import annotations

import pickle
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from wsi_features.cohort.recompute import Recomputer
from wsi_features.cohort.status import slide_ids, state_of
from wsi_features.cohort.stored import blocks, opened, recipe_of
from wsi_features.encoders.agreement import relative_distances
from wsi_features.errors import ItemError, RunError, UnitError, brief
from wsi_features.slides.bags import Bag, read_bag
from wsi_features.slides.entries import Entry
from wsi_features.slides.finding import slide_fingerprint
from wsi_features.store.feature_files import Header, read_header
from wsi_features.store.files import read_json, write_json
from wsi_features.store.folder import EncoderFolder

# The largest relative distance of a row from plain fp32, by precision.
TOLERANCES = {"fp32": 0.003, "fp16": 0.03, "bf16": 0.1, "int8": 0.35}
OTHER_TOOLS = 0.01
_FOREIGN_SAMPLE = 8
_REPAIR = "Run the same extract command again, which redoes it."


@dataclass(frozen=True)
class Wishes:
    recompute: int = 0
    against: Path | None = None
    weights: str | None = None
    trust_remote_code: bool = False


@dataclass
class Verdict:
    slide_id: str
    encoder: str
    fault: str = ""
    remedy: str = ""
    unchecked: str = ""
    recomputed: float | None = None  # the worst relative distance
    against: float | None = None


class _Fault(Exception):
    """Something in a slide's files is wrong, and embedding it again mends that."""


class Verifier:
    def __init__(self, folder: EncoderFolder, entries: dict[str, Entry], wishes: Wishes) -> None:
        self._folder = folder
        self._entries = entries
        self._wishes = wishes
        self._recipe = recipe_of(folder)
        self._recomputer = Recomputer(folder, self._recipe, wishes.weights, wishes.trust_remote_code)
        self._random = np.random.default_rng(0)
        self._theirs = wishes.against and _feature_folder(wishes.against)
        self.slide_ids = slide_ids(folder, entries)

    def __iter__(self) -> Iterator[Verdict]:
        return map(self._verify, self.slide_ids)

    def _verify(self, slide_id: str) -> Verdict:
        folder, verdict = self._folder, Verdict(slide_id, self._folder.name)
        if not folder.h5(slide_id).exists():
            outcome = state_of(folder, slide_id)
            if outcome.state != "empty":
                verdict.fault = f"It has no features. {outcome.reason}".strip()
                verdict.remedy = outcome.remedy or _REPAIR
            return verdict
        entry = self._entries.get(slide_id, Entry(slide_id))
        try:
            with self._marking(slide_id):
                header = self._check_files(slide_id)
                bag = self._check_inputs(entry, header, verdict)
            if bag and self._theirs:
                self._compare(entry, bag, self._theirs, verdict)
        except _Fault as fault:
            verdict.fault, verdict.remedy = str(fault), _REPAIR
        except (UnitError, ItemError) as error:
            verdict.fault, verdict.remedy = error.cause, error.remedy
        return verdict

    @contextmanager
    def _marking(self, slide_id: str) -> Iterator[None]:
        """A mark tells the next run to redo the slide, and keeps it out of exports. The files stay as they are."""
        mark = self._folder.fault(slide_id)
        try:
            yield
        except _Fault as fault:
            with suppress(RunError):  # a read-only folder can still be verified
                write_json(mark, {"reason": str(fault), "recomputed": isinstance(fault, _Misvalued)})
            raise
        if (stored := read_json(mark)) and (self._wishes.recompute or not stored["recomputed"]):
            with suppress(OSError):
                mark.unlink()
        elif stored:  # only recomputing could clear it
            raise _Fault(stored["reason"])

    def _check_files(self, slide_id: str) -> Header:
        header = read_header(self._folder.h5(slide_id))
        if header is None:
            raise _Fault("Its .h5 file is truncated or damaged.")
        if header.recipe is None:
            raise UnitError("Its .h5 file was made by another tool.", "Move it away, and run extract again.")
        if changes := self._recipe.differences(header.recipe):
            raise _Fault(f"It was made with another recipe: {'; '.join(changes)}.")
        tensor, tensor_fault = _read_pt(self._folder.pt(slide_id))
        checksum = 0
        with opened(self._folder, slide_id) as h5:
            if tensor is not None and (tensor.shape, tensor.dtype) != (h5["features"].shape, h5["features"].dtype):
                tensor, tensor_fault = None, "Its .pt file has another shape or type than its .h5."
            for start, block in blocks(h5["features"]):
                if not np.isfinite(block).all():
                    raise _Fault("Its features hold NaN or infinite values.")
                checksum = zlib.crc32(block.data, checksum)
                if tensor is not None and not np.array_equal(tensor[start : start + len(block)], block):
                    tensor_fault = tensor_fault or "Its .pt file holds other values than its .h5."
        if checksum != header.crc32:
            raise _Fault("The values in its .h5 file do not match their checksum.")
        if tensor_fault:
            raise _Fault(tensor_fault)
        return header

    def _check_inputs(self, entry: Entry, header: Header, verdict: Verdict) -> Bag | None:
        if entry.slide and header.source.get("slide") not in (None, slide_fingerprint(entry.slide)):
            raise _Fault(f"It was made from another slide than {entry.slide}.")
        if entry.bag is None:
            verdict.unchecked = "Its bag is not there, so its rows were not compared with it."
            return None
        try:
            bag = read_bag(entry.bag)
        except UnitError as error:
            raise _Fault(error.cause) from error
        with opened(self._folder, entry.id) as h5:
            rows = _rows_in_bag(bag.coords, h5["coords"][:], h5["failed_coords"][:])
            if rows is None or header.source["bag"] != bag.digest:
                raise _Fault(f"Its rows do not match the bag {entry.bag}.")
            if entry.slide is None and not bag.pixels:
                verdict.unchecked = (
                    "Its slide is not there, so nothing was compared with it; --slides says where it is."
                )
            elif self._wishes.recompute:
                chosen = np.sort(self._random.permutation(len(rows))[: self._wishes.recompute])
                fresh = self._recomputer.embed(entry, bag, rows[chosen])
                verdict.recomputed = float(relative_distances(h5["features"][chosen], fresh).max())
                if not verdict.recomputed <= TOLERANCES[self._recipe.precision]:
                    raise _Misvalued(f"Patches that were embedded again differ by up to {verdict.recomputed:.2%}.")
        return bag

    def _compare(self, entry: Entry, bag: Bag, folder: Path, verdict: Verdict) -> None:
        """Rows that both tools made are compared as stored. Of theirs that we lack, a sample is embedded."""
        if not (path := folder / f"{entry.id}.h5").exists():
            verdict.unchecked = f"It is not among the features in {folder}."
            return
        remedy = "Check the encoder, the weights and --transparent black; see docs/migrating.md."
        try:
            with h5py.File(path, "r", locking=False) as h5:
                theirs, coords, attributes = (
                    h5["features"][:],
                    h5["coords"][:].astype(np.int64),
                    dict(h5["coords"].attrs),
                )
        except (OSError, KeyError) as error:
            raise UnitError(f"Cannot read {path}: {brief(error)}.", "It needs `features` and `coords`.") from error
        with opened(self._folder, entry.id) as h5:
            ours, side = h5["features"][:], h5["coords"].attrs["patch_size_level0"]
            same_size = attributes.get("patch_size_level0", side) == side
            row_of = {tuple(xy): row for row, xy in enumerate(h5["coords"][:].tolist()) if same_size}
        if theirs.shape != (len(coords), *ours.shape[1:]):
            raise UnitError(f"{path} has features of the shape {theirs.shape}, and ours are {ours.shape}.", remedy)
        rows = np.array([row_of.get(tuple(xy), -1) for xy in coords.tolist()])
        shared, others = np.flatnonzero(rows >= 0), np.flatnonzero(rows < 0)
        distances = [relative_distances(ours[rows[shared]], theirs[shared])] if len(shared) else []
        if len(others) and entry.slide and not bag.pixels:
            chosen = self._random.permutation(others)[: self._wishes.recompute or _FOREIGN_SAMPLE]
            # CLAM's files do not say how large their patches were, so they are taken to be like ours.
            their_bag = read_bag(path) if "target_magnification" in attributes else replace(bag, coords=coords)
            distances.append(relative_distances(self._recomputer.embed(entry, their_bag, chosen), theirs[chosen]))
        if not distances:
            verdict.unchecked = f"It shares no patch with {path}."
            return
        verdict.against = float(np.concatenate(distances).max())
        if not verdict.against <= max(OTHER_TOOLS, TOLERANCES[self._recipe.precision]):
            raise UnitError(f"Its rows differ from those in {path} by up to {verdict.against:.2%}.", remedy)


class _Misvalued(_Fault):
    """Whole files with wrong values, which only recomputing shows."""


def _read_pt(path: Path) -> tuple[np.ndarray | None, str]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                return None, "The values in its .pt file do not match their checksum."
        tensor: Any = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return tensor.numpy(), ""
    except FileNotFoundError:
        return None, "Its .pt file is missing."
    except (OSError, RuntimeError, TypeError, AttributeError, zipfile.BadZipFile, pickle.UnpicklingError):
        return None, "Its .pt file is truncated or damaged."


def _rows_in_bag(bag: np.ndarray, coords: np.ndarray, failed: np.ndarray) -> np.ndarray | None:
    """The bag's row for each stored row, or None unless they are the bag's, in order, less the failed."""
    kept = np.ones(len(bag), bool)
    lost = Counter(map(tuple, failed.tolist()))
    for row, xy in enumerate(map(tuple, bag.tolist()) if lost else ()):
        if lost[xy] > 0:
            kept[row], lost[xy] = False, lost[xy] - 1
    return np.flatnonzero(kept) if np.array_equal(bag[kept], coords) and not lost.total() else None


def _feature_folder(root: Path) -> Path:
    """CLAM's feature folder, TRIDENT's, or the one above either."""
    nested = [
        path for pattern in ("h5_files", "features*", "*/features_*") for path in root.glob(pattern) if path.is_dir()
    ]
    found = [root] if any(root.glob("*.h5")) else nested
    if len(found) != 1:
        raise RunError(f"{root} holds {len(found)} sets of features.", "Give --against the folder with the .h5 files.")
    return found[0]
