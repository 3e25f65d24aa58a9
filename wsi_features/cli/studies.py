"""The commands that take a study file: run and status."""

import argparse
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from rich.text import Text

from wsi_features.api.results import Findings
from wsi_features.api.studies.performing import Performer
from wsi_features.api.studies.running import run_study, study_status
from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import flag, home_expanded
from wsi_features.base.options.study_file import StudyStep
from wsi_features.cli.options import given_options
from wsi_features.cli.progress import Display
from wsi_features.cli.runs import Stopped, run_part
from wsi_features.cli.text import console, counted
from wsi_features.cli.training import print_findings
from wsi_features.engine.events import Emit
from wsi_features.jobs.job import Job

_WORDS = {
    "current": ("up to date", "green"),
    "outdated": ("out of date", "yellow"),
    "waiting": ("may be out of date", "yellow"),
    "blocked": ("cannot be run", "red"),
}


class _ShownPerformer(Performer):
    def announce(self, step: StudyStep, reason: str | None) -> None:
        _print_step(step.title, "outdated" if reason else "current", reason or "")

    @contextmanager
    def progress(self) -> Iterator[Emit]:
        with Display() as display:
            yield display

    def show(self, findings: Findings) -> None:
        print_findings(findings)

    def run_job(self, job: Job) -> bool:
        return run_part(job)


def run(arguments: argparse.Namespace) -> int:
    try:
        statuses = run_study(home_expanded(arguments.study), _ShownPerformer(arguments.command_line, Display()))
    except Stopped as stop:
        return stop.status
    ran = [status for status in statuses if status.state != "current"]
    console().print(f"\nRan {len(ran):,} of {counted(len(statuses), 'step')}." if ran else "Nothing to do.")
    failed = [status.step for status in statuses if status.state == "failed"]
    if failed:
        console().print(f"Some slides or labels failed in {' and '.join(failed)}; see above.", style="red")
    return int(bool(failed))


def print_status(arguments: argparse.Namespace) -> int:
    options = given_options(arguments)
    if options:
        raise RunError(f"{flag(min(options))} does not apply to a study file.", "Write it into the step that needs it.")
    statuses = study_status(home_expanded(arguments.out))
    if arguments.json:
        print(json.dumps([asdict(status) for status in statuses], indent=2))
    else:
        for status in statuses:
            _print_step(status.step, status.state, status.reason)
        if any(status.state == "outdated" for status in statuses):
            console().print(f"To bring it up to date: wsi-features run {shlex.quote(arguments.out)}")
    return int(any(status.state == "blocked" for status in statuses))


def _print_step(title: str, state: str, reason: str) -> None:
    console().print(Text.assemble((title, "bold"), ": ", _WORDS[state], f". {reason}".rstrip()))
