"""Resolving a Study from a cohort and the options. Each criterion is a counted step, and each doubt ends here."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.base.options.training import Design, Question, Selection
from wsi_features.engine.events import Emit, LeftOut, Note
from wsi_features.features.cohort import Cohort
from wsi_features.features.compatibility import last_name
from wsi_features.features.feature_file import FeatureFile, OwnFile
from wsi_features.features.feature_sets import FeatureSet, describe_left_out, usable
from wsi_features.features.kinds import require_alike
from wsi_features.features.samples import (
    SAMPLE,
    describe_samples,
    pools_samples,
    require_one_sample,
    require_trained_sample,
    sample_of,
)
from wsi_features.tables.cells import some
from wsi_features.tables.patients import is_site
from wsi_features.training.area_columns import add_area_columns
from wsi_features.training.baseline import checked_horizon
from wsi_features.training.cases import Candidates
from wsi_features.training.covariates import describe_covariates, read_covariates
from wsi_features.training.described import column_in, read_described, read_subgroups
from wsi_features.training.ensembles import named_ensembles
from wsi_features.training.folds import NOT_TESTED, Folds, make_folds, without_fold
from wsi_features.training.kinds import kinds_to_remember, require_trained_kinds
from wsi_features.training.learning_curve import smaller_folds
from wsi_features.training.losses import outcome_groups, unfair_loss
from wsi_features.training.model_folder import ModelFolder
from wsi_features.training.new_covariates import read_new_covariates, read_split_covariates
from wsi_features.training.new_sites import NewSites, plan_new_sites
from wsi_features.training.outcomes import Outcomes, outcome_columns, read_outcomes
from wsi_features.training.study import Study
from wsi_features.training.targets import Target
from wsi_features.training.trained import Trained

NO_FEATURES = "without usable features"
_MOST_DOUBTS = 8


@dataclass(frozen=True)
class Resolver:
    """What the studies of `train` and of `predict` are both resolved from.

    `unusable` has, by step, the slides that only reading their values has shown to be of no use.
    """

    cohort: Cohort
    sets: Sequence[FeatureSet]
    selection: Selection
    to: Path
    warn: Callable[[str], None] = lambda _: None
    unusable: Mapping[str, Sequence[LeftOut]] = field(default_factory=dict)

    def training(self, question: Question, design: Design) -> Study:
        listed = self._listed(design.per_slide)
        known = self._with_patients(listed)
        before = read_outcomes(listed, question, lambda _: None)
        cases = before.cases if known is listed else read_outcomes(known, question, lambda _: None).cases
        cases.require_some()
        cases = without_fold(cases, design)
        _require_fair(before, cases, self._no_patches_step)
        cases = self._with_features(cases)
        _require_fair(before, cases, self._no_patches_step)
        cases, target, lines = read_outcomes(cases, question, self.warn)
        cases.require_some()
        pooled = self._pooled(cases, question.label)
        files = [file for features in cases.files for file in _files_in(cases, features)]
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
        sites = _varying(_sites(cases, [*self.selection.site, *filter(None, [design.hold_out_by])]))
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
                *_sample_lines(cases),
                _site_line(sites),
                _fold_line(cases, folds, design),
                *_new_sites_lines(new_sites),
            ],
        )

    def prediction(self, trained: Trained, question: Question, fitted: Collection[str]) -> Study:
        """Resolve who gets an answer, which needs no label, and who of them is scored. No `fitted` patient is."""
        listed = self._listed(trained.about["per_slide"])
        cases = self._with_features(listed)
        require_trained_kinds(cases, trained.about["kinds"], self.selection.pool)
        self._require_trained_samples(cases, trained)
        pooled = self._pooled(cases, [*question.label, *trained.about["pooled"]])
        described = trained.covariates
        columns = [*(item["column"] for item in described), *self._reported_columns]
        measured = add_area_columns(self.cohort, cases, columns)
        if missing := [item["column"] for item in described if not cases.table.find_title(item["column"])]:
            self.warn(f"The cohort has no {' or '.join(missing)}, so the clinical models are left out.")
            described = []
        scored, target, lines = self._scored(
            _unfitted(listed, fitted), _unfitted(cases, fitted), question, trained.target
        )
        numbers = {name: bag for bag, name in enumerate(cases.ids)}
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
            summary=[*cases.table.summary(), *lines, _site_line(_varying(sites))] if scored else [],
        )

    @property
    def _reported_columns(self) -> list[str]:
        return [*(column_in(name, self.cohort.table) for name in self.selection.subgroup), *self.selection.describe]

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
        is_known = folds.numbers[0] == NOT_TESTED if folds.is_fixed else np.ones(len(cases), bool)
        known = cases.only(is_known)
        described = describe_covariates(known, names, question, target.of(is_known), measured=measured, warn=self.warn)
        if described and folds.is_fixed:
            return described, read_split_covariates(cases, ~is_known, described, measured, self.warn)
        return described, read_covariates(cases, described, self.warn)

    def _scored(
        self, listed: Candidates, cases: Candidates, question: Question, trained: Target
    ) -> tuple[list[str], Target, list[str]]:
        """Find the predicted bags that can be scored, their target, and the lines that say so."""
        table = cases.table
        if not cases.ids or not all(map(table.find_title, outcome_columns(table, question))):
            return [], trained, []
        if not read_outcomes(cases, question, lambda _: None).cases:
            return [], trained, []
        _require_fair(read_outcomes(listed, question, lambda _: None), cases, self._no_patches_step)
        scored, target, lines = read_outcomes(self._with_patients(replace(cases, left_out={})), question, self.warn)
        if steps := scored.flow():
            why = "; ".join(f"{count:,} {step}" for step, count in steps.items())
            lines.append(f"Answered, but not scored: {why}.")
        return scored.ids, replace(trained, values=target.values, events=target.events), lines

    def _listed(self, per_slide: bool) -> Candidates:
        """Make a bag of every patient or slide that the exclusions and --where have left."""
        cohort = self.cohort
        for name in self.selection.pool:
            if not pools_samples([name]):
                cohort.table.title(name)
        slides = list(dict.fromkeys(slide_id for features in self.sets for slide_id in features.slide_ids))
        bags = {slide_id: [slide_id] for slide_id in slides} if per_slide else cohort.table.patients(slides)
        left_out = {step: list(items) for step, items in cohort.left_out.items() if items}
        listed = [*slides, *(item.slide_id for items in left_out.values() for item in items)]
        cases = Candidates(
            ids=sorted(bags),
            slides=[sorted(bags[name]) for name in sorted(bags)],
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
        return cases.without_slides(
            "without a patient's id", (LeftOut(name, "It names no patient.") for name in unknown)
        )

    @property
    def _no_patches_step(self) -> str:
        """Name the step that takes the slides of which --inside and --outside leave nothing."""
        choice = self.sets[0].choice
        where = " and ".join(f"{side} {' or '.join(classes)}" for side, classes in choice.items() if classes)
        return f"without patches {where}"

    def _with_features(self, cases: Candidates) -> Candidates:
        """Keep the bags that are whole with every encoder, so that the encoders are compared on the same ones."""
        found = usable(self.sets, dict(zip(cases.ids, cases.slides, strict=True)))
        cases = replace(cases, files=found.files)
        if self.sets[0].choice:
            whole = usable([features.whole for features in self.sets], _bags_of(cases, found.left_out))
            emptied = {slide_id for slides in whole.groups.values() for slide_id in slides}
            gone = (item for item in found.left_out if item.slide_id in emptied)
            cases = cases.without_slides(self._no_patches_step, gone)
        cases = cases.without_slides(NO_FEATURES, found.left_out)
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
            record = min(namesakes or records, key=lambda item: item["encoder"] != features.label)
            require_trained_sample(_files_in(cases, features), record.get("sample"), self.selection.pool)

    def _pooled(self, cases: Candidates, also: Sequence[str]) -> list[str]:
        return require_alike(cases.table, [cases.slide_ids], [*self.selection.pool, *also], "The study")


def _files_in(cases: Candidates, features: FeatureSet) -> list[FeatureFile]:
    return [cases.files[features][slide_id] for slide_id in cases.slide_ids]


def _sample_lines(cases: Candidates) -> list[str]:
    texts = {features.label: describe_samples(_files_in(cases, features)) for features in cases.files}
    return [f"Patches of {label}: {text}" for label, text in texts.items() if text]


def announce(study: Study, emit: Emit) -> None:
    """Say how the tables were read, and who is left out. The cohort has already counted the user's own criteria."""
    for line in study.summary:
        emit(Note(line))
    if study.why_no_new_sites:
        emit(Note(study.why_no_new_sites, warning=True))
    others = [item for step, items in study.cases.left_out.items() if step not in study.criteria for item in items]
    if others:
        emit(Note(describe_left_out(others, listed_in="left_out.csv"), warning=True))
    for text in _doubts(study):
        emit(Note(text, warning=True))


