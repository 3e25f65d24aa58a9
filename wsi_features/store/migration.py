"""The migration: what older releases stored, put into today's form.

Everything is upgraded in memory as it is read and nothing here writes, so a read-only folder is served too.
A model's record and a fold's values go into stamps and digests, so they gain no keys. What an older one lacks is
asked for with a function instead, such as `class_shares`.
"""

import csv
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from wsi_features.base.errors import if_readable
from wsi_features.store.files import read_json
from wsi_features.store.identity import digest
from wsi_features.store.sealed_arrays import Arrays

# What the first release wrote, at level 0's own coordinates and without a seal. QuPath adds an id and a colour.
_CONTOUR_PROPERTIES = {"objectType": "annotation", "classification": {"name": "Tissue"}}
_ASSUMED_OF_VERSION_1 = {"positive": 1, "is_ordered": False, "per_slide": False}  # of training.json
_USUAL_DEVIATIONS = 2.5  # how far from its mean a covariate is taken to have ranged


def list_files(lists: Path) -> list[Path]:
    """Find the files in which the first release kept each list, the oldest first."""
    paths = (path for path in lists.glob("*.json") if re.fullmatch(r"[0-9a-f]{16}", path.stem))
    return sorted(paths, key=lambda path: (path.stat().st_mtime, path.name))


def unread_lists(lists: Path, absorbed: Collection[str]) -> Iterator[tuple[Path, Any]]:
    """Yield each of the first release's list files whose digest is not among `absorbed`, with its content."""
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
    if not isinstance(content, dict) or content.keys() != {"type", "features"}:
        return False
    return isinstance(content["features"], list) and all(_is_our_outline(outline) for outline in content["features"])


def _is_our_outline(outline: Any) -> bool:
    return isinstance(outline, dict) and "id" not in outline and outline.get("properties") == _CONTOUR_PROPERTIES


def contours_fit_patches(content: Any, coords: np.ndarray, footprint: int) -> bool:
    """Whether unsealed contours touch every patch and hold no whole patch besides, as unedited ones do."""
    shapes = None
    with if_readable():
        shapes = [shapely.make_valid(shapely.geometry.shape(outline["geometry"])) for outline in content["features"]]
    if shapes is None:  # we did not write that
        return False
    shape = shapely.union_all(shapes)
    if not shape.area:
        return len(coords) <= 4  # specks have no outline
    shapely.prepare(shape)
    # The outline runs through the centres of the overview's pixels, of which a slide has at least 400 across.
    slack = max(footprint / 4, np.max(shape.bounds) / 200)
    patches = shapely.box(*(coords - slack).T, *(coords + footprint + slack).T)
    if not shapely.intersects(shape, patches).all():
        return False
    return not _covers_another_patch(shape, coords, footprint)


