"""An encoder's vectors, carried along with its exported features."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from wsi_features.base.errors import UnitError
from wsi_features.engine.events import LeftOut
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import FeatureSet, describe_left_out
from wsi_features.store.files import publish
from wsi_features.store.gone import remove
from wsi_features.store.vector_files import AGGREGATE_AGAIN, write_table
from wsi_features.vectors.reading import current_table


def export_vectors(
    cohort: Cohort, features: FeatureSet, names: Mapping[str, str], withheld: list[str], to: Path
) -> Iterator[str]:
    """Write the vectors of the exported slides, under the slides' new `names`, and yield warnings."""
    for vectors in features.folder.all_vectors():
        path = to / "vectors" / vectors.table.name
        try:
            table, reasons = current_table(cohort, features, vectors)
        except UnitError as error:
            remove(path)
            yield f"{error.cause} It is not exported. {error.remedy}"
            continue
        title = cohort.table.find_title(table.recipe["by"]) if "by" in table.recipe else None
        if title in withheld:
            remove(path)
            yield f"{path.name} is not exported, since its ids are the column {title}. --column puts that in."
            continue
        table = table.only([not names.keys().isdisjoint(stamp) for stamp in table.sources])
        for name, stamp in zip(table.ids, table.sources, strict=True):
            if not names.keys() >= stamp.keys():
                reasons[name] = "It holds a slide that is not exported."
        if reasons:
            left_out = [LeftOut(name, reason) for name, reason in reasons.items()]
            summary = describe_left_out(left_out, f"{path.name} vector")
            yield f"{summary}\n{AGGREGATE_AGAIN}"
        table = table.only([name not in reasons for name in table.ids])
        if "by" not in table.recipe:
            table = replace(table, ids=[names[name] for name in table.ids])
        publish(path, partial(write_table, table=table))
