"""Verifying the features of slides."""

from __future__ import annotations

import logging
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import imagecodecs
import numpy as np

from wsi_features.base.errors import ItemError, RunError, UnitError, parsing
from wsi_features.base.options.extracting import Patches, Runtime
from wsi_features.base.options.reading import Verifying
from wsi_features.encoders.backends.agreement import relative_distances
from wsi_features.engine.task import outcome_of
from wsi_features.extraction.precut_tiles import given_bag
from wsi_features.extraction.segmenters import TissueFinder
from wsi_features.extraction.status import FileState, SlideInputs, SlideStatus, slide_status, tiling_of
from wsi_features.features.feature_sets import NativeFeatures
from wsi_features.slides.bags.dialects import Bag, read_bag
from wsi_features.slides.doubts import doubts_about
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.base import NotBrightfield
from wsi_features.slides.sampling import sample_rows
from wsi_features.store.claims import is_claimed, live_claims
from wsi_features.store.feature_files import REPAIR, Header, blocks, coords_checksum, map_pt, tile_names
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.gone import is_gone
from wsi_features.store.hdf5 import attributes_of, open_h5
from wsi_features.store.identity import last_seen
from wsi_features.store.verdict import Verdict
from wsi_features.tools.verify.recompute import Recomputer

_log = logging.getLogger(__name__)
# The largest relative distance of a row from plain fp32, by precision.
TOLERANCES = {"fp32": 0.003, "tf32": 0.03, "fp16": 0.03, "bf16": 0.1, "int8": 0.35}
_OTHER_TOOLS_TOLERANCE = 0.01
_FOREIGN_SAMPLE = 8  # how many of another tool's patches that we lack are embedded for --against
_EXTRACT_AGAIN = "Run the same extract command again, which redoes it."


class _Fault(Exception):
    """Something in a slide's files is wrong, and embedding it again repairs that."""


class _WrongValues(_Fault):
    """Whole files with wrong values, which only recomputing shows."""


