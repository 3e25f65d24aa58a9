"""A doubt is resolved, or its slide is left out and listed, or the command is refused."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import ImageCms

from tests.drawings import qupath
from tests.support import extract, forge_features, tissue, write_slide
from wsi_features import BagDataset, WsiFeaturesError, aggregate, load_features, load_vectors, similar_patches
from wsi_features.base.options.reading import Reading
from wsi_features.cli.main import main
from wsi_features.cli.text import console, print_left_out
from wsi_features.engine.events import LeftOut
from wsi_features.features.cohort import Cohort
from wsi_features.features.feature_sets import describe_left_out
from wsi_features.features.maps.patch_map import stored_map
from wsi_features.jobs.from_recipes import WantedFeatures, jobs_for
from wsi_features.slides.grid import Level
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.readers.profiles import profile_name
from wsi_features.slides.tissue.drawings import read_drawing
from wsi_features.slides.tissue.pictures import extent_of
from wsi_features.store.feature_files import read_header
from wsi_features.store.recipe import Recipe


def command(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def extracted(tmp_path_factory):
    """Four slides of eight patches. Ink is drawn over half of the first three."""
    folder = tmp_path_factory.mktemp("doubts")
    (folder / "drawn").mkdir()
    for number in range(4):
        write_slide(folder / f"s{number}.svs", tissue(512, 256, number))
    for number in range(3):
        (folder / f"drawn/s{number}.geojson").write_text(qupath({"Ink": (0, 0, 256, 256)}))
    (folder / "list.csv").write_text("slide_id,case_id,stain\ns0,p0,HE\ns1,p1,HE\ns2,p2,IHC\ns3,p3,HE\n")
    extract(csv=folder / "list.csv", annotations=folder / "drawn", patch_size=128, out=folder / "out")
    return folder


@pytest.fixture
def out(extracted, tmp_path):
    return shutil.copytree(extracted / "out", tmp_path / "out")


@pytest.fixture
def forged(tmp_path):
    """The folder and each slide's mean, for two patients with two stains each and one with H&E alone."""
    stains = {"a1": "HE", "a2": "IHC", "b1": "HE", "b2": "IHC", "c1": "HE"}
    cluster_of_row = np.arange(30) % 5 // 2  # three clusters
    rows = np.random.default_rng(0).standard_normal((5, 30, 8)) + 20 * np.eye(8)[cluster_of_row]
    columns = {"case_id": [name[0] for name in stains], "stain": list(stains.values())}
    forge_features(tmp_path / "out", "resnet18", dict(zip(stains, rows, strict=True)), columns)
    return tmp_path / "out", dict(zip(stains, rows.mean(axis=1), strict=True))


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"\0" * 99), lambda path: path.unlink()])
def test_a_slide_whose_bag_is_lost_is_left_out_of_outside_and_of_areas(out, harm):
    harm(out / "patches/s1.h5")
    bags = BagDataset(out, outside="ink")
    assert bags.slide_ids == ["s0", "s2", "s3"]
    assert [len(bag["features"]) for bag in bags] == [4, 4, 8]

    assert command("map", out, "--name", "k", "--clusters", 2) == 1
    assert "s1" not in set(pd.read_csv(out / "means/maps/k/areas.csv").slide_id)
    assert "Its bag" in pd.read_csv(out / "means/maps/k/left_out.csv", index_col=0).reason["s1"]


def test_an_edited_drawing_does_not_pass_for_the_old_one_when_the_slide_is_gone(tmp_path):
    slide = write_slide(tmp_path / "slides/a.svs", tissue(256, 256))
    (tmp_path / "a.geojson").write_text(qupath({"Ink": (0, 0, 128, 256)}))
    extract(slides=slide.parent, annotations=tmp_path, patch_size=128, out=tmp_path / "out")

    slide.unlink()
    (tmp_path / "a.geojson").write_text(qupath({"Ink": (128, 0, 256, 256)}))
    with pytest.raises(WsiFeaturesError, match="have changed since it was tiled"):
        load_features(tmp_path / "out", "a", outside="Ink")


