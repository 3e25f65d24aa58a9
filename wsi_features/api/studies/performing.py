"""Doing one step of a study. What is out of date is replaced, and what was cut short is resumed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from wsi_features.api.evaluation import run_evaluation
from wsi_features.api.prediction.running import run_prediction
from wsi_features.api.results import Findings
from wsi_features.api.studies.outdated import has_other_vectors, job_of
from wsi_features.api.studies.receipts import receipt_of
from wsi_features.api.training import run_training
from wsi_features.base.errors import NeedsOverwrite
from wsi_features.base.options.declaring import build
from wsi_features.base.options.excluding import Excluding
from wsi_features.base.options.extracting import Sharing
from wsi_features.base.options.reading import Exporting, Reading, Showing
from wsi_features.base.options.study_file import StudyStep
from wsi_features.base.options.training import MapMaking
from wsi_features.engine.events import Emit, Event, Note, Outcome
from wsi_features.features.cohort import Cohort
from wsi_features.jobs.job import Job
from wsi_features.jobs.worker import Worker
from wsi_features.maps.making import make_map
from wsi_features.pages.report import write_reports
from wsi_features.tools.exclude import exclude
from wsi_features.tools.export.writer import export


class Performer:
    """Do a study's steps in this process. The command line overrides how a job is run and what is shown."""

    def __init__(self, command: str, emit: Emit) -> None:
        self._command = command
        self._emit = emit

    def announce(self, step: StudyStep, reason: str | None) -> None:
        self._emit(Note(f"{step.title}: {reason or 'It is up to date.'}"))

    @contextmanager
    def progress(self) -> Iterator[Emit]:
        yield self._emit

    def show(self, findings: Findings) -> None:
        self._emit(Note(f"Wrote {findings.page}."))

    def run_job(self, job: Job) -> bool:
        """Run a job, and say whether some slide failed."""
        failed = []

        def emit(event: Event) -> None:
            self._emit(event)
            if isinstance(event, Outcome) and event.state == "failed":
                failed.append(event)

        Worker(job, emit).run(threading.Event())
        return bool(failed)

    def perform(self, step: StudyStep) -> bool:
        """Do a step, and say whether some slide or label failed."""
        if step.command in ("extract", "tile", "aggregate"):
            job = job_of(step, command=self._command)
            if job.only_vectors and has_other_vectors(job):
                job = job_of(step, command=self._command, overwrite=True)
            return self.run_job(job)
        if step.command == "train":
            return self._train(step)
        if step.command == "predict":
            return self._predict(step)
        if step.command == "evaluate":
            return self._evaluate(step)
        root = Path(step.options["out"])
        with self.progress() as emit:
            if step.command == "exclude":
                exclude(root, step.options["slides"], build(Excluding, step.options), emit)
                return False
            cohort = Cohort(root, build(Reading, step.options), emit)
            # What it is made from is noted first, so that a change during the work outdates it.
            receipt = receipt_of(step, cohort)
            make = {"map": _map, "report": _report, "export": _export}[step.command]
            has_failures = make(step, cohort, emit)
            receipt.save()
        return has_failures

    def _train(self, step: StudyStep) -> bool:
        options: dict[str, Any] = {**step.options, "overwrite": None}
        features = Path(options["features"])
        with self.progress() as emit:
            findings = run_training(features, Path(options["to"]), options, emit, self._command, study_file=step.file)
        self.show(findings)
        return bool(findings.failures)

    def _evaluate(self, step: StudyStep) -> bool:
        options = step.options
        with self.progress() as emit:
            findings = run_evaluation(options["tables"], Path(options["to"]), options, emit, self._command)
        self.show(findings)
        return False

    def _predict(self, step: StudyStep) -> bool:
        options = step.options
        job_failures = []
        findings = run_prediction(
            Path(options["trained"]),
            options["features"],
            Path(options["to"]),
            {"redo_changed": True} | options,
            lambda job: job_failures.append(self.run_job(job)),
            self._emit,
            self._command,
            renews=True,
        )
        self.show(findings)
        return any(job_failures) or findings.has_faulty_slides


def _map(step: StudyStep, cohort: Cohort, emit: Emit) -> bool:
    # A map that was asked for in the same way stays, so that its clusters keep their numbers and their names.
    options = build(MapMaking, step.options)
    try:
        result = make_map(cohort, options, emit)
    except NeedsOverwrite:
        result = make_map(cohort, replace(options, overwrite=True), emit)
    emit(Note(f"Wrote {result.folder}."))
    return any(slide.is_fault for slide in result.left_out)


def _report(step: StudyStep, cohort: Cohort, emit: Emit) -> bool:
    showing = build(Showing, step.options)
    for path, about in write_reports(cohort, showing.encoder, emit, showing.column):
        emit(Note(f"Wrote {path}, {about}."))
    return False


def _export(step: StudyStep, cohort: Cohort, emit: Emit) -> bool:
    options = build(Exporting, step.options)
    results = list(export(cohort, options, build(Showing, step.options), Sharing().lease_seconds, emit))
    for result in results:
        emit(Note(f"Exported {result.exported:,} slide(s) to {result.features}."))
    return not all(result.exported for result in results)