class Verifier:
    """Yields a verdict for each slide. It reads every file, and never asks the index."""

    def __init__(self, features: NativeFeatures, options: Verifying) -> None:
        self._features = features
        self._folder = features.folder
        self._options = options
        self._recipe = features.recipe
        self._recomputer = Recomputer(self._folder, self._recipe, options.weights, options.trust_remote_code)
        self._random = np.random.default_rng(0)
        self._theirs = _feature_folder(options.against) if options.against else None

    def __iter__(self) -> Iterator[Verdict]:
        return map(self._verify, self._features.slide_ids)

    def _verify(self, slide_id: str) -> Verdict:
        verdict = Verdict(slide_id, self._folder.name)
        before = self._file_times(slide_id)
        inputs = SlideInputs(self._features.out, self._features.entry(slide_id), tiling_of(self._recipe), thorough=True)
        status = slide_status(self._folder, self._recipe, inputs)
        try:
            if status.condition is FileState.ABSENT:
                self._check_absent(status, inputs, verdict)
                return verdict
            with self._marking(status, before):
                header = self._check_files(status)
                bag = self._check_inputs(inputs, header, verdict)
            outcome = replace(status, mark=None).outcome
            if outcome.state != "done":
                raise UnitError(outcome.reason, outcome.remedy)
            if bag and self._theirs:
                self._compare(inputs, bag, self._theirs, verdict)
        except _Fault as fault:
            verdict.fault = str(fault)
            verdict.remedy = _EXTRACT_AGAIN
        except RunError:
            raise
        except Exception as error:  # noqa: BLE001  one slide never stops the rest
            _log.debug("%s failed", slide_id, exc_info=True)
            outcome = outcome_of(UnitError(error.cause) if isinstance(error, ItemError) else error, slide_id, "")
            verdict.fault = outcome.reason
            verdict.remedy = outcome.remedy
        return verdict

    def _file_times(self, slide_id: str) -> list[str]:
        paths = (self._folder.h5(slide_id), self._folder.pt(slide_id))
        with suppress(OSError):
            return [last_seen(path.stat()) for path in paths if path.exists()]
        return []

    @contextmanager
    def _marking(self, status: SlideStatus, before: list[str]) -> Iterator[None]:
        """Mark a faulty slide.

        A mark tells the next run to redo the slide, and keeps it out of exports. The files stay as they are.
        """
        slide_id = status.slide_id
        try:
            yield
        except _Fault as fault:
            if is_claimed(slide_id, live_claims(self._features.out.claims)) or self._file_times(slide_id) != before:
                raise UnitError("A run is working on it.", "Verify it again when that has ended.") from fault
            with suppress(RunError):  # a read-only folder can still be verified
                self._folder.mark_faulty(slide_id, str(fault), recomputed=isinstance(fault, _WrongValues))
            raise
        if status.mark and status.mark.recomputed and not self._options.recompute:
            raise _Fault(status.mark.reason)
        if status.mark:
            with suppress(OSError):
                self._folder.fault(slide_id).unlink()

    def _check_absent(self, status: SlideStatus, inputs: SlideInputs, verdict: Verdict) -> None:
        outcome = status.outcome
        if outcome.state != "empty":
            raise UnitError(f"It has no features. {outcome.reason}".strip(), outcome.remedy or _EXTRACT_AGAIN)
        if self._options.recompute and inputs.has_slide and inputs.own_bag:
            with open_slide(inputs.entry.required_slide(), scene=inputs.entry.scene) as slide:
                verdict.warnings = list(doubts_about(inputs.entry, slide, None))
            _check_placement(inputs)

    def _check_files(self, status: SlideStatus) -> Header:
        slide_id = status.slide_id
        header = status.header
        is_ours = header is not None and header.recipe is not None
        is_blocked_by_ours = status.condition is FileState.BLOCKED and is_ours
        if status.condition in (FileState.DAMAGED, FileState.CHANGED) or is_blocked_by_ours:
            raise _Fault(status.reason)
        if header is None or status.condition not in (FileState.DONE, FileState.NO_PT):
            raise UnitError(status.reason, status.remedy)
        tensor = None
        tensor_fault = ""
        if self._folder.keeps_pt or self._folder.pt(slide_id).exists():
            tensor, tensor_fault = _read_pt(self._folder.pt(slide_id))
        checksum = 0
        with _as_fault(), _open_features(self._folder, slide_id) as h5:
            if tensor is not None and (tensor.shape, tensor.dtype) != (h5["features"].shape, h5["features"].dtype):
                tensor = None
                tensor_fault = "Its .pt file has another shape or type than its .h5."
            for start, block in blocks(h5["features"]):
                if not np.isfinite(block).all():
                    raise UnitError("Its features hold NaN or infinite values.")
                checksum = imagecodecs.deflate_crc32(cast(bytes, block.data.cast("B")), checksum)  # quicker than zlib
                if tensor is not None and not np.array_equal(tensor[start : start + len(block)], block):
                    tensor_fault = tensor_fault or "Its .pt file holds other values than its .h5."
        if checksum != header.crc32:
            raise _Fault("The values in its .h5 file do not match their checksum.")
        if tensor_fault:
            raise _Fault(tensor_fault)
        return header

    def _check_inputs(self, inputs: SlideInputs, header: Header, verdict: Verdict) -> Bag | None:
        """Compare the rows with the bag, and with --recompute with the slide. Return the bag, if it is there."""
        entry = inputs.entry
        with _as_fault(), _open_features(self._folder, entry.id) as h5:
            coords = h5["coords"][:]
            failed = h5["failed_coords"][:]
        path = entry.bag or self._features.out.bag(entry.id)
        bag = None
        rows = None
        if entry.tiles and path.is_dir():
            with _as_fault():
                bag = given_bag(entry)
                rows = np.flatnonzero(np.isin(bag.tile_names, tile_names(self._folder.h5(entry.id))))
            if header.source["bag"] != bag.digest or not np.array_equal(bag.coords[rows], coords):
                raise _Fault(f"Its rows do not match the tiles in {path}.")
        elif path.is_file():
            with _as_fault():
                bag = read_bag(path)
            chosen = sample_rows(bag.coords, header.sample or len(bag.coords))
            kept = _rows_in_bag(bag.coords[chosen], coords, failed)
            rows = None if kept is None else chosen[kept]
            if rows is None or header.source["bag"] != bag.digest:
                raise _Fault(f"Its rows do not match the bag {path}.")
        if header.coords_crc32 not in (None, coords_checksum(coords, failed)):
            raise _Fault("The coordinates in its .h5 file do not match their checksum.")
        if bag is None or rows is None:
            verdict.unchecked = "Its bag is not there, so its rows were not compared with it."
        elif not inputs.has_slide and not bag.pixels:
            verdict.unchecked = "Its slide is not there, so nothing was compared with it; --slides says where it is."
        elif self._options.recompute:
            try:
                self._recompute(inputs, header, bag, rows, verdict)
            except NotBrightfield as error:
                raise _WrongValues(error.cause) from error
            except _Fault:
                raise
            except UnitError:
                _check_placement(inputs)  # the bag of a misread slide may not fit it
                raise
        return bag

    def _recompute(self, inputs: SlideInputs, header: Header, bag: Bag, rows: np.ndarray, verdict: Verdict) -> None:
        chosen = np.sort(self._random.permutation(len(rows))[: self._options.recompute])
        with self._recomputer.open(inputs.entry, bag) as items:
            verdict.warnings = items.warnings
            if items.grave_doubt:
                raise _WrongValues(items.grave_doubt.cause)
            if items.recoloured and "colours" not in header.source:
                raise _WrongValues("It was embedded with the wrong colours: its tiles are not stored as its tags say.")
            if items.attributes["patch_size_level0"] != header.attributes["patch_size_level0"]:
                raise _WrongValues("The patch_size_level0 in its .h5 file is not its bag's.")
            _check_placement(inputs)
            fresh = self._recomputer.embed(items, rows[chosen])
        with _open_features(self._folder, inputs.entry.id) as h5:
            verdict.recomputed = float(relative_distances(h5["features"][chosen], fresh).max())
        if not verdict.recomputed <= TOLERANCES[self._recipe.precision]:  # written so that NaN fails too
            raise _WrongValues(f"Patches that were embedded again differ by up to {verdict.recomputed:.2%}.")

    def _compare(self, inputs: SlideInputs, bag: Bag, folder: Path, verdict: Verdict) -> None:
        """Compare with another tool's features. Of the patches that only it has, a few are embedded now."""
        entry = inputs.entry
        path = folder / f"{entry.id}.h5"
        if not path.exists():
            verdict.unchecked = f"It is not among the features in {folder}."
            return
        remedy = "Check the encoder, the weights and --transparent black; see docs/migrating.md."
        with parsing(UnitError, f"Cannot read {path}", "It needs `features` and `coords`."), open_h5(path) as h5:
            theirs = h5["features"][:]
            coords = h5["coords"][:].astype(np.int64)
            attributes = attributes_of(h5["coords"], ("patch_size_level0", "target_magnification"))
        with _open_features(self._folder, entry.id) as h5:
            ours = h5["features"][:]
            side = h5["coords"].attrs["patch_size_level0"]
            our_coords = h5["coords"][:].tolist()
            row_of: dict[tuple[int, ...], int] = {}
            if attributes.get("patch_size_level0", side) == side:  # patches of two sizes differ, wherever they lie
                row_of = {tuple(xy): row for row, xy in enumerate(our_coords)}
        if theirs.shape != (len(coords), *ours.shape[1:]):
            raise UnitError(f"{path} has features of the shape {theirs.shape}, and ours are {ours.shape}.", remedy)
        rows = np.array([row_of.get(tuple(xy), -1) for xy in coords.tolist()])
        shared = np.flatnonzero(rows >= 0)
        others = np.flatnonzero(rows < 0)
        distances = [relative_distances(ours[rows[shared]], theirs[shared])] if len(shared) else []
        if len(others) and inputs.has_slide and not bag.pixels:
            chosen = self._random.permutation(others)[: self._options.recompute or _FOREIGN_SAMPLE]
            # CLAM's files do not say how large their patches were, so they are taken to be like ours.
            their_bag = read_bag(path) if "target_magnification" in attributes else replace(bag, coords=coords)
            with self._recomputer.open(entry, their_bag) as items:
                distances.append(relative_distances(self._recomputer.embed(items, chosen), theirs[chosen]))
        if not distances:
            verdict.unchecked = f"It shares no patch with {path}."
            return
        verdict.against = float(np.concatenate(distances).max())
        if not verdict.against <= max(_OTHER_TOOLS_TOLERANCE, TOLERANCES[self._recipe.precision]):
            raise UnitError(f"Its rows differ from those in {path} by up to {verdict.against:.2%}.", remedy)


