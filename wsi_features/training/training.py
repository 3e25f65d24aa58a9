"""Fitting a study's models, and keeping those that an earlier command finished."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import RunError
from wsi_features.base.options.training import Design, Question, Selection
from wsi_features.encoders.backends.devices import choose_devices
from wsi_features.engine.events import Emit, Note, warner
from wsi_features.features.cohort import Cohort
from wsi_features.features.compatibility import record_of
from wsi_features.features.derived import record_use
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.maps.patch_map import PatchMap
from wsi_features.store.files import update_json
from wsi_features.training.announcing import announce
from wsi_features.training.answering import name_of
from wsi_features.training.area_columns import map_of_column
from wsi_features.training.bags import FeatureBags, SlideMoments, duplicates, one_core_each, read_through
from wsi_features.training.cases import Cases
from wsi_features.training.cross_validation import CrossValidation
from wsi_features.training.ensembles import link_members, named_features
from wsi_features.training.extending import (
    OVERWRITE,
    AnotherStudy,
    current_models,
    why_another_study,
)
from wsi_features.training.folds import NOT_TESTED, Folds
from wsi_features.training.model_folder import MODEL_FILE, ModelFolder
from wsi_features.training.models import model_called
from wsi_features.training.models.linear import Linear
from wsi_features.training.models.protocol import FittingTask, State
from wsi_features.training.novelty import describe_training_set, relative_distances
from wsi_features.training.passes import Fold, answer_tested, measure_extremes
from wsi_features.training.planning import Plan, planned_models, shared_record, training_record
from wsi_features.training.pools import Pools
from wsi_features.training.predictions import ModelPredictions, Predictions, warn_of_unlike
from wsi_features.training.referral import Referrer, require_two_classes
from wsi_features.training.resolving import NO_FEATURES, Resolver
from wsi_features.training.sample_testing import rule_from_folds
from wsi_features.training.study import Study
from wsi_features.training.trained import Record, read_folds


class _ModelFolds(NamedTuple):
    """One model's folds in one cross-validation: the study's, that with sites held out, or a learning curve's."""

    validation: CrossValidation
    folds: list[Fold]


