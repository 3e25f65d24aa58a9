"""A cohort rewritten for another tool, with a table to train from."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import RunError, UnitError, missing_extra
from wsi_features.base.options.reading import Exporting, Showing
from wsi_features.engine.events import Emit, Event, LeftOut, Note, Outcome, Step, warner
from wsi_features.engine.loop import Loop
from wsi_features.engine.pool import OneStepUnit, Pool
from wsi_features.engine.units import Output
from wsi_features.features.cohort import Cohort
from wsi_features.features.derived import record_use
from wsi_features.features.feature_sets import FeatureSet, PatchSet, describe_left_out
from wsi_features.features.foreign.names import name_in
from wsi_features.features.pictures.feature_space import FeatureSpace
from wsi_features.features.samples import SAMPLE, describe_samples, require_one_sample
from wsi_features.store.claims import Claims
from wsi_features.store.files import read_json, storing, write_json
from wsi_features.store.folder import WorkFolder
from wsi_features.store.gone import clear_away
from wsi_features.store.spreadsheet import write_table
from wsi_features.tables.cells import folded, is_blank
from wsi_features.tables.disclosure import Disclosure, disclosure
from wsi_features.tables.patients import patient_warnings, titles_of
from wsi_features.tools.export.formats import FORMATS, Format
from wsi_features.tools.export.names import RESERVED_NAMES, distinct, file_names
from wsi_features.tools.export.open_formats import OPEN_FORMATS
from wsi_features.tools.export.units import FeaturesExport, Layout, PicturesExport, SlideExport
from wsi_features.tools.export.vectors import export_vectors
from wsi_features.vectors.attention import model_folders

_GRID_SAMPLE = 200
_MAX_THREADS = 4


@dataclass(frozen=True)
class Export:
    """The result of exporting one grid."""

    to: Path
    features: Path  # the folder that the other tool is to be given
    exported: int  # how many slides
    left_out: list[LeftOut]


def export(cohort: Cohort, options: Exporting, showing: Showing, lease_seconds: float, emit: Emit) -> Iterator[Export]:
    """Export each grid. One that is only tiled will do for the pictures."""
    if options.format != "patches" and (options.shards or options.image_format != "png"):
        raise RunError("--shards and --image-format are for --format patches.", "Leave them out.")
    if any(name.casefold() != SAMPLE for name in options.pool):
        raise RunError("In export, --pool takes only the word sample.", "Leave it out, or give --pool sample.")
    encoder = showing.encoder
    models = model_folders(cohort.root, showing.model)
    sets: Sequence[PatchSet]
    if options.format == "patches":
        sets = cohort.patch_sets(encoder)
    else:
        sets = cohort.feature_sets([encoder] if encoder else [])
    columns = disclosure(cohort.table, showing.column, keeps_list=True)
    patch_sets = list(cohort.one_for_each_grid(sets))
    for patch_set in patch_sets:
        if isinstance(patch_set, FeatureSet) and options.format != "qupath":  # that shows one slide at a time
            require_one_sample(patch_set.whole.files().values(), options.pool, "The export")
    for patch_set in patch_sets:
        yield _export(cohort, patch_set, options, models, columns, lease_seconds, emit)


def _export(
    cohort: Cohort,
    patch_set: PatchSet,
    options: Exporting,
    models: Mapping[str, Path],
    columns: Disclosure,
    lease_seconds: float,
    emit: Emit,
) -> Export:
    to = options.to / patch_set.grid
    warn = warner(emit)
    if options.format in FORMATS:
        _require_patients(cohort, patch_set.slide_ids, warn)
    names = file_names(cohort.table.columns, RESERVED_NAMES if options.format == "patches" else ())
    features = patch_set if isinstance(patch_set, FeatureSet) else None
    description = _description(features, options)
    units: dict[str, SlideExport]
    if options.format == "patches":
        units = {
            slide_id: PicturesExport(patch_set, slide_id, to / name, options.shards, options.image_format)
            for slide_id, name in names.items()
        }
        root = to
        file_format = FORMATS["clam"]  # for its table
    else:
        assert features
        layout = _layout(cohort, features, options.format, to, models, emit)
        units = {slide_id: FeaturesExport(layout, slide_id, name) for slide_id, name in names.items()}
        root = layout.root
        file_format = layout.file_format

    _mark_folder(to, description)
    record_use([patch_set], to)
    outcomes = _run([units[slide_id] for slide_id in patch_set.slide_ids], to / ".work", lease_seconds, emit)
    patch_set.save_index()
    exported = {slide_id: names[slide_id] for slide_id in patch_set.slide_ids if outcomes[slide_id].state == "done"}
    with storing(to):
        for slide_id in names.keys() - exported:  # an earlier export's, which a loader would pick up
            units[slide_id].remove()
    if features and options.format == "clam":
        _warn_of_unknown_pixels(features, exported, warn)
    _warn_of_unshown_models(units.values(), warn)

    without_patient = _without_patient(cohort, exported) if options.format in FORMATS else {}
    in_table = {slide_id: name for slide_id, name in exported.items() if slide_id not in without_patient}
    files = {name: file for name, file in features.whole.files().items() if name in in_table} if features else {}
    sampled_from = {slide_id: file.sampled_from for slide_id, file in files.items() if file.sampled_from}
    _write_dataset(cohort, file_format, in_table, columns.shown, sampled_from, to / "dataset.csv", emit)
    if sampled_from:
        emit(Note(describe_samples(files.values())))
    emit(Note(f"Wrote {to / 'dataset.csv'}. {columns}"))
    if without_patient:
        warn(describe_left_out(without_patient.values(), listed_in=str(to / "left_out.csv")))

    left_out = [
        LeftOut(slide_id, outcomes[slide_id].reason, outcomes[slide_id].remedy)
        for slide_id in patch_set.slide_ids
        if slide_id not in exported
    ]
    _write_left_out(cohort, [*left_out, *without_patient.values()], to / "left_out.csv")
    if features and options.format not in ("patches", "qupath"):
        for text in export_vectors(cohort, features, exported, columns.withheld, to):
            warn(text)
    return Export(to, root, len(exported), left_out)


def _description(features: FeatureSet | None, options: Exporting) -> dict[str, object]:
    """Make the content of export.json, which says what kind of export a folder holds."""
    description: dict[str, object] = {"format": options.format}
    if features:
        description |= {"encoder": features.name, "recipe": features.recipe.to_json(), **features.choice}
    if options.format == "patches":
        description |= {"shards": options.shards, "image_format": options.image_format}
    return description


def _write_left_out(cohort: Cohort, left_out: list[LeftOut], path: Path) -> None:
    """List these slides, and then those that the exclusions and conditions left out."""
    listed = list(left_out)
    for slides in cohort.left_out.values():
        listed += slides
    rows = [(slide.slide_id, slide.reason, slide.remedy) for slide in listed]
    write_table(path, ["slide_id", "reason", "remedy"], rows)


def _mark_folder(to: Path, description: dict[str, object]) -> None:
    """Record what the folder is for. Refuse one that holds anything but an earlier export of the same kind."""
    with storing(to):
        if any(path.name != ".work" for path in to.glob("*")) and read_json(to / "export.json") != description:
            raise RunError(f"{to} holds other files, which this export could overwrite.", "Give --to a new folder.")
    write_json(to / "export.json", description, to / ".work")


def _warn_of_unknown_pixels(features: FeatureSet, slides: Collection[str], warn: Callable[[str], None]) -> None:
    reasons = []
    for slide_id in slides:
        try:
            features.file(slide_id).require_level0()
        except UnitError as error:
            reasons.append(f"{slide_id}: {error}")
    if reasons:
        warn(f"{len(reasons):,} slide(s) are exported with the coordinates (-1, -1), such as {reasons[0]}")


def _warn_of_unshown_models(units: Iterable[SlideExport], warn: Callable[[str], None]) -> None:
    slides = defaultdict(list)
    for unit in units:
        if isinstance(unit, FeaturesExport):
            for model in unit.unshown_models:
                slides[model].append(unit.id)
    for model, slide_ids in sorted(slides.items()):
        warn(
            f"{len(slide_ids):,} slide(s), such as {slide_ids[0]}, are exported without the values of {model}, which "
            "has none for their present features. Run predict on these features, and give its folder to --model."
        )


def _require_patients(cohort: Cohort, slides: Collection[str], warn: Callable[[str], None]) -> None:
    """Refuse to write labels without patients, since the other tool draws its folds by the table's patients."""
    described = [slide_id for slide_id in slides if any(cohort.table.columns[slide_id].values())]
    if described:
        cohort.table.require_patients(described)
    elif len(cohort.table.without_patient(slides)) == len(slides):
        warn("No labels or patients are known, so dataset.csv only lists the slides. To train, give both with --csv.")


