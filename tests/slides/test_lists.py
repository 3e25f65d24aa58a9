"""Slide lists as people save them: the clean list's rows, or a message that names the cause."""

import csv
import io
import tempfile
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import DATA, needs_data
from wsi_features.base.errors import RunError
from wsi_features.slides.lists.columns import parse_mpp, read_list

CLEAN = "slide_id,mpp,label\n007,0.25,é\n7,,b\n1e5,0.5,c\nNA,0.5,d\n"
EXPECTED = [("007", 0.25, "é"), ("7", None, "b"), ("1e5", 0.5, "c"), ("NA", 0.5, "d")]


def read(tmp_path, content, **options):
    path = tmp_path / "list.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_list(path, **options)


def summary(rows):
    return [(row.name, parse_mpp(row.mpp) if row.mpp else None, row.columns["label"]) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\r\n\r\n"),
        CLEAN.replace(",", " ,\xa0"),
        CLEAN.replace("0.25", '"0,25"'),
        CLEAN.replace("slide_id,mpp", "Slide ID,MPP (µm/px)"),
        CLEAN.replace("007", '"=""007"""'),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Slides, second batch\n\n" + CLEAN,
        "Slides;;\nby site; 2024\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("1e5", "slide_id,mpp,label\n1e5"),
        *(CLEAN.replace("slide_id", name) for name in ("wsi", "FILENAME", "image_id", "sample_id", "wsi_path")),
    ],
)
def test_every_way_of_saving_gives_the_clean_lists_rows(tmp_path, content):
    assert summary(read(tmp_path, content)) == EXPECTED


def test_a_workbook_is_read_as_excel_shows_it(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["notes only"])
    sheet = book.create_sheet("slides")
    for row in (["Cohort"], [], ["slide_id", "mpp", "label"], [7, 0.25, "é"], [7.0, None, "b"], *EXPECTED[2:]):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "list.xlsx")

    assert summary(read_list(tmp_path / "list.xlsx")) == EXPECTED


# The accent stands in a word: a lone byte among digits is as good a letter in Windows-1251, and cannot be told.
PIECES = st.sampled_from([*"ab7 .,;\t\"'-", "café"])
NAMES = st.lists(PIECES, min_size=1, max_size=8).map(lambda pieces: f"s{''.join(pieces)}1")


@given(
    st.lists(st.tuples(NAMES, NAMES), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_whatever_the_csv_module_writes_comes_back(rows, delimiter, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("label", "slide_id"), *rows])
    with tempfile.TemporaryDirectory() as folder:
        listed = read(Path(folder), text.getvalue().encode(encoding))
    assert [(row.columns["label"], row.name) for row in listed] == rows


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("a.svs\nb.svs\n", {}, ["a.svs", "b.svs"]),
        ("case_1;0,5\ncase_2;0,5\n", {}, ["case_1", "case_2"]),
        ("tumour,left\nnormal,right\n", {"exists": lambda name: name in ("left", "right")}, ["left", "right"]),
        ("barcode,label\nx,1\n", {"id_column": "Barcode"}, ["x"]),
        ("p,x\nq,y\n", {"id_column": "2"}, ["x", "y"]),
        ("slide_id\na;1.svs\nb|2.svs\n", {}, ["a;1.svs", "b|2.svs"]),
    ],
)
def test_lists_without_a_usual_header(tmp_path, content, options, expected):
    assert [row.name for row in read(tmp_path, content, **options)] == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "empty"),
        ("slide_id\n", "no slides"),
        ("barcode,label\nx1.svs,1\n", "--id-column 'barcode'"),
        ("slide_id,mpp\na,0,25\n", "line 2 has 3 values"),
        ("slide_id,label\na,1\n,2\n", "line 3 has nothing"),
        ('slide_id,label\na,"open\nb,2\n', "line 2: a quote is never closed"),
        ("slide_id,Slide ID\na,b\n", "mean the same"),
        (b"\xd0\xcf\x11\xe0\x00\x01\x02", "not a text file"),
        (b"PK\x03\x04 cut short", "damaged"),
        pytest.param("slide_id\n" + "a\n" * 1_000_005, "limit of 1,000,000 rows", id="too long"),
    ],
)
def test_an_unclear_list_names_the_cause(tmp_path, content, words):
    with pytest.raises(RunError, match=words):
        read(tmp_path, content)


