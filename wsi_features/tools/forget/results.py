"""Taking patients out of the folders of trainings, predictions, evaluations and exports."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.store import migration
from wsi_features.store.files import read_json, write_json
from wsi_features.store.sealed_arrays import read_sealed, write_sealed
from wsi_features.tools.export.names import file_names
from wsi_features.tools.forget.features import forget_in_table
from wsi_features.tools.forget.names import Names
from wsi_features.tools.forget.tables import ids_in, read_rows, remove_rows
from wsi_features.tools.forget.withdrawal import Withdrawal
from wsi_features.training.model_folder import LABELS_FILE, MODEL_FILE, WITHDRAWN, ModelFolder

MARKS = ("training.json", "prediction.json", "evaluation.json", "export.json")
_TABLES = ("predictions.csv", "dataset.csv", "clini_table.csv", "left_out.csv")
_SUFFIXES = {  # of a slide's files, by format
    "clam": (".h5", ".pt"),
    "parquet": (".parquet",),
    "anndata": (".h5ad", ".geojson"),
    "qupath": (".geojson",),
    "patches": (".tar",),
}
_OF_A_METRIC = {"encoder", "model", "metric", "value"}  # keys of each row of our metrics.json
_WITHOUT_SLIDES = {WITHDRAWN: True, "fingerprints": [], "outlines": {}}


def mark_of(folder: Path) -> str | None:
    """Return the name of the file which shows that we wrote this folder."""
    for name in MARKS:
        stored = read_json(folder / name)
        key = "format" if name == "export.json" else "format_version"
        if isinstance(stored, dict) and key in stored:
            return name
    return None


def has_several_labels(folder: Path) -> bool:
    """Whether `train` has written a folder for each of several labels here."""
    return "labels" in _record(folder / LABELS_FILE)


def _summary_files(folder: Path) -> Iterator[Path]:
    """Yield the page and the metrics of several labels, unless the user has put her own in their place."""
    page = folder / "results.html"
    if page.is_file() and re.search(rb"<title>Results for \d+ labels</title>", page.read_bytes()):
        yield page
    metrics = folder / "metrics.json"
    rows = read_json(metrics)
    if isinstance(rows, list) and all(isinstance(row, dict) and row.keys() >= _OF_A_METRIC for row in rows):
        yield metrics


def members_of(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield the patient and the slide of all that the folder records. Either may be blank."""
    for name in _TABLES:
        for row in read_rows(folder / name):
            yield ids_in(row)
    training = _record(folder / "training.json")
    for name, slides in training.get("study", {}).get("patients", {}).items():
        yield from ((training.get("patient_of", {}).get(name, name), slide_id) for slide_id in slides)
    log = _record(folder / "answers.json")
    for answer in log.get("answers", ()):
        yield from ((answer["patient"], slide_id) for slide_id in answer["slides"])
    yield from ((patient, slide_id) for slide_id, (patient, _) in log.get("left_out", {}).items())


def slides_in(folder: Path, names: Names, *, is_of_this_cohort: bool) -> set[str]:
    """Find the withdrawn patients' slides. A folder made from another cohort may have others under the same names."""
    members = set(members_of(folder))
    theirs = {slide_id for patient, slide_id in members if patient and names.is_theirs(patient, slide_id)}
    strangers = {slide_id for patient, slide_id in members if patient and not is_of_this_cohort} - theirs
    return (theirs | (names.slides - strangers)) - {""}


def holds(folder: Path, names: Names, slides: Collection[str]) -> bool:
    return any(slide_id in slides or names.is_theirs(patient, "") for patient, slide_id in members_of(folder))


def forget_in_export(folder: Path, names: Names, slides: Collection[str], withdrawal: Withdrawal) -> None:
    stems = set(file_names(slides, ()).values())
    suffixes = _SUFFIXES.get(read_json(folder / "export.json")["format"], (".h5",))
    features = {stem + suffix for stem in stems for suffix in suffixes}
    bags = {f"{stem}_patches.h5" for stem in stems}
    for path in list(folder.rglob("*")):
        place = path.relative_to(folder).parent.name
        is_their_file = path.name in (bags if place == "patches" else features)
        is_their_picture = place in stems and re.fullmatch(r"-?\d+_-?\d+(_\d+)?\.(png|jpg)", path.name)
        if place == "vectors" and path.suffix == ".h5":
            forget_in_table(path, slides, withdrawal)
        elif is_their_file or is_their_picture:
            withdrawal.remove([path])
    for stem in stems:
        withdrawal.remove([folder / stem, folder / ".exported" / f"{stem}.json"])
        withdrawal.remove_work(folder / ".work" / "files" / stem)
    for name in _TABLES:
        remove_rows(folder / name, names, {*slides, *stems}, withdrawal)