def test_drawings_that_would_leave_nothing_out_are_not_passed_over(tmp_path):
    for name in ("s1", "s2"):
        write_slide(tmp_path / f"slides/{name}.svs", tissue(256, 256))
    options = {"slides": tmp_path / "slides", "annotations": tmp_path, "outside": "Ink", "out": tmp_path / "out"}
    (tmp_path / "s2.geojson").write_text(qupath({"Ink": (0, 0, 9, 9)}))
    (tmp_path / "S_01 ROI.geojson").write_text(qupath({"Ink": (0, 0, 128, 256)}))
    with pytest.raises(WsiFeaturesError, match=r"rename it to s1\.geojson"):
        extract(**options)

    (tmp_path / "S_01 ROI.geojson").unlink()
    line = shapely.box(0, 0, 128, 256).exterior.coords[:-1]
    feature = {
        "type": "Feature",
        "geometry": {"type": "LineString", "coordinates": line},
        "properties": {"name": "Ink"},
    }
    (tmp_path / "s1.geojson").write_text(json.dumps(feature))
    assert "only as lines or points" in extract(**options)["s1"].reason


def test_learning_guesses_neither_patients_nor_kinds(out, capsys):
    learn = ("map", out, "--name", "k", "--learn")
    assert command(*learn) == 2
    assert "--where stain=HE or --where stain=IHC" in capsys.readouterr().err

    assert command(*learn, "--where", "stain=HE") == 0
    assert set(pd.read_csv(out / "means/maps/k/areas.csv").slide_id) == {"s0", "s1", "s3"}
    assert command(*learn, "--pool", "stain") == 0

    (out.parent / "blank.csv").write_text("slide_id,case_id\ns0,\ns1,p1\ns2,p2\n")
    assert command(*learn, "--pool", "stain", "--csv", out.parent / "blank.csv") == 2
    assert "is unknown: s0" in capsys.readouterr().err


def test_names_that_differ_only_in_case_are_refused_or_kept_apart(forged, capsys):
    out, _ = forged
    assert command("map", out, "--name", "kind", "--clusters", 3, "--rename", "1=T") == 0
    assert command("map", out, "--name", "Kind", "--clusters", 2) == 2
    assert command("map", out, "--name", "kind", "--rename", "2=t") == 2
    assert "differ only in letter case" in capsys.readouterr().err

    folder = out / "resnet18/maps/kind"
    stored = stored_map(folder)
    replace(stored, about={**stored.about, "classes": ["Ab", "aB", "3"]}).save(folder)  # as a release allowed
    for name in ("Ab", "aB"):
        aggregate(out, "mean", inside=f"KIND:{name}")
    for name in ("Ab", "aB"):
        whole = load_features(out, "a1")
        wanted = whole.features[whole.maps["kind"][name] > 0.5].mean(axis=0)
        np.testing.assert_allclose(load_vectors(out, "mean", inside=f"kind:{name}").loc["a1"], wanted, atol=1e-5)
    with pytest.raises(WsiFeaturesError, match="could mean 'Ab' or 'aB'"):
        load_features(out, "a1", inside="kind:ab")


def test_vectors_of_a_part_never_pass_for_the_whole(forged):
    out, means = forged
    with pytest.raises(WsiFeaturesError, match="--pool stain"):
        aggregate(out, "mean", by="case_id")

    aggregate(out, "mean", by="case_id", pool="stain")
    aggregate(out, "mean", by="case_id", where="stain=HE")
    whole = load_vectors(out, "mean", by="case_id")
    np.testing.assert_allclose(whole.loc["a"], (means["a1"] + means["a2"]) / 2, atol=1e-5)
    np.testing.assert_allclose(load_vectors(out, by="case_id", where="stain=HE").loc["a"], means["a1"], atol=1e-5)

    aggregate(out, "max", where="stain=IHC")
    assert set(load_vectors(out, "max").attrs["left_out"]) == {"a1", "b1", "c1"}

    aggregate(out, "max", where="stain=HE")
    assert sorted(load_vectors(out, "max").index) == list(means)
    assert list(load_vectors(out, "max", where="stain=IHC").index) == ["a2", "b2"]