class Training:
    """One command's training. It may answer several questions, and reads the features through only once."""

    def __init__(self, cohort: Cohort, selection: Selection, design: Design, *, renews: bool = False) -> None:
        """With `renews`, a folder's training is replaced where it differs, and kept where it does not."""
        _require_sound(design)
        self._cohort = cohort
        self._selection = selection
        self._design = design
        self._renews = renews
        self._moments: SlideMoments = {}
        self._uses_patches = any(model_called(name).uses_patches for name in design.model)
        self._pools = Pools() if self._uses_patches else None
        self._predictions: dict[Plan, Predictions] = {}
        self._referrals: dict[Plan, list[Record]] = {}  # each model's limits, for its file

    def resolve(self, question: Question, to: Path, emit: Emit) -> Study:
        """Resolve the study from the tables and the files' headers. This reads no features, and trains nothing."""
        resolver = Resolver(self._cohort, self._trainable_sets(emit), self._selection, to, warner(emit))
        study = resolver.training(question, self._design)
        if self._design.max_error:
            require_two_classes(study.target)
        return study

    def plan(self, resolved: Study, emit: Emit) -> Plan:
        """Read the features and list the models. A folder that holds another study is refused, unless it may go."""
        resolved.folder.require_free(resolved.folder.training)
        study = self._read(resolved, emit)
        bag_sets = [FeatureBags(features, study.cases, self._moments, self._pools) for features in study.cases.files]
        shared = shared_record(study, self._design) | dict(bag_sets[0].features.choice)
        models = planned_models(self._cohort, study, self._design, shared, bag_sets)
        training = training_record(
            self._cohort,
            study,
            self._design,
            sites=self._selection.site,
            shared=shared,
            models=models,
            bag_sets=bag_sets,
        )
        return Plan(resolved, study, bag_sets, models, training, self._replaces(study.folder, training))

    def _replaces(self, folder: ModelFolder, training: Record) -> bool:
        """Say whether the folder's models must go. Refuse to drop another study that the user has not given up."""
        if folder.holds_models and folder.is_withdrawn:
            return True
        if self._design.overwrite or self._renews:
            with suppress(RunError):
                return bool(why_another_study(folder, training))
            return True
        reason = why_another_study(folder, training)
        if reason:
            raise AnotherStudy(reason, OVERWRITE)
        return False

    def make_room(self, plan: Plan) -> None:
        """Remove all that is not this study's. A finished model stays while its study is only being extended."""
        folder = plan.study.folder
        if plan.replaces:
            folder.clear(_checkpoints(folder, current_models(folder, plan.training["arms"])))
        elif not folder.holds_models or (self._design.overwrite and (folder.root / MODEL_FILE).exists()):
            folder.clear()  # to overwrite the very same study can only mean to train it anew
        folder.remove([folder.stamp])

    def begin(self, plan: Plan) -> None:
        """Make the folder this study's, once there is room."""
        folder = plan.study.folder
        update_json(folder.training, plan.training, folder.work)
        record_use(plan.study.cases.files, folder.root)

    def fit(self, plan: Plan, emit: Emit) -> Predictions:
        """Fit the folds that the folder lacks, unless `fit_together` has done so."""
        if plan not in self._predictions:
            self.fit_together({plan: emit}, emit)
        return self._predictions.pop(plan)

    def fit_together(self, plans: Mapping[Plan, Emit], emit: Emit) -> None:
        """Fit and test the folds of several plans, so that they share the passes over the features."""
        device = choose_devices(self._selection.device, warner(emit))[0] if self._uses_patches else "cpu"
        threads = self._selection.threads or usable_cores()
        planned = {plan: self._folds(plan, device, threads, events) for plan, events in plans.items()}
        runs = []
        for by_model in planned.values():
            for model_runs in by_model:
                runs += model_runs
        every_fold = [fold for run in runs for fold in run.folds]
        measure_extremes(every_fold, threads, emit)
        for run in runs:
            run.validation.run(run.folds)
        answer_tested(every_fold, threads, emit)
        for plan, by_model in planned.items():
            results = [_gathered(plan.study, model_runs) for model_runs in by_model]
            if plan.study.is_fixed_split:
                _flag_unlike(plan, results, plans[plan])
            link_members(results)
            if self._design.max_error:
                referrer = Referrer(self._design.max_error, plan.study)
                referrals = []
                for result, model_runs in zip(results, by_model, strict=True):
                    validations = [run.folds for run in model_runs if run.validation.is_whole]
                    referrals.append(referrer.set_limits(result, validations))
                self._referrals[plan] = referrals
            self._predictions[plan] = Predictions(plan.study, results, device)

    def _folds(self, plan: Plan, device: str, threads: int, emit: Emit) -> list[list[_ModelFolds]]:
        """List for each model the folds of its cross-validation, and any with sites held out or of a curve."""
        study = plan.study
        folder = study.folder
        assert study.folds
        for bags in plan.bag_sets:
            encoder = bags.features.label
            folder.save_fold(folder.training_set(encoder), _training_set(bags, study.cases, study.folds), encoder)
        task = FittingTask(
            target=study.target, splits=(), seed=self._design.seed, epochs=self._design.epochs, device=device
        )
        patients = study.cases.patients
        validations = [CrossValidation(folder, task, study.folds, patients, threads, emit)]
        if study.new_sites:
            validations.append(CrossValidation(folder, task, study.new_sites, patients, threads, emit, new_sites=True))
        validations += [CrossValidation(folder, task, folds, patients, threads, emit) for folds in study.smaller_folds]
        needs_held_out = bool(self._design.max_error or study.horizon or study.covariates or study.ensembles)
        by_model = []
        for record, inputs, model_bags in plan.models:
            runs = []
            for validation in validations:
                runs.append(_ModelFolds(validation, validation.plan(record, inputs, model_bags, needs_held_out)))
            by_model.append(runs)
        return by_model

    def _read(self, study: Study, emit: Emit) -> Study:
        """Print the study and read its features. If some prove to be damaged or duplicates, resolve it without them."""
        announce(study, emit)
        with one_core_each():
            damaged = read_through(study.cases, self._moments, emit, self._pools)
        unusable = {
            NO_FEATURES: damaged,
            "as a duplicate": duplicates(study.cases, self._moments),
        }
        if not any(unusable.values()):
            return study
        resolver = Resolver(
            self._cohort, list(study.cases.files), self._selection, study.folder.root, unusable=unusable
        )
        study = resolver.training(study.question, self._design)
        announce(study, emit)
        return study

    def write_model(self, plan: Plan, tested: Mapping[tuple[str, str], Record]) -> None:
        """Write the model's file, with how each model was `tested`, and the maps that chose or measured its patches."""
        folder = plan.study.folder
        records = [record | {"tested": tested.get(name_of(record))} for record in plan.training["arms"]]
        for record, referral in zip(records, self._referrals.pop(plan, []), strict=False):
            record["referral"] = referral
        trained = read_folds(folder, records)
        for record, model, planned in zip(records, trained.models, plan.models, strict=True):
            if planned.bags:
                takes_vectors = bool(record["settings"].get("vectors"))
                record["quick"] = rule_from_folds(plan.study, planned.bags, model.folds, takes_vectors=takes_vectors)
        replace(trained, maps=self._used_maps(plan.study, records)).save(folder.root / MODEL_FILE)

    def _used_maps(self, study: Study, records: Sequence[Record]) -> list[PatchMap]:
        """List the maps that chose the study's patches or gave it covariates, as the model's file holds them."""
        used = []
        for features in study.cases.files:
            for names in features.choice.values():
                matches = [self._cohort.map_set.find(features, name) for name in names]
                used += [match[0] for match in matches if match]
        for record in records:
            for covariate in record["settings"].get("covariates", ()):
                column = map_of_column(self._cohort, covariate["column"])
                if column:
                    used.append(column[0])
        maps = []
        for patch_map, features in dict.fromkeys(used):
            about_features = record_of(features, patch_map.weights.shape[2])
            maps.append(replace(patch_map, about={**patch_map.about, "features": about_features, "drawn": {}}))
        return maps

    def _trainable_sets(self, emit: Emit) -> list[FeatureSet]:
        """List the named sets of features that have one vector for each patch, and warn of the others."""
        sets = named_features(self._cohort, self._selection.encoder)
        trainable = [features for features in sets if features.recipe.pooling != "tokens"]
        if not trainable:
            sets[0].require_pooled()
        for features in sets:
            if features not in trainable:
                emit(Note(f"{features.label} holds token grids, and is left out.", warning=True))
        return trainable


