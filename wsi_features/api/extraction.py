"""The commands extract, aggregate and exclude, for Python programs."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from wsi_features.api.paths import StrPath
from wsi_features.api.progress import ProgressLog
from wsi_features.base.errors import RunError, printable
from wsi_features.base.memory_table import MemoryTable
from wsi_features.base.options.declaring import build, home_expanded, takes
from wsi_features.base.options.excluding import Excluding
from wsi_features.base.options.steps import AGGREGATE_GROUPS, EXTRACT_GROUPS
from wsi_features.base.remote.address import Address
from wsi_features.engine.events import Event, Outcome, Planned
from wsi_features.jobs.job import Job
from wsi_features.jobs.worker import Worker
from wsi_features.slides.lists.finding import is_one_slide
from wsi_features.store.identity import digest
from wsi_features.tools.exclude import exclude as exclude_slides

Weights = StrPath | Mapping[str, StrPath] | None
_LONGEST_COMMAND = 4000


@takes(
    *EXTRACT_GROUPS,
    without=("workers", "ray", "hang_seconds", "encoders", "methods", "by", "of_encoder"),
)
def extract(
    csv: StrPath | Iterable[StrPath] | pd.DataFrame | None = None,
    *,
    slides: StrPath | Iterable[StrPath] | None = None,
    encoder: str | Sequence[str] | None = None,
    weights: Weights = None,
    **options: Any,
) -> list[Outcome]:
    """Do what `wsi-features extract` does, in this process, and return an outcome for each slide and encoder.

    The first argument is a list's file, a pandas table with its columns, several slides, one slide, or a folder.
    `slides` is where the list's slides lie. `encoder` is one name or several, and `weights` a checkpoint or a dict of
    them by encoder. A slide that fails is an outcome. WsiFeaturesError means that the run as a whole cannot go on.
    """
    with TemporaryDirectory(prefix="wsi-features-") as folder:
        inputs = _inputs(csv, slides, Path(folder))
        return _run("extract", **inputs, encoders=encoder or None, weights=_checkpoints(weights), **options)


def _inputs(first: object, slides: object, temporary: Path) -> dict[str, object]:
    """Turn the first argument of `extract`, and its `slides`, into the options of a job."""
    if first is None and not isinstance(slides, str | os.PathLike):
        first = slides
        slides = None
    if isinstance(first, pd.DataFrame):
        text = MemoryTable.of(first).text
        path = temporary / "table.csv"
        path.write_text(text, "utf-8")
        return {"csv": path, "table_name": Path(digest(text)), "slides": slides}
    if isinstance(first, str | os.PathLike):
        place = Address.parse(os.fspath(first)) or home_expanded(first)
        if is_one_slide(place):
            return {"files": (os.fspath(first),), "slides": slides}
        if isinstance(place, Path) and place.is_dir() and not slides:
            return {"slides": first}
        return {"csv": first, "slides": slides}
    if isinstance(first, Iterable):
        files = tuple(os.fspath(slide) for slide in first)
        if not files:
            raise RunError("No slides were named.", "The list of paths is empty.")
        return {"files": files, "slides": slides}
    return {"csv": first, "slides": slides}


@takes(*AGGREGATE_GROUPS, without=("methods", "of_encoder"))
def aggregate(
    out: StrPath,
    method: str | Sequence[str] = "mean",
    *,
    encoder: str | None = None,
    weights: Weights = None,
    overwrite: bool = False,
    **options: Any,
) -> list[Outcome]:
    """Make one vector for each slide or patient, as `wsi-features aggregate` does. `load_vectors` reads the result.

    `method` is mean, max or a slide encoder, and `weights` its checkpoint. `encoder` says whose features to use.
    `overwrite` replaces vectors that were made with other weights or settings.
    """
    checkpoints = _checkpoints(weights)
    return _run(
        "aggregate", out=out, of_encoder=encoder, overwrite=overwrite, methods=method, weights=checkpoints, **options
    )


@takes(Excluding)
def exclude(out: StrPath, slides: StrPath | Iterable[StrPath] | pd.DataFrame, **options: Any) -> dict[str, str]:
    """Leave slides out of every later result, as `wsi-features exclude` does.

    `slides` is one id or several, or a table with the columns slide_id and perhaps reason, as a file or from pandas.
    It returns the reason for each slide whose state has changed.
    """
    with TemporaryDirectory(prefix="wsi-features-") as folder, ProgressLog() as log:
        if isinstance(slides, pd.DataFrame):
            path = Path(folder) / "table.csv"
            slides.to_csv(path, index=any(slides.index.names))
            slides = path
        if isinstance(slides, str | os.PathLike):
            slides = [slides]
        names = [str(slide) for slide in slides]
        return exclude_slides(home_expanded(out), names, build(Excluding, options), log)


def _checkpoints(weights: Weights) -> list[str]:
    """Write the weights as the values of --weights."""
    if isinstance(weights, Mapping):
        return [f"{name}={os.fspath(path)}" for name, path in weights.items()]
    return [] if weights is None else [os.fspath(weights)]


def _run(function: str, /, **options: object) -> list[Outcome]:
    """Run a job in this process, and collect its outcomes. `function` is the API's name for it."""
    arguments = ", ".join(f"{name}={value!r}" for name, value in options.items() if value)
    command = f"wsi_features.{function}({arguments[:_LONGEST_COMMAND]})"
    job = Job.from_options(function, **options, command=command)
    outcomes = OutcomeList()
    with ProgressLog() as log:

        def collect(event: Event) -> None:
            log(event)
            if isinstance(event, Planned):
                outcomes.extend(event.known)
            elif isinstance(event, Outcome):
                outcomes.append(event)

        Worker(job, collect).run(threading.Event())
    outcomes.sort(key=lambda outcome: (outcome.id, outcome.label))
    return outcomes


class OutcomeList(list[Outcome]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        return self._table.to_string(index=False, max_rows=40)

    def _repr_html_(self) -> str:
        return self._table.to_html(index=False, max_rows=40)

    @property
    def _table(self) -> pd.DataFrame:
        rows = []
        for outcome in self:
            fields = vars(outcome).items()
            rows.append({name: printable(value) if isinstance(value, str) else value for name, value in fields})
        table = pd.DataFrame(rows)
        has_values = table.astype(bool).any()
        return table.loc[:, has_values]
