"""However people spell a cohort, its study has the true patients and labels, or is refused."""

import csv
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import forge_features
from wsi_features import WsiFeaturesError
from wsi_features.api.training import resolve_training
from wsi_features.store.cohort_table import CohortTable, Row
from wsi_features.store.folder import OutputFolder

SLIDES = [f"s{number:02}" for number in range(36)]
PATIENT_TITLES = ["case_id", "Patient ID", "patient", "CASE_ID", "patient_id", "subject_id"]
ID_FORMS = ["{}", "{}.0", "{:03}", " {} "]
BLANKS = ["", "NA", "n/a", "[Not Available]", "#NULL!", "unknown"]
CLASS_FORMS = [str.lower, str.upper, str.title, " {} ".format]


@dataclass
class Patient:
    number: int
    slides: list[str]
    grade: str | None
    age: int | None
    centre: str
    has_row: bool


def true_cohort(random):
    """The numbers overlap a row counter's, so that a join on the counter would match everyone."""
    sizes = [random.choice([1, 1, 2]) for _ in range(18)]
    slides = iter(random.sample(SLIDES, len(SLIDES)))
    return [
        Patient(
            number=number,
            slides=sorted(itertools.islice(slides, size)),
            grade=None if random.random() < 0.06 else ["low", "mid", "high"][place % 3],
            age=None if random.random() < 0.06 else random.randint(35, 90),
            centre="B" if place >= 12 else "A",
            has_row=random.random() > 0.06,
        )
        for place, (number, size) in enumerate(zip(random.sample(range(1, 19), 18), sizes, strict=True))
    ]


def cells_of(patient, random):
    grade = random.choice(CLASS_FORMS)(patient.grade) if patient.grade else random.choice(BLANKS)
    age = random.choice(ID_FORMS[:2]).format(patient.age) if patient.age else random.choice(BLANKS)
    return {"Grade": grade, "age": age, "centre": patient.centre}


def write_table(path, rows, random):
    titles = list(rows[0])
    with path.open("w", newline="", encoding=random.choice(["utf-8", "utf-8-sig"])) as file:
        writer = csv.DictWriter(file, random.sample(titles, len(titles)), delimiter=random.choice(",;\t"))
        writer.writeheader()
        writer.writerows(rows)
    return path


def slide_rows(patients, title, random, layout):
    rows = []
    for patient in patients:
        for slide in patient.slides:
            row = {"slide_id": slide, title: random.choice(ID_FORMS).format(patient.number)}
            if layout != "clinical":
                row |= cells_of(patient, random)
            rows.append(row)
    random.shuffle(rows)
    return rows


def store_two_lists(rows, title, out, folder, random):
    """Store the rows as two runs of extract leave them, each with its own title for the patient."""
    other_title = random.choice(PATIENT_TITLES)
    table = CohortTable(OutputFolder(out))
    for part, patient_title in ((rows[::2], title), (rows[1::2], other_title)):
        stored = []
        for row in part:
            columns = {patient_title if key == title else key: cell.strip() for key, cell in row.items()}
            slide_id = columns.pop("slide_id")
            stored.append(Row(slide_id, None, columns=columns))
        table.update(folder / f"{len(table.rows)}.csv", stored)
    table.save()


def clinical_rows(patients, random):
    counter = random.choice(["id", "ID", "No.", "index"])
    title = random.choice(PATIENT_TITLES)
    form = random.choice(ID_FORMS)
    known = [patient for patient in random.sample(patients, len(patients)) if patient.has_row]
    return [
        {counter: place, title: form.format(patient.number), **cells_of(patient, random)}
        for place, patient in enumerate(known, 1)
    ]


def spell(patients, out, folder, random, layout):
    """Write the cohort's tables, and return the options that read them."""
    title = random.choice(PATIENT_TITLES)
    rows = slide_rows(patients, title, random, layout)
    if layout == "two lists":
        store_two_lists(rows, title, out, folder, random)
        return {"csv": write_table(folder / "chosen.csv", [{"slide_id": row["slide_id"]} for row in rows], random)}
    options = {"csv": write_table(folder / "slides.csv", rows, random)}
    if layout == "clinical":
        options["clinical"] = write_table(folder / "clinical.csv", clinical_rows(patients, random), random)
    return options


def true_labels(patients, layout, options):
    renamed = dict(text.split("=") for text in options["relabel"])
    labels = {}
    for patient in patients:
        label = renamed.get(patient.grade, patient.grade)
        is_listed = patient.has_row or layout != "clinical"
        meets_condition = not options["where"] or (patient.age or 0) > 40
        if label and is_listed and meets_condition:
            labels[tuple(patient.slides)] = label
    return labels


def test_a_study_has_the_true_patients_and_labels_or_is_refused(tmp_path):
    template = tmp_path / "template"
    forge_features(template, "resnet18", {name: np.full((1, 2), float(number)) for number, name in enumerate(SLIDES)})
    ends = Counter()
    refusals = []

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(
        random=st.randoms(use_true_random=True),
        layout=st.sampled_from(["one list", "two lists", "clinical"]),
        where=st.sampled_from([(), ("AGE>40",)]),
        relabel=st.sampled_from([(), ("mid=high",), ("mid=",), ("low=high", "high=low")]),
        split=st.sampled_from([{"folds": 2}, {"folds": 3, "repeats": 2}, {"test_on": "centre=B"}]),
        per_slide=st.booleans(),
    )
    def check(*, random, layout, where, relabel, split, per_slide):
        folder = tmp_path / str(ends.total())
        out = folder / "out"
        out.mkdir(parents=True)
        (out / "resnet18").symlink_to(template / "resnet18")
        patients = true_cohort(random)
        options = {"label": "grade", "where": where, "relabel": relabel, "per_slide": per_slide, **split}

        try:
            (study,) = resolve_training(out, folder / "model", options | spell(patients, out, folder, random, layout))
        except WsiFeaturesError as error:
            ends["refused"] += 1
            refusals.append(str(error))
            return
        ends["resolved"] += 1

        slides = defaultdict(list)
        labels = defaultdict(set)
        folds = defaultdict(set)
        for case, name in enumerate(study.cases.patients):
            slides[name] += study.cases.slides[case]
            labels[name].add(study.target.classes[study.target.values[case]].lower())
            folds[name].add(tuple(study.folds.assigned[:, case]))

        wanted = true_labels(patients, layout, options)
        labels_by_slides = {tuple(sorted(slides[name])): labels[name] for name in slides}
        assert labels_by_slides == {key: {label} for key, label in wanted.items()}
        assert all(len(patient_folds) == 1 for patient_folds in folds.values())
        assert study.cases.listed == len(patients)
        assert len(wanted) + sum(study.cases.flow().values()) == len(patients)
        slide_count = sum(len(patient.slides) for patient in patients)
        assert len(study.cases.all_left_out) + len(study.cases.slide_ids) == slide_count
        if "test_on" in split:
            tested = {slide for case in study.folds.with_role("test") for slide in study.cases.slides[case]}
            in_b = {slide for patient in patients for slide in patient.slides if patient.centre == "B"}
            assert tested == in_b.intersection(study.cases.slide_ids)

    check()
    assert ends["resolved"] > 0.85 * ends.total(), refusals
