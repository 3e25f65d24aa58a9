"""Damaged, odd and oversized files: each is named, costs only itself, and ends soon."""

import csv
import io
import os
import random
import signal
import struct
import subprocess
import tarfile
import time
import zipfile
from contextlib import closing, suppress

import h5py
import imagecodecs
import numpy as np
import openpyxl
import pytest
import tifffile

from tests.inputs import embed, encoded, read_tar, samples, write_tar
from tests.support import (
    DATA,
    command,
    extract,
    extract_arguments,
    make_cohort,
    needs_data,
    peak_megabytes,
    run,
    running,
    tissue,
    wait_until,
    work_files,
    write_slide,
)
from wsi_features import BagDataset, WsiFeaturesError, load_features
from wsi_features.cli.main import main
from wsi_features.other_inputs.shards.tars import Tar
from wsi_features.slides.bags.dialects import read_bag
from wsi_features.slides.grid import Level
from wsi_features.slides.lists.columns import read_list
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.tissue.masks import read_mask

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 80))


def workbook(change=lambda xml: xml):
    """Make a list as an .xlsx file, with its sheet's XML passed through `change`."""
    book = openpyxl.Workbook()
    for row in (["slide_id", "mpp"], ["s0", 0.5]):
        book.active.append(row)
    packed = io.BytesIO()
    book.save(packed)

    changed = io.BytesIO()
    with zipfile.ZipFile(packed) as source, zipfile.ZipFile(changed, "w", zipfile.ZIP_DEFLATED) as copy:
        for name in source.namelist():
            content = source.read(name)
            copy.writestr(name, change(content) if "sheet1" in name else content)
    return changed.getvalue()


def mutated(data, dice):
    """Cut the data short, or change a few of its bytes."""
    data = bytearray(data)
    if dice.random() < 0.1:
        return bytes(data[: dice.randrange(len(data))])
    for _ in range(dice.choice([1, 1, 2, 6])):
        reach = dice.choice([min(400, len(data)), len(data)])  # headers are small
        place = dice.randrange(reach)
        flipped = data[place] ^ (1 << dice.randrange(8))
        data[place] = dice.choice([flipped, 0, 255])
    return bytes(data)


def read_slide(path):
    with open_slide(path) as slide:
        for level in range(len(slide.info.levels)):
            slide.read_patch(level, 30, 30, 64)


def read_shard(path):
    with closing(Tar(path, path.parent)) as tar:
        for sample in tar.samples():
            for member in sample:
                tar.read(member)


def as_mask(path):
    read_mask(path, SlideInfo([Level(96, 96, 1)], "")).coverage(np.array([0, 32]), 0, 32)


def extracted_bag(path):
    out = path.parents[1]
    slide = write_slide(out / "in/a.svs", tissue(300, 300))
    extract(slides=slide.parent, out=out)


def tiff(**options):
    return lambda path: tifffile.imwrite(path, tissue(96, 96), **options)


GEOJSON = (
    b'[{"type":"Feature","properties":{},"geometry":{"type":"Polygon","coordinates":[[[0,0],[9,0],[9,9],[0,0]]]}}]'
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "make", "read"),
    [
        ("list.xlsx", lambda path: path.write_bytes(workbook()), read_list),
        ("list.csv", lambda path: path.write_text('sep=;\nslide_id;mpp;y\n"a";0,5;x\nb;;\n'), read_list),
        ("bags/s0.h5", lambda path: make_cohort(path.parents[1], [200]), read_bag),
        ("patches/a.h5", extracted_bag, read_bag),
        ("a.svs", lambda path: write_slide(path, tissue(96, 96), downsamples=(1, 2), tile=48), read_slide),
        ("a.tif", tiff(tile=(48, 48), compression="jpeg"), read_slide),
        ("a.ome.tif", tiff(tile=(48, 48), compression="jpeg2000"), read_slide),
        ("striped.tif", tiff(rowsperstrip=20, compression="lzw"), read_slide),
        ("a.png", lambda path: path.write_bytes(encoded(tissue(96, 96))), read_slide),
        ("mask.tif", tiff(compression="zlib"), as_mask),
        ("mask.png", lambda path: path.write_bytes(encoded(tissue(96, 96))), as_mask),
        ("mask.geojson", lambda path: path.write_bytes(GEOJSON), as_mask),
        ("0.tar", lambda path: write_tar(path, samples(2)), read_shard),
    ],
)
def test_a_mutated_file_is_read_or_refused_in_our_words(tmp_path, name, make, read):
    path = tmp_path / name
    make(path)
    read(path)

    data = path.read_bytes()
    dice = random.Random(name)
    refused = 0
    for _ in range(ROUNDS):
        path.write_bytes(mutated(data, dice))
        try:
            read(path)
        except WsiFeaturesError:
            refused += 1
    assert refused


