"""Reading vectors back, and telling which of them are still current."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from wsi_features.base.errors import RunError, UnitError
from wsi_features.base.options.declaring import build, home_expanded, takes
from wsi_features.base.options.reading import Reading
from wsi_features.engine.events import LeftOut, Note, log_event
from wsi_features.features.cohort import Cohort
from wsi_features.features.derived import stamp_of, why_outdated
from wsi_features.features.feature_sets import FeatureSet, describe_left_out, files_of
from wsi_features.store.exclusions import read_exclusions
from wsi_features.store.files import read_json
from wsi_features.store.folder import VectorFolder
from wsi_features.store.vector_files import AGGREGATE_AGAIN, VectorTable, read_table, read_vector, seal_of
from wsi_features.store.verdict import Verdict
from wsi_features.tables.cells import title_key
from wsi_features.vectors.groups import groups_of, has_user_table, splitting_conditions, where_in_name

if TYPE_CHECKING:
    import pandas as pd


@takes(Reading)
def load_vectors(
    out: str | os.PathLike[str],
    method: str | None = None,
    encoder: str | None = None,
    *,
    by: str | None = None,
    **options: Any,
) -> "pd.DataFrame":
    """Load the vectors that `aggregate` made, with a row for each id. Outdated ones are left out, with a warning.

    Give as much of `method`, `encoder` and `by` as it takes to tell which vectors are meant.
    """
    import pandas as pd

    cohort = Cohort(home_expanded(out), build(Reading, options))
    features, vectors = _choose_vectors(cohort, out, method, encoder, by)
    table, outdated = current_table(cohort, features, vectors)
    wanted = set(cohort.slide_ids)
    table = table.only([not wanted.isdisjoint(stamp) for stamp in table.sources])
    absent = dict.fromkeys(_without_vector(cohort, features, table), "It has no vector yet.")
    reasons = absent | outdated
    if reasons:
        left_out = [LeftOut(name, reason) for name, reason in reasons.items()]
        description = describe_left_out(left_out, "vector", 'the table\'s attrs["left_out"]')
        log_event(Note(f"{description}\n{AGGREGATE_AGAIN}", warning=True))
    index = pd.Index(table.ids, dtype=object, name=table.recipe.get("by", "slide_id"))
    frame = pd.DataFrame(table.features, index)
    frame.attrs["left_out"] = reasons
    return frame


def _choose_vectors(
    cohort: Cohort, out: str | os.PathLike[str], method: str | None, encoder: str | None, by: str | None
) -> tuple[FeatureSet, VectorFolder]:
    """Find the one folder of vectors that is meant, with the features that it is stored with."""
    stored: list[tuple[FeatureSet, VectorFolder]] = []
    for features in cohort.feature_sets([encoder] if encoder else []):
        stored += [(features, vectors) for vectors in features.folder.all_vectors()]
    chosen = [(features, vectors) for features, vectors in stored if _is_meant(cohort, features, vectors, method, by)]
    if len(chosen) == 1:
        return chosen[0]
    shown = chosen or stored
    names = ", ".join(os.path.relpath(vectors.table, out) for _, vectors in shown) or "no vectors"
    remedy = "Name the method and the encoder, or give one grid's folder." if chosen else "Make them with aggregate."
    raise RunError(f"{out} has {names}.", remedy)


def current_table(cohort: Cohort, features: FeatureSet, vectors: VectorFolder) -> tuple[VectorTable, dict[str, str]]:
    """Read the vectors that are current, and say by id why the others are not."""
    table = read_table(vectors.table)
    reasons = _outdated(cohort, features, table)
    return table.only([name not in reasons for name in table.ids]), reasons


def current_arrays(cohort: Cohort, features: FeatureSet, vectors: VectorFolder, slide_id: str) -> dict[str, Any] | None:
    """Read the file of the vector that this slide is part of, if it has attention and is current."""
    recipe = read_json(vectors.recipe_path)
    if not isinstance(recipe, dict) or recipe["method"] in ("mean", "max"):
        return None
    try:
        unit_id = cohort.table.group_of(recipe["by"]).get(slide_id, "") if "by" in recipe else slide_id
        inputs = _inputs(cohort, features, recipe)
    except RunError:  # its column or its other encoder has gone
        return None

    def seal(arrays: dict[str, np.ndarray]) -> str:
        slides = [name.decode(errors="surrogateescape") for name in arrays.get("slides", ())]
        if slide_id not in slides:
            return ""
        files, _ = files_of(inputs, slides)
        return seal_of(recipe, stamp_of(files))

    return read_vector(vectors.vector(unit_id), seal)


def verify_vectors(cohort: Cohort, features: FeatureSet, vectors: VectorFolder) -> Iterator[Verdict]:
    """Check that each chosen vector in the table is current, and equal to the one in its own file."""
    try:
        table = read_table(vectors.table)
    except UnitError as error:
        yield Verdict(vectors.table.name, vectors.name, fault=error.cause, remedy=error.remedy)
        return
    reasons = _outdated(cohort, features, table)
    chosen = set(features.slide_ids)
    for name, vector, stamp in zip(table.ids, table.features, table.sources, strict=True):
        if chosen.isdisjoint(stamp):
            continue
        arrays = read_vector(vectors.vector(name), seal_of(table.recipe, stamp))
        is_intact = arrays is not None and np.array_equal(arrays["features"], vector)
        fault = reasons.get(name, "")
        if not fault and not is_intact:
            fault = f"{vectors.vector(name)} is missing, damaged or newer."
        yield Verdict(name, vectors.name, fault=fault, remedy=AGGREGATE_AGAIN if fault else "")


def has_same_choice(cohort: Cohort, features: FeatureSet, recipe: dict[str, Any]) -> bool:
    """Whether vectors with that recipe were made from the patches that `features` chooses."""
    with suppress(RunError):  # its map has gone
        made_from = cohort.narrowed(features.whole, recipe.get("inside", ()), recipe.get("outside", ()))
        return made_from.meaning == features.meaning
    return False


def _without_vector(cohort: Cohort, features: FeatureSet, table: VectorTable) -> list[str]:
    """List the slides or groups that lack a vector, as after `aggregate` on a part of the cohort."""
    covered = set(chain.from_iterable(table.sources))
    lacking = [name for name in features.slide_ids if name not in covered]
    with suppress(RunError):  # its column, map or other encoder has gone
        files, _ = files_of(_inputs(cohort, features, table.recipe), lacking)
        slides = list(files)
        names = groups_of(cohort, table.recipe["by"], slides) if "by" in table.recipe else slides
        present = set(table.ids)
        return [name for name in names if name not in present]
    return []


def _is_meant(cohort: Cohort, features: FeatureSet, vectors: VectorFolder, method: str | None, by: str | None) -> bool:
    """Whether these vectors fit the method, the grouping and the cohort's options that the caller gave."""
    recipe = read_json(vectors.recipe_path)
    if not isinstance(recipe, dict):
        recipe = dict(features.choice)
    where = recipe.get("where", [])
    with suppress(RunError):  # its column has gone
        if where != splitting_conditions(cohort, recipe.get("by")):
            return False
    if features.choice and not has_same_choice(cohort, features, recipe):
        return False
    name = title_key(vectors.root.name.replace(where_in_name(where), ""))
    if method:
        wanted = method.rpartition(":")[2]  # of FILE.py:FUNCTION, the function
        if by:
            wanted += f"-by-{by}"
        return name == _folder_key(features, wanted)
    if by:
        return name.endswith(_folder_key(features, f"by-{by}"))
    return True


