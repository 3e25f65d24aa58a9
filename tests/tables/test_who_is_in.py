"""Who is who, the join and the conditions: the true answer, or a refusal with the line to type."""

import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import forge_features
from wsi_features import BagDataset, WsiFeaturesError
from wsi_features.base.memory_table import MemoryTable
from wsi_features.base.options.declaring import build
from wsi_features.base.options.reading import Reading
from wsi_features.features.cohort import Cohort
from wsi_features.slides.lists.columns import read_list
from wsi_features.tables.labels import read_column
from wsi_features.tables.slides import SlideTable


def table_of(clinical=None, ids=None, patient_column=None, patient_pattern=None, **columns):
    """Make a table of these columns, joined to the CSV text `clinical`. Without `ids`, the slides are s0, s1, ..."""
    if ids is None:
        first_column, *_ = columns.values()
        ids = [f"s{number}" for number in range(len(first_column))]
    rows = {}
    for number, slide_id in enumerate(ids):
        rows[slide_id] = {title: str(cells[number]) for title, cells in columns.items()}
    table = SlideTable(rows, patient_column, patient_pattern)
    if clinical:
        table.add_clinical(MemoryTable(clinical), print)
    return table


def patients(table):
    table.require_patients(table.columns)
    return [table.patient_of[slide_id] for slide_id in table.columns]


def cells(table, name):
    return list(table.cells(table.title(name), table.columns).values())


def refused(words):
    return pytest.raises(WsiFeaturesError, match=re.escape(words))


def test_patients_are_not_guessed_and_the_line_that_is_shown_works():
    ids = ["patient_007_node_1", "patient_007_node_2", "patient_008_node_1"]
    for line in ("--patient-column MRN", r"--patient-pattern '^(\D*\d+)'", "--patient-column slide_id"):
        with refused(line):
            patients(table_of(ids=ids, MRN=[5, 5, 6]))

    assert patients(table_of(ids=ids, MRN=[5, 5, 6], patient_column="mrn")) == ["5", "5", "6"]
    assert patients(table_of(ids=ids, patient_pattern=r"^(\D*\d+)")) == ["patient_007", "patient_007", "patient_008"]
    assert patients(table_of(ids=ids, case_id="aab", patient_column="slide_id")) == ids
    with refused("matches no slide"):
        patients(table_of(ids=ids, patient_pattern="^case"))


def test_spellings_and_titles_of_one_id_are_one_patient():
    table = table_of(case_id=["17", "17.0", "", "18", ""], patient=["", "", "017", "", "#NULL!"])
    assert patients(table)[:4] == ["17", "17", "17", "18"]
    assert table.without_patient(table.columns) == ["s4"]
    assert patients(table_of(case_id=[1, 2, 3], patient_id=[2, 2, 1])) == ["2", "2", "1"]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"case": [0, 0, 1, 1], "patient_id": "abcd"}, "--patient-column patient_id"),
        ({"subject_id": "xyyz", "patient_id": "aabb"}, "disagree on who is who"),
        ({"case_id": ["1.23457E+11", "1.23457E+11"]}, "has been rounded"),
    ],
)
def test_doubtful_patients_are_refused(columns, words):
    with refused(words):
        patients(table_of(**columns))


def test_a_row_counter_is_not_the_key():
    assert cells(table_of("id,patient_id,y\n1,2,b\n2,1,a\n", case_id=[1, 2]), "y") == ["a", "b"]
    with refused("has none of the patients"):
        table_of("id,patient_id,y\n1,P2,b\n2,P1,a\n", case_id=[1, 2])

    with refused("--patient-column id"):
        table_of("id,y\n1,a\n2,b\n", case_id=[1, 2])
    assert cells(table_of("id,y\n1,a\n2,b\n", case_id=[1, 2], patient_column="id"), "y") == ["a", "b"]

    for first, second in (("subject_id", "patient_id"), ("record_id", "MRN")):
        text = f"{first},{second},y\n1,2,b\n2,1,a\n"
        with refused(f"--patient-column {second}"):
            table_of(text, case_id=[1, 2])
        assert cells(table_of(text, case_id=[1, 2], patient_column=second), "y") == ["a", "b"]