def forget_in_results(root: Path, names: Names, slides: Collection[str], withdrawal: Withdrawal) -> None:
    """Take the patients out of a training, a prediction or an evaluation.

    The records of who is in it change last, so that a run which is cut short finds them again.
    """
    folder = ModelFolder(root)
    withdrawal.remove(place / f"{name}.h5" for place in root.glob("attention/**/") for name in slides)
    withdrawal.remove(place / f"{name}.png" for place in root.glob("heatmaps/**/") for name in slides)
    checks = root / "checks.json"
    if holds(root, names, slides) or (checks.exists() and names.are_in(checks.read_text(errors="replace"))):
        write_json(folder.stamp, {WITHDRAWN: True})
        withdrawal.remove([root / "results.html", checks, *folder.drawn_figures()])
        if has_several_labels(root.parent):  # their summary repeats this one's figures
            withdrawal.remove(_summary_files(root.parent))
        if folder.has_our_table_one:
            withdrawal.remove([folder.table_one])
        withdrawal.outdated[root] = "Its page named them, and is removed. Run its command again."
        if mark_of(root) == "prediction.json":
            withdrawal.outdated[root] += " If you train its model again, give --to a new folder, and remove this one."
    training = _record(folder.training)
    cases = training.get("study", {}).get("patients", {})
    gone = {case for case, case_slides in cases.items() if not set(slides).isdisjoint(case_slides)}
    if gone:
        _mark_model(folder, training, withdrawal)
        withdrawal.outdated[root] = "This model was trained with them, so predict refuses it. Train it again."
    for name in _TABLES:
        remove_rows(root / name, names, slides, withdrawal, gone)
    if gone:
        _forget_in_training(folder, training, gone, withdrawal)
    _forget_answers(root / "answers.json", names, slides, withdrawal)


def _mark_model(folder: ModelFolder, training: dict[str, Any], withdrawal: Withdrawal) -> None:
    """Mark the file itself, so that a copy is refused too. The folds hold each tested patient's outputs."""
    path = folder.root / MODEL_FILE
    with suppress(RunError, FileNotFoundError):  # a model that does not open predicts nothing
        about, arrays = read_sealed(path, "model")
        about = {key: about[key] for key in about if key not in ("kind", "format_version", "sha256")}
        write_sealed(path, "model", about | _WITHOUT_SLIDES, arrays)
        withdrawal.edited.append(path)
    if not migration.folds_are_the_model(training):
        withdrawal.remove(folder.saved_folds())


def _forget_in_training(folder: ModelFolder, training: dict[str, Any], gone: set[str], withdrawal: Withdrawal) -> None:
    study = training["study"]
    study["folds"] = [fold for name, fold in zip(study["patients"], study["folds"], strict=False) if name not in gone]
    for by_case in (study["patients"], training.get("patient_of", {})):
        for name in gone:
            by_case.pop(name, None)
    write_json(folder.training, training | _WITHOUT_SLIDES | {"fitted_fingerprints": []})
    withdrawal.edited.append(folder.training)


def _forget_answers(path: Path, names: Names, slides: Collection[str], withdrawal: Withdrawal) -> None:
    log = _record(path)
    if "answers" not in log:
        return
    answers = [answer for answer in log["answers"] if set(slides).isdisjoint(answer["slides"])]
    left_out = {
        slide_id: [patient, names.blotted(reason)]
        for slide_id, (patient, reason) in log["left_out"].items()
        if slide_id not in slides
    }
    if (answers, left_out) != (log["answers"], log["left_out"]):
        write_json(path, log | {"answers": answers, "left_out": left_out})
        withdrawal.edited.append(path)


def _record(path: Path) -> dict[str, Any]:
    stored = read_json(path)
    return stored if isinstance(stored, dict) and "format_version" in stored else {}
