"""One slide's features as another tool stores them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from wsi_features.cohort.features import Features
from wsi_features.errors import UnitError
from wsi_features.store.files import publish

_STAMP_NAMES = {"uni_v1": "uni", "uni_v2": "uni2", "conch_v1": "conch", "conch_v15": "conch1_5"}
_STAMP_NAMES |= {"hoptimus0": "h-optimus-0", "hoptimus1": "h-optimus-1"}
_MAGNIFICATIONS = ((0.16, 80), (0.2, 60), (0.3, 40), (0.6, 20), (1.2, 10), (2.4, 5))  # TRIDENT's, by mpp below


@dataclass(frozen=True)
class Exported:
    name: str
    encoder: str
    bag: Features
    attributes: Mapping[str, Any]


@dataclass(frozen=True)
class Format:
    files: Callable[[str, str], list[str]]  # for a slide's name and the encoder's
    write: Callable[[Exported, list[Path]], None]
    key_columns: Callable[[str, str], dict[str, str]]  # for a slide's name and its patient


def _write_h5(path: Path, datasets: Mapping[str, np.ndarray], attributes: Mapping[str, Mapping[str, Any]]) -> None:
    def write(file: BinaryIO) -> None:
        with h5py.File(file, "w") as h5:
            h5.update(datasets)
            for name, values in attributes.items():
                h5[name].attrs.update(values)

    publish(path, write)


def _clam(slide: Exported, paths: list[Path]) -> None:
    import torch

    features = slide.bag.features.astype(np.float32, copy=False)  # its trainer does not cast
    size = {"patch_size_level0": slide.bag.patch_size_level0}
    _write_h5(paths[0], {"features": features, "coords": slide.bag.coords}, {"coords": size})
    publish(paths[1], lambda file: torch.save(torch.from_numpy(features), file))


def _trident(slide: Exported, paths: list[Path]) -> None:
    """The bag holds only the rows that have features, since torchmil takes its coordinates from there."""
    bag, stored = slide.bag, slide.attributes
    attributes = {
        name: stored[name]
        for name in ("patch_size", "patch_size_level0", "level0_width", "level0_height")
        if name in stored
    }
    attributes |= {"name": slide.name, "savetodir": str(paths[0].parents[1]), "overlap": _overlap(bag)}
    if magnification := next((value for limit, value in _MAGNIFICATIONS if stored.get("level0_mpp", 99) < limit), None):
        # TRIDENT derives a patch's extent from their ratio, so that must be the true one.
        target = magnification * stored["patch_size"] / bag.patch_size_level0
        attributes |= {"level0_magnification": magnification, "target_magnification": target}
    about = {"name": slide.name, "savetodir": str(paths[1].parent), "encoder": slide.encoder}
    _write_h5(paths[0], {"coords": bag.coords}, {"coords": attributes})
    datasets = {"features": bag.features.astype(np.float32, copy=False), "coords": bag.coords}
    _write_h5(paths[1], datasets, {"coords": attributes, "features": about})


def _overlap(bag: Features) -> int:
    return (bag.recipe["patches"]["grid"] or {}).get("overlap", 0)


def _stamp(slide: Exported, paths: list[Path]) -> None:
    bag, mpp = slide.bag, slide.attributes.get("level0_mpp")
    if mpp is None:
        raise UnitError(
            "STAMP counts in µm, and its mpp is unknown.", "Add an mpp column, and redo it with --overwrite."
        )
    if np.abs(bag.features).max() > np.finfo(np.float16).max:
        raise UnitError("Its values overflow STAMP's float16.", "Use another format.")
    root = {"extractor": _STAMP_NAMES.get(slide.encoder, slide.encoder), "unit": "um", "feat_type": "tile"}
    root |= {"tile_size_um": bag.patch_size_level0 * mpp, "tile_size_px": slide.attributes["patch_size"]}
    datasets = {"feats": bag.features.astype(np.float16), "coords": (bag.coords * mpp).astype(np.float32)}
    _write_h5(paths[0], datasets, {"/": root})


FORMATS = {
    "clam": Format(
        lambda name, encoder: [f"h5_files/{name}.h5", f"pt_files/{name}.pt"],
        _clam,
        lambda name, patient: {"case_id": patient, "slide_id": name},
    ),
    "trident": Format(
        lambda name, encoder: [f"patches/{name}_patches.h5", f"features_{encoder}/{name}.h5"],
        _trident,
        lambda name, patient: {"case_id": patient, "slide_id": name},
    ),
    "stamp": Format(
        lambda name, encoder: [f"{_STAMP_NAMES.get(encoder, encoder)}/{name}.h5"],
        _stamp,
        lambda name, patient: {"PATIENT": patient, "FILENAME": f"{name}.h5"},
    ),
}
