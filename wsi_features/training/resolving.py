"""Resolving a Study from a cohort and the options. Each criterion is a counted step, and each doubt ends here."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.base.options.training import Design, Question, Selection
from wsi_features.engine.events import LeftOut
from wsi_features.features.cohort import Cohort
from wsi_features.features.compatibility import last_name
from wsi_features.features.feature_sets import FeatureSet, usable
from wsi_features.features.kinds import require_alike
from wsi_features.features.samples import (
    SAMPLE,
    pools_samples,
    require_one_sample,
    require_trained_sample,
    sample_of,
)
from wsi_features.tables.patients import is_site
from wsi_features.training.announcing import fold_line, new_sites_lines, sample_lines, site_line
from wsi_features.training.area_columns import add_area_columns
from wsi_features.training.attrition import outcome_groups, unfair_loss
from wsi_features.training.baseline import checked_horizon
from wsi_features.training.cases import Candidates
from wsi_features.training.covariates import describe_covariates, read_covariates
from wsi_features.training.described import column_in, read_described, read_subgroups
from wsi_features.training.ensembles import named_ensembles
from wsi_features.training.folds import Folds, make_folds, without_fold
from wsi_features.training.kinds import kinds_to_remember, require_trained_kinds
from wsi_features.training.learning_curve import smaller_folds
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.new_covariates import read_new_covariates, read_split_covariates
from wsi_features.training.new_sites import plan_new_sites
from wsi_features.training.outcomes import Outcomes, outcome_columns, read_outcomes
from wsi_features.training.site_effects import UNKNOWN
from wsi_features.training.study import Study
from wsi_features.training.targets import Target
from wsi_features.training.trained import Trained

NO_FEATURES = "without usable features"


def _no_warning(text: str) -> None:
    """Stand in for `warn` where a column is read more than once, so that the user is warned only once."""


@dataclass(frozen=True)
class Resolver:
    """What the studies of `train` and of `predict` are both resolved from.

    `unusable` has, by step, the slides that only reading their values has shown to be of no use.
    """

    cohort: Cohort
    sets: Sequence[FeatureSet]
    selection: Selection
    to: Path
    warn: Callable[[str], None] = _no_warning
    unusable: Mapping[str, Sequence[LeftOut]] = field(default_factory=dict)

    def training(self, question: Question, design: Design) -> Study:
        """Resolve who is trained on, with their outcomes and folds."""
        cases, target, lines = self._trainable(question, design)
        pooled = self._pooled(cases, question.label)
        files = [file for features in cases.files for file in cases.files_of(features)]
        require_one_sample(files, self.selection.pool, "The study")
        kinds = kinds_to_remember(cases, pooled)
        if any(file.sample for file in files) and sample_of(files) is None:
            pooled = list(dict.fromkeys([*pooled, SAMPLE]))
        folds = _folds(cases, target, design)
        if folds.is_fixed and target.is_binary:
            _, target, lines = _with_trained_positive(cases, question, folds)
        measured = add_area_columns(self.cohort, cases, [*design.covariate, *self._reported_columns])
        covariates, values = self._covariates(cases, design.covariate, question, target, folds=folds, measured=measured)
        smaller = smaller_folds(folds, target, cases.patients, design.seed, self.warn) if design.learning_curve else []
        site_columns = list(self.selection.site)
        if design.hold_out_by:
            site_columns.append(design.hold_out_by)
        sites = _varying(_sites(cases, site_columns))
        new_sites = plan_new_sites(sites, target, cases.patients, folds, design.seed)
        return self._study(
            question,
            cases,
            labelled=np.arange(len(cases)),
            target=target,
            folds=folds,
            design=design,
            ensembles=named_ensembles(self.cohort, self.selection.encoder),
            horizon=checked_horizon(self.selection.horizon, target, cases.patients, [folds, new_sites.folds]),
            held_out_site=new_sites.title,
            new_sites=new_sites.folds,
            smaller_folds=smaller,
            why_no_new_sites=new_sites.why_not,
            covariates=covariates,
            covariate_values=values,
            sites=sites,
            pooled=pooled,
            kinds=kinds,
            summary=[
                *cases.table.summary(),
                *lines,
                *sample_lines(cases),
                site_line(sites),
                fold_line(cases, folds, design),
                *new_sites_lines(new_sites),
            ],
        )

    def _trainable(self, question: Question, design: Design) -> Outcomes:
        """Keep the cases that have a patient, an outcome, a fold and features, unless that would bias the study."""
        listed = self._listed(design.per_slide)
        known = self._with_patients(listed)
        before = read_outcomes(listed, question, _no_warning)
        cases = before.cases if known is listed else read_outcomes(known, question, _no_warning).cases
        cases.require_some()
        cases = without_fold(cases, design)
        _require_fair(before, cases, self._no_patches_step)
        cases = self._with_features(cases)
        _require_fair(before, cases, self._no_patches_step)
        outcomes = read_outcomes(cases, question, self.warn)
        outcomes.cases.require_some()
        return outcomes

    def prediction(self, trained: Trained, question: Question, fitted: Collection[str]) -> Study:
        """Resolve who gets an answer, which needs no label, and who of them is scored. No `fitted` patient is."""
        listed = self._listed(trained.about["per_slide"])
        cases = self._with_features(listed)
        require_trained_kinds(cases, trained.about["kinds"], self.selection.pool)
        self._require_trained_samples(cases, trained)
        pooled = self._pooled(cases, [*question.label, *trained.about["pooled"]])
        described = trained.covariates
        columns = [covariate["column"] for covariate in described]
        measured = add_area_columns(self.cohort, cases, [*columns, *self._reported_columns])
        missing = [column for column in columns if not cases.table.find_title(column)]
        if missing:
            self.warn(f"The cohort has no {' or '.join(missing)}, so the clinical models are left out.")
            described = []
        scored, target, lines = self._scored(
            _unfitted(listed, fitted), _unfitted(cases, fitted), question, trained.target
        )
        numbers = {name: case for case, name in enumerate(cases.ids)}
        sites = _sites(cases, self.selection.site)
        values = read_new_covariates(cases, trained.covariates_with_ranges, measured, self.warn) if described else None
        return self._study(
            question,
            cases,
            labelled=np.array([numbers[name] for name in scored], int),
            target=target,
            covariates=described,
            covariate_values=values,
            sites=_varying(sites),
            single_sites={title: values for title, values in sites.items() if len(set(values)) == 1},
            pooled=pooled,
            summary=[*cases.table.summary(), *lines, site_line(_varying(sites))] if scored else [],
        )

    @property
    def _reported_columns(self) -> list[str]:
        subgroups = [column_in(name, self.cohort.table) for name in self.selection.subgroup]
        return [*subgroups, *self.selection.describe]

    def _study(self, question: Question, cases: Candidates, **particulars: Any) -> Study:
        """Make the Study, with the fields that a training and a prediction fill alike."""
        return Study(
            folder=ModelFolder(self.to),
            question=question,
            cases=cases.settled(),
            subgroups=read_subgroups(cases, self.selection.subgroup, particulars.get("folds")),
            described=read_described(cases, self.selection.describe),
            where=tuple(self.cohort.options.where),
            inside=tuple(self.sets[0].choice.get("inside", ())),
            outside=tuple(self.sets[0].choice.get("outside", ())),
            criteria=self.cohort.criteria,
            all_features=self.cohort.whole_sets,
            **particulars,
        )

    def _covariates(
        self,
        cases: Candidates,
        names: Sequence[str],
        question: Question,
        target: Target,
        *,
        folds: Folds,
        measured: Collection[str],
    ) -> tuple[list[dict[str, Any]], np.ndarray | None]:
        """Describe and read a training's covariates. A fixed split's test patients are to them a new cohort."""
        is_known = folds.is_trainable
        known = cases.only(is_known)
        described = describe_covariates(known, names, question, target.of(is_known), measured=measured, warn=self.warn)
        if described and folds.is_fixed:
            return described, read_split_covariates(cases, ~is_known, described, measured, self.warn)
        return described, read_covariates(cases, described, self.warn)

    def _scored(
        self, listed: Candidates, cases: Candidates, question: Question, trained: Target
    ) -> tuple[list[str], Target, list[str]]:
        """Find the predicted cases that can be scored, their target, and the lines that say so."""
        table = cases.table
        if not cases.ids or not all(table.find_title(name) for name in outcome_columns(table, question)):
            return [], trained, []
        if not read_outcomes(cases, question, _no_warning).cases:
            return [], trained, []
        _require_fair(read_outcomes(listed, question, _no_warning), cases, self._no_patches_step)
        scorable = self._with_patients(replace(cases, left_out={}))
        scored, target, lines = read_outcomes(scorable, question, self.warn)
        steps = scored.flow()
        if steps:
            why = "; ".join(f"{count:,} {step}" for step, count in steps.items())
            lines.append(f"Answered, but not scored: {why}.")
        return scored.ids, replace(trained, values=target.values, events=target.events), lines

    def _listed(self, per_slide: bool) -> Candidates:
        """Make a case of every patient or slide that the exclusions and --where have left."""
        cohort = self.cohort
        for name in self.selection.pool:
            if not pools_samples([name]):
                cohort.table.title(name)
        slides = list(dict.fromkeys(slide_id for features in self.sets for slide_id in features.slide_ids))
        slides_of = {slide_id: [slide_id] for slide_id in slides} if per_slide else cohort.table.patients(slides)
        left_out = {step: list(gone) for step, gone in cohort.left_out.items() if gone}
        listed = slides + [slide.slide_id for gone in left_out.values() for slide in gone]
        ids = sorted(slides_of)
        cases = Candidates(
            ids=ids,
            slides=[sorted(slides_of[name]) for name in ids],
            per_slide=per_slide,
            patient_of={slide_id: cohort.table.patient_of[slide_id] for slide_id in listed},
            left_out=left_out,
            table=cohort.table,
        )
        cases.require_some()
        return cases

    def _with_patients(self, cases: Candidates) -> Candidates:
        cases.table.require_patients(cases.slide_ids)
        unknown = cases.table.without_patient(cases.slide_ids)
        gone = [LeftOut(slide_id, "It names no patient.") for slide_id in unknown]
        return cases.without_slides("without a patient's id", gone)

    @property
    def _no_patches_step(self) -> str:
        """Name the step that takes the slides of which --inside and --outside leave nothing."""
        choice = self.sets[0].choice
        where = " and ".join(f"{side} {' or '.join(classes)}" for side, classes in choice.items() if classes)
        return f"without patches {where}"

    def _with_features(self, cases: Candidates) -> Candidates:
        """Keep the cases that are whole with every encoder, so that the encoders are compared on the same ones."""
        available = usable(self.sets, dict(zip(cases.ids, cases.slides, strict=True)))
        cases = replace(cases, files=available.files)
        if self.sets[0].choice:
            whole = usable([features.whole for features in self.sets], _cases_with(cases, available.left_out))
            emptied = {slide_id for slides in whole.groups.values() for slide_id in slides}
            gone = [slide for slide in available.left_out if slide.slide_id in emptied]
            cases = cases.without_slides(self._no_patches_step, gone)
        cases = cases.without_slides(NO_FEATURES, available.left_out)
        for step, gone_later in self.unusable.items():
            cases = cases.without_slides(step, gone_later)
        cases.require_some()
        return cases

    def _require_trained_samples(self, cases: Candidates, trained: Trained) -> None:
        records = trained.feature_records
        if not records or SAMPLE in trained.about["pooled"]:
            return
        for features in cases.files:
            namesakes = [record for record in records if last_name(record["encoder"]) == last_name(features.label)]
            record = min(namesakes or records, key=lambda record: record["encoder"] != features.label)
            require_trained_sample(cases.files_of(features), record.get("sample"), self.selection.pool)

    def _pooled(self, cases: Candidates, also: Sequence[str]) -> list[str]:
        return require_alike(cases.table, [cases.slide_ids], [*self.selection.pool, *also], "The study")


def _unfitted(cases: Candidates, fitted: Collection[str]) -> Candidates:
    return cases.only(np.array([patient not in fitted for patient in cases.patients]))


def _cases_with(cases: Candidates, left_out: Iterable[LeftOut]) -> dict[str, list[str]]:
    """Collect the slides of each case that has one of these."""
    gone = {slide.slide_id for slide in left_out}
    return {name: slides for name, slides in zip(cases.ids, cases.slides, strict=True) if not gone.isdisjoint(slides)}


def _require_fair(before: Outcomes, after: Candidates, no_patches_step: str) -> None:
    """Refuse to go on if the steps since `before` have taken much more of one outcome than of the others."""
    loss = unfair_loss(outcome_groups(before.cases.ids, before.target), after.ids, after.noun)
    if not loss:
        return
    slide_ids = before.cases.slides[before.cases.ids.index(loss.lost[0])]
    examples = []
    for step, gone in after.left_out.items():
        examples += [(step, slide) for slide in gone if slide.slide_id in slide_ids]
    step, example = examples[-1]
    other_patches = ", or choose patches that every class has" if step == no_patches_step else ""
    raise RunError(
        f"{loss.words}, {step}. {example.slide_id}: {example.reason} Who is left would depend on the outcome.",
        f"Supply what they lack{other_patches}. If the study is meant to be without them, "
        "leave them out with --where or with `exclude`, so that the methods say so. "
        "--where 'COLUMN!=' keeps those who have a value in that column.",
    )


def _folds(cases: Candidates, target: Target, design: Design) -> Folds:
    """Make the folds. If that is refused, say who was left out, since that may be the real cause."""
    try:
        return make_folds(cases, target, design)
    except RunError as error:
        if not cases.left_out:
            raise
        steps = "; ".join(
            f"{len(gone):,} {step} ({gone[0].slide_id}: {gone[0].reason})" for step, gone in cases.left_out.items()
        )
        count = len(cases.all_left_out)
        raise RunError(
            f"{error.cause} That is after {count:,} slide(s) were left out: {steps}.", error.remedy
        ) from error


def _with_trained_positive(cases: Candidates, question: Question, folds: Folds) -> Outcomes:
    """Read a fixed split's outcomes so that its test patients have no say in which class is the rarer."""
    training_cases = cases.only(folds.is_trainable)
    trained = read_outcomes(training_cases, question, _no_warning).target
    return read_outcomes(cases, replace(question, positive=trained.classes[trained.positive]), _no_warning)


def _sites(cases: Candidates, named: Iterable[str]) -> dict[str, np.ndarray]:
    """Gather the columns that say where or on what a slide was made."""
    table = cases.table
    titles = [table.title(name) for name in named]
    titles += [title for title in table.titles if is_site(title)]
    sites = {title: _groups(cases, title) for title in dict.fromkeys(titles)}
    barcode_title = table.find_title("barcode_site")
    if barcode_title:
        from_barcodes = _groups(cases, barcode_title)
        if not any(_are_same_groups(from_barcodes, values) for values in sites.values()):
            sites[barcode_title] = from_barcodes
    scanner_title = table.find_title("scanner")
    if scanner_title:
        sites[scanner_title] = _groups(cases, scanner_title)
    return sites


def _varying(sites: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {title: values for title, values in sites.items() if len(set(values)) > 1}


def _are_same_groups(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two columns part the cases alike, under whatever names."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _groups(cases: Candidates, title: str) -> np.ndarray:
    return np.array([" + ".join(values) or UNKNOWN for values in cases.column(title)])
