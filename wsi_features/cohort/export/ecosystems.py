"""One slide for data tools and for QuPath: Parquet, AnnData and GeoJSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from wsi_features.cohort.export.formats import Exported, Format, usual_keys
from wsi_features.store.files import publish, write_text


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
        "slide_id": pd.Categorical([slide.name] * len(rows), pd.Index([slide.name], dtype=object)),
    }
    columns |= {"x": slide.coords[:, 0], "y": slide.coords[:, 1]}
    columns |= {
        name.replace("/", "_"): values for name, values in _columns(slide).items()
    }  # a slash would make a group
    observations, variables = (pd.Index(np.arange(count).astype(str), dtype=object) for count in slide.shape)
    centres = slide.coords + slide.attributes["patch_size_level0"] / 2
    table = anndata.AnnData(
        features,
        pd.DataFrame(columns, observations),
        pd.DataFrame(index=variables),
        {"wsi_features": _about(slide)},
        obsm={"spatial": centres},
    )

    def write(file: BinaryIO) -> None:
        with h5py.File(file, "w") as h5:
            anndata.io.write_elem(h5, "/", table)

    publish(paths[0], write, slide.staging)


def _qupath(slide: Exported, paths: list[Path]) -> None:
    (corner, extra), side = slide.for_qupath(), slide.attributes["patch_size_level0"]
    columns = extra | _columns(slide)
    features = []
    for row, (x, y) in enumerate((slide.coords - corner).tolist()):
        ring = [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]
        properties = {"objectType": "tile", "classification": {"name": f"Cluster {extra['cluster'][row]}"}}
        features.append(
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring]},
                "properties": properties | {"measurements": _measurements(columns, row)},
            }
        )
    write_text(
        paths[0], json.dumps({"type": "FeatureCollection", "features": features}, separators=(",", ":")), slide.staging
    )


def _measurements(columns: Mapping[str, np.ndarray], row: int) -> dict[str, float]:
    return {name: float(f"{values[row]:.6g}") for name, values in columns.items() if np.isfinite(values[row])}


ECOSYSTEMS = {
    "parquet": Format(lambda name, _: [f"{name}.parquet"], _parquet, usual_keys, library="pyarrow"),
    "anndata": Format(lambda name, _: [f"{name}.h5ad"], _anndata, usual_keys, library="anndata"),
    "qupath": Format(
        lambda name, _: [f"{name}.geojson"], _qupath, usual_keys, needs_places=True, needs_pixels=True, lasts=False
    ),
}