def test_a_clinical_table_replaces_no_label():
    table = table_of("patient,label,age\np,malignant,50\n", case_id="pp", label=["benign", "malignant"])
    with refused("list.label or clinical.label"):
        table.title("label")
    assert cells(table, "list.label") == ["benign", "malignant"]
    assert cells(table, "clinical.label") == ["malignant", "malignant"]
    assert cells(table, "age") == ["50", "50"]


def test_a_row_for_each_visit_gives_the_values_or_the_lines_that_disagree():
    table = table_of("record_id,grade,months\n1,2,\n1,,12\n1,,24\n", case_id=[1])
    assert cells(table, "grade") == ["2"]
    with refused("'12' and '24', in lines 3 and 4"):
        table.title("months")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.data())
def test_a_cohort_as_people_spell_it_gives_its_true_patients_and_labels(data):
    def spelled(number):
        return data.draw(st.sampled_from(["{}", "{}.0", "{:03}", '="{:03}"'])).format(number)

    titles = st.sampled_from(["case_id", "Patient ID", "PATIENT", "subject-id"])
    people = data.draw(st.lists(st.integers(1, 5), min_size=2, max_size=8))
    titles_of_two_lists = [data.draw(titles), data.draw(titles)]
    rows = {}
    for number, person in enumerate(people):
        title = data.draw(st.sampled_from(titles_of_two_lists))
        rows[f"s{number}"] = {title: spelled(person)}
    order = data.draw(st.permutations([1, 2, 3, 4, 5, 5]))
    clinical_title = data.draw(titles)
    clinical = {
        "id": range(1, 7),
        clinical_title: [spelled(person) for person in order],
        "y": [f"of {person}" for person in order],
    }

    table = SlideTable(rows)
    table.add_clinical(MemoryTable.of(pd.DataFrame(clinical)), print)

    grouping, _ = pd.factorize(np.array(patients(table)))
    true_grouping, _ = pd.factorize(np.array(people))
    assert grouping.tolist() == true_grouping.tolist()
    assert cells(table, "y") == [f"of {person}" for person in people]


CONDITIONS = {
    "Age (y)": ["39,5", "40", ">89", "NA", "61", "70"],
    "ER+": ["yes", "No", "no", ".", "yes", "yes"],
    "size>2": ["1", "1.0", "0", "0", "0", "0"],
    "kind": ["Adeno, NOS", "C", "D", "C", "", "unknown"],
    "day": ["31.01.2020", "01.02.2020", "02.01.2020", "", "01.01.2021", "01.01.2019"],
}


@pytest.mark.parametrize(
    ("condition", "answers"),
    [
        ("age (y) > 40", "nny?yy"),
        ("Age (y)<=39,5", "ynn?nn"),
        ("Age (y)>89", "nny?nn"),
        ("Age (y)>=95", "nn??nn"),
        ("ER+!=no", "ynn?yy"),
        ("size>2=1", "yynnnn"),
        ("kind=C,d", "nyyy??"),
        ("kind=Adeno, NOS", "ynnn??"),
        ('kind="Adeno, NOS",D', "ynyn??"),
        ("kind=", "nnnnyy"),
        ("day>=2020-01-31", "yyn?yn"),
    ],
)
def test_a_condition_holds_fails_or_is_unknown(condition, answers):
    table = table_of(**CONDITIONS)
    letters = {True: "y", False: "n", None: "?"}
    by_slide = table.holds(condition, table.columns)
    assert "".join(letters[answer] for answer in by_slide.values()) == answers


@pytest.mark.parametrize(
    ("condition", "words"),
    [
        ("kind=E", "The values are: 'Adeno, NOS', 'C', 'D'"),
        ("kind", "not a condition"),
        ("kind>1", "needs numbers"),
        ("Age (y)>1,000", "not plainly one number"),
        ("Age (y)>20+20", "not plainly one number"),
        ("weight>1", "no column 'weight'"),
    ],
)
def test_a_wrong_condition_is_refused(condition, words):
    with refused(words):
        table_of(**CONDITIONS).holds(condition, ["s0", "s1"])


def test_dates_that_can_be_read_in_two_ways_are_refused():
    with refused("with the day or with the month"):
        table_of(day=["01/02/2020"]).holds("day>2020-01-15", ["s0"])