def test_a_mutated_feature_file_gives_the_same_bag_or_is_refused(cohort):
    extract(**cohort)
    path = cohort["out"] / "means/h5_files/s0.h5"
    wanted = vars(load_features(cohort["out"], "s0"))

    data = path.read_bytes()
    dice = random.Random(0)
    loaded = 0
    for _ in range(4 * ROUNDS):
        path.write_bytes(mutated(data, dice))
        with suppress(WsiFeaturesError):
            features = vars(load_features(cohort["out"], "s0"))
            np.testing.assert_equal(features | {"recipe": 0}, wanted | {"recipe": 0})
            loaded += 1
    assert 0 < loaded < 4 * ROUNDS


@pytest.mark.parametrize("name", ["out/means/h5_files/s0.h5", "bags/s0.h5"])
@pytest.mark.parametrize("offset", [0, 3])
def test_a_flipped_bit_in_an_attribute_is_found_and_stops_nothing(cohort, tmp_path, capsys, name, offset):
    extract(**cohort)
    data = bytearray((tmp_path / name).read_bytes())
    data[data.index(b"patch_size\0") + offset] ^= 0x40
    (tmp_path / name).write_bytes(data)

    out = str(cohort["out"])
    assert main(["export", out, "--format", "trident", "--to", str(tmp_path / "to")]) == 0
    assert main(["report", out]) == 0
    assert main(["verify", out]) == 1
    assert "2 slides, 1 fault" in capsys.readouterr().out


def test_a_wrong_size_in_the_table_of_texts_does_not_hang(cohort):
    extract(**cohort)
    path = cohort["out"] / "means/h5_files/s0.h5"
    data = bytearray(path.read_bytes())
    data[data.index(b"GCOL") + 25] ^= 0x08
    path.write_bytes(data)
    assert "2 slides, 1 fault" in run("verify", cohort["out"], timeout=60).stdout


