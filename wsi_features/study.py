"""Training from start to finish, for Python programs and for the command line."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from wsi_features.cohort.reader import Cohort
from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.engine.events import Emit, Note
from wsi_features.errors import RunError
from wsi_features.evaluation import tables
from wsi_features.evaluation.judging import Evaluation
from wsi_features.findings import (
    Findings,
    Recorded,
    Results,
    StrPath,
    conclude,
    ignore,
    of_each,
    results_of,
    vectors_stamp,
)
from wsi_features.logged import Logged
from wsi_features.options.declaring import build, home_expanded, takes
from wsi_features.options.learning import Design, Question, Selection
from wsi_features.options.reading import Reading
from wsi_features.options.study_file import STUDY_FILE, write_study
from wsi_features.pages.results import write_summary
from wsi_features.store.files import write_json
from wsi_features.store.identity import digest
from wsi_features.training.model_folder import FORMAT_VERSION, ModelFolder
from wsi_features.training.outcomes import require_relabelled_classes
from wsi_features.training.study import Study
from wsi_features.training.training import Training


@takes(Question, Reading, Design, Selection)
def train(features: StrPath, label: str | list[str] | None = None, to: StrPath = "model", **options: Any) -> Results:
    """Cross-validate a model by patient, as `wsi-features train` does, and write its results into `to`.

    `features` is our output folder or another tool's. `label` names the column to predict, or several.
    """
    with Logged() as log:
        found = run_training(
            home_expanded(features), home_expanded(to), options | {"label": label}, log, "wsi_features.train"
        )
    return results_of(found, log.warnings)


def run_training(
    features: Path, to: Path, options: Mapping[str, Any], emit: Emit, command: str, study_file: Path | None = None
) -> Findings:
    """Train for each label. For a `study_file`, a training that is out of date is replaced."""
    recorded = Recorded(emit)
    training, questions = _set_up(features, to, options, recorded, renews=bool(study_file))

    def write_study_file() -> None:
        path = to / STUDY_FILE
        if not study_file or study_file.resolve() != path.resolve():
            write_study(path, "train", {**options, "features": features, "to": to})

    def answer(question: Question, folder: Path, events: Recorded) -> tuple[Evaluation, Path]:
        study = training.resolve(question, folder, events)
        stamp = _training_stamp(study, options)
        concluded = conclude(training.run(study, events, write_study_file), events, command)
        write_json(study.folder.stamp, stamp, study.folder.work)
        return concluded

    if to in questions:
        result, page = answer(questions[to], to, recorded)
        found = Findings({questions[to].name: result}, page)
    else:
        ModelFolder(to).require_free(mark := to / "labels.json")
        write_json(mark, {"format_version": FORMAT_VERSION, "labels": [item.name for item in questions.values()]})
        evaluations = {}
        failures = {}
        for folder, question in questions.items():
            try:
                evaluations[question.name], _ = answer(question, folder, Recorded(emit, recorded.warnings))
            except RunError as error:
                failures[question.name] = str(error)
                emit(Note(f"{question.name} is not trained. {error}", warning=True))
        write_json(to / "metrics.json", of_each(tables.metric_rows, evaluations))
        found = Findings(evaluations, write_summary(to, evaluations, failures), failures)
    return found


def resolve_training(features: Path, to: Path, options: Mapping[str, Any]) -> list[Study]:
    """Resolve each label's study, without training."""
    training, questions = _set_up(features, to, options, ignore, renews=False)
    return [training.resolve(question, folder, ignore) for folder, question in questions.items()]


def why_training_outdated(features: Path, to: Path, options: Mapping[str, Any]) -> str | None:
    """Say why `to` does not hold this training's results, or return None if it does. Nothing is trained."""
    if not to.is_dir():
        return "It has not been run."
    for study in resolve_training(features, to, options):
        if reason := study.folder.why_outdated(_training_stamp(study, options)):
            return reason if study.folder.root == to else f"{study.question.name}: {reason}"
    return None


def _set_up(
    features: Path, to: Path, options: Mapping[str, Any], emit: Emit, *, renews: bool
) -> tuple[Training, dict[Path, Question]]:
    """Read the cohort, and give each label its folder."""
    question = build(Question, options)
    question.require_sound()
    cohort = Cohort(features, build(Reading, options), emit)
    training = Training(cohort, build(Selection, options), build(Design, options), renews=renews)
    require_relabelled_classes(cohort.table, cohort.listed_ids, question)
    labels = list(dict.fromkeys(question.label))
    if len(labels) < 2:
        return training, {to: question}
    questions = {to / folder_name(cohort.table.title(label)): replace(question, label=(label,)) for label in labels}
    if len({*questions, to}) <= len(labels):
        raise RunError(f"Two of the labels {', '.join(labels)} would share a folder.", "Rename one of those columns.")
    return training, questions


def _training_stamp(study: Study, options: Mapping[str, Any]) -> dict[str, str]:
    design = replace(build(Design, options), overwrite=False)
    stamp = study.stamp() | {"options": digest([asdict(study.question), asdict(design)])}
    return stamp | vectors_stamp(study, [design.vectors])
