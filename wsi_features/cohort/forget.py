"""Removing all that a folder holds of some patients."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from wsi_features.cohort.derived import recorded_uses
from wsi_features.cohort.feature_sets import PatchSet
from wsi_features.cohort.foreign.feature_set import ForeignFeatures
from wsi_features.cohort.maps.patch_map import AREAS_FILE, HELD_OUT_FILE, LEFT_OUT_FILE, MAP_FILE, maps_folder
from wsi_features.cohort.reader import Cohort
from wsi_features.cohort.slide import CohortSlide
from wsi_features.errors import RunError, UnitError
from wsi_features.store import flags, spreadsheet
from wsi_features.store.claims import live_claims
from wsi_features.store.cohort_table import CohortTable
from wsi_features.store.exclusions import remove_exclusions
from wsi_features.store.feature_files import is_another_tools_pt, read_header
from wsi_features.store.files import publish, read_json, storing, write_json, write_text
from wsi_features.store.folder import OutputFolder, VectorFolder
from wsi_features.store.vector_files import read_table, write_table
from wsi_features.tables.cells import folded
from wsi_features.tables.decoding import decoded

_RECORDS = {
    "training.json": "This model was trained on them. Remove it, and train again.",
    "prediction.json": "These predictions include them. Remove the folder, and predict again.",
    "export.json": "This export has them. Remove it, and export again.",
}
_NOT_OURS = "We did not write this file, so it is yours to remove."


@dataclass(frozen=True)
class Forgotten:
    patients: dict[str, list[str]]  # with their slides
    removed: list[Path] = field(default_factory=list)
    edited: list[Path] = field(default_factory=list)
    beyond_reach: dict[Path, str] = field(default_factory=dict)


def forget(cohort: Cohort, names: Sequence[str]) -> Forgotten:
    """Remove the patients' files and then their rows, so that a run which is cut short can be repeated."""
    if cohort.options.inside or cohort.options.outside:
        raise RunError("forget removes whole patients, and not some of their patches.", "Leave out the classes.")
    result = Forgotten(_patients_called(cohort, names))
    outs = list({OutputFolder(cohort.root), *cohort.outs.values()})
    if any(live_claims(out.claims) or live_claims(out.work / "runs") for out in outs):
        raise RunError(f"A run is at work in {cohort.root}, and could write them again.", "Stop it, or let it end.")
    slides = [slide_id for own in result.patients.values() for slide_id in own]
    identifiers = cohort.table.identifiers()
    words = {*result.patients, *slides, *(name for slide_id in slides for name in identifiers[slide_id].values())}
    mention = _pattern(words | {slide.name for slide_id in slides if (slide := cohort.entry(slide_id).slide)})
    with storing(cohort.root):
        for patch_set in cohort.patch_sets():
            _remove(result, list(_files_of(patch_set, slides, result)))
        for features in cohort.whole_sets:
            for vectors in features.folder.all_vectors():
                _forget_vectors(vectors, set(slides), words, result)
            for path in maps_folder(features).glob(f"*/{MAP_FILE}"):
                _forget_in_map(path.parent, set(slides), set(map(folded, words)), result)
        for out in outs:
            _forget_traces(out, mention, result)
            _forget_flags(out, mention, result)
            _name_uses(out, slides, mention, result)
        result.edited.extend(remove_exclusions(cohort.root, slides))
        for out in cohort.outs.values():
            if not (table := CohortTable(out)).rows.keys().isdisjoint(slides):
                table.forget(slides)
    return result


def _patients_called(cohort: Cohort, names: Sequence[str]) -> dict[str, list[str]]:
    table, everyone = cohort.table, cohort.table.patients(cohort.table.columns)
    called: dict[str, set[str]] = {}
    for slide_id, own in table.identifiers().items():
        for name in (*own.values(), table.patient_of[slide_id]):
            called.setdefault(folded(name), set()).add(table.patient_of[slide_id])
    found: dict[str, list[str]] = {}
    for name in names:
        patients = {name} if name in everyone else called.get(folded(name), set())
        if len(patients) > 1:
            raise RunError(
                f"{name} could be {' or '.join(sorted(patients))}. Nothing was removed.", "Give one of those."
            )
        if not patients:
            owner = table.patient_of.get(name)
            remedy = f"That is a slide of {owner}; give the patient." if owner else "Check it against the list."
            raise RunError(f"{cohort.root} has no patient {name!r}. Nothing was removed.", remedy)
        found |= {patient: everyone[patient] for patient in patients}
    return found


def _files_of(patch_set: PatchSet, slides: list[str], result: Forgotten) -> Iterator[Path]:
    """Yield the files that we wrote for these slides, and note those of other tools."""
    out = patch_set.out
    if isinstance(patch_set, ForeignFeatures):
        result.beyond_reach.update({path: _NOT_OURS for slide_id in slides for path in patch_set.paths(slide_id)})
        yield patch_set.index.path
        return
    for slide_id in slides:
        yield from (
            out.tiles.note(slide_id),
            *out.tiles.unfinished(slide_id).rglob("*"),
            out.tiles.unfinished(slide_id),
        )
        tiled = [
            out.overlay(slide_id),
            out.contours(slide_id),
            Path(f"{out.contours(slide_id)}.old"),
            out.bag(slide_id),
        ]
        if CohortSlide(patch_set, slide_id).bag:
            yield from tiled
        else:
            result.beyond_reach.update({path: _NOT_OURS for path in tiled if path.exists()})
        for folder in out.encoders():
            h5, pt, parts = folder.h5(slide_id), folder.pt(slide_id), folder.unfinished(slide_id)
            theirs = {h5: (header := read_header(h5)) and not header.recipe, pt: is_another_tools_pt(pt)}
            result.beyond_reach.update({path: _NOT_OURS for path in theirs if theirs[path]})
            yield from (path for path in theirs if not theirs[path])
            yield from (folder.note(slide_id), folder.fault(slide_id), *parts.rglob("*"), parts, folder.standings_path)