def _without_patient(cohort: Cohort, slides: Collection[str]) -> dict[str, LeftOut]:
    """Find the slides with a blank patient among known ones. The other tool's folds would take each for a new one."""
    blank = cohort.table.without_patient(slides)
    reason = "Its patient is blank, so its features are exported without a row in dataset.csv."
    if len(blank) == len(slides):
        return {}
    return {slide_id: LeftOut(slide_id, reason, "Fill in its patient, and export again.") for slide_id in blank}


def _write_dataset(
    cohort: Cohort,
    file_format: Format,
    names: Mapping[str, str],
    shown: list[str],
    sampled_from: Mapping[str, int],
    path: Path,
    emit: Emit,
) -> None:
    """Write the table of slides. A user's column whose title the format needs is kept under another."""
    table = {slide_id: cohort.table.columns[slide_id] for slide_id in names}
    keys = {}
    for slide_id, name in names.items():
        patient = cohort.table.patient_of[slide_id]
        keys[slide_id] = file_format.key_columns(name, name if patient == slide_id else patient)
    key_titles = list(file_format.key_columns("", ""))
    user_titles = titles_of(table)
    renamed = {}
    for title in user_titles:
        if title not in shown:
            continue
        if title not in key_titles:
            renamed[title] = title
        elif any(cells.get(title, "") not in ("", keys[slide_id][title]) for slide_id, cells in table.items()):
            renamed[title] = distinct(f"listed_{title}", user_titles)
    rows = []
    for slide_id, cells in table.items():
        user_cells = [cells.get(title, "") for title in renamed]
        rows.append([*keys[slide_id].values(), *user_cells])
    titles = [*key_titles, *renamed.values()]
    if file_format.patient_table:
        _write_patients(path.with_name(file_format.patient_table), titles, rows)
    if sampled_from:
        titles.append(distinct("sample_of", titles))
        for slide_id, row in zip(table, rows, strict=True):
            row.append(str(sampled_from.get(slide_id, "")))
    write_table(path, titles, rows)
    for text in patient_warnings(table):
        emit(Note(text, warning=True))