def _folder_key(features: FeatureSet, name: str) -> str:
    """Return the name of the folder that such vectors would get, in the form in which names are compared."""
    return title_key(features.vectors(name).root.name)


def _inputs(cohort: Cohort, features: FeatureSet, recipe: dict[str, Any]) -> list[FeatureSet]:
    """Find the sets that the vectors were made from. They are stored with the last, whatever it is called now."""
    on_same_grid = {other.name: other for other in cohort.whole_sets if other.grid == features.grid}
    *other_names, _ = recipe["features"]
    whole_sets = []
    for name in other_names:
        if name not in on_same_grid:
            raise RunError(f"{cohort.root} no longer has the features of {name}.", "Extract them again.")
        whole_sets.append(on_same_grid[name])
    whole_sets.append(features.whole)
    return [cohort.narrowed(whole, recipe.get("inside", ()), recipe.get("outside", ())) for whole in whole_sets]


def _outdated(cohort: Cohort, features: FeatureSet, table: VectorTable) -> dict[str, str]:
    """Say by id why a vector is outdated. Features that have been deleted change nothing."""
    by = table.recipe.get("by")
    groups: dict[str, list[str]] | None = None
    try:
        inputs = _inputs(cohort, features, table.recipe)
        if by and not table.recipe.get("own_list") and not has_user_table(cohort):
            groups = groups_of(cohort, by, features.all_ids, table.recipe.get("where", ()))
    except RunError as error:  # its other encoder, its map or its column has gone
        return dict.fromkeys(table.ids, error.cause)
    excluded = read_exclusions(cohort.root).keys() if by else set()
    stored = set(features.stored_ids())
    reasons = {}
    for name, stamp in zip(table.ids, table.sources, strict=True):
        is_deleted = stored.isdisjoint(stamp) and not any(features.folder.note(slide).exists() for slide in stamp)
        if stamp.keys() <= excluded:  # nobody is given it
            continue
        excluded_since = sorted(stamp.keys() & excluded)
        if excluded_since:
            reasons[name] = f"It holds {excluded_since[0]}, which has been excluded since."
        elif not is_deleted:
            slides_now = None if groups is None else groups.get(name, [])
            reason = why_outdated(stamp, inputs, slides_now)
            if reason:
                reasons[name] = reason
    return reasons
