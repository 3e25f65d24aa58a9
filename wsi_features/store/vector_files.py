"""The files of `aggregate`: one for each slide or patient, and the table that gathers their vectors."""

import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from wsi_features.base.errors import UnitError, if_readable, parsing
from wsi_features.store.hdf5 import attributes_of, open_h5
from wsi_features.store.identity import digest
from wsi_features.store.recipe import FORMAT_VERSION

AGGREGATE_AGAIN = "Run aggregate again."


@dataclass(frozen=True, eq=False)
class VectorTable:
    """One method's vectors, with a row for each slide or patient."""

    recipe: dict[str, Any]  # the method, its weights' digest, and its options
    ids: list[str]
    features: np.ndarray
    sources: list[dict[str, str]]  # for each row: its slides, each with a digest of its features

    @property
    def checksum(self) -> int:
        description = json.dumps([self.recipe, self.ids, self.sources]).encode()
        return zlib.crc32(self.features.tobytes(), zlib.crc32(description))

    def only(self, is_kept: list[bool]) -> "VectorTable":
        rows = np.flatnonzero(is_kept).tolist()
        ids = [self.ids[row] for row in rows]
        sources = [self.sources[row] for row in rows]
        return VectorTable(self.recipe, ids, self.features[rows], sources)


def write_table(file: BinaryIO, table: VectorTable) -> None:
    with h5py.File(file, "w") as h5:
        h5["ids"] = np.array([name.encode(errors="surrogateescape") for name in table.ids], h5py.string_dtype())
        h5["features"] = table.features
        h5["sources"] = np.array([json.dumps(source) for source in table.sources], h5py.string_dtype())
        method = np.bytes_(json.dumps(table.recipe))  # of a fixed length, so that it stays out of HDF5's heap
        h5.attrs.update(format_version=FORMAT_VERSION, method=method, crc32=table.checksum)


def read_table(path: Path) -> VectorTable:
    with parsing(UnitError, f"{path} is damaged", AGGREGATE_AGAIN), open_h5(path) as h5:
        attributes = attributes_of(h5, ["method", "crc32"])
        ids = [name.decode(errors="surrogateescape") for name in h5["ids"][:]]
        recipe = json.loads(attributes["method"])
        features = h5["features"][:]
        sources = [json.loads(text) for text in h5["sources"][:]]
        table = VectorTable(recipe, ids, features, sources)
        if table.checksum != attributes["crc32"]:
            raise ValueError("its values do not match their checksum")
        return table


def is_another_tools(path: Path) -> bool:
    with if_readable(), open_h5(path) as h5:  # one that does not open is absent or damaged
        return "sources" not in h5 and "method" not in h5.attrs
    return False


def seal_of(recipe: Mapping[str, Any], sources: Mapping[str, str]) -> str:
    """Digest all that a vector was made from."""
    settings = {name: value for name, value in recipe.items() if name != "own_list"}
    return digest([settings, sources])


def write_vector(file: BinaryIO, seal: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Write one vector's file. `arrays` has the vector as `features`."""
    with h5py.File(file, "w") as h5:
        for name, values in arrays.items():
            h5[name] = values
        h5.attrs.update(stamp=np.bytes_(seal), crc32=arrays_checksum(arrays))


def read_vector(path: Path, seal: str | Callable[[dict[str, np.ndarray]], str]) -> dict[str, np.ndarray] | None:
    """Read one vector's file, or return None if it is absent or damaged, or has another seal.

    Where the right seal depends on what the file holds, `seal` is a function of its arrays.
    """
    with if_readable(), open_h5(path) as h5:
        arrays = {name: h5[name][:] for name in h5}
        attributes = attributes_of(h5, ["stamp", "crc32"])
        wanted = seal if isinstance(seal, str) else seal(arrays)
        if attributes["stamp"].decode() == wanted and attributes["crc32"] == arrays_checksum(arrays):
            return arrays
    return None


def arrays_checksum(arrays: Mapping[str, np.ndarray]) -> int:
    return zlib.crc32(b"".join(arrays[name].tobytes() for name in sorted(arrays)))
