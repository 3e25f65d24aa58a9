"""The formats that belong to no MIL tool: Parquet, AnnData, and GeoJSON for QuPath."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from wsi_features.features.maps.areas import outlines
from wsi_features.slides.tissue.regions import polygons_of
from wsi_features.store.files import publish, write_text
from wsi_features.tools.export.formats import Format, SlideToWrite, usual_keys

_SHAPES = "tiles"
_LINK_TO_SHAPES = {"region": _SHAPES, "region_key": "library_id", "instance_key": "tile_id"}


def _columns(slide: SlideToWrite) -> dict[str, np.ndarray]:
    """Gather each patch's numbers. A map's name has no colon, so no two of the titles are alike."""
    columns: dict[str, np.ndarray] = {}
    measures = slide.measures
    if measures:
        columns |= {"tissue_share": measures.tissue_share, "sharpness": measures.sharpness}
        columns |= {f"share_{name}": values for name, values in measures.class_shares.items()}
    for name, scores in slide.maps.items():
        for number, class_name in enumerate(scores.classes):
            columns[f"map_{name}:{class_name}"] = scores.probabilities[:, number]
    return columns


def _classes(slide: SlideToWrite) -> dict[str, np.ndarray]:
    return {f"map_{name}": np.array(scores.classes, object)[scores.labels] for name, scores in slide.maps.items()}


def _about(slide: SlideToWrite) -> dict[str, Any]:
    return {"encoder": slide.encoder, **slide.attributes}


def _parquet(slide: SlideToWrite, paths: list[Path]) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    columns = {"x": slide.coords[:, 0], "y": slide.coords[:, 1], **_columns(slide)}
    types = {"slide_id": pa.string()} | {name: pa.from_numpy_dtype(values.dtype) for name, values in columns.items()}
    columns |= _classes(slide)
    types |= dict.fromkeys(_classes(slide), pa.string())
    schema = pa.schema(
        types | {"features": pa.list_(pa.float32(), slide.shape[1])}, {"wsi_features": json.dumps(_about(slide))}
    )

    def write(file: BinaryIO) -> None:
        with parquet.ParquetWriter(file, schema, use_dictionary=["slide_id"]) as writer:
            for start, block in slide.blocks():
                features = pa.FixedSizeListArray.from_arrays(block.ravel(), slide.shape[1])
                cells = [values[start : start + len(block)] for values in columns.values()]
                writer.write_table(pa.table([[slide.name] * len(block), *cells, features], schema=schema))

    publish(paths[0], write, slide.staging)


def _anndata(slide: SlideToWrite, paths: list[Path]) -> None:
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
    for name, values in _classes(slide).items():
        columns[name] = pd.Categorical(values, pd.Index(slide.maps[name.removeprefix("map_")].classes, dtype=object))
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


def _qupath(slide: SlideToWrite, paths: list[Path]) -> None:
    # QuPath opens each scene of a file alone, so each gets a file that counts from its own corner.
    origins = np.array(slide.origins())
    values = slide.values()
    columns = values | _columns(slide)
    if slide.file.sampled_from:  # QuPath keeps nothing that a file says beside its objects
        columns["sample_of"] = np.full(len(slide.coords), slide.file.sampled_from)
    map_classes = list(_classes(slide).values())
    scenes = np.searchsorted(origins[1:, 1], slide.coords[:, 1] + slide.attributes["patch_size_level0"])

    def properties(rows: np.ndarray) -> Iterator[dict[str, Any]]:
        for row in rows.tolist():
            name = map_classes[0][row] if map_classes else f"Cluster {values['cluster'][row]}"
            kind = {"name": name}
            yield {"objectType": "tile", "classification": kind, "measurements": _measurements(columns, row)}

    for scene, origin in reversed(list(enumerate(origins))):
        folder = paths[0].parent / f"scene_{scene + 1}" if scene else paths[0].parent
        path = folder / paths[0].name
        rows = np.flatnonzero(scenes == scene)
        _write_tiles(path, slide, slide.coords[rows] - origin, properties(rows))
        for name, scores in slide.maps.items():
            side = slide.attributes["patch_size_level0"]
            shapes = outlines(slide.coords[rows] - origin, side, scores.labels[rows], scores.classes)
            write_text(path.parent / "outlines" / name / path.name, _as_annotations(shapes), slide.staging)


def _as_annotations(shapes: Iterable[tuple[str, Any]]) -> str:
    features = []
    for name, shape in shapes:
        properties = {"objectType": "annotation", "classification": {"name": name}, "isLocked": False}
        features += [
            {"type": "Feature", "geometry": part.__geo_interface__, "properties": properties}
            for part in polygons_of(shape)
        ]
    return json.dumps({"type": "FeatureCollection", "features": features})


def _write_tiles(path: Path, slide: SlideToWrite, corners: np.ndarray, properties: Iterable[dict[str, Any]]) -> None:
    """Write a square for each patch as GeoJSON, one at a time."""
    side = int(slide.attributes["patch_size_level0"])

    def write(file: BinaryIO) -> None:
        file.write(b'{"type":"FeatureCollection","features":[')
        for number, (corner, about) in enumerate(zip(corners, properties, strict=True)):
            x, y = corner.tolist()
            ring = [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]
            feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": about}
            if number:
                file.write(b",")
            file.write(json.dumps(feature, separators=(",", ":")).encode())
        file.write(b"]}")

    publish(path, write, slide.staging)


def _measurements(columns: Mapping[str, np.ndarray], row: int) -> dict[str, float]:
    return {name: float(f"{values[row]:.6g}") for name, values in columns.items() if np.isfinite(values[row])}


OPEN_FORMATS = {
    "parquet": Format(lambda name, _: [f"{name}.parquet"], _parquet, usual_keys, library="pyarrow"),
    "anndata": Format(
        lambda name, _: [f"{name}.h5ad", f"{_SHAPES}/{name}.geojson"], _anndata, usual_keys, library="anndata"
    ),
    "qupath": Format(
        lambda name, _: [f"{name}.geojson"],
        _qupath,
        usual_keys,
        needs_coords=True,
        needs_level0=True,
        is_reusable=False,
    ),
}
