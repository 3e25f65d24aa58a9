"""Applying all of a training's folds to another cohort."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.base.options.training import Predicting, Selection
from wsi_features.engine.events import Emit, LeftOut, Note, stepping, warner
from wsi_features.features.cohort import Cohort
from wsi_features.features.compatibility import match_features, unstated
from wsi_features.features.derived import record_use
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.maps.map_set import BoundMap
from wsi_features.store.files import write_json
from wsi_features.tables.cells import title_key
from wsi_features.training.announcing import announce
from wsi_features.training.answering import Name, in_answering_order, name_of
from wsi_features.training.bags import FeatureBags, SlideMoments, read_through, slide_vectors
from wsi_features.training.ensembles import link_members, require_members
from wsi_features.training.fitted import fitted_by_content, fitted_by_id, fitted_warnings
from wsi_features.training.model_folder import FORMAT_VERSION, ModelFolder
from wsi_features.training.models import model_of
from wsi_features.training.models.calibration import mean_answer
from wsi_features.training.models.ensemble import MEAN_OF
from wsi_features.training.models.protocol import ModelInputs
from wsi_features.training.novelty import relative_distances, sample_distance
from wsi_features.training.outcomes import outcome_columns
from wsi_features.training.predictions import ModelPredictions, Predictions, warn_of_unlike
from wsi_features.training.referral import Referral
from wsi_features.training.resolving import NO_FEATURES, Resolver
from wsi_features.training.sample_testing import whole_count
from wsi_features.training.study import Study
from wsi_features.training.trained import NO_ENCODER, Trained, TrainedModel

_FAR_UNLIKE = 3  # times the limit of `distance`; another encoder's features lie much further than another hospital's
_UNFINISHED = "Its answer needs more patches than could be embedded. Run the same command again."


class Prediction:
    """A trained model, and the study that it is to be applied to.

    `trained` holds the models that are applied, and `shown` names those whose attention lies where the exports look.
    """

    def __init__(
        self,
        trained: Trained,
        cohort: Cohort,
        to: Path,
        selection: Selection,
        *,
        options: Predicting,
        shown: Collection[Name],
        emit: Emit,
    ) -> None:
        recall_patients(trained, cohort)
        self._trained = trained
        self._options = options
        self._shown = shown
        self._emit = emit
        self.cohort = cohort
        self._sets = _matched_sets(trained, cohort, selection, emit)
        self._resolver = Resolver(cohort, list(dict.fromkeys(self._sets.values())), selection, to)
        asked = trained.question
        event = asked.event
        if event and options.event:
            event = options.event
        self._question = replace(asked, relabel=(*options.relabel, *asked.relabel), event=event)
        self._by_id = set() if options.new_patients else fitted_by_id(trained, cohort.table.patient_of)
        self._fitted: set[str] = set()
        self._moments: SlideMoments = {}
        self.study = self._resolver.prediction(trained, self._question, self._by_id)

    @property
    def has_outcomes(self) -> bool:
        table = self.cohort.table
        return all(table.find_title(name) for name in outcome_columns(table, self._question))

    @property
    def lacks_covariate(self) -> np.ndarray | None:
        """Tell for each case whether it lacks what the clinical models need. Return None if there are none."""
        return self.study.lacks_covariate if self._trained.covariates else None

    def read(self, unfinished: Collection[str] = ()) -> dict[str, list[str]]:
        """Read every value, which settles the study, and return each slide's fingerprints. Nothing is written.

        The `unfinished` slides hold a sample that is too small for an answer, so their cases are left out.
        """
        warn = warner(self._emit)
        cases = self.study.cases
        damaged = read_through(cases, self._moments, self._emit)
        for slides in cases.slides:
            if any(slide_id in unfinished for slide_id in slides):
                damaged += [LeftOut(slide_id, _UNFINISHED, is_fault=True) for slide_id in slides]
        by_content = fitted_by_content(self._trained, cases, self.cohort.table.patient_of, self._moments)
        by_id = self._by_id & set(cases.patients)
        self._fitted = self._by_id | by_content
        resolver = replace(self._resolver, unusable={NO_FEATURES: damaged}, warn=warn)
        self.study = resolver.prediction(self._trained, self._question, self._fitted)
        announce(self.study, self._emit)
        for text in fitted_warnings(by_id, by_content):
            warn(text)
        return {slide_id: list(self._fingerprints(slide_id)) for slide_id in self.study.cases.slide_ids}

    def _fingerprints(self, slide_id: str) -> Iterator[str]:
        for features, files in self.study.cases.files.items():
            yield from self._moments[features, slide_id].fingerprints
            file = files[slide_id]
            # Tiles have no slide's digest, and their values change as a sample is filled. Their bag's covers pixels.
            if features.is_ours and file.bag_digest and not file.slide_digest:
                yield file.bag_digest[:16]

    def run(self, *, saves: bool = True) -> Predictions:
        """Apply the models, after `read`. The one that gives the answer comes first.

        Without `saves`, nothing is written.
        """
        study = self.study
        bags_by_encoder = {
            name: FeatureBags(features, study.cases, self._moments)
            for name, features in self._sets.items()
            if name != NO_ENCODER
        }
        planned = dict(_planned(self._trained.models, self.cohort, study, bags_by_encoder, self._emit))
        applicable = [model for model in self._trained.models if model in planned]
        ordered = in_answering_order(applicable, self._options.model)
        self._require_answer(ordered)
        distances = {model: _distances(model, bags_by_encoder.get(model.record["encoder"])) for model in planned}
        for model, by_case in distances.items():
            if by_case is not None:
                self._require_like_values(model, by_case)
        if saves:
            begin(study.folder.root)
            record_use(self._sets.values(), study.folder.root)
        outputs = self._outputs(planned, saves=saves)
        results = []
        for model in ordered:
            encoder, name = name_of(model.record)
            results.append(self._result(model, outputs[encoder][name], bags_by_encoder.get(encoder), distances[model]))
        warn_of_unlike(results, study.cases, len(study.cases), warner(self._emit))
        link_members(results)
        return Predictions(study, results)

    def _outputs(self, planned: Mapping[TrainedModel, ModelInputs], *, saves: bool) -> dict[str, dict[str, np.ndarray]]:
        """Apply the models in order. Return their outputs by encoder and model, each (folds, cases, outputs)."""
        count = len(self.study.cases)
        outputs: dict[str, dict[str, np.ndarray]] = {}
        for model, inputs in planned.items():
            encoder, name = name_of(model.record)
            of_encoder = outputs.setdefault(encoder, {})
            parts = outputs.get(NO_ENCODER, {}) | of_encoder
            members = [outputs[member][name] for member in model.record.get(MEAN_OF, ())]
            cases = stepping(self._emit, f"Predicting with {encoder}, {name}", range(count), count)
            subfolder = "" if (encoder, name) in self._shown else name
            of_encoder[name] = _apply(
                model, inputs, parts, cases, members=members, study=self.study, subfolder=subfolder if saves else None
            )
        return outputs

    def _result(
        self, model: TrainedModel, outputs: np.ndarray, bags: FeatureBags | None, distances: np.ndarray | None
    ) -> ModelPredictions:
        study = self.study
        predictions = study.target.mean_predictions(outputs)
        if model.record["settings"].get("covariates"):
            predictions[study.lacks_covariate] = np.nan
        return ModelPredictions(
            record=model.record,
            bags=bags,
            predictions=predictions[None],
            thresholds=np.full((1, len(study.cases)), self._trained.threshold(model)),
            priors=self._trained.priors(model, len(study.cases)),
            distances=distances,
            referral=Referral.of_record(model.record, len(study.cases)),
            fitted=np.array([patient in self._fitted for patient in study.cases.patients]),
        )

    def _require_answer(self, ordered: Sequence[TrainedModel]) -> None:
        """Refuse if a model that --model asks for lacks its covariates for everyone."""
        applied = {model.record["model"] for model in ordered}
        columns = " and ".join(covariate["column"] for covariate in self._trained.covariates)
        for model in self._options.model:
            if model not in applied:
                raise RunError(
                    f"The model {model} needs {columns}, which no {self.study.cases.noun} has.",
                    "Give them with --clinical, or choose a model of the image alone with --model.",
                )

    def _require_like_values(self, model: TrainedModel, distances: np.ndarray) -> None:
        """Where the files do not say how the features were made, their values must show that they suit the model."""
        features = self._sets[model.record["encoder"]]
        if self._options.same_features or np.median(distances) <= _FAR_UNLIKE:
            return
        unknown = unstated(model.record, features)
        if unknown:
            raise RunError(
                f"The values of {features.label} are far from those that the model was trained on, and nothing shows "
                f"that they have the same {unknown}.",
                "Make the features as in training. If they are made so, add --same-features.",
            )


def begin(to: Path) -> None:
    """Mark a folder as a prediction's, so that a run which is stopped while it extracts can go on there."""
    folder = ModelFolder(to)
    folder.require_free(folder.prediction)
    if not folder.prediction.exists():
        write_json(folder.prediction, {"format_version": FORMAT_VERSION, "arms": []}, folder.work)