def _doubts(study: Study) -> Iterator[str]:
    """Sum up the doubts that are kept with the features of the slides that are used."""
    doubted: dict[str, set[str]] = defaultdict(set)
    used = [slide_id for slides in study.cases.slides for slide_id in slides]
    for files in study.cases.files.values():
        for slide_id in used:
            file = files[slide_id].source
            if isinstance(file, OwnFile):
                lost = ["Some of its patches could not be read, and are left out."] if file.header.lost else []
                for text in (*file.header.doubts, *lost):
                    doubted[text].add(slide_id)
    texts = sorted(doubted, key=lambda text: (-len(doubted[text]), text))
    for text in texts[:_MOST_DOUBTS]:
        yield f"{len(doubted[text]):,} slide(s) are used with a doubt ({some(sorted(doubted[text]))}): {text}"
    if others := sorted({slide_id for text in texts[_MOST_DOUBTS:] for slide_id in doubted[text]}):
        yield f"{len(others):,} slide(s) are used with other doubts ({some(others)}), which `status` lists."


def _unfitted(cases: Candidates, fitted: Collection[str]) -> Candidates:
    return cases.only(np.array([patient not in fitted for patient in cases.patients]))


def _bags_of(cases: Candidates, left_out: Iterable[LeftOut]) -> dict[str, list[str]]:
    """Collect the bags that hold any of these slides."""
    gone = {item.slide_id for item in left_out}
    return {name: slides for name, slides in zip(cases.ids, cases.slides, strict=True) if not gone.isdisjoint(slides)}


