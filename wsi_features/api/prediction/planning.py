"""What a prediction applies to which features: a folder of them, or those that it first extracts from slides."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from wsi_features.api.prediction import earlier_features, from_slides, quick
from wsi_features.api.prediction.given_mpp import slides_without_mpp
from wsi_features.api.prediction.inputs import Options, slide_inputs
from wsi_features.api.results import ignore
from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build, home_expanded
from wsi_features.base.options.extracting import Models
from wsi_features.base.options.reading import Reading
from wsi_features.base.options.training import Predicting, Selection
from wsi_features.base.remote.address import Access
from wsi_features.encoders.model_cache import keeping_models
from wsi_features.engine.events import Emit, Note
from wsi_features.features.cohort import Cohort
from wsi_features.features.samples import SAMPLE
from wsi_features.jobs.job import Job
from wsi_features.slides.lists.entries import find_entries
from wsi_features.training import predicting
from wsi_features.training.answer_log import AnswerLog, is_older
from wsi_features.training.answering import shown_models
from wsi_features.training.ensembles import with_named_ensemble_first
from wsi_features.training.trained import Trained


class PredictionPlan:
    """The models, features and extraction jobs of one prediction.

    The options are checked when it is made. Only `extract` writes anything. `all_trained` has every model of the
    file, and `trained` those that are applied.
    """

    def __init__(
        self, all_trained: Trained, inputs: Sequence[str], log: AnswerLog, options: Mapping[str, Any], command: str = ""
    ) -> None:
        self._log = log
        self._to = log.folder.root
        self._replaces_answers = bool(options.get("redo_changed"))
        self._predicting = build(Predicting, options)
        self._reading = build(Reading, options)
        selection = build(Selection, options)
        trained, encoders = with_named_ensemble_first(all_trained, selection.encoder, from_slides.names_encoder)
        self.trained = trained.only(self._predicting.model)
        self._selection = replace(selection, encoder=encoders)
        self._shown = shown_models(all_trained)
        self.may_stop = False  # at a sample
        self._jobs: list[Job] = []  # there are none for a folder of features
        slides = slide_inputs(inputs, all_trained)
        if slides:
            self._root = self._to / from_slides.FEATURES
            self._plan_extraction(all_trained, slides, options, command)
        elif self._predicting.mpp:
            raise RunError("--mpp is for slides or tiles, and these are features.", "Leave it out.")
        else:
            self._root = home_expanded(inputs[0])

    def _plan_extraction(self, all_trained: Trained, slides: Options, options: Mapping[str, Any], command: str) -> None:
        if "csv" in slides and self._reading.csv:
            raise RunError("Two lists are given.", "Leave out --csv; a table of patients goes to --clinical.")
        encoders = self._selection.encoder
        extracted = from_slides.with_image_model(self.trained, from_slides.with_encoders(all_trained, encoders))
        extracted = from_slides.with_encoders(extracted, encoders)
        self._extracted = extracted  # the models whose features are made
        models = [model for model in self.trained.models if model in extracted.models]
        self.trained = replace(self.trained, models=models)

        job_options = {**options, "encoder": encoders, "weights": build(Models, options).weights}
        job_options["redo_changed"] = True  # the slides that have an answer are compared with it before that
        self._jobs = from_slides.extraction_jobs(extracted, self._to, slides, job_options, command)
        self._listed = find_entries(self._jobs[0].inputs, None, {}, lambda _: None, Access(self._reading.anonymous))
        self._slide_ids = [entry.id for entry in self._listed]

        self._reading = replace(self._reading, csv=None, id_column=None, slides=None)
        self._selection = replace(self._selection, encoder=())
        self._takes_whole_bags = not any("sample" in record for record in extracted.feature_records)
        if self._takes_whole_bags:  # `quick` sees to it that a sample is answered only where it has settled the call
            self._selection = replace(self._selection, pool=(*self._selection.pool, SAMPLE))

    def resolve(self, emit: Emit = ignore) -> predicting.Prediction:
        """Set up the prediction for the features that are stored now."""
        if self._jobs:
            cohort = Cohort(self._root, self._reading, emit, only=self._with_earlier_slides())
        else:
            cohort = Cohort(self._root, self._reading, emit)
        return predicting.Prediction(
            self.trained, cohort, self._to, self._selection, options=self._predicting, shown=self._shown, emit=emit
        )

    def extract(self, run_job: Callable[[Job], object], emit: Emit) -> set[str]:
        """Make the slides' features, and return the slides whose sample could not be made large enough."""
        if not self._jobs:
            if self._predicting.quick:
                emit(Note("--quick uses every patch, since these features are embedded already.", warning=True))
            return set()
        warnings: list[str] = []  # they wait, since an extraction has a display of its own
        jobs = self._jobs_with_given_mpp(warnings.append)
        earlier_features.require_same_files(self._root, self._listed, self._log, replaces=self._replaces_answers)
        predicting.begin(self._to)
        earlier_features.mark_damaged(self._root, self._slide_ids)
        why_not = quick.why_every_patch(self._extracted)
        self.may_stop = self._predicting.quick and not why_not
        if self._predicting.quick and why_not:
            used = "uses every patch" if self._takes_whole_bags else "changes nothing"
            warnings.append(f"--quick {used}: {why_not}.")
        unfinished: set[str] = set()
        if self._takes_whole_bags:
            with keeping_models() if self.may_stop else nullcontext():
                unfinished = quick.embed_enough(jobs, run_job, self.resolve, may_stop=self.may_stop)
        else:
            for job in jobs:
                run_job(job)
        for text in warnings:
            emit(Note(text, warning=True))
        return unfinished

    def _jobs_with_given_mpp(self, warn: Callable[[str], None]) -> list[Job]:
        mpp = self._predicting.mpp
        if not mpp:
            return self._jobs
        scales = tuple((slide_id, mpp) for slide_id in slides_without_mpp(self._listed, mpp, warn))
        return [replace(job, inputs=replace(job.inputs, scales=scales)) for job in self._jobs]

    def _with_earlier_slides(self) -> list[str]:
        """List the slides, with their patients' earlier ones, so that each patient has one answer from all."""
        if self.trained.about["per_slide"] or not self._log.answers:
            return self._slide_ids
        cohort = Cohort(self._root, replace(self._reading, where=()), keep_excluded=True)
        predicting.recall_patients(self.trained, cohort)
        patient_of = cohort.table.patient_of
        listed = set(self._slide_ids)
        patients = {patient_of.get(slide_id) for slide_id in listed}
        earlier = []
        for answer in self._log.answers:
            slides = answer.slides
            if is_older(answer):
                slides = {name: [] for name in cohort.all_ids if patient_of[name] == answer.patient}
            if not listed.isdisjoint(slides) or any(patient_of.get(name, "") in patients for name in slides):
                earlier += [name for name in slides if name in patient_of]
        return list(dict.fromkeys([*self._slide_ids, *earlier]))