def _gathered(study: Study, runs: Sequence[_ModelFolds]) -> ModelPredictions:
    """Gather one model's predictions from all of its cross-validations."""
    whole = [validation.predictions(folds, study.horizon) for validation, folds in runs if validation.is_whole]
    model = whole[0]
    if len(whole) > 1:
        model.new_sites = whole[1]
    model.smaller = [validation.predictions(folds) for validation, folds in runs if not validation.is_whole]
    if model.record["settings"].get("covariates") and study.is_fixed_split:
        model.predictions[:, study.lacks_covariate] = np.nan  # as in `predict`
    return model


def _flag_unlike(plan: Plan, models: Sequence[ModelPredictions], emit: Emit) -> None:
    """Measure how far a fixed split's test cases lie from the training slides, as `predict` would."""
    study = plan.study
    assert study.folds
    tested = np.flatnonzero(study.folds.numbers[0] != NOT_TESTED).tolist()
    for bags in plan.bag_sets:
        training_set = _training_set(bags, study.cases, study.folds)
        distances = np.full(len(study.cases), np.nan)
        for case in tested:
            distances[case] = relative_distances(training_set, bags.slide_means(case)).max()
        for model in models:
            if model.bags is bags:
                model.distances = distances
    warn_of_unlike(models, study.cases, len(tested), warner(emit))


def _checkpoints(folder: ModelFolder, records: Sequence[Record]) -> set[Path]:
    """List the files in which the folds of these models are saved."""
    paths = set()
    for record in records:
        for number in range(record["fold_count"]):
            paths.add(folder.fold(*name_of(record), number))
        if model_called(record["model"]).uses_patches:
            paths.update(folder.attention(record["encoder"], "any").parent.glob("**/*.h5"))
    return paths


def _training_set(bags: FeatureBags, cases: Cases, folds: Folds) -> State:
    """Describe the slides that are trained on, so that a prediction can flag one that is unlike them."""
    trained_on = np.flatnonzero(folds.is_trainable).tolist()
    patients = np.repeat(cases.patients[trained_on], [len(cases.slides[case]) for case in trained_on])
    return describe_training_set(np.concatenate([bags.slide_means(case) for case in trained_on]), patients)


def _require_sound(design: Design) -> None:
    if not design.model:
        raise RunError("No model is named.", "Give --model attention or --model linear.")
    if design.fold_column and (design.folds or design.hold_out_by):
        raise RunError("--fold-column gives the folds already.", "Leave out --folds and --hold-out-by.")
    if design.test_on and (design.folds or design.hold_out_by or design.fold_column):
        raise RunError("--test-on gives the split already.", "Leave out --folds, --hold-out-by and --fold-column.")
    if design.vectors and Linear.name not in design.model:
        raise RunError("--vectors are for the linear model.", "Add --model linear.")
