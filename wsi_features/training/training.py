"""Fitting a study's models, and keeping those that an earlier command finished."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.cohort.derived import record_use
from wsi_features.cohort.feature_sets import FeatureSet
from wsi_features.cohort.likeness import record_of
from wsi_features.cohort.reader import Cohort
from wsi_features.cores import usable_cores
from wsi_features.encoders.backends.devices import choose_devices
from wsi_features.engine.events import Emit, Note, warner
from wsi_features.errors import RunError
from wsi_features.options.learning import Design, Question, Selection
from wsi_features.store.files import update_json
from wsi_features.store.identity import digest
from wsi_features.training.area_columns import map_of_column
from wsi_features.training.bags import FeatureBags, SlideMoments, duplicates, read_through, slide_vectors
from wsi_features.training.cases import Cases
from wsi_features.training.cross_validation import CrossValidation
from wsi_features.training.folds import Folds
from wsi_features.training.model_folder import FORMAT_VERSION, MODEL_FILE, ModelFolder
from wsi_features.training.models import model_called
from wsi_features.training.models.clinical import Clinical, WithClinical
from wsi_features.training.models.linear import Linear
from wsi_features.training.models.protocol import Inputs, State, Task
from wsi_features.training.novelty import describe_training_set
from wsi_features.training.predictions import Predictions
from wsi_features.training.resolving import NO_FEATURES, Resolver, announce
from wsi_features.training.study import Study
from wsi_features.training.trained import NO_ENCODER, read_folds

Record = dict[str, Any]  # what training.json says of one model on one set of features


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

    def resolve(self, question: Question, to: Path, emit: Emit) -> Study:
        """Resolve the study from the tables and the files' headers. This reads no features, and trains nothing."""
        resolver = Resolver(self._cohort, self._pooled_sets(emit), self._selection, to, warner(emit))
        return resolver.training(question, self._design)

    def run(self, study: Study, emit: Emit, on_start: Callable[[], None]) -> Predictions:
        """Fit the models. `on_start` is called once nothing is refused and the folder is this study's."""
        design = self._design
        folder = study.folder
        warn = warner(emit)
        folder.require_free(folder.training)
        study = self._read(study, emit)
        cases = study.cases
        target = study.target
        folds = study.folds
        assert folds
        sets = list(cases.files)
        every_bags = [FeatureBags(features, cases, self._moments) for features in sets]
        shared = _shared(study, design, folds) | dict(sets[0].choice)
        planned = self._plan(shared, every_bags, study.covariates, study.covariate_values)
        records = [record for record, _, _ in planned]
        earlier = self._kept(folder, shared, records)
        for record in records:
            record["fold_count"] = len(folds.assigned) * len(folds.names)
        fingerprints = {item for bags in every_bags for own in bags.fingerprints.values() for item in own}
        training = {
            "format_version": FORMAT_VERSION,
            "study": shared,
            "arms": [*records, *earlier.get("arms", ())],
            "positive": target.positive,
            "is_ordered": target.is_ordered,
            "per_slide": design.per_slide,
            "patient_column": self._cohort.options.patient_column,
            "patient_pattern": self._cohort.options.patient_pattern,
            "pooled": study.pooled,
            "kinds": study.kinds,
            "fingerprints": sorted(fingerprints.union(earlier.get("fingerprints", ()))),
        }
        update_json(folder.training, training, folder.work)
        record_use(sets, folder.root)
        on_start()
        # These would not be this training's, should the run be cut short.
        folder.remove([folder.root / MODEL_FILE, folder.stamp])
        for own in every_bags:
            folder.save_fold(
                folder.training_set(own.features.label), _training_set(own, cases, folds), own.features.label
            )

        needs_device = any(model_called(name).uses_patches for name in design.model)
        device = choose_devices(self._selection.device, warn)[0] if needs_device else "cpu"
        task = Task(target=target, splits=(), seed=design.seed, epochs=design.epochs, device=device)
        validation = CrossValidation(
            folder, task, folds, cases.patients, self._selection.threads or usable_cores(), emit
        )
        arms = []
        for record, inputs, bags in planned:
            arms.append(validation.run(record, inputs, bags, needs_held_out=bool(study.covariates)))
            if bags:
                bags.forget()
        by_label = {bags.features.label: bags for bags in every_bags}
        arms += filter(
            None, (validation.finished(record, by_label.get(record["encoder"])) for record in earlier.get("arms", ()))
        )
        self._write_model_file(folder, [arm.record for arm in arms], sets)
        return Predictions(study, arms, device)

    def _read(self, study: Study, emit: Emit) -> Study:
        """Print the study and read its features. If some prove to be damaged or duplicates, resolve it without them."""
        announce(study, emit)
        unusable = {
            NO_FEATURES: read_through(study.cases, self._moments, emit),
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

    def _write_model_file(self, folder: ModelFolder, records: list[Mapping[str, Any]], sets: list[FeatureSet]) -> None:
        """Add to the folds the maps that chose their patches or gave their covariates."""
        atlas = self._cohort.atlas
        found = [atlas.find(own, text) for own in sets for names in own.choice.values() for text in names]
        columns = [item["column"] for record in records for item in record["settings"].get("covariates", ())]
        used = [item[0] for item in [*found, *(map_of_column(self._cohort, name) for name in columns)] if item]
        maps = []
        for patch_map, features in dict.fromkeys(used):
            here = record_of(features, patch_map.weights.shape[2])
            maps.append(replace(patch_map, about={**patch_map.about, "features": here}))
        replace(read_folds(folder, records), maps=maps).save(folder.root / MODEL_FILE)

    def _pooled_sets(self, emit: Emit) -> list[FeatureSet]:
        sets = self._cohort.feature_sets(self._selection.encoder)
        pooled = [features for features in sets if features.recipe.pooling != "tokens"]
        if not pooled:
            sets[0].require_pooled()
        for features in (features for features in sets if features not in pooled):
            emit(Note(f"{features.label} holds token grids, and is left out.", warning=True))
        return pooled

    def _plan(
        self, study: Record, every_bags: Sequence[FeatureBags], covariates: list[Record], values: np.ndarray | None
    ) -> list[tuple[Record, Inputs, FeatureBags | None]]:
        """List the models to fit, each after those that it builds on. A stamp sums up all that decides a model."""
        design, planned = self._design, list[tuple[Record, Inputs, FeatureBags | None]]()
        clinical = {"covariates": covariates}
        clinical_stamp = digest([study, covariates, str(values if values is None else values.tolist())])
        if covariates:
            record: Record = {
                "encoder": NO_ENCODER,
                "model": Clinical.name,
                "stamp": clinical_stamp,
                "settings": clinical,
            }
            planned.append((record, Inputs(covariates=values), None))
        for bags in every_bags:
            vectors, made_with = slide_vectors(self._cohort, bags, design.vectors) if design.vectors else (None, None)
            for name in dict.fromkeys(design.model):
                about = record_of(bags.features, bags.width)
                if model_called(name).uses_patches:
                    settings: Record = {"epochs": design.epochs}
                    inputs = Inputs(bags=bags)
                    decisive: object = design.epochs
                else:
                    settings = {"vectors": design.vectors}
                    about |= {"vectors": made_with} if made_with else {}
                    inputs = Inputs(bags=bags, vectors=vectors)
                    decisive = digest((bags.means if vectors is None else vectors).tolist())
                stamp = digest([study, bags.fingerprints, name, decisive])
                planned.append((about | {"model": name, "stamp": stamp, "settings": settings}, inputs, bags))
                if covariates:
                    both = {
                        "model": WithClinical(name).name,
                        "stamp": digest([stamp, clinical_stamp]),
                        "settings": settings | clinical,
                    }
                    planned.append((about | both, Inputs(), bags))
        return planned

    def _kept(self, folder: ModelFolder, study: Record, records: list[Record]) -> Record:
        if not self._renews:
            return self._earlier(folder, study, records)
        with suppress(RunError):
            if not (earlier := self._earlier(folder, study, records)).get("arms"):
                return earlier
        folder.clear()
        return {}

    def _earlier(self, folder: ModelFolder, study: Record, records: list[Record]) -> Record:
        """Return what stays of the folder's training. Nothing is replaced by another without --overwrite."""
        if self._design.overwrite or not any(folder.root.glob("models/**/fold_*.safetensors")):
            folder.clear()
            return {}
        stored, remedy = folder.read_training(), "Give --to a new folder, or replace it with --overwrite."
        if changed := [name for name in study | stored["study"] if stored["study"].get(name) != study.get(name)]:
            raise RunError(f"{folder.root} holds another training: its {', '.join(changed)} differ.", remedy)
        now, kept = {(record["encoder"], record["model"]): record for record in records}, []
        for old in stored["arms"]:
            new = now.get((old["encoder"], old["model"]))
            if new is None:
                kept.append(old)
                continue
            before, after = (record["settings"] | {"recipe": record.get("recipe")} for record in (old, new))
            if changed := [name for name in before if before[name] != after.get(name)]:
                raise RunError(
                    f"{folder.root} holds {old['encoder']}, {old['model']} with other {' and '.join(changed)}.", remedy
                )
        return stored | {"arms": kept}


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
    return {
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


def _require_sound(design: Design) -> None:
    if not design.model:
        raise RunError("No model is named.", "Give --model attention or --model linear.")
    if design.fold_column and (design.folds or design.hold_out_by):
        raise RunError("--fold-column gives the folds already.", "Leave out --folds and --hold-out-by.")
    if design.test_on and (design.folds or design.hold_out_by or design.fold_column):
        raise RunError("--test-on gives the split already.", "Leave out --folds, --hold-out-by and --fold-column.")
    if design.vectors and Linear.name not in design.model:
        raise RunError("--vectors are for the linear model.", "Add --model linear.")
