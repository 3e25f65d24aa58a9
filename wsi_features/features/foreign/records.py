"""The small files in which other tools note how their features were made, and from which slides."""

import json
import pickle
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from wsi_features.base.errors import RunError, UnitError, parsing
from wsi_features.slides.readers.storage.names import base_name, without_suffix

# Slideflow writes the first and STAMP 1 the second. The others may be about anything.
RECORD_NAMES = ("bags_config.json", "info.json", "config.json", "metadata.json", "meta.json")
FILE_MAP = "file_map.dat"
_ENCODER_KEYS = ("extractor", "encoder", "encoder_name", "feature_extractor", "model_name")
_NUMBER_KEYS = {
    "tile_px": ("tile_px", "tile_size_px", "patch_size"),
    "tile_um": ("tile_um", "tile_size_um", "microns"),
    "tile_mpp": ("tile_mpp", "target_mpp"),
}


def read_records(paths: Iterable[Path]) -> dict[str, Any]:
    """Gather `encoder`, `tile_px`, `tile_um`, `tile_mpp` and `coords_level`, as far as stated. Earlier files win."""
    record: dict[str, Any] = {}
    for path in paths:
        with parsing(UnitError, f"Cannot read {path}", "Mend it, or move it away."):
            try:
                content = json.loads(path.read_bytes())
            except ValueError:
                if path.name == RECORD_NAMES[0]:
                    raise
                continue
            if isinstance(content, dict):
                record = _translated(content) | record
    return record


def _translated(content: dict[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key in _ENCODER_KEYS:
        encoder = _encoder_name(content.get(key))
        if encoder:
            record.setdefault("encoder", encoder)
    for name, keys in _NUMBER_KEYS.items():
        numbers = [content[key] for key in keys if isinstance(content.get(key), int | float) and content[key] > 0]
        if numbers:
            record[name] = numbers[0]
    magnification = re.fullmatch(r"([\d.]+)x", str(content.get("tile_um")).lower())  # Slideflow allows "20x"
    if magnification:
        record["tile_mpp"] = 10 / float(magnification[1])
    if content.get("coords_level") == 0:
        record["coords_level"] = 0
    return record


def _encoder_name(value: object) -> str | None:
    """Read an encoder's name from a record's value.

    Slideflow names a class, such as `UNIFeatures`. Its classes that serve many models get the name as an option.
    """
    if not isinstance(value, dict):
        return value if isinstance(value, str) else None
    name = value.get("name") or (value.get("kwargs") or {}).get("model_name")
    class_name = str(value.get("class", "")).rpartition(".")[2]
    return str(name or re.sub(r"_?(tile)?features$", "", class_name.lower())) or None


class _TextsOnly(pickle.Unpickler):
    """Reads lists of texts and paths. A pickle can run code only through a name that this looks up."""

    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePosixPath
        raise ValueError("it holds other objects than names, and loading those could run code")


def read_file_map(path: Path) -> dict[str, str]:
    """Give the slide's id for each of the numbers by which TIAToolbox names its files."""
    remedy = "Name the files after their slides, as in SLIDE.features.0.npy and SLIDE.position.npy, and move it away."
    with parsing(RunError, f"Cannot read the slides' names from {path}", remedy), path.open("rb") as file:
        pairs = _TextsOnly(file).load()
        return {base_name(str(output)): without_suffix(base_name(str(slide))) for slide, output in pairs}