def _forget_vectors(vectors: VectorFolder, slides: set[str], words: set[str], result: Forgotten) -> None:
    units = set(words)
    try:
        table = read_table(vectors.table)
    except UnitError:
        _remove(result, [vectors.table])
    else:
        is_kept = [slides.isdisjoint(stamp) for stamp in table.sources]
        units |= {name for name, kept in zip(table.ids, is_kept, strict=True) if not kept}
        units -= {name for name, kept in zip(table.ids, is_kept, strict=True) if kept}
        _remove(result, [vectors.vector(name) for name in units])
        if not all(is_kept):
            publish(vectors.table, partial(write_table, table=table.only(is_kept)), vectors.work)
            result.edited.append(vectors.table)
    _remove(
        result,
        [path for name in units for path in (vectors.vector(name), vectors.note(name), vectors.unfinished(name))],
    )


def _forget_in_map(folder: Path, slides: set[str], patients: set[str], result: Forgotten) -> None:
    _remove(result, [folder / "typical.png"])
    held_out = read_json(path := folder / HELD_OUT_FILE) or {}
    if not slides.isdisjoint(held_out.get("slides", ())):
        gone = slides | patients
        write_json(path, {key: {n: fit for n, fit in own.items() if n not in gone} for key, own in held_out.items()})
        result.edited.append(path)
        result.beyond_reach[folder / MAP_FILE] = "This map was learned from them. Learn it again."
    for path in (folder / AREAS_FILE, folder / LEFT_OUT_FILE):
        if not path.exists():
            continue
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            titles, *rows = csv.reader(file)
        kept = [row for row in rows if slides.isdisjoint([row[0], row[0].removeprefix("'")])]
        if len(kept) < len(rows):
            spreadsheet.write_table(path, titles, kept)
            result.edited.append(path)


def _forget_flags(out: OutputFolder, mention: re.Pattern[str], result: Forgotten) -> None:
    for path in flags.flag_tables(out.root):
        if not mention.search(decoded(path.read_bytes())):
            continue
        if flags.is_untouched(path):
            flags.remove_rows(path, mention)
            result.edited.append(path)
        else:
            result.beyond_reach[path] = "You have edited this table, so their rows are yours to remove."


def _forget_traces(out: OutputFolder, mention: re.Pattern[str], result: Forgotten) -> None:
    """Remove the reports, which show every slide, and blot the patients out of logs and recorded commands."""
    reports = [
        path for path in out.root.glob("report*.html") if b"<title>wsi-features report<" in path.read_bytes()[:1024]
    ]
    _remove(result, [*reports, *out.root.glob(f"report_files/{'[0-9a-f]' * 16}.*g")])
    for path in out.root.glob("logs/*_*.log"):
        lines = path.read_text(errors="replace").splitlines(keepends=True)
        if any(map(mention.search, lines)):
            write_text(path, "".join(line for line in lines if not mention.search(line)))
            result.edited.append(path)
    for path in (
        path for pattern in ("runs", "*/runs", "*/vectors/*/runs") for path in out.root.glob(f"{pattern}/*.json")
    ):
        run = read_json(path)
        if isinstance(run, dict) and "wsi_features" in run and mention.search(run.get("command", "")):
            write_text(path, json.dumps(run | {"command": mention.sub("(forgotten)", run["command"])}, indent=2))
            result.edited.append(path)


def _name_uses(out: OutputFolder, slides: list[str], mention: re.Pattern[str], result: Forgotten) -> None:
    inside = [path.parent for name in _RECORDS for path in out.root.glob(f"*/{name}")]
    for folder in dict.fromkeys([*recorded_uses(out), *(path.resolve() for path in inside)]):
        tables = [folder / name for name in ("predictions.csv", "dataset.csv", "left_out.csv", "training.json")]
        if any(path.is_file() and mention.search(path.read_text(errors="replace")) for path in tables):
            result.beyond_reach.update((folder, text) for name, text in _RECORDS.items() if (folder / name).exists())
        if folder.is_relative_to(out.root.resolve()):
            _remove(result, [place / f"{name}.h5" for place in folder.glob("attention/**/") for name in slides])
            _remove(result, [folder / "heatmaps" / f"{name}.png" for name in slides])


def _pattern(words: Iterable[str]) -> re.Pattern[str]:
    alternatives = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    return re.compile(rf"(?<![^\W_])({alternatives})(?![^\W_])", re.IGNORECASE)


def _remove(result: Forgotten, paths: Iterable[Path]) -> None:
    for path in paths:
        if os.path.isfile(path):  # noqa: PTH113  False for a name too long
            path.unlink()
            result.removed.append(path)
        else:
            with suppress(OSError):
                path.rmdir()
