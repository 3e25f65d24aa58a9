"""Taking patients out of an output folder's features, bags, vectors and maps."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from wsi_features.base.errors import RunError, UnitError
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import PatchSet
from wsi_features.features.foreign.feature_set import ForeignFeatures
from wsi_features.features.maps.patch_map import (
    AREAS_FILE,
    HELD_OUT_FILE,
    LEFT_OUT_FILE,
    MAP_FILE,
    maps_folder,
    withdraw_map,
)
from wsi_features.features.slide import CohortSlide
from wsi_features.store.feature_files import is_another_tools_pt, read_header
from wsi_features.store.files import publish, read_json, write_json
from wsi_features.store.folder import VectorFolder
from wsi_features.store.vector_files import read_table, write_table
from wsi_features.tools.forget.names import Names
from wsi_features.tools.forget.tables import read_rows, remove_rows
from wsi_features.tools.forget.withdrawal import NOT_OURS, Withdrawal


def forget_features(cohort: Cohort, slides: Collection[str], names: Names, withdrawal: Withdrawal) -> None:
    for patch_set in cohort.patch_sets():
        if isinstance(patch_set, ForeignFeatures):
            withdrawal.left.update({path: NOT_OURS for slide_id in slides for path in patch_set.paths(slide_id)})
        else:
            withdrawal.remove(_files_of(patch_set, slides, withdrawal))
    for out in cohort.outs.values():
        for work in [out.tiles.work, *out.work.glob("parts/*/")]:
            for slide_id in slides:
                withdrawal.remove_work(work / slide_id)
    for features in cohort.whole_sets:
        # A killed run leaves a method without its table.
        methods = [path.parent.name for path in features.folder.root.glob("vectors/*/method.json")]
        begun = [features.folder.vectors(method) for method in methods]
        for vectors in {*features.folder.all_vectors(), *begun}:
            _forget_vectors(vectors, slides, withdrawal)
        for folder in maps_folder(features).glob("*/"):
            withdrawal.remove_work(folder / ".work" / "new")
            _forget_in_map(folder, slides, names, withdrawal)


def _files_of(patch_set: PatchSet, slides: Collection[str], withdrawal: Withdrawal) -> Iterator[Path]:
    """Yield the files that we wrote for these slides, and note those of other tools."""
    out = patch_set.out
    for slide_id in slides:
        yield out.tiles.note(slide_id)
        contours = out.contours(slide_id)
        tiled = [out.overlay(slide_id), contours, Path(f"{contours}.old"), out.bag(slide_id)]
        if CohortSlide(patch_set, slide_id).bag:
            yield from tiled
        else:
            withdrawal.left.update({path: NOT_OURS for path in tiled if path.exists()})
        for folder in out.encoders():
            header = read_header(folder.h5(slide_id))
            pt_is_foreign = is_another_tools_pt(folder.pt(slide_id))
            h5_is_foreign = header is not None and not header.recipe
            for path, is_foreign in ((folder.h5(slide_id), h5_is_foreign), (folder.pt(slide_id), pt_is_foreign)):
                if is_foreign:
                    withdrawal.left[path] = NOT_OURS
                else:
                    yield path
            yield from (folder.note(slide_id), folder.fault(slide_id), folder.status_index_path)


def forget_in_table(path: Path, slides: Collection[str], withdrawal: Withdrawal) -> list[str]:
    """Take the vectors that hold these slides out of a table, and return the ids of the rest."""
    try:
        table = read_table(path)
    except (UnitError, FileNotFoundError):
        withdrawal.remove([path])
        return []
    is_kept = [set(slides).isdisjoint(stamp) for stamp in table.sources]
    if not all(is_kept):
        table = table.only(is_kept)
        publish(path, partial(write_table, table=table))
        withdrawal.edited.append(path)
    return table.ids


def _forget_vectors(vectors: VectorFolder, slides: Collection[str], withdrawal: Withdrawal) -> None:
    kept = forget_in_table(vectors.table, slides, withdrawal)
    if "-by-" in vectors.root.name:  # only the table says whom a group holds, so every other group's file goes
        spared = {path for name in kept for path in (vectors.vector(name), vectors.note(name))}
        withdrawal.remove({*vectors.root.glob("*.h5"), *vectors.root.glob("outcomes/*.json")} - spared)
        withdrawal.remove_work(vectors.work)
        withdrawal.of_others.update(spared)
        return
    for slide_id in slides:
        withdrawal.remove([vectors.vector(slide_id), vectors.note(slide_id)])
        withdrawal.remove_work(vectors.unfinished(slide_id))


def _forget_in_map(folder: Path, slides: Collection[str], names: Names, withdrawal: Withdrawal) -> None:
    if any(row.get("slide_id") in slides for row in read_rows(folder / AREAS_FILE)):
        withdrawal.remove([folder / "typical.png"])
    held_out = read_json(folder / HELD_OUT_FILE) or {}
    gone = {"slides": slides, "patients": names.patients}
    kept = {}
    for key, fits in held_out.items():
        kept[key] = {name: fit for name, fit in fits.items() if name not in gone.get(key, ())}
    if kept != held_out:
        with suppress(RunError, FileNotFoundError):  # a map that does not open maps nothing
            withdraw_map(folder / MAP_FILE)
            withdrawal.edited.append(folder / MAP_FILE)
        write_json(folder / HELD_OUT_FILE, kept)
        withdrawal.edited.append(folder / HELD_OUT_FILE)
        withdrawal.outdated[folder] = "This map was learned from them, so no command uses it. Learn it again."
    for name in (AREAS_FILE, LEFT_OUT_FILE):
        remove_rows(folder / name, names, slides, withdrawal)