@contextmanager
def _open_features(folder: EncoderFolder, slide_id: str) -> Iterator[Any]:
    with parsing(UnitError, f"{folder.h5(slide_id)} is damaged", REPAIR), open_h5(folder.h5(slide_id)) as h5:
        yield h5


@contextmanager
def _as_fault() -> Iterator[None]:
    try:
        yield
    except UnitError as error:
        raise _Fault(error.cause) from error


def _check_placement(inputs: SlideInputs) -> None:
    """Tile a slide again if its bag may be misplaced, and compare the two."""
    bag_file = inputs.own_bag
    if not (bag_file and bag_file.stored and inputs.can_compare_bag() and bag_file.may_be_misplaced()):
        return
    tiled = bag_file.make(TissueFinder(Patches(), Runtime()))
    if tiled.bag.digest != bag_file.stored.digest:
        raise _WrongValues("Its patches lie in the wrong places: its mask or its pixels were misread in tiling.")


def _read_pt(path: Path) -> tuple[np.ndarray | None, str]:
    """Return the values, or else the fault.

    A missing file is no fault of the slide's: it is written just after the .h5, and any run derives it.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                return None, "The values in its .pt file do not match their checksum."
        return map_pt(path).numpy(), ""
    except Exception as error:  # noqa: BLE001  zipfile and torch raise errors of every type
        if is_gone(error):
            return None, ""
        return None, "Its .pt file is truncated or damaged."


def _rows_in_bag(bag: np.ndarray, coords: np.ndarray, failed: np.ndarray) -> np.ndarray | None:
    """Return the bag's row for each stored row, or None unless they are the bag's, in order, less the failed."""
    kept = np.ones(len(bag), bool)
    lost = Counter(tuple(xy) for xy in failed.tolist())
    if lost:
        for row, xy in enumerate(bag.tolist()):
            place = tuple(xy)
            if lost[place] > 0:
                kept[row] = False
                lost[place] -= 1
    if lost.total() or not np.array_equal(bag[kept], coords):
        return None
    return np.flatnonzero(kept)


def _feature_folder(root: Path) -> Path:
    """Return CLAM's feature folder, TRIDENT's, or the one above either."""
    if any(root.glob("*.h5")):
        return root
    nested: list[Path] = []
    for pattern in ("h5_files", "features*", "*/features_*"):
        nested += [path for path in root.glob(pattern) if path.is_dir()]
    if len(nested) != 1:
        raise RunError(f"{root} holds {len(nested)} sets of features.", "Give --against the folder with the .h5 files.")
    return nested[0]
