"""An encoder's vectors, carried along with its exported features."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from wsi_features.cohort.stored import Cohort
from wsi_features.cohort.vectors.reading import outdated
from wsi_features.errors import UnitError
from wsi_features.store.files import publish
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.vector_files import AGGREGATE_AGAIN, read_table, write_table


def export_vectors(cohort: Cohort, folder: EncoderFolder, names: Mapping[str, str], to: Path) -> Iterator[str]:
    """Of those slides alone, under those names. Gives warnings."""
    for vectors in folder.all_vectors():
        path = to / "vectors" / vectors.table.name
        try:
            table = read_table(vectors.table)
        except UnitError as error:
            path.unlink(missing_ok=True)
            yield f"{error.cause} It is not exported. {error.remedy}"
            continue
        table = table.only([any(name in names for name in sources) for sources in table.sources])
        unfit = {*outdated(cohort, folder, table)}
        unfit |= {
            name
            for name, sources in zip(table.ids, table.sources, strict=True)
            if not all(item in names for item in sources)
        }
        if unfit:
            yield (
                f"{len(unfit):,} vector(s) of {path.name} are outdated or hold a slide that is not exported, and are "
                f"left out, such as {min(unfit)}. {AGGREGATE_AGAIN}"
            )
        table = table.only([name not in unfit for name in table.ids])
        if "by" not in table.recipe:
            table = replace(table, ids=[names[name] for name in table.ids])
        publish(path, partial(write_table, table=table))
