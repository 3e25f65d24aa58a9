"""What a second training may do to a folder: add models to its study, and nothing else without --overwrite."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.base.options.training import Design, Selection
from wsi_features.features.cohort import Cohort
from wsi_features.training.answering import name_of
from wsi_features.training.described import column_in, subgroup_title
from wsi_features.training.ensembles import named_features
from wsi_features.training.model_folder import MODEL_FILE, ModelFolder
from wsi_features.training.models import model_called
from wsi_features.training.models.ensemble import MEAN_OF
from wsi_features.training.trained import NO_ENCODER, Record, read_trained

OVERWRITE = "Give --to a new folder, or replace it with --overwrite."
_OF_THE_STUDY = {"positive": "positive class", "is_ordered": "order of classes", "per_slide": "bags"}


class AnotherStudy(RunError):
    """The folder holds results that this training would replace."""


def inherited_options(
    folders: Iterable[ModelFolder], cohort: Cohort, selection: Selection, design: Design
) -> dict[str, Any]:
    """Widen a command's options, so that it also asks for the models and groups that the folders hold."""
    records: list[Record] = []
    subgroups: list[str] = []
    described: list[str] = []
    sites: list[str] = []
    horizon = selection.horizon
    max_error = design.max_error
    learning_curve = design.learning_curve
    for folder in folders:
        if not folder.holds_models:
            continue
        stored = folder.read_training()
        records += _finished(folder, stored["arms"])
        subgroups += stored["subgroups"]
        described += stored.get("described", [])
        sites += stored["sites"]
        learning_curve = learning_curve or "learning_curve" in stored
        if horizon is None:
            horizon = stored.get("horizon")
        max_error = max_error or stored.get("max_error")
    if not records:
        return {}
    settings = {name: value for record in records for name, value in record["settings"].items()}
    of_image = [record for record in records if record["encoder"] != NO_ENCODER and "+" not in record["model"]]
    earlier_models = [record["model"] for record in of_image]
    options: dict[str, Any] = {
        "model": list(dict.fromkeys([*earlier_models, *design.model])),
        "subgroup": _with_earlier(subgroups, selection.subgroup, cohort),
        "describe": _with_earlier(described, selection.describe, cohort),
        "site": _with_earlier(sites, selection.site, cohort),
        "learning_curve": learning_curve,
        "horizon": horizon,
        "max_error": max_error,
    }
    if not design.covariate:
        options["covariate"] = [covariate["column"] for covariate in settings.get("covariates", ())]
    uses_patches = [model_called(name).uses_patches for name in design.model]
    if not any(uses_patches) and design.epochs is None:
        options["epochs"] = settings.get("epochs")
    if all(uses_patches) and design.vectors is None:
        options["vectors"] = settings.get("vectors")
    ensembles = list(dict.fromkeys(record["encoder"] for record in records if MEAN_OF in record))
    if selection.encoder:
        named = {features.label for features in named_features(cohort, selection.encoder)}
        earlier = {record["encoder"] for record in of_image} - named
        others = [features.label for features in cohort.feature_sets() if features.label in earlier]
        options["encoder"] = list(dict.fromkeys([*others, *ensembles, *selection.encoder]))
    elif ensembles:
        options["encoder"] = [*(features.label for features in cohort.feature_sets()), *ensembles]
    return options


def why_another_study(folder: ModelFolder, training: Mapping[str, Any]) -> str | None:
    """Say what the folder holds that this training would replace or drop, if anything."""
    if not folder.holds_models:
        return None
    stored = folder.read_training()
    study = training["study"]
    changed = [name for name in study | stored["study"] if stored["study"].get(name) != study.get(name)]
    if changed == ["models_averaged"]:
        return f"{folder.root} holds a fixed split of an earlier release, which fitted one model and not several."
    for name, words in _OF_THE_STUDY.items():
        if name not in stored["assumed"] and stored[name] != training[name]:
            changed.append(words)
    if changed:
        return f"{folder.root} holds another training, which differs in its {', '.join(changed)}."
    planned = {name_of(record): record for record in training["arms"]}
    for old in _finished(folder, stored["arms"]):
        holds = f"{folder.root} holds {old['encoder']}, {old['model']}"
        if name_of(old) not in planned:
            return f"{holds}, which this training would drop."
        new = planned[name_of(old)]
        if old.get("sample") != new.get("sample"):
            return f"{holds}, which was trained on {_bags_of(old)}. These features are {_bags_of(new)}."
        differences = _differences(old, new)
        if differences:
            return f"{holds} with other {' and '.join(differences)}."
    return None


def current_models(folder: ModelFolder, records: Sequence[Record]) -> list[Record]:
    """List those of the planned models whose saved folds still count."""
    with suppress(RunError):
        stamps = {record["stamp"] for record in folder.read_training()["arms"]}
        return [record for record in records if record["stamp"] in stamps]
    return []


def without_ranges(covariates: Iterable[Mapping[str, Any]]) -> list[Record]:
    """Keep what decides a model of covariates. Earlier releases recorded nothing else of them."""
    return [{"column": covariate["column"], "classes": covariate["classes"]} for covariate in covariates]


def _with_earlier(earlier: Collection[str], asked: Sequence[str], cohort: Cohort) -> list[str]:
    """Join the columns that the folder has results by with those that are asked for now, each once."""
    columns = [column_in(name, cohort.table) for name in earlier]
    missing = [name for name in columns if not cohort.table.find_title(name) and ":" not in name]
    if missing:
        raise AnotherStudy(
            f"The folder's training has results by the column {missing[0]!r}, which these tables lack.",
            "Give the --csv and --clinical that it had, or replace it with --overwrite.",
        )
    by_title = {subgroup_title(name, cohort.table): name for name in [*earlier, *asked]}
    return list(by_title.values())


def _finished(folder: ModelFolder, records: Sequence[Record]) -> list[Record]:
    """List the models that are in the model's file, or have all their folds."""
    saved = set()
    with suppress(RunError):
        saved = {name_of(model.record) for model in read_trained(folder.root / MODEL_FILE).models}
    return [record for record in records if name_of(record) in saved or _has_all_folds(folder, record)]


def _has_all_folds(folder: ModelFolder, record: Record) -> bool:
    encoder, model = name_of(record)
    return all(folder.fold(encoder, model, number).exists() for number in range(record["fold_count"]))


def _bags_of(record: Record) -> str:
    return f"samples of {record['sample']:,} patches" if "sample" in record else "whole slides or unlike samples"


def _differences(old: Record, new: Record) -> list[str]:
    before = _settings(old)
    after = _settings(new)
    changed = [name for name in before if before[name] != after.get(name)]
    if changed or old["stamp"] == new["stamp"]:
        return changed
    return ["values of its covariates" if old["encoder"] == NO_ENCODER else "features"]


def _settings(record: Record) -> Record:
    covariates = without_ranges(record["settings"].get("covariates", ()))
    return record["settings"] | {
        "covariates": covariates,
        "recipe": record.get("recipe"),
        "repeats": record["fold_count"],
    }
