"""Evaluating tables of predictions from start to finish, for Python programs and for the command line."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_features.api.progress import ProgressLog
from wsi_features.api.results import Findings, Results, WarningRecorder, results_of
from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build, home_expanded, table_source, takes
from wsi_features.base.options.evaluating import Evaluating
from wsi_features.engine.events import Emit, Note
from wsi_features.evaluation.joining import joined_table
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.tables import write_tables
from wsi_features.pages.results import write_results
from wsi_features.store.files import write_json
from wsi_features.store.identity import digest
from wsi_features.store.runs import record_run
from wsi_features.store.sole_writer import sole_writer
from wsi_features.tables.reading import Source
from wsi_features.training.baseline import FEWEST_FOLLOWED
from wsi_features.training.model_folder import ModelFolder

Table = str | os.PathLike[str] | pd.DataFrame
_MARK = "evaluation.json"
_FORMAT_VERSION = 1


@takes(Evaluating)
def evaluate(tables: Table | Sequence[Table], to: str | os.PathLike[str] = "evaluation", **options: Any) -> Results:
    """Score tables like predictions.csv, as `wsi-features evaluate` does, and write the results into `to`.

    `tables` is a file, a DataFrame, or a list of them, whose models are then compared on the same patients.
    """
    table_list = [tables] if isinstance(tables, str | os.PathLike | pd.DataFrame) else list(tables)
    with ProgressLog() as log:
        findings = run_evaluation(table_list, home_expanded(to), options, log, "wsi_features.evaluate")
    return results_of(findings, log.warnings)


def run_evaluation(tables: Sequence[Table], to: Path, options: Mapping[str, Any], emit: Emit, command: str) -> Findings:
    """Score the tables, and write the result's tables, its page and last its stamp."""
    sources = _sources(tables)
    folder = ModelFolder(to)
    if any(isinstance(source, Path) and source.resolve().parent == to.resolve() for source in sources):
        raise RunError(f"{to} holds a table that is to be evaluated.", "Give --to a new folder.")
    folder.require_free(to / _MARK)
    recorder = WarningRecorder(emit)

    def warn(text: str) -> None:
        recorder(Note(text, warning=True))

    stamp = _stamp(sources, options)
    table = joined_table(sources, build(Evaluating, options), warn)
    result = Evaluation(table, to, warn)
    if not result.patient_count:
        steps = "; ".join(f"{count:,} {words}" for words, count in result.flow.steps()[:-1])
        raise RunError(f"No patient can be scored ({steps}).", "Give the labels and predictions of tested patients.")
    if options.get("horizon") is not None and not result.horizon:
        raise RunError(
            f"--horizon {result.scored.horizon:g} cannot be judged on these patients.",
            f"Give a time by which {FEWEST_FOLLOWED} are known to have had the event, and as many not to.",
        )
    with sole_writer(to):
        write_json(to / _MARK, {"format_version": _FORMAT_VERSION}, folder.work)
        folder.remove([folder.stamp])
        write_tables(result, list(recorder.warnings))
        record_run(to, folder.work, command, "cpu", {})
        page = write_results(result, list(recorder.warnings))
        write_json(folder.stamp, stamp, folder.work)
    return Findings({result.name: result}, page)


def why_evaluation_outdated(tables: Sequence[Table], to: Path, options: Mapping[str, Any]) -> str | None:
    """Say why `to` does not hold the evaluation of these tables, or return None if it does."""
    return ModelFolder(to).why_outdated(_stamp(_sources(tables), options))


def _sources(tables: Sequence[Table]) -> list[Source]:
    """Check the tables. A folder stands for its predictions.csv."""
    if not tables:
        raise RunError("No table is given.", "Give one such as model/predictions.csv.")
    sources: list[Source] = []
    for table in tables:
        source = table_source(table, "TABLE")
        if isinstance(source, Path) and source.is_dir():
            source = source / "predictions.csv"
        sources.append(source)
    return sources


def _stamp(sources: Sequence[Source], options: Mapping[str, Any]) -> dict[str, str]:
    # Later options are absent while they are unset, so that an earlier release's evaluation stays current.
    always_stamped = ("positive", "site", "subgroup")
    settings = asdict(build(Evaluating, options))
    stamped = {name: value for name, value in settings.items() if value or name in always_stamped}
    checksums = [_checksum(source) for source in sources]
    return {"tables": digest(checksums), "options": digest(stamped)}


def _checksum(source: Source) -> str:
    if not isinstance(source, Path):
        return digest(source.text)
    try:
        with source.open("rb") as file:
            return digest([source.name, hashlib.file_digest(file, "sha256").hexdigest()])
    except OSError as error:
        raise RunError(f"Cannot read {source}: {error.strerror}.", "Give a table of predictions.") from error