def recall_patients(trained: Trained, cohort: Cohort) -> None:
    """Look for the patients where the training found them, unless this cohort has its own way to name them."""
    if cohort.options.patient_column or cohort.options.patient_pattern:
        return
    column = trained.about["patient_column"]
    if column and title_key(column) == title_key("slide_id"):  # that each slide is a patient says nothing of these
        column = None
    has_no_patients = len(cohort.table.without_patient(cohort.slide_ids)) == len(cohort.slide_ids)
    pattern = trained.about["patient_pattern"] if has_no_patients else None
    cohort.table.prefer_patient_column(column, pattern)


def _matched_sets(trained: Trained, cohort: Cohort, selection: Selection, emit: Emit) -> dict[str, FeatureSet]:
    """Find each encoder's features, and choose among their patches as in training, by the model's own maps."""
    warn = warner(emit)
    model_maps = []
    for patch_map in trained.maps:
        (features,) = match_features([patch_map.about["features"]], cohort.whole_sets, warn, "map").values()
        model_maps.append(BoundMap(patch_map, features))
    folder_maps = cohort.map_set.maps if cohort.options.inside or cohort.options.outside else []
    cohort.map_set.maps = [*folder_maps, *model_maps]
    records = [
        model.record
        for model in trained.models
        if model.record["encoder"] != NO_ENCODER and MEAN_OF not in model.record
    ]
    sets = match_features(records, cohort.feature_sets(selection.encoder), warn) if records else {}
    require_members(trained, sets, warn)
    inside = trained.about.get("inside", [])
    outside = trained.about.get("outside", [])
    if cohort.options.inside or cohort.options.outside:
        _require_like_choice(inside, outside, cohort, emit)
        return sets
    sets = sets or {NO_ENCODER: cohort.feature_sets()[0]}
    return {name: cohort.narrowed(features, inside, outside) for name, features in sets.items()}


