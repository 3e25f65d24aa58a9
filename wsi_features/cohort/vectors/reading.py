"""Reading vectors back, and telling which of them still stand for their slides."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from wsi_features.cohort.derived import stamp_of, why_outdated
from wsi_features.cohort.feature_sets import FeatureSet, describe_left_out, files_of
from wsi_features.cohort.reader import Cohort
from wsi_features.cohort.verify.verdict import Verdict
from wsi_features.engine.events import LeftOut, log_event, warner
from wsi_features.errors import RunError, UnitError
from wsi_features.options.declaring import build, home_expanded, takes
from wsi_features.options.reading import Reading
from wsi_features.store.cohort_table import title_key
from wsi_features.store.files import read_json
from wsi_features.store.folder import VectorFolder
from wsi_features.store.vector_files import AGGREGATE_AGAIN, VectorTable, read_table, read_vector, seal_of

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
    sets = cohort.feature_sets([encoder] if encoder else [])
    stored = [(features, vectors) for features in sets for vectors in features.folder.all_vectors()]
    chosen = [(features, vectors) for features, vectors in stored if _is_meant(features, vectors, method, by)]
    if len(chosen) != 1:
        names = ", ".join(os.path.relpath(vectors.table, out) for _, vectors in chosen or stored) or "no vectors"
        remedy = (
            "Name the method and the encoder, or give one grid's folder." if chosen else "Make them with aggregate."
        )
        raise RunError(f"{out} has {names}.", remedy)
    table, reasons = current_table(cohort, *chosen[0])
    if reasons:
        left_out = describe_left_out((LeftOut(*item) for item in reasons.items()), "vector")
        warner(log_event)(f"{left_out}\n{AGGREGATE_AGAIN}")
    if cohort.chosen is not None:
        table = table.only([not stamp.keys().isdisjoint(cohort.chosen) for stamp in table.sources])
    return pd.DataFrame(table.features, pd.Index(table.ids, dtype=object, name=table.recipe.get("by", "slide_id")))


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
        return seal_of(recipe, stamp_of(files_of(inputs, slides)[0])) if slide_id in slides else ""

    return read_vector(vectors.vector(unit_id), seal)


def verify_vectors(cohort: Cohort, features: FeatureSet, vectors: VectorFolder) -> Iterator[Verdict]:
    try:
        table = read_table(vectors.table)
    except UnitError as error:
        yield Verdict(vectors.table.name, vectors.name, fault=error.cause, remedy=error.remedy)
        return
    reasons, chosen = _outdated(cohort, features, table), set(features.slide_ids)
    for name, vector, stamp in zip(table.ids, table.features, table.sources, strict=True):
        if chosen.isdisjoint(stamp):
            continue
        own = read_vector(vectors.vector(name), seal_of(table.recipe, stamp))
        is_whole = own is not None and np.array_equal(own["features"], vector)
        fault = reasons.get(name) or ("" if is_whole else f"{vectors.vector(name)} is missing, damaged or newer.")
        yield Verdict(name, vectors.name, fault=fault, remedy=AGGREGATE_AGAIN if fault else "")


def _is_meant(features: FeatureSet, vectors: VectorFolder, method: str | None, by: str | None) -> bool:
    name = title_key(vectors.root.name)
    if method:
        return name == title_key(features.vectors(method.rpartition(":")[2] + (f"-by-{by}" if by else "")).root.name)
    if not by and not features.choice:
        return True
    return name.endswith(title_key(features.vectors(f"by-{by}" if by else "").root.name))


def _inputs(cohort: Cohort, features: FeatureSet, recipe: dict[str, Any]) -> list[FeatureSet]:
    """Find the sets that the vectors were made from. They are stored with the last, whatever it is called now."""
    beside = {other.name: other for other in cohort.whole_sets if other.grid == features.grid}
    *others, _ = recipe["features"]
    if missing := [name for name in others if name not in beside]:
        raise RunError(f"{cohort.root} no longer has the features of {missing[0]}.", "Extract them again.")
    inputs = [*(beside[name] for name in others), features.whole]
    return [cohort.narrowed(own, recipe.get("inside", ()), recipe.get("outside", ())) for own in inputs]


def _outdated(cohort: Cohort, features: FeatureSet, table: VectorTable) -> dict[str, str]:
    """Say by id why a vector is outdated. Features that have been deleted change nothing."""
    try:
        inputs, by = _inputs(cohort, features, table.recipe), table.recipe.get("by")
    except RunError as error:  # its other encoder or its map has gone
        return dict.fromkeys(table.ids, error.cause)
    groups: dict[str, list[str]] | None = None
    if by and not table.recipe.get("own_list") and not cohort.has_own_table:
        groups, group_of = {}, cohort.table.group_of(by)
        for slide_id in group_of.keys() & features.all_ids:
            groups.setdefault(group_of[slide_id], []).append(slide_id)
    stored, reasons = set(features.stored_ids()), {}
    for name, stamp in zip(table.ids, table.sources, strict=True):
        is_deleted = stored.isdisjoint(stamp) and not any(features.folder.note(item).exists() for item in stamp)
        if not is_deleted and (reason := why_outdated(stamp, inputs, None if groups is None else groups.get(name, []))):
            reasons[name] = reason
    return reasons