def _require_fair(before: Outcomes, after: Candidates, no_patches_step: str) -> None:
    """Refuse to go on if the steps since `before` have taken much more of one outcome than of the others."""
    if not (loss := unfair_loss(outcome_groups(before.cases.ids, before.target), after.ids, after.noun)):
        return
    slides = dict(zip(before.cases.ids, before.cases.slides, strict=True))[loss.lost[0]]
    step, item = [(step, item) for step, items in after.left_out.items() for item in items if item.slide_id in slides][
        -1
    ]
    other_patches = ", or choose patches that every class has" if step == no_patches_step else ""
    raise RunError(
        f"{loss.words}, {step}. {item.slide_id}: {item.reason} Who is left would depend on the outcome.",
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
            f"{len(items):,} {step} ({items[0].slide_id}: {items[0].reason})" for step, items in cases.left_out.items()
        )
        count = len(cases.all_left_out)
        raise RunError(
            f"{error.cause} That is after {count:,} slide(s) were left out: {steps}.", error.remedy
        ) from error


def _with_trained_positive(cases: Candidates, question: Question, folds: Folds) -> Outcomes:
    """Read a fixed split's outcomes so that its test patients have no say in which class is the rarer."""
    trained = read_outcomes(cases.only(folds.numbers[0] == NOT_TESTED), question, lambda _: None).target
    return read_outcomes(cases, replace(question, positive=trained.classes[trained.positive]), lambda _: None)


def _sites(cases: Candidates, named: Iterable[str]) -> dict[str, np.ndarray]:
    """Gather the columns that say where or on what a slide was made."""
    table = cases.table
    titles = [*map(table.title, named), *filter(is_site, table.titles)]
    sites = {title: _groups(cases, title) for title in dict.fromkeys(titles)}
    if title := table.find_title("barcode_site"):
        from_barcodes = _groups(cases, title)
        if not any(_are_same_groups(from_barcodes, values) for values in sites.values()):
            sites[title] = from_barcodes
    if title := table.find_title("scanner"):
        sites[title] = _groups(cases, title)
    return sites


def _varying(sites: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {title: values for title, values in sites.items() if len(set(values)) > 1}


def _are_same_groups(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two columns part the cases alike, under whatever names."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _groups(cases: Candidates, title: str) -> np.ndarray:
    return np.array([" + ".join(values) or "unknown" for values in cases.column(title)])


def _site_line(sites: Mapping[str, Any]) -> str:
    named = []
    for title, values in sites.items():
        known = len(set(values) - {"unknown"})
        blank = ", and some unknown" if "unknown" in values else ""
        named.append(f"{title} ({known:,} {'value' if known == 1 else 'values'}{blank})")
    return f"Site: {', '.join(named) or 'none is known to differ'}."


def _new_sites_lines(new_sites: NewSites) -> list[str]:
    if not new_sites.folds:
        return []
    return [
        f"New sites: the column {new_sites.title!r} predicts the outcome, so each model is also tested with its sites "
        f"held out, in {len(new_sites.folds.names)} folds."
    ]


def _fold_line(cases: Candidates, folds: Folds, design: Design) -> str:
    count = f"{len(cases):,} {cases.noun}s"
    if folds.is_fixed:
        tested = len(folds.with_role("test"))
        return f"Folds: a fixed split of {count} by {design.test_on or design.fold_column}, which tests {tested:,}."
    by = design.fold_column or design.hold_out_by or "patient"
    return f"Folds: {count} in {len(folds.names)} folds, by {by}."