def _require_like_choice(inside: list[str], outside: list[str], cohort: Cohort, emit: Emit) -> None:
    """Let --inside and --outside give this cohort's names for the training's classes, but not choose another way."""
    asked_inside = sorted(cohort.options.inside)
    asked_outside = sorted(cohort.options.outside)
    sides = {"inside": inside, "outside": outside}
    trained = " and ".join(f"{side} {' or '.join(names)}" for side, names in sides.items() if names)
    if bool(asked_inside) != bool(inside) or bool(asked_outside) != bool(outside):
        raise RunError(
            f"--inside and --outside choose other patches than the model was trained on: {trained or 'all of them'}.",
            "Leave them out, and the patches are chosen as in training; or train with them.",
        )
    if asked_inside != inside or asked_outside != outside:
        emit(Note(f"Patches: the classes that you name stand for those of the training, {trained}."))


def _distances(model: TrainedModel, bags: FeatureBags | None) -> np.ndarray | None:
    """Measure for each case how far its furthest slide lies from the training slides."""
    if not (model.training_set and bags):
        return None
    by_case = []
    for case, slide_ids in enumerate(bags.slides):
        distances = relative_distances(model.training_set, bags.slide_means(case))
        for number, slide_id in enumerate(slide_ids):
            file = bags.files[slide_id]
            if file.sample and "sample" not in model.record:
                distances[number] = sample_distance(model.training_set, file.whole(), whole_count(file))
        by_case.append(distances.max())
    return np.array(by_case)


