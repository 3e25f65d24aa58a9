"""A study's steps, in order."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from wsi_features.api.progress import ProgressLog
from wsi_features.api.studies.outdated import job_of, why_outdated
from wsi_features.api.studies.performing import Performer
from wsi_features.base.errors import RunError, WsiFeaturesError
from wsi_features.base.options.declaring import build, home_expanded
from wsi_features.base.options.study_file import StudyStep, read_study
from wsi_features.base.options.training import Question
from wsi_features.store.index import read_only

# What these commands write matters only to a step that has one of these options, or is one of these commands.
_USED_BY = {
    "map": {"inside", "outside", "covariate", "subgroup", "describe", "source", "predict", "export"},
    "aggregate": {"vectors", "predict"},
    "report": {"exclude"},
}


@dataclass(frozen=True)
class StepStatus:
    """How a step stands. A run leaves it current, done or failed; before, it may be outdated, waiting or blocked."""

    step: str
    command: str
    state: Literal["current", "outdated", "waiting", "blocked", "done", "failed"]
    reason: str = ""


def run(study: str | os.PathLike[str], *, dry_run: bool = False) -> list[StepStatus]:
    """Bring a whole study up to date from its file, as `wsi-features run` does, and say what became of each step.

    A step is `failed` if some of its slides or labels failed; the later steps are run all the same. With `dry_run`,
    nothing is written, and the result is that of `wsi-features status STUDY.toml`.
    """
    if dry_run:
        return study_status(home_expanded(study))
    with ProgressLog() as log:
        return run_study(home_expanded(study), Performer(f"wsi_features.run({os.fspath(study)!r})", log))


def run_study(path: Path, performer: Performer) -> list[StepStatus]:
    """Do each step that is out of date, in order."""
    statuses = []
    for step in _checked_steps(path):
        try:
            reason = why_outdated(step)
        except WsiFeaturesError:  # doing the step says it in its own words, or overcomes it
            reason = "It is not up to date."
        performer.announce(step, reason)
        if reason is None:
            statuses.append(StepStatus(step.title, step.command, "current"))
            continue
        try:
            has_failures = performer.perform(step)
        except RunError as error:
            raise RunError(f"Step {step.title}: {error.cause}", error.remedy) from error
        statuses.append(StepStatus(step.title, step.command, "failed" if has_failures else "done", reason))
    return statuses


def study_status(path: Path) -> list[StepStatus]:
    """Say of each step what `run` would do, and why. It writes nothing."""
    statuses = []
    to_run: list[StudyStep] = []
    with read_only():
        for step in _checked_steps(path):
            awaited = [earlier.title for earlier in to_run if _feeds(earlier, step)]
            status = _status(step, awaited)
            statuses.append(status)
            if status.state != "current":
                to_run.append(step)
    return statuses


def _status(step: StudyStep, awaited: list[str]) -> StepStatus:
    after = f"It comes after {', '.join(awaited)}"
    try:
        reason = why_outdated(step)
    except WsiFeaturesError as error:
        if awaited:
            return StepStatus(step.title, step.command, "outdated", f"{after}, and cannot be made before.")
        return StepStatus(step.title, step.command, "blocked", str(error))
    if reason:
        return StepStatus(step.title, step.command, "outdated", reason)
    if awaited and step.command != "exclude":
        return StepStatus(step.title, step.command, "waiting", f"{after}, and is made again if what it uses changes.")
    return StepStatus(step.title, step.command, "current")


def _feeds(earlier: StudyStep, later: StudyStep) -> bool:
    """Whether the later step may read what the earlier one writes."""
    users = _USED_BY.get(earlier.command)
    if users and users.isdisjoint([later.command, *later.options]):
        return False
    if later.command in ("extract", "tile") and earlier.command == "exclude":
        return False
    written = _destination(earlier)
    if later.command == "export" and written.parent == Path(later.options["out"]):  # it takes up the models there
        return True
    if earlier.command in ("train", "predict", "evaluate", "export"):
        return any(path.is_relative_to(written) for path in _sources(later))
    return any(path.is_relative_to(written) or written.is_relative_to(path) for path in _sources(later))


def _destination(step: StudyStep) -> Path:
    return Path(step.options.get("to") or step.options["out"])


def _sources(step: StudyStep) -> Iterator[Path]:
    for name in ("out", "features", "trained", "model", "source", "csv", "clinical", "bags", "tiles", "tables"):
        value = step.options.get(name, [])
        if isinstance(value, list):
            yield from (Path(text) for text in value)
        else:
            yield Path(value)


def _checked_steps(path: Path) -> list[StudyStep]:
    """Read the file, and refuse now what would stop a later step whatever the earlier ones do."""
    steps = read_study(path)
    for number, step in enumerate(steps):
        try:
            _require_sound(step, steps[:number])
        except RunError as error:
            raise RunError(f"{path}, step {step.title}: {error.cause}", error.remedy) from error
    return steps


def _require_sound(step: StudyStep, earlier: list[StudyStep]) -> None:
    if step.command in ("extract", "tile", "aggregate"):
        job_of(step)
    if step.command == "train":
        build(Question, step.options).require_sound()
    for other in earlier:
        if "to" in step.options and other.options.get("to") == step.options["to"]:
            raise RunError(f"It would replace the results of {other.title}.", "Give each step its own `to`.")
    for name in ("csv", "clinical"):
        if name not in step.options:
            continue
        table = Path(step.options[name])
        if table.exists():
            continue
        if not any(table.is_relative_to(_destination(other)) for other in earlier):
            raise RunError(f"{table} does not exist.", f"Correct {name}; paths count from the study file.")