def _covers_another_patch(shape: Any, coords: np.ndarray, footprint: int) -> bool:
    """Whether the shape holds a whole cell of the grid that is not one of the patches."""
    step = int(np.gcd.reduce(coords, axis=None)) or footprint
    left, top, right, bottom = (int(value) // step * step for value in shape.bounds)
    grid_xs, grid_ys = np.meshgrid(np.arange(left, right + 1, step), np.arange(top, bottom + 1, step))
    xs = grid_xs.ravel()
    ys = grid_ys.ravel()
    is_patch = np.isin(xs << 32 | ys, coords[:, 0] << 32 | coords[:, 1])  # each position as one number
    xs = xs[~is_patch]
    ys = ys[~is_patch]
    centre_is_inside = shapely.contains_xy(shape, xs + footprint / 2, ys + footprint / 2)
    xs = xs[centre_is_inside]
    ys = ys[centre_is_inside]
    return bool(shapely.covers(shape, shapely.box(xs, ys, xs + footprint, ys + footprint)).any())


def upgraded_training(stored: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Fill in what an older training.json left unsaid, from the other files in its folder where they tell.

    The result also lists, under `assumed`, the settings that nothing recorded.
    """
    training: dict[str, Any] = _model_defaults() | {"sites": [], "patient_of": {}, "assumed": []}
    training |= stored
    if "subgroups" not in stored:
        training["subgroups"] = _subgroup_columns(folder / "checks.json")
    if "fingerprints" in stored:
        training.setdefault("fitted_fingerprints", stored["fingerprints"])
    if stored["format_version"] == 1:
        training["arms"] = [_upgraded_record(record, stored) for record in stored["arms"]]
        training |= _ASSUMED_OF_VERSION_1
        training["assumed"] = list(_ASSUMED_OF_VERSION_1)
    if training["per_slide"] and not training["patient_of"]:
        training["patient_of"] = _patients_of_slides(folder / "predictions.csv")
    return training


def folds_are_the_model(training: Mapping[str, Any]) -> bool:
    """Whether this training.json is of version 1, which wrote no model file beside its folds."""
    return bool(training["format_version"] == 1)


def _model_defaults() -> dict[str, Any]:
    """Return how a model behaved before these settings existed. Of three or more classes, it called the likeliest."""
    return {"balanced_calls": False, "patient_pattern": None, "pooled": [], "kinds": {}}


def _upgraded_record(record: dict[str, Any], training: Mapping[str, Any]) -> dict[str, Any]:
    """Give a model of version 1 its number of folds and its settings, which were kept for the whole training."""
    settings = {"vectors": training["vectors"]} if record["model"] == "linear" else {}
    return record | {"fold_count": len(set(training["study"]["folds"])), "settings": settings}


def _patients_of_slides(predictions: Path) -> dict[str, str]:
    """Read the patient of each slide from the predictions of a training by slide."""
    try:
        with predictions.open(encoding="utf-8-sig", newline="") as file:
            return {row["slide_id"]: row["case_id"] for row in csv.DictReader(file)}
    except (OSError, ValueError, KeyError):
        return {}


def _subgroup_columns(checks: Path) -> list[str]:
    """Read from checks.json by which columns a training's results were split."""
    stored = read_json(checks)
    if not isinstance(stored, dict):
        return []
    sites = {row["column"] for row in stored.get("site_alone", ())}
    columns = [row["column"] for row in stored.get("subgroups", ()) if row["column"] not in sites]
    return list(dict.fromkeys(columns))


def positive_class(folder: Path) -> str | None:
    """Read the positive class from metrics.json, since an older predictions.csv has no column for it."""
    metrics = read_json(folder / "metrics.json") or []
    for row in metrics:
        if "positive" in row:
            return row["positive"]
    return None


def upgraded_model(about: dict[str, Any]) -> dict[str, Any]:
    """Fill in what the description in an older model file left unsaid."""
    return _model_defaults() | about


def quick_rule(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a model's rule for `predict --quick`, or else why it has none."""
    return record.get("quick", {"why_not": "an earlier release trained it, and did not test samples"})


def covariates_with_ranges(covariates: Sequence[Mapping[str, Any]], folds: Sequence[Arrays]) -> list[dict[str, Any]]:
    """Give each covariate that lacks them a `low` and a `high`, from the clinical model's means and deviations."""
    means = np.array([state["mean"] for state in folds])
    reaches = _USUAL_DEVIATIONS * np.array([state["deviation"] for state in folds])
    lows = (means - reaches).min(axis=0).tolist()
    highs = (means + reaches).max(axis=0).tolist()
    described = []
    column = 0
    for covariate in covariates:
        described.append({"low": lows[column], "high": highs[column], **covariate})
        classes = covariate["classes"]
        column += len(classes) if classes else 1
    return described


def upgraded_fold(state: Arrays) -> Arrays:
    """Make version 1's lone attention network an ensemble of one."""
    if "embed.weight" not in state or state["embed.weight"].ndim > 2:
        return state
    return {name: values[None] if "." in name else values for name, values in state.items()}


def class_shares(state: Arrays, classes: int) -> np.ndarray:
    """Return how common each class was in a fold's training. An older fold takes them to be equally common."""
    return state.get("class_shares", np.full(classes, 1 / classes))


def target_scale(state: Arrays, outputs: np.ndarray) -> tuple[float, float]:
    """Return the mean and deviation of a fold's target. For an older fold, those of these outputs stand in."""
    mean, deviation = state.get("target_scale", (outputs.mean(), outputs.std() or 1))
    return mean, deviation


def upgraded_answers(
    folder: Path, stamps: Mapping[str, str], weights: Mapping[str, str], *, has_classes: bool
) -> dict[str, Any]:
    """Make the content of answers.json for a prediction that has at most a predictions.csv.

    Such a folder knows its models only by their stamps. If those agree with the `stamps` of the models that are
    applied now, it is given their digests, `weights`; otherwise it has no model in common with them.
    """
    table = folder / "predictions.csv"
    if not table.exists():
        return {"models": dict(weights), "answers": [], "left_out": {}}
    records = read_json(folder / "prediction.json")["arms"]
    stored_stamps = {f"{record['encoder']}, {record['model']}": record["stamp"] for record in records}
    shared = stored_stamps.keys() & stamps.keys()
    is_same = bool(shared) and all(stored_stamps[name] == stamps[name] for name in shared)
    models = dict(weights) if is_same else {}
    return {"models": models, "answers": _answers_in(table, has_classes), "left_out": {}}


def _answers_in(table: Path, has_classes: bool) -> list[dict[str, Any]]:
    """Gather the table's rows by patient or slide. It does not say which slides an answer rests on."""
    answers: dict[str, dict[str, Any]] = {}
    with table.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        for cells in csv.DictReader(file):
            row = {title: _answer_value(title, cell, has_classes) for title, cell in cells.items()}
            name = row.get("slide_id") or row["case_id"]
            answers.setdefault(name, {"name": name, "patient": row["case_id"], "slides": {name: []}, "rows": []})
            answers[name]["rows"].append(row)
    for answer in answers.values():
        answer["rows"].sort(key=lambda row: row["encoder"] == "none")  # a model of the image gives the answer
    return list(answers.values())


def _answer_value(title: str, cell: str, has_classes: bool) -> Any:
    """Parse a cell. Outcomes are dropped, since the table does not say whom the model was fitted to."""
    if not cell or title in ("label", "event"):
        return None
    is_predicted_number = title == "prediction" and not has_classes
    if title.startswith("p_") or title in ("distance", "threshold") or is_predicted_number:
        return float(cell)
    if title in ("unlike_training", "fitted"):
        return cell == "True"
    return cell.removeprefix("'")