def _vectors(model: TrainedModel, cohort: Cohort, bags: FeatureBags, emit: Emit) -> np.ndarray:
    method = model.record["settings"]["vectors"]
    vectors, made_with = slide_vectors(cohort, bags, method)
    trained = model.record.get("vectors")
    if trained is None:
        warner(emit)(f"This older model does not record which weights made its vectors of {method}.")
        return vectors
    changed = [name for name in trained | made_with if trained.get(name) != made_with.get(name)]
    if changed:
        raise RunError(
            f"The vectors of {method} are not made as the model's were: their {' and '.join(changed)} differ.",
            "Run aggregate again with --overwrite, and with the weights and options of the training.",
        )
    return vectors


def _planned(
    models: Sequence[TrainedModel], cohort: Cohort, study: Study, bags_by_encoder: Mapping[str, FeatureBags], emit: Emit
) -> Iterator[tuple[TrainedModel, ModelInputs]]:
    """Yield the models that can be applied here, with their inputs. Each comes after those that it builds on."""
    for model in sorted(models, key=lambda model: (MEAN_OF in model.record, "+" in model.record["model"])):
        settings = model.record["settings"]
        bags = bags_by_encoder.get(model.record["encoder"])
        described = settings.get("covariates", ())
        if described and (described != study.covariates or study.lacks_covariate.all()):
            continue
        if model.record["encoder"] == NO_ENCODER:
            yield model, ModelInputs(covariates=study.covariate_values)
        elif MEAN_OF in model.record and bags_by_encoder.keys() >= set(model.record[MEAN_OF]):
            yield model, ModelInputs()
        elif bags:
            takes_vectors = settings.get("vectors") and not described
            vectors = _vectors(model, cohort, bags, emit) if takes_vectors else None
            yield model, ModelInputs(bags=bags, vectors=vectors)


def _apply(
    trained: TrainedModel,
    inputs: ModelInputs,
    parts: Mapping[str, np.ndarray],
    cases: Iterable[int],
    *,
    members: Sequence[np.ndarray],
    study: Study,
    subfolder: str | None,
) -> np.ndarray:
    """Compute the outputs by fold and case. `parts` and `members` have those of the models that this one builds on.

    The patches' values are saved in that `subfolder` of the encoder's attention, which may be "". None saves nothing.
    """
    model = model_of(trained.record)
    outputs = []
    by_fold = [
        replace(
            inputs,
            outputs={name: values[number % len(values)] for name, values in parts.items()},
            members=[values[number] for values in members],
        )
        for number in range(len(trained.folds))
    ]
    for case in cases:
        bags = inputs.bags.holding({}) if isinstance(inputs.bags, FeatureBags) else None  # one reading for all folds
        explains = bags is not None and subfolder is not None
        answers = [
            model.apply(state, replace(fold_inputs, bags=bags), case, explains=explains)
            for state, fold_inputs in zip(trained.folds, by_fold, strict=True)
        ]
        outputs.append([answer.outputs for answer in answers])
        if subfolder is not None and isinstance(inputs.bags, FeatureBags) and answers[0].evidence is not None:
            mean = mean_answer(list(zip(answers, trained.folds, strict=True)), study.target)
            study.folder.save_attention(inputs.bags, case, mean, "all", subfolder)
    return np.swapaxes(outputs, 0, 1)