def test_an_excluded_slide_reaches_no_reader(forged):
    out, means = forged
    aggregate(out, "mean", by="case_id", pool="stain")
    aggregate(out, "max")
    assert command("export", out, "--format", "clam", "--to", out.parent / "e") == 0

    assert command("exclude", out, "a2", "--reason", "out of focus") == 0
    assert list(load_vectors(out, "mean", by="case_id").index) == ["b", "c"]
    assert "a2" not in load_vectors(out, "max").index
    assert "a2" not in set(similar_patches(out, "a1", (0, 0), k=200).slide_id)
    with pytest.raises(WsiFeaturesError, match="out of focus"):
        load_features(out, "a2")

    assert command("export", out, "--format", "clam", "--to", out.parent / "e") == 0
    assert not (out.parent / "e/h5_files/a2.h5").exists()
    assert "out of focus" in (out.parent / "e/left_out.csv").read_text()

    aggregate(out, "mean", by="case_id", pool="stain")
    np.testing.assert_allclose(load_vectors(out, "mean", by="case_id").loc["a"], means["a1"], atol=1e-5)


def test_an_export_makes_up_no_patient_for_a_blank_cell(forged, tmp_path):
    out, _ = forged
    (tmp_path / "list.csv").write_text("slide_id,case_id\na1,a\na2,\nb1,b\n")
    assert command("export", out, "--format", "clam", "--csv", tmp_path / "list.csv", "--to", tmp_path / "e") == 0
    assert list(pd.read_csv(tmp_path / "e/dataset.csv").slide_id) == ["a1", "b1"]
    assert list(pd.read_csv(tmp_path / "e/left_out.csv").slide_id) == ["a2"]


def test_a_long_list_is_summed_up_by_reason(capsys, tmp_path):
    left_out = [LeftOut(f"slide{n}", f"Cannot read /data/slide{n}.h5: it ends at byte {n}.") for n in range(400)]
    conditions = ("age>40", "grade!=1")
    left_out += [LeftOut(f"x{n}", f"It does not meet {conditions[n % 2]}.") for n in range(300)]

    text = describe_left_out(left_out, listed_in="left_out.csv")
    assert len(text.splitlines()) == 5  # a heading, three reasons, and where the whole list is
    assert len(text) < 500
    assert "and 395 more" in text
    assert "age>40" in text
    assert "grade!=1" in text
    assert "left_out.csv" in text

    print_left_out(console(), left_out, tmp_path / "left_out.csv")
    assert len(capsys.readouterr().out) < 1000


@pytest.mark.parametrize("suffix", [".svs", ".ome.tif"])
def test_a_colour_profile_is_named_from_its_first_bytes(tmp_path, suffix):
    names = []
    for space in ("sRGB", "LAB"):
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile(space))
        path = write_slide(tmp_path / f"{space}{suffix}", tissue(128, 128), iccprofile=profile.tobytes())
        with open_slide(path) as slide:
            names.append(profile_name(slide.profile_start()))
        assert names[-1].startswith(ImageCms.getProfileDescription(profile).strip())
    assert names[0] != names[1]


def test_features_tell_their_profile_and_field_of_view(extracted, tmp_path):
    file = Cohort(extracted / "out").feature_set().file("s0")
    assert file.attributes["colour_profile"] == "none"
    assert file.field_of_view == 64

    with h5py.File(tmp_path / "s0.h5", "w") as h5:  # as CLAM writes it, without a scale
        h5["features"] = np.ones((2, 4), np.float32)
        h5["coords"] = [[0, 0], [256, 0]]
        h5["coords"].attrs["patch_size"] = 256
    assert Cohort(tmp_path).feature_set().file("s0").field_of_view is None
    assert Cohort(tmp_path, Reading(slides=extracted)).feature_set().file("s0").field_of_view == 128


