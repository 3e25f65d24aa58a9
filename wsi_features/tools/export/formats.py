"""What an export's format must provide, and the formats of CLAM, TRIDENT and STAMP."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from wsi_features.base.errors import UnitError
from wsi_features.features.feature_file import NO_PLACE, FeatureFile
from wsi_features.features.maps.patch_map import Scores
from wsi_features.features.samples import sample_attributes
from wsi_features.slides.bags.measures import write_measures
from wsi_features.slides.grid import PatchMeasures
from wsi_features.store.feature_files import write_pt
from wsi_features.store.files import publish
from wsi_features.store.gone import remove

_BLOCK_BYTES = 16 << 20
_TITAN_MICRONS = 256.0
_MAGNIFICATIONS = ((0.16, 80), (0.2, 60), (0.3, 40), (0.6, 20), (1.2, 10), (2.4, 5))  # TRIDENT's, by mpp below


@dataclass(frozen=True, kw_only=True)
class SlideToWrite:
    """One slide, as a format's writer gets it."""

    name: str
    encoder: str  # as the other tool calls it
    file: FeatureFile
    coords: np.ndarray
    overlap: int
    staging: Path
    measures: PatchMeasures | None
    maps: Mapping[str, Scores]
    origins: Callable[[], list[tuple[int, int]]]  # where QuPath counts from, in each of its scenes
    values: Callable[[], dict[str, np.ndarray]]  # each patch's cluster, attention and evidence

    @property
    def attributes(self) -> Mapping[str, Any]:
        # A doubt may quote a file's name, which an export must be able to withhold.
        return {name: value for name, value in self.file.attributes.items() if name != "doubts"}

    @property
    def shape(self) -> tuple[int, int]:
        return self.file.count, self.file.width

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the rows in pieces, each with its first row's number."""
        start = 0
        for block in self.file.blocks(_BLOCK_BYTES):
            yield start, block
            start += len(block)


@dataclass(frozen=True)
class Format:
    files: Callable[[str, str], list[str]]  # for a slide's name and the encoder's; the first has the features
    write: Callable[[SlideToWrite, list[Path]], None]
    key_columns: Callable[[str, str], dict[str, str]]  # for a slide's name and its patient
    library: str | None = None  # which the extra of the format's name installs
    patient_table: str | None = None  # the file for a table with a row for each patient, if the tool wants one
    needs_coords: bool = False
    needs_level0: bool = False  # they must count level-0 pixels, and not µm
    is_reusable: bool = True  # its files depend on nothing but the slide's own features and bag


def usual_keys(name: str, patient: str) -> dict[str, str]:
    return {"case_id": patient, "slide_id": name}


def _write_h5(
    path: Path,
    slide: SlideToWrite,
    coords: np.ndarray,
    attributes: Mapping[str, Mapping[str, Any]],
    features: tuple[str, type] | None = ("features", np.float32),  # CLAM's trainer does not cast
) -> None:
    def write(file: BinaryIO) -> None:
        with h5py.File(file, "w") as h5:
            h5["coords"] = coords
            if slide.measures:
                write_measures(h5, slide.measures)
            for name, scores in slide.maps.items():
                h5[f"maps/{name}"] = scores.probabilities
                h5[f"maps/{name}"].attrs["classes"] = [_text(class_name) for class_name in scores.classes]
            if features:
                key, dtype = features
                dataset = h5.create_dataset(key, slide.shape, dtype)
                for start, block in slide.blocks():
                    dataset[start : start + len(block)] = _cast(block, dtype)
            for name, values in attributes.items():
                h5[name].attrs.update(values)

    publish(path, write, slide.staging)


def _cast(block: np.ndarray, dtype: type) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return block.astype(dtype, copy=False)
    except FloatingPointError as error:
        raise UnitError("Its values overflow STAMP's float16.", "Use another format.") from error