def test_kinds_come_from_barcodes_columns_and_files():
    ids = ["TCGA-AB-0001-01Z-00-DX1.x", "TCGA-AB-0001-11A-01-TS1.x", "TCGA-CD-0002-01Z-00-DX1.x"]
    rows = {name: {"Stain": stain} for name, stain in zip(ids, ["HE", "he", "CD3"], strict=True)}
    sizes = {"field_of_view": dict(zip(ids, ["126", "128", "64"], strict=True))}
    table = SlideTable(rows, read_files=lambda: sizes)

    kinds = table.kinds(ids)
    assert {title: list(groups) for title, groups in kinds.items()} == {
        "Stain": ["HE", "CD3"],
        "sample_type": ["primary", "normal"],
        "preparation": ["FFPE", "frozen"],
        "field_of_view": ["64", "126,128"],
    }
    assert cells(table, "barcode_site") == ["AB", "AB", "CD"]

    # Each kind's name works as a condition that chooses its slides.
    for title, groups in kinds.items():
        for value, slides in groups.items():
            answers = table.holds(f"{title}={value}", ids)
            assert [slide_id for slide_id, holds in answers.items() if holds] == slides

    shadowed = table_of(ids=ids, sample_type=["Primary"] * 3)
    assert shadowed.kinds(ids)["slide.sample_type"]["normal"] == ids[1:2]


def test_each_criterion_is_a_step_and_tables_may_be_frames(tmp_path):
    forge_features(tmp_path, "resnet18", {name: np.ones((2, 4)) for name in "abcde"}, {})
    options = {
        "csv": pd.DataFrame({"slide_id": list("abcde"), "case_id": [1, 2, 3, 4, None]}),
        "clinical": pd.DataFrame({"age": [50, 30, None]}, pd.Index([1, 2, 3], name="patient_id")),
    }

    cohort = Cohort(tmp_path, build(Reading, options | {"where": "age>40"}))
    assert cohort.slide_ids == ["a"]
    assert cohort.feature_set().slide_ids == ["a"]
    left_out = {step: [slide.slide_id for slide in slides] for step, slides in cohort.left_out.items()}
    assert left_out == {
        "with an unknown age": ["c"],
        "not in the clinical table": ["d", "e"],
        "not meeting age>40": ["b"],
    }

    bags = BagDataset(tmp_path, by="case_id", **options)
    assert bags.slide_ids == list("abcd")
    assert list(bags.left_out) == ["e"]

    with refused("Say who is who"):
        BagDataset(tmp_path, by="case_id")


def test_merged_cells_count_for_each_of_their_rows(tmp_path):
    workbook = openpyxl.Workbook()
    rows = [
        ["case_id", "slide_id", "Markers"],
        [None, None, "ER", "PR"],
        ["p", "a", 1, 0],
        [None, "b", None, 1],
        [None, "c"],
    ]
    for row in rows:
        workbook.active.append(row)
    for cells_merged in ("A1:A2", "B1:B2", "C1:D1", "A3:A4", "C3:C4"):
        workbook.active.merge_cells(cells_merged)
    workbook.save(tmp_path / "list.xlsx")

    assert [row.columns for row in read_list(tmp_path / "list.xlsx")] == [
        {"case_id": "p", "ER": "1", "PR": "0"},
        {"case_id": "p", "ER": "1", "PR": "1"},
        {"case_id": "", "ER": "", "PR": ""},
    ]


def test_the_blanks_of_statistics_programs_are_no_class():
    labels = read_column("y", dict(enumerate(["MSI", "MSS", "#NULL!", ".", ".a", "<NA>", "UNK", "NULL"])))
    assert labels.classes == ["MSI", "MSS"]
    assert len(labels.values) == 2


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp949", ["악성", "양성"]),
        ("cp949", ["정상", "종양"]),
        ("gb18030", ["阳性", "阴性"]),
        ("cp932", ["陰性", "陽性"]),
        ("cp1250", ["złośliwy", "łagodny"]),
    ],
)
def test_two_classes_that_fill_every_row_are_read_in_their_code_page(tmp_path, encoding, words):
    text = "slide_id,case_id,y\n" + "".join(f"s{n},p{n},{words[n % 2]}\n" for n in range(40))
    path = tmp_path / "list.csv"
    path.write_bytes(text.encode(encoding))

    column = {row.name: row.columns["y"] for row in read_list(path)}

    assert read_column("y", column).classes == words


def test_a_condition_on_a_blank_column_says_that_it_is_blank():
    table = table_of(kind=["", ""])
    with refused("That column is blank"):
        table.holds("kind=E", ["s0", "s1"])
