"""Another tool's file as named arrays, whether it is HDF5, PyTorch's or NumPy's."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from wsi_features.store.feature_files import map_pt
from wsi_features.store.hdf5 import attributes_of, open_h5

SUFFIXES = (".h5", ".hdf5", ".pt", ".pth", ".npz", ".npy")  # in order of preference
_FEATURE_KEYS = ("features", "feats", "patch_embeddings", "embeddings", "feature", "embedding", "feat", "tile_embeds")
_COORDS_KEYS = ("coords", "coordinates", "coord", "locations", "positions", "xy")
_DERIVED_KEYS = ("ids", "attention", "scores")  # in files that are made from features


@contextmanager
def open_arrays(path: Path) -> Iterator[Mapping[str, Any]]:
    """Yield the file's arrays by name, without reading them where that can be helped. No code in it is run."""
    if path.suffix in (".h5", ".hdf5"):
        with open_h5(path) as h5:
            yield {name: node for name, node in h5.items() if isinstance(node, h5py.Dataset)}
    elif path.suffix == ".npz":
        with np.load(path) as arrays:
            yield dict(arrays)
    elif path.suffix == ".npy":
        yield {"features": np.load(path, "r")}
    elif path.suffix == ".csv":  # of positions
        yield _columns(path)
    else:
        yield _tensors(path)


def _columns(path: Path) -> dict[str, np.ndarray]:
    """Read a table of positions. Without titles, as NumPy saves it, the whole is one array."""
    import pandas as pd

    def read(header: int | None, count: int | None = None) -> pd.DataFrame:
        return pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", header=header, nrows=count)

    first_row = read(header=None, count=1).to_numpy()
    if first_row.dtype.kind not in "fi" or np.isnan(first_row).any():
        table = read(header=0).select_dtypes("number")
        return {str(title).strip().lower(): column.to_numpy() for title, column in table.items()}
    may_be_titles = np.array_equal(first_row[0], range(first_row.size))  # pandas numbers untitled columns
    return {} if may_be_titles else {"coords": read(header=None).to_numpy(float)}


def _tensors(path: Path) -> dict[str, np.ndarray]:
    import torch

    try:
        content = map_pt(path) if zipfile.is_zipfile(path) else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("it holds other objects than tensors, and loading those could run code") from error
    tensors = content if isinstance(content, dict) else {"features": content}
    arrays = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor):
            convertible = tensor.float() if tensor.dtype == torch.bfloat16 else tensor  # NumPy has no bfloat16
            arrays[str(name)] = convertible.detach().numpy()
    return arrays


def features_key(arrays: Mapping[str, Any]) -> str | None:
    """Find the features by their name, or else as the only table of fractions."""
    if any(name in arrays for name in _DERIVED_KEYS):
        return None
    tables = [name for name, array in arrays.items() if array.dtype.kind == "f" and array.ndim >= 2]
    tables = [name for name in tables if name != coords_key(arrays) and name != "class_shares"]
    only_table = tables[0] if len(tables) == 1 else None
    return _first_key(arrays, _FEATURE_KEYS) or only_table


def coords_key(arrays: Mapping[str, Any]) -> str | None:
    return _first_key(arrays, _COORDS_KEYS)


def _first_key(arrays: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    """Find the first of the keys that names an array, in any letter case."""
    by_lower_case = {name.lower(): name for name in arrays}
    for key in keys:
        if key in by_lower_case:
            return by_lower_case[key]
    return None


def stated_attributes(arrays: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Gather those attributes from an HDF5 file's root and datasets, as plain values."""
    datasets = [array for array in arrays.values() if isinstance(array, h5py.Dataset)]
    if not datasets:
        return {}
    attributes: dict[str, Any] = {}
    for node in [datasets[0].file, *datasets]:
        attributes |= attributes_of(node, names)
    return {
        name: value.decode() if isinstance(value, bytes) else np.asarray(value).tolist()
        for name, value in attributes.items()
    }


class RowView:
    """An array of features as (N, D), though it may be stored with further axes of 1, or as (D, N)."""

    def __init__(self, array: Any, is_transposed: bool) -> None:
        self._array = array
        self._is_transposed = is_transposed

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        array = self._array
        if array.ndim == 1:  # one vector for the whole slide
            return _numbers(array[...])[None][rows]
        if array.ndim > 2 and array.shape[0] != 1:  # its other axes of 1 may lie anywhere
            return _numbers(array[...]).reshape(len(array), -1)[rows]
        leading = (0,) * (array.ndim - 2)
        if isinstance(rows, np.ndarray):  # HDF5 is slow to pick single rows, and a slice of the others copies nothing
            return self[:][rows]
        if self._is_transposed:
            return _numbers(array[(*leading, slice(None), rows)]).T
        return _numbers(array[(*leading, rows)])


def _numbers(values: np.ndarray) -> np.ndarray:
    # HDF5 has no bfloat16, so Mussel stores it as two opaque bytes, which are the upper half of a float32.
    if values.dtype.kind == "V":
        return (np.ascontiguousarray(values).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return values
