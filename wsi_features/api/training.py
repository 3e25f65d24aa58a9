"""Training from start to finish, for Python programs and for the command line."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from wsi_features.api.paths import StrPath
from wsi_features.api.progress import ProgressLog
from wsi_features.api.results import (
    Findings,
    Results,
    WarningRecorder,
    conclude,
    ignore,
    labelled_rows,
    results_of,
    vectors_stamp,
)
from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build, home_expanded, takes
from wsi_features.base.options.reading import Reading
from wsi_features.base.options.study_file import STUDY_FILE, write_study
from wsi_features.base.options.training import Design, Question, Selection
from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.engine.events import Emit, Note
from wsi_features.evaluation import tables
from wsi_features.evaluation.judging import Evaluation
from wsi_features.features.cohort import Cohort
from wsi_features.pages.results import write_summary
from wsi_features.store.files import read_json, write_json
from wsi_features.store.identity import digest
from wsi_features.store.sole_writer import sole_writer
from wsi_features.tables.cells import title_key
from wsi_features.training.extending import AnotherStudy, inherited_options
from wsi_features.training.model_folder import FORMAT_VERSION, LABELS_FILE, MODEL_FILE, ModelFolder
from wsi_features.training.outcomes import require_relabelled_classes
from wsi_features.training.planning import Plan
from wsi_features.training.study import Study
from wsi_features.training.trained import Record
from wsi_features.training.training import Training


@takes(Question, Reading, Design, Selection)
def train(features: StrPath, label: str | list[str] | None = None, to: StrPath = "model", **options: Any) -> Results:
    """Cross-validate a model by patient, as `wsi-features train` does, and write its results into `to`.

    `features` is our output folder or another tool's. `label` names the column to predict, or several.
    """
    with ProgressLog() as log:
        findings = run_training(
            home_expanded(features), home_expanded(to), options | {"label": label}, log, "wsi_features.train"
        )
    return results_of(findings, log.warnings)


def run_training(
    features: Path, to: Path, options: Mapping[str, Any], emit: Emit, command: str, study_file: Path | None = None
) -> Findings:
    """Train for each label. For a `study_file`, a training that is out of date is replaced."""
    recorder = WarningRecorder(emit)
    build(Question, options).require_sound()
    replaces = bool(study_file) or build(Design, options).overwrite
    cohort = Cohort(features, build(Reading, options), recorder)
    with ExitStack() as claims:
        claims.enter_context(sole_writer(to))
        if not replaces:
            options = _with_stored_options(cohort, to, options)
        training, questions = _set_up(cohort, to, options, renews=bool(study_file))
        has_several = to not in questions
        dropped = []
        if has_several:
            ModelFolder(to).require_free(to / LABELS_FILE)
            dropped = [folder for folder in _label_folders(to).values() if folder not in questions]
            for folder in [*questions, *dropped]:
                claims.enter_context(sole_writer(folder))
        recorders = dict.fromkeys(questions, recorder)
        if has_several:  # a label's page has the cohort's warnings, but not those of the other labels
            recorders = {folder: WarningRecorder(emit, recorder.warnings) for folder in questions}
        failures: dict[str, str] = {}

        def fail(question: Question, error: RunError) -> None:
            if not has_several or isinstance(error, AnotherStudy):
                raise error
            failures[question.name] = str(error)
            emit(Note(f"{question.name} is not trained. {error}", warning=True))

        plans = {}
        for folder, question in questions.items():
            try:
                study = training.resolve(question, folder, recorders[folder])
                plans[folder] = training.plan(study, recorders[folder])
            except RunError as error:
                if not replaces and ModelFolder(folder).holds_models:
                    raise
                fail(question, error)
                dropped.append(folder)

        _prepare_folders(training, to, questions, plans, dropped)
        if not study_file or study_file.resolve() != (to / STUDY_FILE).resolve():
            write_study(to / STUDY_FILE, "train", {**options, "features": features, "to": to})

        if has_several:
            with suppress(RunError):  # each label then goes on alone from its saved folds, and one fails alone
                training.fit_together({plan: recorders[folder] for folder, plan in plans.items()}, recorder)
        evaluations = {}
        for folder, plan in plans.items():
            question = questions[folder]
            try:
                evaluation, page = _train_label(training, plan, options, recorders[folder], command)
                evaluations[question.name] = evaluation
            except RunError as error:
                fail(question, error)
        if has_several:
            write_json(to / "metrics.json", labelled_rows(tables.metric_rows, evaluations))
            page = write_summary(to, evaluations, failures)
        return Findings(evaluations, page, failures)


def _prepare_folders(
    training: Training, to: Path, questions: dict[Path, Question], plans: dict[Path, Plan], dropped: list[Path]
) -> None:
    """Remove all that is replaced before anything is written, so that a kill leaves no mixture of two studies."""
    has_several = to not in questions
    if has_several:
        ModelFolder(to).remove([to / "results.html", to / "metrics.json"])
    for folder in dropped:
        if ModelFolder(folder).holds_models:
            ModelFolder(folder).clear()
    for plan in plans.values():
        training.make_room(plan)
    if has_several:
        labels = [question.name for question in questions.values()]
        write_json(to / LABELS_FILE, {"format_version": FORMAT_VERSION, "labels": labels})
    for plan in plans.values():
        training.begin(plan)


def _train_label(
    training: Training, plan: Plan, options: Mapping[str, Any], recorder: WarningRecorder, command: str
) -> tuple[Evaluation, Path]:
    """Fit one label's models, and write its results, its model and last its stamp."""
    folder = plan.study.folder
    stamp = _training_stamp(plan.resolved, options)
    predictions = training.fit(plan, recorder)
    evaluation, page = conclude(predictions, recorder, command)
    training.write_model(plan, _test_results(evaluation, plan.study))
    write_json(folder.stamp, stamp, folder.work)
    return evaluation, page


