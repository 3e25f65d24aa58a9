"""Fitting a study's models, and keeping those that an earlier command finished."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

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
from wsi_features.store.files import update_json
from wsi_features.store.identity import digest
from wsi_features.training.area_columns import map_of_column
from wsi_features.training.bags import FeatureBags, SlideMoments, duplicates, one_core_each, read_through, slide_vectors
from wsi_features.training.cases import Cases
from wsi_features.training.cross_validation import CrossValidation
from wsi_features.training.ensembles import ensemble_records, link_members, named_features
from wsi_features.training.extending import (
    OVERWRITE,
    AnotherStudy,
    Record,
    current_models,
    key_of,
    why_another_study,
    without_ranges,
)
from wsi_features.training.fitted import fitted_outlines
from wsi_features.training.folds import Folds, is_fitted_to
from wsi_features.training.model_folder import FORMAT_VERSION, MODEL_FILE, ModelFolder
from wsi_features.training.models import model_called
from wsi_features.training.models.clinical import Clinical, WithClinical
from wsi_features.training.models.linear import Linear
from wsi_features.training.models.protocol import FittingTask, ModelInputs, State
from wsi_features.training.novelty import describe_training_set
from wsi_features.training.passes import Fold, answer_tested, measure_extremes
from wsi_features.training.pools import Pools
from wsi_features.training.predictions import Predictions
from wsi_features.training.referral import Referrer, require_two_classes
from wsi_features.training.resolving import NO_FEATURES, Resolver, announce
from wsi_features.training.sample_testing import rule_from_folds
from wsi_features.training.study import Study
from wsi_features.training.trained import NO_ENCODER, read_folds


@dataclass(frozen=True, eq=False)
class Plan:
    """A study whose features have been read, with its models. Nothing has been written for it yet."""

    resolved: Study  # as the tables alone gave it, which is how `status` sees it
    study: Study
    every_bags: list[FeatureBags]
    models: list[tuple[Record, ModelInputs, FeatureBags | None]]
    training: Record  # for training.json
    replaces: bool  # the folder holds results of another study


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
        resolver = Resolver(self._cohort, self._pooled_sets(emit), self._selection, to, warner(emit))
        study = resolver.training(question, self._design)
        if self._design.max_error:
            require_two_classes(study.target)
        return study

    def plan(self, resolved: Study, emit: Emit) -> Plan:
        """Read the features and list the models. A folder that holds another study is refused, unless it may go."""
        design = self._design
        resolved.folder.require_free(resolved.folder.training)
        study = self._read(resolved, emit)
        cases = study.cases
        folds = study.folds
        assert folds
        sets = list(cases.files)
        every_bags = [FeatureBags(features, cases, self._moments, self._pools) for features in sets]
        shared = _shared(study, design, folds) | dict(sets[0].choice)
        models = self._models(shared, every_bags, study.covariates, study.covariate_values)
        ensembles = ensemble_records(study.ensembles, [record for record, _, _ in models])
        models += [(record, ModelInputs(), None) for record in ensembles]
        for record, _, _ in models:
            record["fold_count"] = len(folds.parts)
        is_fitted = is_fitted_to(folds.assigned[0].tolist())
        fitted = [name for bag, slides in enumerate(cases.slides) if is_fitted[bag] for name in slides]
        training = {
            "format_version": FORMAT_VERSION,
            "study": shared,
            "arms": [record for record, _, _ in models],
            "positive": study.target.positive,
            "is_ordered": study.target.is_ordered,
            "balanced_calls": True,
            "per_slide": design.per_slide,
            "patient_of": dict(zip(cases.ids, cases.patients, strict=True)) if design.per_slide else {},
            "patient_column": self._cohort.options.patient_column,
            "patient_pattern": self._cohort.options.patient_pattern,
            "pooled": study.pooled,
            "kinds": study.kinds,
            "subgroups": list(study.subgroups),
            "sites": list(self._selection.site),
            "fingerprints": _fingerprints(every_bags, cases.slide_ids),
            "fitted_fingerprints": _fingerprints(every_bags, fitted),
        }
        if study.described:
            training["described"] = list(study.described)
        if design.max_error:
            training["max_error"] = design.max_error
        if study.horizon:
            training["horizon"] = study.horizon
        if design.learning_curve:
            training["learning_curve"] = True
        if outlines := fitted_outlines(every_bags[0], fitted):
            training["outlines"] = outlines
        return Plan(resolved, study, every_bags, models, training, self._replaces(study.folder, training))

    def _replaces(self, folder: ModelFolder, training: Record) -> bool:
        if folder.holds_models and folder.is_withdrawn:
            return True
        if self._design.overwrite or self._renews:
            with suppress(RunError):
                return bool(why_another_study(folder, training))
            return True
        if reason := why_another_study(folder, training):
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
        runs = [run for models in planned.values() for of_model in models for run in of_model]
        every_fold = [fold for _, folds in runs for fold in folds]
        measure_extremes(every_fold, threads, emit)
        for validation, folds in runs:
            validation.run(folds)
        answer_tested(every_fold, threads, emit)
        for plan, models in planned.items():
            arms = []
            for of_model in models:
                model, *new_sites = (run.model(folds, plan.study.horizon) for run, folds in of_model if run.is_whole)
                model.new_sites = new_sites[0] if new_sites else None
                model.smaller = [run.model(folds, None) for run, folds in of_model if not run.is_whole]
                if model.record["settings"].get("covariates") and plan.study.is_fixed_split:
                    model.predictions[:, plan.study.lacks_covariate] = np.nan  # as in `predict`
                arms.append(model)
            link_members(arms)
            if self._design.max_error:
                referrer = Referrer(self._design.max_error, plan.study)
                by_model = [[folds for run, folds in of_model if run.is_whole] for of_model in models]
                self._referrals[plan] = list(map(referrer.set_limits, arms, by_model))
            self._predictions[plan] = Predictions(plan.study, arms, device)

    def _folds(
        self, plan: Plan, device: str, threads: int, emit: Emit
    ) -> list[list[tuple[CrossValidation, list[Fold]]]]:
        """List for each model the folds of its cross-validation, and any with sites held out or of a curve."""
        study = plan.study
        folder = study.folder
        assert study.folds
        for bags in plan.every_bags:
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
        return [
            [
                (
                    validation,
                    validation.plan(
                        *model,
                        needs_held_out=bool(
                            self._design.max_error or study.horizon or study.covariates or study.ensembles
                        ),
                    ),
                )
                for validation in validations
            ]
            for model in plan.models
        ]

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
        sets = list(plan.study.cases.files)
        records = [record | {"tested": tested.get(key_of(record))} for record in plan.training["arms"]]
        for record, referral in zip(records, self._referrals.pop(plan, []), strict=False):
            record["referral"] = referral
        trained = read_folds(folder, records)
        for record, model, (_, _, bags) in zip(records, trained.models, plan.models, strict=True):
            if bags:
                takes_vectors = bool(record["settings"].get("vectors"))
                record["quick"] = rule_from_folds(plan.study, bags, model.folds, takes_vectors=takes_vectors)
        map_set = self._cohort.map_set
        found = [map_set.find(own, text) for own in sets for names in own.choice.values() for text in names]
        columns = [item["column"] for record in records for item in record["settings"].get("covariates", ())]
        used = [item[0] for item in [*found, *(map_of_column(self._cohort, name) for name in columns)] if item]
        maps = []
        for patch_map, features in dict.fromkeys(used):
            here = record_of(features, patch_map.weights.shape[2])
            maps.append(replace(patch_map, about={**patch_map.about, "features": here, "drawn": {}}))
        replace(trained, maps=maps).save(folder.root / MODEL_FILE)

    def _pooled_sets(self, emit: Emit) -> list[FeatureSet]:
        sets = named_features(self._cohort, self._selection.encoder)
        pooled = [features for features in sets if features.recipe.pooling != "tokens"]
        if not pooled:
            sets[0].require_pooled()
        for features in (features for features in sets if features not in pooled):
            emit(Note(f"{features.label} holds token grids, and is left out.", warning=True))
        return pooled

    def _models(
        self, study: Record, every_bags: Sequence[FeatureBags], covariates: list[Record], values: np.ndarray | None
    ) -> list[tuple[Record, ModelInputs, FeatureBags | None]]:
        """List the models to fit, each after those that it builds on. A stamp sums up all that decides a model."""
        design, planned = self._design, list[tuple[Record, ModelInputs, FeatureBags | None]]()
        clinical = {"covariates": covariates}
        clinical_stamp = digest([study, without_ranges(covariates), str(values if values is None else values.tolist())])
        if covariates:
            record: Record = {
                "encoder": NO_ENCODER,
                "model": Clinical.name,
                "stamp": clinical_stamp,
                "settings": clinical,
            }
            planned.append((record, ModelInputs(covariates=values), None))
        for bags in every_bags:
            vectors, made_with = slide_vectors(self._cohort, bags, design.vectors) if design.vectors else (None, None)
            for name in dict.fromkeys(design.model):
                about = record_of(bags.features, bags.width, [bags.files[slide] for slide in bags.fingerprints])
                if model_called(name).uses_patches:
                    settings: Record = {"epochs": design.epochs}
                    inputs = ModelInputs(bags=bags)
                    decisive: object = design.epochs
                else:
                    settings = {"vectors": design.vectors}
                    about |= {"vectors": made_with} if made_with else {}
                    inputs = ModelInputs(bags=bags, vectors=vectors)
                    decisive = digest((bags.means if vectors is None else vectors).tolist())
                stamp = digest([study, bags.fingerprints, name, decisive])
                planned.append((about | {"model": name, "stamp": stamp, "settings": settings}, inputs, bags))
                if covariates:
                    both = {
                        "model": WithClinical(name).name,
                        "stamp": digest([stamp, clinical_stamp]),
                        "settings": settings | clinical,
                    }
                    planned.append((about | both, ModelInputs(), bags))
        return planned


def _fingerprints(every_bags: Sequence[FeatureBags], slide_ids: Sequence[str]) -> list[str]:
    return sorted({item for bags in every_bags for name in slide_ids for item in bags.fingerprints[name]})


def _checkpoints(folder: ModelFolder, records: Sequence[Record]) -> set[Path]:
    """List the files in which the folds of these models are saved."""
    paths = set()
    for record in records:
        for number in range(record["fold_count"]):
            paths.add(folder.fold(*key_of(record), number))
        if model_called(record["model"]).uses_patches:
            paths.update(folder.attention(record["encoder"], "any").parent.glob("**/*.h5"))
    return paths


def _training_set(bags: FeatureBags, cases: Cases, folds: Folds) -> State:
    trained_on = np.flatnonzero(folds.numbers[0] < 0).tolist() if folds.is_fixed else list(range(len(cases)))
    patients = np.repeat(cases.patients[trained_on], [len(cases.slides[bag]) for bag in trained_on])
    return describe_training_set(np.concatenate([bags.slide_means(bag) for bag in trained_on]), patients)


def _shared(study: Study, design: Design, folds: Folds) -> Record:
    """Collect all that the models of one folder must share."""
    question = study.question
    cases = study.cases
    target = study.target
    # These are absent while they are unset, so that the folds of an earlier release stay current.
    optional = {"since": question.since, "relabel": list(question.relabel)}
    shared = {
        "question": {
            "label": question.label[0] if question.label else None,
            "time": ",".join(question.time) or None,
            "event": question.event,
            "task": target.task,
            "classes": target.classes or None,
            **{name: value for name, value in optional.items() if value},
        },
        "seed": design.seed,
        "patients": dict(zip(cases.ids, cases.slides, strict=True)),
        "labels": digest([target.values.tolist(), target.events.tolist()]),
        "folds": folds.assigned[0].tolist(),
    }
    if folds.is_fixed and (count := len(folds.parts) // design.repeats) > 1:
        shared["models_averaged"] = count
    return shared


def _require_sound(design: Design) -> None:
    if not design.model:
        raise RunError("No model is named.", "Give --model attention or --model linear.")
    if design.fold_column and (design.folds or design.hold_out_by):
        raise RunError("--fold-column gives the folds already.", "Leave out --folds and --hold-out-by.")
    if design.test_on and (design.folds or design.hold_out_by or design.fold_column):
        raise RunError("--test-on gives the split already.", "Leave out --folds, --hold-out-by and --fold-column.")
    if design.vectors and Linear.name not in design.model:
        raise RunError("--vectors are for the linear model.", "Add --model linear.")