def test_regions_that_fit_a_scan_in_two_ways_are_not_placed_by_a_guess(tmp_path):
    info = SlideInfo([Level(4096, 4096, 1)], "", bounds=(512, 512, 3000, 3000))
    shape = shapely.box(1000, 1000, 1100, 1100).__geo_interface__
    path = tmp_path / "a.geojson"
    path.write_text(json.dumps(shape))
    with pytest.raises(WsiFeaturesError, match='"origin": "scan"'):
        read_drawing(path).placed(info, print)

    for origin, left in (("scan", 1512), ("slide", 1000)):
        path.write_text(json.dumps(shape | {"origin": origin}))
        (region,) = read_drawing(path).placed(info, print).values()
        assert region.bounds[0] == left

    with pytest.raises(WsiFeaturesError, match="Resize it to 128 × 128 pixels if it shows the whole slide, or to 94"):
        extent_of(np.ones((100, 100)), info)
    assert extent_of(np.ones((128, 128)), info) == (0, 0, 4096, 4096)
    assert extent_of(np.ones((94, 94)), info) == info.bounds


def test_a_magnification_given_as_mpp_is_refused(tmp_path, capsys):
    assert command("tile", "--slides", tmp_path, "--mpp", 20, "--out", tmp_path / "out") == 2
    assert "write --mag 20" in capsys.readouterr().err


def test_a_coarse_scale_is_taken_from_mag_from_a_model_and_from_its_folder(tmp_path):
    write_slide(tmp_path / "a.svs", tissue(1024, 1024))
    out = tmp_path / "out"
    assert command("tile", "--slides", tmp_path, "--mag", 1, "--patch-size", 16, "--out", out) == 0
    assert command("tile", "--slides", tmp_path, "--mpp", 10, "--patch-size", 16, "--out", out) == 0
    assert command("tile", "--slides", tmp_path, "--mpp", 20, "--patch-size", 16, "--out", out) == 2

    recipe = Recipe("resnet18", {}, {}, "mean", "fp32", {"grid": {"mpp": 20, "patch_size": 16}})
    (job,) = jobs_for([WantedFeatures(recipe, "resnet18", {})], (), slides=tmp_path)
    assert job.patches.mpp == 20


def test_a_header_is_whole_to_a_release_that_knows_no_colour_profile(out):
    path = next(out.glob("*/h5_files/s0.h5"))
    with h5py.File(path, "r+") as h5:
        del h5["coords"].attrs["colour_profile"]
    assert read_header(path).patches == 8


def test_a_stain_that_is_stated_only_for_some_is_refused_with_lines_that_work(tmp_path):
    bags = {f"s{number}": np.ones((3, 8)) * number for number in range(1, 5)}
    forge_features(tmp_path, "resnet18", bags, {"case_id": "aabb", "stain": ["", "IHC", "NA", "IHC"]})
    with pytest.raises(WsiFeaturesError, match="1 are blank") as refusal:
        BagDataset(tmp_path, by="case_id")

    sizes = {}
    for suggestion in re.findall(r"--(?:where|pool) [\w=]+", str(refusal.value)):
        flag, value = shlex.split(suggestion)
        patients = BagDataset(tmp_path, by="case_id", **{flag.removeprefix("--"): value})
        sizes[value] = len(patients[1]["features"])
    assert sizes == {"stain=": 3, "stain=IHC": 3, "stain": 6}
    assert BagDataset(tmp_path, where="stain=").slide_ids == ["s1", "s3"]


def test_labels_are_not_exported_for_training_without_patients(tmp_path, capsys):
    out = tmp_path / "out"
    forge_features(out, "resnet18", {"a": np.ones((3, 8)), "b": np.eye(8)}, {"MRN": "77", "label": "xx"})
    assert command("export", out, "--format", "clam", "--to", tmp_path / "e") == 2
    assert "--patient-column MRN" in capsys.readouterr().err
    assert not (tmp_path / "e").exists()

    assert command("export", out, "--format", "clam", "--to", tmp_path / "e", "--patient-column", "MRN") == 0
    assert list(pd.read_csv(tmp_path / "e/dataset.csv").case_id) == [7, 7]