def _test_results(evaluation: Evaluation, study: Study) -> dict[tuple[str, str], Record]:
    """Say how each model did in testing, in a way that names no patient."""
    about: Record = {
        "metric": evaluation.main,
        "patients": evaluation.patient_count,
        "cross_validated": study.is_cross_validated,
    }
    if study.held_out_site:
        about["site"] = study.held_out_site
    if study.why_no_new_sites:
        about["no_new_sites"] = study.why_no_new_sites
    by_metric: dict[str, dict[tuple[str, str], Record]] = {}
    for row in tables.metric_rows(evaluation):
        estimate = {name: row[name] for name in ("value", "low", "high")}
        by_metric.setdefault(row["metric"], {})[row["encoder"], row["model"]] = estimate
    tested = {key: about | estimate for key, estimate in by_metric.get(evaluation.main, {}).items()}
    for key, estimate in by_metric.get(f"{evaluation.main}_new_sites", {}).items():
        if key in tested:
            tested[key]["new_sites"] = estimate
    for calls in evaluation.calls:
        key = (calls.model.encoder, calls.model.model)
        if calls.broken and key in tested:
            tested[key].setdefault("bound_failed", "with the sites held out" if calls.at_new_sites else "in testing")
    return tested


def _label_folders(to: Path) -> dict[str, Path]:
    """Find the folder of each label that an earlier training of several had."""
    stored = read_json(to / LABELS_FILE)
    labels = stored.get("labels", []) if isinstance(stored, dict) else []
    # Each is named after its column's title, which the label may spell in another way.
    present = {title_key(path.parent.name): path.parent for path in to.glob("*/training.json")}
    folders = {}
    for label in labels:
        key = title_key(folder_name(label))
        if key in present:
            folders[label] = present[key]
    return folders


def _with_stored_options(cohort: Cohort, to: Path, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add to a command's options what the folder holds already, so that they describe its whole study."""
    earlier = {label: folder for label, folder in _label_folders(to).items() if (folder / MODEL_FILE).exists()}
    labels = build(Question, options).label
    if earlier and labels:
        by_title = {cohort.table.title(label): label for label in [*earlier, *labels]}
        options = {**options, "label": list(by_title.values())}
    folders = [ModelFolder(folder) for folder in (to, *earlier.values())]
    inherited = inherited_options(folders, cohort, build(Selection, options), build(Design, options))
    return {**options, **inherited}


def resolve_training(features: Path, to: Path, options: Mapping[str, Any]) -> list[Study]:
    """Resolve each label's study, without training."""
    build(Question, options).require_sound()
    cohort = Cohort(features, build(Reading, options), ignore)
    training, questions = _set_up(cohort, to, options, renews=False)
    return [training.resolve(question, folder, ignore) for folder, question in questions.items()]


def why_training_outdated(features: Path, to: Path, options: Mapping[str, Any]) -> str | None:
    """Say why `to` does not hold this training's results, or return None if it does. Nothing is trained."""
    if not to.is_dir():
        return "It has not been run."
    for study in resolve_training(features, to, options):
        reason = study.folder.why_outdated(_training_stamp(study, options))
        if reason:
            return reason if study.folder.root == to else f"{study.question.name}: {reason}"
    return None


def _set_up(
    cohort: Cohort, to: Path, options: Mapping[str, Any], *, renews: bool
) -> tuple[Training, dict[Path, Question]]:
    """Set up the training, and give each label's question its folder. A single label's is `to` itself."""
    question = build(Question, options)
    training = Training(cohort, build(Selection, options), build(Design, options), renews=renews)
    require_relabelled_classes(cohort.table, cohort.listed_ids, question)
    labels = list(dict.fromkeys(question.label))
    if len(labels) < 2:
        return training, {to: question}
    questions = {}
    for label in labels:
        folder = to / folder_name(cohort.table.title(label))
        questions[folder] = replace(question, label=(label,))
    if to in questions or len(questions) < len(labels):
        raise RunError(f"Two of the labels {', '.join(labels)} would share a folder.", "Rename one of those columns.")
    return training, questions


def _training_stamp(study: Study, options: Mapping[str, Any]) -> dict[str, str]:
    design = replace(build(Design, options), overwrite=False)
    settings = asdict(design)
    for name in ("max_error", "learning_curve"):
        if not settings[name]:  # so that a training of an earlier release stays current
            del settings[name]
    if study.horizon:
        settings["horizon"] = study.horizon
    stamp = study.stamp() | {"options": digest([asdict(study.question), settings])}
    return stamp | vectors_stamp(study, [design.vectors])