@needs_data
@pytest.mark.parametrize(
    ("name", "first", "header_rows"),
    [
        ("camelyon16_reference.csv", "test_001", 0),
        ("clam_dataset_camelyon_quoted.csv", "test_001", 1),
        ("clam_dataset_tcga_index_col.csv", "TCGA-2K-A9WE-01Z", 1),
        ("clam_process_list_2020_bmp.csv", "img1.bmp", 1),
        ("clam_process_list_tcga_crlf.csv", "TCGA-13-A5FT", 1),
        ("gdc_manifest_luad.txt", "TCGA-49-4506", 1),
        ("slide2vec_slides.csv", "/data/HISTAI-skin-b2", 1),
        ("stamp_slide_table.csv", "TCGA-CK-5916-01Z", 1),
        ("tcga_Slide_id_capitalised.csv", "TCGA-BP-4999", 1),
    ],
)
def test_published_lists(name, first, header_rows):
    rows = read_list(DATA / "lists" / name)
    assert rows[0].name.startswith(first)
    assert len(rows) == len((DATA / "lists" / name).read_text().splitlines()) - header_rows


@pytest.mark.parametrize(
    "content",
    [
        "id,modality\na,WSI\nb,WSI\n",
        "id,modality\na,slide\nb,image\n",
        "name;kind\na;CT\nb;File\n",
        "Slides\nid,modality\na,WSI\nb,TMA\n",
        "Name:,cohort 2\nwsi,label\na,1\nb,2\n",
        "Slides\nwsi\na\nb\n",
        "slide_id,n\na,1\nb,2\nTotal,3\n",
        "slide_id\na\nb\nGrand total: 2\n",
        "site,slide_id,n\nx,a,1\ny,b,2\nTOTAL,,3\n",
        "site,slide_id\nx,a\ny,b\nTotal,2\n",
        "resection,slide_id\nPartial,a\nTotal,b\n",
        "```\nslide_id\na\nb\n```\n",
    ],
)
def test_values_are_no_header_and_a_sum_is_no_slide(tmp_path, content):
    assert [row.name for row in read(tmp_path, content)] == ["a", "b"]


def test_what_only_looks_like_a_header_or_a_sum(tmp_path):
    assert [row.name for row in read(tmp_path, "a.svs,WSI\nb.svs,TMA\n")] == ["a.svs", "b.svs"]
    assert len(read(tmp_path, "slide_id\na\nTotal\n", exists=lambda _: True)) == 2
    with pytest.raises(RunError, match="no slide_id"):
        read(tmp_path, "barcode,kind\na,WSI\nb,WSI\n")
    with pytest.raises(RunError, match="two values"):
        read(tmp_path, "slide_id,y,y\na,1,2\n")


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1250", ["złośliwy", "łagodny"]),
        ("gbk", ["肿瘤", "正常"]),
        ("cp1251", ["опухоль", "норма"]),
        ("cp1252", ["très", "São Paulo"]),
    ],
)
def test_code_pages_are_read_and_a_guess_is_named(tmp_path, encoding, labels):
    rows = [f"s,{label}\n".encode(encoding) for label in labels]
    content = b"".join([b"slide_id,label\n", *rows, b"\x1a"])  # with DOS's end of file
    warnings = []

    listed = read(tmp_path, content, warn=warnings.append)

    assert [row.columns["label"] for row in listed] == labels
    assert "save it as CSV UTF-8" in warnings[0]