def _clam(slide: SlideToWrite, paths: list[Path]) -> None:
    remove(paths[1])  # never an old .pt beside a new .h5
    sample = sample_attributes(slide.attributes)
    if slide.file.is_at_level0:
        side = slide.attributes["patch_size_level0"]
        _write_h5(paths[0], slide, slide.coords, {"coords": {"patch_size_level0": side, **sample}})
    else:  # CLAM trains without coordinates, and would draw these at the wrong places
        _write_h5(paths[0], slide, np.full_like(slide.coords, NO_PLACE), {"coords": sample})
    publish(paths[1], lambda file: write_pt(file, paths[0]), slide.staging)


def _trident(slide: SlideToWrite, paths: list[Path]) -> None:
    # The bag holds only the rows that have features, since torchmil takes its coordinates from there.
    stored = slide.attributes
    features, bag = paths
    attributes = {
        name: stored[name]
        for name in ("patch_size", "patch_size_level0", "level0_width", "level0_height")
        if name in stored
    }
    attributes |= {"name": slide.name, "savetodir": _text(bag.parents[1]), "overlap": slide.overlap}
    magnification = _magnification(stored.get("level0_mpp"))
    if magnification:
        # TRIDENT derives a patch's extent from their ratio, so that must be the true one.
        target = magnification * stored["patch_size"] / stored["patch_size_level0"]
        attributes |= {"level0_magnification": magnification, "target_magnification": target}
    about = {"name": slide.name, "savetodir": _text(features.parent), "encoder": slide.encoder}
    attributes |= sample_attributes(stored)
    _write_h5(bag, slide, slide.coords, {"coords": attributes}, features=None)
    _write_h5(features, slide, slide.coords, {"coords": attributes, "features": about})


def _magnification(mpp: float | None) -> int | None:
    """Return the magnification that TRIDENT gives a slide of this scale, if any."""
    if mpp is None:
        return None
    for limit, magnification in _MAGNIFICATIONS:
        if mpp < limit:
            return magnification
    return None


def _stamp(slide: SlideToWrite, paths: list[Path]) -> None:
    stored = slide.attributes
    mpp = stored.get("level0_mpp")
    if mpp is None:
        if stored.get("level0_is_assumed"):
            slide.file.require_level0()
        raise UnitError(
            "STAMP counts in µm, and its mpp is unknown.", "Add an mpp column, and run extract with --redo-changed."
        )
    root: dict[str, Any] = {"extractor": slide.encoder, "unit": "um", "feat_type": "tile"}
    microns = stored["patch_size_level0"] * mpp
    coords = slide.coords * mpp
    if slide.encoder == "conch1_5" and abs(microns / _TITAN_MICRONS - 1) < 0.1:
        # STAMP's TITAN takes every patch for 256 µm, and rounds down in float32. Anything else merges patches.
        pixels = np.round(slide.coords * stored["patch_size"] / stored["patch_size_level0"])
        root["true_tile_size_um"] = microns
        microns = _TITAN_MICRONS
        coords = pixels * _TITAN_MICRONS / stored["patch_size"]
    root |= {"tile_size_um": microns, "tile_size_px": stored["patch_size"], **sample_attributes(stored)}
    _write_h5(paths[0], slide, coords.astype(np.float32), {"/": root}, ("feats", np.float16))


def _text(path: Path | str) -> str:
    return str(path).encode(errors="replace").decode()


FORMATS = {
    "clam": Format(
        lambda name, encoder: [f"h5_files/{name}.h5", f"pt_files/{name}.pt"],
        _clam,
        usual_keys,
    ),
    "trident": Format(
        lambda name, encoder: [f"features_{encoder}/{name}.h5", f"patches/{name}_patches.h5"],
        _trident,
        usual_keys,
        needs_coords=True,
        needs_level0=True,
    ),
    "stamp": Format(
        lambda name, encoder: [f"{encoder}/{name}.h5"],
        _stamp,
        lambda name, patient: {"PATIENT": patient, "FILENAME": f"{name}.h5"},
        patient_table="clini_table.csv",
        needs_coords=True,
    ),
}
