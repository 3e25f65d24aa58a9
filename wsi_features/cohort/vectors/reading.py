"""Reading vectors back, and telling which of them still stand for their slides."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsi_features.cohort.stored import Cohort, grid_folders
from wsi_features.cohort.vectors.groups import finished_headers, groups_of, sources_of
from wsi_features.cohort.vectors.unit import stamp_of
from wsi_features.cohort.verify.verdict import Verdict
from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.errors import RunError, UnitError, printable
from wsi_features.store.cohort_table import title_key
from wsi_features.store.folder import EncoderFolder, VectorFolder
from wsi_features.store.vector_files import AGGREGATE_AGAIN, VectorTable, read_table, read_vector

if TYPE_CHECKING:
    import pandas as pd

_log = logging.getLogger("wsi_features")


def load_vectors(
    out: str | os.PathLike[str], method: str | None = None, encoder: str | None = None, *, by: str | None = None
) -> "pd.DataFrame":
    """The vectors that `aggregate` made, with a row for each id. Name as much as it takes to tell which are meant."""
    import pandas as pd

    cohorts = [Cohort(path) for path in grid_folders(Path(out), encoder).values()]
    stored = [
        (cohort, folder, item)
        for cohort in cohorts
        for folder in cohort.encoder_folders()
        for item in folder.all_vectors()
    ]
    wanted = method and title_key(folder_name(method.rpartition(":")[2] + (f"-by-{by}" if by else "")))
    chosen = [
        (cohort, folder, item)
        for cohort, folder, item in stored
        if encoder in (None, folder.name)
        and (
            title_key(item.root.name) == wanted
            if wanted
            else not by or title_key(item.root.name).endswith(title_key(f"by-{by}"))
        )
    ]
    if len(chosen) != 1:
        names = ", ".join(os.path.relpath(item.table, out) for *_, item in chosen or stored) or "no vectors"
        remedy = (
            "Name the method and the encoder, or give one grid's folder." if chosen else "Make them with aggregate."
        )
        raise RunError(f"{out} has {names}.", remedy)
    cohort, folder, vectors = chosen[0]
    table = read_table(vectors.table)
    reasons = outdated(cohort, folder, table)
    for name, reason in list(reasons.items())[:1]:
        _log.warning(
            "%s", printable(f"{len(reasons):,} vector(s) are left out, such as {name}: {reason} {AGGREGATE_AGAIN}")
        )
    table = table.only([name not in reasons for name in table.ids])
    return pd.DataFrame(table.features, pd.Index(table.ids, dtype=object, name=table.recipe.get("by", "slide_id")))


def outdated(cohort: Cohort, folder: EncoderFolder, table: VectorTable) -> dict[str, str]:
    """By id, why. Features that have been deleted change nothing."""
    inputs = [cohort.folder(name) if name != folder.name else folder for name in table.recipe["features"]]
    by = table.recipe.get("by")
    groups = (
        groups_of(cohort, folder, by) if by and not table.recipe.get("own_list") and cohort.chosen is None else None
    )
    reasons = {}
    for name, sources in zip(table.ids, table.sources, strict=True):
        try:
            if any(folder.h5(slide_id).exists() or folder.note(slide_id).exists() for slide_id in sources):
                slides = list(sources) if groups is None else groups.get(name, [])
                if sources_of(finished_headers(cohort, inputs, slides)) != sources:
                    reasons[name] = "Its slides or their features have changed since it was made."
        except UnitError as error:
            reasons[name] = error.cause
    return reasons


def verify_vectors(cohort: Cohort, folder: EncoderFolder, vectors: VectorFolder) -> Iterator[Verdict]:
    try:
        table = read_table(vectors.table)
    except UnitError as error:
        yield Verdict(vectors.table.name, vectors.name, fault=error.cause, remedy=error.remedy)
        return
    reasons, chosen = outdated(cohort, folder, table), set(cohort.slide_ids(folder))
    for name, vector, sources in zip(table.ids, table.features, table.sources, strict=True):
        if chosen.isdisjoint(sources):
            continue
        own = read_vector(vectors.vector(name), stamp_of(table.recipe, sources))
        is_whole = own is not None and np.array_equal(own["features"], vector)
        fault = reasons.get(name) or ("" if is_whole else f"{vectors.vector(name)} is missing, damaged or newer.")
        yield Verdict(name, vectors.name, fault=fault, remedy=AGGREGATE_AGAIN if fault else "")