def _write_patients(path: Path, titles: list[str], rows: list[list[str]]) -> None:
    """Write a row for each patient, whom the first column names, with the columns that have one value each."""
    # By patient and column: the values that occur, each with its first spelling.
    cells: dict[str, list[dict[str, str]]] = {row[0]: [{} for _ in titles] for row in rows}
    for row in rows:
        for spellings, cell in zip(cells[row[0]], row, strict=True):
            if not is_blank(cell):
                spellings.setdefault(folded(cell), cell)
    kept = []
    for column in range(2, len(titles)):  # after the patient and the slide's file
        if all(len(by_column[column]) < 2 for by_column in cells.values()):
            kept.append(column)
    patients = []
    for patient, by_column in cells.items():
        values = ["".join(by_column[column].values()) for column in kept]  # the one value, or a blank
        patients.append([patient, *values])
    write_table(path, [titles[column] for column in (0, *kept)], patients)


def _layout(
    cohort: Cohort, features: FeatureSet, tool: str, to: Path, models: Mapping[str, Path], emit: Emit
) -> Layout:
    file_format = (FORMATS | OPEN_FORMATS)[tool]
    features.require_pooled()
    if file_format.library and not find_spec(file_format.library):
        raise missing_extra(tool, f"--format {tool}")
    name = features.name.rpartition("/")[2].removeprefix("features_")
    encoder = name_in(tool, name, features.recipe) if tool in FORMATS else name
    if encoder.endswith("_wsi_features"):
        emit(Note(f"In {tool.upper()}, {name} means other features, so these are called {encoder}.", warning=True))
    encoder = distinct(encoder, RESERVED_NAMES)
    return Layout(
        cohort=cohort,
        features=features,
        file_format=file_format,
        to=to,
        root=to / _trident_folder(features) if tool == "trident" else to,
        encoder=encoder,
        models=models,
        space=FeatureSpace(features),
    )


def _run(units: list[OneStepUnit], work: Path, lease_seconds: float, emit: Emit) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = {}

    def collect(event: Event) -> None:
        if isinstance(event, Outcome):
            outcomes[event.id] = event
            emit(Step("Exporting", len(outcomes), len(units)))
        elif isinstance(event, Note):
            emit(event)

    claims = Claims(work / "claims", lease_seconds)
    stop = threading.Event()
    threads = min(usable_cores(), _MAX_THREADS)
    loop: Loop[OneStepUnit, Output] = Loop(claims, None, collect, stop)
    loop.run(units, [Output(WorkFolder("export", work, work / "files"))], lambda: Pool(threads, collect, stop))
    if not claims.live():
        clear_away(work)
    return outcomes


def _trident_folder(features: FeatureSet) -> str:
    """Name the folder as TRIDENT would. It goes by all the slides, so that it is the same whichever are chosen."""
    grid = features.recipe.patches.get("grid") or {}
    stated = [file.attributes for file in features.files_for(features.all_ids[:_GRID_SAMPLE]).values()]
    scales = [attributes["mpp"] for attributes in stated if "mpp" in attributes]
    mpp = grid.get("mpp")
    if not mpp and scales:
        mpp = np.median(scales)
    magnification = "unknown"
    if mpp:
        rounded = float(f"{10 / mpp:.2g}")
        magnification = f"{rounded:g}x"
    sizes = [attributes["patch_size"] for attributes in stated]
    size = np.median(sizes) if sizes else grid.get("patch_size", 0)
    return f"{magnification}_{int(size)}px_{grid.get('overlap', 0)}px_overlap"
