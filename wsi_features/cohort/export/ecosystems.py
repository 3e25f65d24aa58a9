"""One slide for data tools and for QuPath: Parquet, AnnData and GeoJSON."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from wsi_features.cohort.export.formats import Exported, Format, usual_keys
from wsi_features.store.files import publish

_SHAPES = "tiles"
_LINK_TO_SHAPES = {"region": _SHAPES, "region_key": "library_id", "instance_key": "tile_id"}


def _columns(slide: Exported) -> dict[str, np.ndarray]:
    if not (measures := slide.measures):
        return {}
    shares = {f"share_{name}": values for name, values in measures.class_shares.items()}
    return {"tissue_share": measures.tissue_share, "sharpness": measures.sharpness, **shares}


def _about(slide: Exported) -> dict[str, Any]:
    return {"encoder": slide.encoder, **slide.attributes}


def _parquet(slide: Exported, paths: list[Path]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    columns = {"x": slide.coords[:, 0], "y": slide.coords[:, 1], **_columns(slide)}
    types = {"slide_id": pa.string()} | {name: pa.from_numpy_dtype(values.dtype) for name, values in columns.items()}
    schema = pa.schema(
        types | {"features": pa.list_(pa.float32(), slide.shape[1])}, {"wsi_features": json.dumps(_about(slide))}
    )

    def write(file: BinaryIO) -> None:
        with parquet.ParquetWriter(file, schema, use_dictionary=["slide_id"]) as writer:
            for start, block in slide.blocks():
                features = pa.FixedSizeListArray.from_arrays(block.astype(np.float32).ravel(), slide.shape[1])
                own = [values[start : start + len(block)] for values in columns.values()]
                writer.write_table(pa.table([[slide.name] * len(block), *own, features], schema=schema))

    publish(paths[0], write, slide.staging)


def _anndata(slide: Exported, paths: list[Path]) -> None:
    import anndata
    import h5py

    features = slide.file.whole().astype(np.float32, copy=False)
    rows = np.arange(len(features))
    columns = {
        "tile_id": rows,
        "library_id": pd.Categorical([_SHAPES] * len(rows), pd.Index([_SHAPES], dtype=object)),
        "slide_id": pd.Categorical([slide.name] * len(rows), pd.Index([slide.name], dtype=object)),
    }
    columns |= {"x": slide.coords[:, 0], "y": slide.coords[:, 1]}
    # A slash would make a group. No other class can have the wide one in its place, since the two count as one letter.
    columns |= {name.replace("/", "\N{FULLWIDTH SOLIDUS}"): values for name, values in _columns(slide).items()}
    observations, variables = (pd.Index(np.arange(count).astype(str), dtype=object) for count in slide.shape)
    centres = slide.coords + slide.attributes["patch_size_level0"] / 2
    table = anndata.AnnData(
        features,
        pd.DataFrame(columns, observations),
        pd.DataFrame(index=variables),
        {"wsi_features": _about(slide), "spatialdata_attrs": _LINK_TO_SHAPES},
        obsm={"spatial": centres},
    )

    def write(file: BinaryIO) -> None:
        with h5py.File(file, "w") as h5:
            anndata.io.write_elem(h5, "/", table)

    _write_tiles(paths[1], slide, slide.coords, ({"tile_id": row} for row in range(len(rows))))
    publish(paths[0], write, slide.staging)


def _qupath(slide: Exported, paths: list[Path]) -> None:
    """QuPath opens each scene of a file alone, so each gets a file that counts from its own corner."""
    origins, values = np.array(slide.origins()), slide.values()
    columns = values | _columns(slide)
    scenes = np.searchsorted(origins[1:, 1], slide.coords[:, 1] + slide.attributes["patch_size_level0"])

    def properties(rows: np.ndarray) -> Iterator[dict[str, Any]]:
        for row in rows.tolist():
            kind = {"name": f"Cluster {values['cluster'][row]}"}
            yield {"objectType": "tile", "classification": kind, "measurements": _measurements(columns, row)}

    for scene, origin in reversed(list(enumerate(origins))):
        path = paths[0].parent / (f"scene_{scene + 1}" if scene else "") / paths[0].name
        rows = np.flatnonzero(scenes == scene)
        _write_tiles(path, slide, slide.coords[rows] - origin, properties(rows))


def _write_tiles(path: Path, slide: Exported, corners: np.ndarray, properties: Iterable[dict[str, Any]]) -> None:
    """Write a square for each patch as GeoJSON, one at a time."""
    side = int(slide.attributes["patch_size_level0"])

    def write(file: BinaryIO) -> None:
        file.write(b'{"type":"FeatureCollection","features":[')
        for number, (corner, own) in enumerate(zip(corners, properties, strict=True)):
            x, y = corner.tolist()
            ring = [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]
            feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": own}
            file.write((b"," if number else b"") + json.dumps(feature, separators=(",", ":")).encode())
        file.write(b"]}")

    publish(path, write, slide.staging)


def _measurements(columns: Mapping[str, np.ndarray], row: int) -> dict[str, float]:
    return {name: float(f"{values[row]:.6g}") for name, values in columns.items() if np.isfinite(values[row])}


ECOSYSTEMS = {
    "parquet": Format(lambda name, _: [f"{name}.parquet"], _parquet, usual_keys, library="pyarrow"),
    "anndata": Format(
        lambda name, _: [f"{name}.h5ad", f"{_SHAPES}/{name}.geojson"], _anndata, usual_keys, library="anndata"
    ),
    "qupath": Format(
        lambda name, _: [f"{name}.geojson"], _qupath, usual_keys, needs_places=True, needs_pixels=True, lasts=False
    ),
}