def test_a_latin_1_file_name_goes_all_the_way(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    write_slide(tmp_path / name / f"{name}.svs", tissue(512, 512))
    out = tmp_path / name / "out"
    assert run("check", "--slides", tmp_path).returncode == 0
    assert extract(slides=tmp_path, out=out)[name].state == "done"
    assert len(BagDataset(out)[0]["features"]) == 4
    assert main(["verify", str(out), "--recompute", "1"]) == 0
    assert main(["report", str(out)]) == 0

    assert main(["export", str(out), "--format", "trident", "--to", str(out / "to")]) == 0
    assert "café,café" in (out / "to/dataset.csv").read_text()
    assert len(list(out.glob("to/*/*/café*"))) == 2


@pytest.mark.parametrize("cell", ["~x/b.png", "x" * 300])
def test_an_impossible_path_fails_only_its_row(cohort, cell):
    cohort["csv"].write_text(f"slide_id,mask\ns0,{cell}\ns1,\n")
    outcomes = extract(csv=cohort["csv"], out=cohort["out"])
    assert "does not exist" in outcomes["s0"].reason
    assert outcomes["s1"].state == "done"


def test_control_characters_stay_text_in_tables_and_on_the_terminal(cohort, tmp_path, capsys):
    cohort["csv"].write_bytes(b'slide_id,path,note\ns0,,"a\r=1+1"\ns1,\x1b]0;x\x1b[2J\xc2\x9b.svs,\n')
    result = run("extract", *extract_arguments(cohort))
    options = ["--format=clam", "--patient-column=slide_id", "--column=note"]
    main(["export", str(cohort["out"]), "--to", str(tmp_path / "to"), *options])
    main(["status", str(tmp_path / "\x1b[2J")])

    printed = result.stdout + result.stderr + "".join(capsys.readouterr())
    assert "\\x1b[2J" in printed
    assert "\x1b" not in printed
    assert "\x9b" not in printed
    with (tmp_path / "to/dataset.csv").open(newline="") as file:
        assert list(csv.reader(file))[1:] == [["s0", "s0", "a\r=1+1"]]


def test_nobody_reading_the_output_changes_no_result(cohort):
    line = command("extract", *extract_arguments(cohort))
    closed = subprocess.run(["bash", "-c", '"$@" >&-', "-", *line], stderr=subprocess.PIPE, text=True)
    assert closed.returncode == 0
    assert "Traceback" not in closed.stderr

    reader, writer = os.pipe()
    os.close(reader)
    for words, expected in ((["status"], 0), (["status", "--json"], 128 + signal.SIGPIPE)):
        result = subprocess.run(command(*words, cohort["out"]), stdout=writer, stderr=subprocess.PIPE)
        assert result.returncode == expected
        assert result.stderr == b""
    os.close(writer)


@pytest.mark.parametrize("kind", ["gnu", "posix"])
def test_a_sparse_member_is_read_and_copied_whole(tmp_path, kind):
    pixels = np.zeros((300, 300, 3), np.uint8)
    pixels[:30] = 255
    contents = {"a.bmp": encoded(pixels, "BMP"), "b.png": encoded(pixels), "b.raw": bytes(99_999) + b"end"}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
        subprocess.run(["fallocate", "--dig-holes", tmp_path / name], check=True)
    subprocess.run(["tar", "-S", f"--format={kind}", "-cf", "0.tar", *contents], cwd=tmp_path, check=True)
    with tarfile.open(tmp_path / "0.tar") as archive:
        assert [member.issparse() for member in archive] == [True, False, True]

    embed("shards", src=tmp_path / "0.tar", dest=tmp_path / "dest")
    copy = read_tar(tmp_path / "dest/0.tar")
    embedding_of_bmp = copy.pop("a.means.npy")
    embedding_of_png = copy.pop("b.means.npy")
    assert embedding_of_bmp == embedding_of_png
    assert copy == contents


def with_tags(name, tile=(64, 64), **tags):
    def make(folder):
        description = "Aperio x|MPP = 0.5" if name.endswith("svs") else ""
        path = folder / name
        tifffile.imwrite(path, tissue(64, 64), tile=tile, description=description, metadata=None)
        with tifffile.TiffFile(path, mode="r+") as file:
            for tag, value in tags.items():
                file.pages[0].tags[tag].overwrite(value, dtype="I")
        return ["check", "--slides", folder]

    return make


def with_huge_jpeg(folder):
    tile = bytearray(imagecodecs.jpeg8_encode(tissue(256, 256)))
    size_offset = tile.index(b"\xff\xc0") + 5  # of the height and the width, in the frame's header
    struct.pack_into(">HH", tile, size_offset, 60_000, 60_000)
    options = {"shape": (256, 256, 3), "dtype": "u1", "tile": (256, 256), "compression": "jpeg"}
    tifffile.imwrite(folder / "a.svs", iter([bytes(tile)]), description="Aperio x|MPP = 0.5", metadata=None, **options)
    return ["extract", *extract_arguments({"slides": folder, "out": folder / "out"})]


def with_rows(rows):
    def make(folder):
        (folder / "list.xlsx").write_bytes(workbook(lambda xml: xml.replace(b"</sheetData>", rows + b"</sheetData>")))
        return ["check", "--csv", folder / "list.xlsx"]

    return make


def with_negative_member(folder):
    header = tarfile.TarInfo("a.png")
    header.size = -512
    (folder / "0.tar").write_bytes(
        tarfile.TarInfo("first.txt").tobuf() + header.tobuf(tarfile.GNU_FORMAT) + bytes(10_240)
    )
    return ["shards", *extract_arguments({"src": folder, "dest": folder / "dest"})]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (with_tags("a.tif", None, ImageLength=2**31 + 512, RowsPerStrip=2**31 + 512), "limit is"),
        (with_tags("a.svs", ImageLength=2**31 + 512), "limit is"),
        (with_tags("a.svs", TileWidth=65_008, TileLength=65_008), "limit is"),
        (with_tags("a.tif", TileWidth=65_008, TileLength=65_008), "limit is"),
        (with_huge_jpeg, "got 60000x60000"),
        (with_rows(b'<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>'), "past the limit"),
        (with_rows(b"".join(b'<row r="%d"><c r="XFD%d"/></row>' % (n, n) for n in range(3, 50_000))), "past the limit"),
        (with_negative_member, "is damaged"),
    ],
)
def test_a_file_that_claims_too_much_is_refused_within_seconds(tmp_path, make, words):
    code, output, peak = peak_megabytes(*make(tmp_path), cap_gigabytes=3, timeout=40)
    assert code in (1, 2), output
    assert words in output, output
    assert peak < 900, output


