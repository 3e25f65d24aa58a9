"""A safetensors file with a description and a seal. Opening one runs no code, and any damage or edit is noticed."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from wsi_features.base.errors import RunError, parsing
from wsi_features.store.files import publish

FORMAT_VERSIONS = {"model": 3, "map": 1}
Arrays = dict[str, np.ndarray]


def write_sealed(path: Path, kind: str, about: Mapping[str, Any], arrays: Arrays) -> None:
    """Write the arrays with their description, `about`. `kind` is one of `FORMAT_VERSIONS`."""
    arrays = {name: np.ascontiguousarray(values) for name, values in arrays.items()}
    text = json.dumps({"kind": kind, **about, "format_version": FORMAT_VERSIONS[kind]})
    content = safetensors.numpy.save(arrays, {"wsi_features": text, "sha256": _seal(text, arrays)})
    publish(path, lambda file: file.write(content))


def read_sealed(path: Path, kind: str) -> tuple[dict[str, Any], Arrays]:
    """Return the description, with the seal under `sha256`, and the arrays."""
    remedy = f"Copy it again from where the {kind} was made."
    with parsing(RunError, f"Cannot read the {kind} {path}", remedy), safetensors.safe_open(path, "np") as file:
        metadata = file.metadata() or {}
        if "wsi_features" not in metadata:
            raise RunError(f"{path} is not a {kind} that wsi-features wrote.", f"Give its {kind}.safetensors.")
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  it is no dict
    if metadata.get("sha256") != _seal(metadata["wsi_features"], arrays):
        raise RunError(f"The {kind} {path} is damaged, or has been edited.", remedy)
    about = json.loads(metadata["wsi_features"])
    if about["kind"] != kind:
        raise RunError(f"{path} is a {about['kind']}, and not a {kind}.", f"Give a {kind}.safetensors.")
    if about["format_version"] > FORMAT_VERSIONS[kind]:
        raise RunError(f"{path} was written by a newer wsi-features.", "Upgrade wsi-features.")
    return about | {"sha256": metadata["sha256"]}, arrays


def under(prefix: str, arrays: Arrays) -> Arrays:
    """Take the arrays whose names begin with the prefix, and remove it."""
    return {name.removeprefix(prefix): values for name, values in arrays.items() if name.startswith(prefix)}


def _seal(text: str, arrays: Arrays) -> str:
    seal = hashlib.sha256(text.encode())
    for name, values in sorted(arrays.items()):
        seal.update(f"{name} {values.dtype} {values.shape}".encode())
        seal.update(values.tobytes())
    return seal.hexdigest()
