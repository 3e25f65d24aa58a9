"""Reading what only older releases wrote. Nothing that a new folder needs belongs here."""

import csv
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from wsi_features.store.files import read_json
from wsi_features.store.identity import digest

# What the first release wrote, at level 0's own coordinates and without a seal. QuPath adds an id and a colour.
_CONTOUR_PROPERTIES = {"objectType": "annotation", "classification": {"name": "Tissue"}}


def list_files(lists: Path) -> list[Path]:
    """Find the files in which the first release kept each list, the oldest first."""
    paths = (path for path in lists.glob("*.json") if re.fullmatch(r"[0-9a-f]{16}", path.stem))
    return sorted(paths, key=lambda path: (path.stat().st_mtime, path.name))


def unread_lists(lists: Path, absorbed: Collection[str]) -> Iterator[tuple[Path, Any]]:
    """Yield those of `list_files` whose digest is not among `absorbed`, each with its content."""
    for path in list_files(lists):
        stored = read_json(path)
        if stored and digest(stored) not in absorbed:
            yield path, stored


def attention_is_current(model: Path, attention: Path, features: Path, slide_digest: str | None) -> bool:
    """Judge attention that has no stamp, by the slides that its training recorded or else by the files' times."""
    training = read_json(model / "training.json")
    if slide_digest and isinstance(training, dict) and "fingerprints" in training:
        return slide_digest[:16] in training["fingerprints"]
    return attention.stat().st_mtime >= features.stat().st_mtime


def are_unsealed_contours(content: Any) -> bool:
    """Whether this parsed GeoJSON is as the first release wrote it."""
    return (
        isinstance(content, dict)
        and content.keys() == {"type", "features"}
        and isinstance(content["features"], list)
        and all(
            isinstance(item, dict) and "id" not in item and item.get("properties") == _CONTOUR_PROPERTIES
            for item in content["features"]
        )
    )


def contours_fit_patches(content: Any, coords: np.ndarray, footprint: int) -> bool:
    """Whether unsealed contours touch every patch and hold no whole patch besides, as unedited ones do."""
    try:
        shapes = [shapely.make_valid(shapely.geometry.shape(item["geometry"])) for item in content["features"]]
    except Exception:  # noqa: BLE001  we did not write that
        return False
    shape = shapely.union_all(shapes)
    if not shape.area:
        return len(coords) <= 4  # specks have no outline
    shapely.prepare(shape)
    # The outline runs through the centres of the overview's pixels, of which a slide has at least 400 across.
    slack = max(footprint / 4, np.max(shape.bounds) / 200)
    if not shapely.intersects(shape, shapely.box(*(coords - slack).T, *(coords + footprint + slack).T)).all():
        return False
    step = int(np.gcd.reduce(coords, axis=None)) or footprint
    left, top, right, bottom = (int(value) // step * step for value in shape.bounds)
    xs, ys = (axis.ravel() for axis in np.meshgrid(np.arange(left, right + 1, step), np.arange(top, bottom + 1, step)))
    others = ~np.isin(xs << 32 | ys, coords[:, 0] << 32 | coords[:, 1])
    xs, ys = xs[others], ys[others]
    inside = shapely.contains_xy(shape, xs + footprint / 2, ys + footprint / 2)
    xs, ys = xs[inside], ys[inside]
    return not shapely.covers(shape, shapely.box(xs, ys, xs + footprint, ys + footprint)).any()


def upgraded_training(training: dict[str, Any]) -> dict[str, Any]:
    """Fill in what versions 1 and 2 of training.json left unsaid."""
    training = {"balanced_calls": False, "sites": [], **training}
    if training["format_version"] > 1:
        return training
    for model in training["arms"]:
        model["fold_count"] = len(set(training["study"]["folds"]))
        model["settings"] = {"vectors": training["vectors"]} if model["model"] == "linear" else {}
    return training | {"positive": 1, "is_ordered": False, "per_slide": False}


def patients_of_slides(predictions: Path) -> dict[str, str]:
    """Read whose each slide was in a training by slide, which version 2 of training.json left unsaid."""
    try:
        with predictions.open(encoding="utf-8-sig", newline="") as file:
            return {row["slide_id"]: row["case_id"] for row in csv.DictReader(file)}
    except (OSError, ValueError, KeyError):
        return {}


def subgroup_columns(checks: Path) -> list[str]:
    """Read by which columns a training's results were split, which version 2 of training.json left unsaid."""
    stored = read_json(checks)
    if not isinstance(stored, dict):
        return []
    sites = {row["column"] for row in stored.get("site_alone", ())}
    return list(dict.fromkeys(row["column"] for row in stored.get("subgroups", ()) if row["column"] not in sites))


def upgraded_model(about: dict[str, Any]) -> dict[str, Any]:
    """Fill in what version 1 of a model's file left unsaid. Of three or more classes, it called the likeliest."""
    return {"balanced_calls": False} | about


def upgraded_fold(state: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Make version 1's lone attention network an ensemble of one."""
    if "embed.weight" not in state or state["embed.weight"].ndim > 2:
        return state
    return {name: values[None] if "." in name else values for name, values in state.items()}