def test_export_does_not_hold_the_bag_twice(tmp_path):
    cohort = make_cohort(tmp_path, [400])
    with h5py.File(cohort["bags"] / "s0.h5", "r+") as bag:
        del bag["coords"]
        bag["coords"] = np.zeros((300, 2), int)
        bag["coords"].attrs.update(patch_size=256, patch_level=0)
    extract("pixels", **cohort)  # 236 MB

    _, _, idle = peak_megabytes("status", cohort["out"])
    for name in ("stamp", "trident"):
        code, _, peak = peak_megabytes("export", cohort["out"], "--format", name, "--to", tmp_path / name)
        assert code == 0
        assert peak < idle + 120


def record_calls(monkeypatch, module, name):
    """Return a list that gains an entry at each call of that function."""
    calls = []
    function = getattr(module, name)

    def recorded(*arguments):
        calls.append(arguments)
        return function(*arguments)

    monkeypatch.setattr(module, name, recorded)
    return calls


def test_paths_without_extensions_list_their_folder_once(tmp_path, monkeypatch):
    from wsi_features.base.options.extracting import Inputs
    from wsi_features.slides.lists import finding
    from wsi_features.slides.lists.entries import find_entries

    (tmp_path / "site").mkdir()
    for number in range(300):
        (tmp_path / "site" / f"{number}.svs").touch()
    (tmp_path / "list.csv").write_text("path\n" + "".join(f"site/{number}\n" for number in range(300)))

    calls = record_calls(monkeypatch, finding, "suffix_of")
    entries = find_entries(Inputs(csv=tmp_path / "list.csv"))
    assert all(entry.slide for entry in entries)
    assert len(calls) < 10 * 300


@needs_data
def test_many_dicom_series_in_one_folder_have_each_header_read_once(tmp_path, monkeypatch, capsys):
    import pydicom

    from wsi_features.slides.readers.storage import dicom

    dataset = pydicom.dcmread(DATA / "slides/dicom/highdicom/sm_image.dcm")
    for number in range(20):
        dataset.SeriesInstanceUID = f"1.2.{number}"
        dataset.save_as(tmp_path / f"{number}.dcm")
    time.sleep(0.1)

    calls = record_calls(monkeypatch, dicom, "_series_uid")
    assert main(["check", "--slides", str(tmp_path)]) == 0
    assert "20 of 20" in capsys.readouterr().out
    assert len(calls) == 20


def test_tile_obeys_a_signal_in_the_middle_of_a_slide_without_a_pyramid(tmp_path):
    tile = imagecodecs.jpeg8_encode(tissue(512, 512), level=10)
    options = {"shape": (512 * 120, 512 * 120, 3), "dtype": "u1", "tile": (512, 512), "compression": "jpeg"}
    tifffile.imwrite(
        tmp_path / "a.svs", iter([tile] * 120**2), description="Aperio x|MPP = 0.5", metadata=None, **options
    )

    with running("tile", "--slides", tmp_path, "--out", tmp_path / "out") as process:
        wait_until(lambda: any(tmp_path.glob("out/.work/claims/*")))
        time.sleep(0.3)
        process.terminate()
        assert process.wait(3) == 128 + signal.SIGTERM
    assert not list(tmp_path.glob("out/patches/*"))
    assert work_files(tmp_path / "out") == []


def test_the_api_takes_a_magnification_and_names_a_value_of_the_wrong_type(tmp_path):
    write_slide(tmp_path / "a.svs", tissue(512, 512))
    extract(slides=tmp_path, out=tmp_path / "out", mag=5, patch_size=np.int64(64))
    assert load_features(tmp_path / "out", "a").mpp == 2

    for options in ({"mpp": "0.5"}, {"patch_size": 1.5}, {"mag": 20, "mpp": 1}, {"shard": (0, 2)}):
        with pytest.raises(WsiFeaturesError):
            extract(slides=tmp_path, out=tmp_path / "out", **options)
