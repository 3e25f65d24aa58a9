"""Bags in, features out: values, repair and refusal."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from PIL import ImageCms

import wsi_features
from tests.support import (
    DATA,
    assert_clean_result,
    columns,
    damage_tile,
    extract,
    glass,
    hub_file,
    model,
    needs_data,
    read_region,
    relative_distance,
    tissue,
    work_files,
    write_bag,
    write_slide,
)
from wsi_features import WsiFeaturesError, load_features
from wsi_features.slides.readers.decoding.tiles import TiledLevel
from wsi_features.slides.readers.formats import openslide_slide


def patches_of(out, slide_id, size=64):
    return load_features(out, slide_id, "pixels").features.reshape(-1, size, size, 3)


@pytest.mark.parametrize("level", [0, 1])
def test_rows_are_the_bags_patches_in_the_bags_order(tmp_path, level):
    slide = write_slide(tmp_path / "007.svs", tissue(900, 701), downsamples=(1, 2))
    coords = np.random.default_rng(0).integers(0, 500, (70, 2))
    coords[5] = coords[50]
    write_bag(tmp_path / "bags" / "patches" / "007.h5", coords, level=level)

    extract("pixels", slides=tmp_path, bags=tmp_path / "bags", out=tmp_path / "out", checkpoint_seconds=0)
    expected = [read_region(slide, xy, level, 64).convert("RGB") for xy in coords]
    np.testing.assert_array_equal(patches_of(tmp_path / "out", "007"), expected)
    with h5py.File(tmp_path / "out/pixels/h5_files/007.h5") as h5:
        assert (h5["features"].dtype, h5["coords"].dtype) == (np.float32, np.int64)
        np.testing.assert_array_equal(h5["coords"], coords)
        size = h5["coords"].attrs["patch_size_level0"]
        assert isinstance(size, np.integer)
        assert size == 64 << level
        assert h5["coords"].attrs["mpp"] == pytest.approx(0.5 * 2**level, rel=1e-2)
        tensor = torch.load(tmp_path / "out/pixels/pt_files/007.pt", weights_only=True)
        assert type(tensor) is torch.Tensor
        assert tensor.dtype == torch.float32
        np.testing.assert_array_equal(tensor, h5["features"])
    assert work_files(tmp_path / "out") == []


def test_a_bag_of_stored_pixels_needs_no_slide(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (11, 27, 27, 3), np.uint8)
    with h5py.File(tmp_path / "a.h5", "w") as bag:
        bag["imgs"] = images
    extract("pixels", bags=tmp_path, out=tmp_path / "out")
    np.testing.assert_array_equal(patches_of(tmp_path / "out", "a", 27), images)


def test_every_row_of_the_list_is_accounted_for(tmp_path):
    for name, coords in {"none": [], "one": [(0, 0)], "unbagged": None, "broken": [(0, 0)]}.items():
        write_slide(tmp_path / f"{name}.svs", tissue(200, 200))
        if coords is not None:
            write_bag(tmp_path / "bags" / f"{name}.h5", coords)
    write_bag(tmp_path / "bags" / "gone.h5", [(0, 0)])
    (tmp_path / "broken.svs").write_bytes(b"not a slide")
    (tmp_path / "list.csv").write_text("slide_id\ngone\nbroken\nnone\nunbagged\none\n")

    outcomes = extract(csv=tmp_path / "list.csv", bags=tmp_path / "bags", out=tmp_path / "out")
    states = {name: outcome.state for name, outcome in outcomes.items()}
    assert states == {"none": "empty", "one": "done", "unbagged": "failed", "broken": "failed", "gone": "failed"}
    failures = [outcome for outcome in outcomes.values() if outcome.state == "failed"]
    assert all(outcome.reason for outcome in failures)
    assert all(outcome.remedy for outcome in failures)
    assert [path.name for path in (tmp_path / "out/means/h5_files").iterdir()] == ["one.h5"]
    assert load_features(tmp_path / "out", "one").features.shape == (1, 12)
    with pytest.raises(WsiFeaturesError, match="no patches"):
        load_features(tmp_path / "out", "none")


def test_patches_on_a_damaged_tile_are_listed_and_too_many_fail_the_slide(cohort):
    clean = cohort["out"].with_name("clean")
    extract(**cohort | {"out": clean})
    wanted = load_features(clean, "s0")

    slide = cohort["csv"].with_name("s0.svs")
    damage_tile(slide, 0)
    outcomes = extract(**cohort)
    assert (outcomes["s0"].state, outcomes["s1"].state) == ("failed", "done")
    assert "--max-bad-patches" in outcomes["s0"].remedy

    assert extract(**cohort, max_bad_patches=0.2)["s0"].lost == 4
    got = load_features(cohort["out"], "s0")
    lost = (wanted.coords < 128).all(axis=1)
    np.testing.assert_array_equal(got.failed_coords, wanted.coords[lost])
    np.testing.assert_array_equal(got.coords, wanted.coords[~lost])
    np.testing.assert_array_equal(got.features, wanted.features[~lost])


def test_nan_never_counts_as_done_and_spares_the_other_encoder(cohort):
    write_slide(cohort["csv"].with_name("s0.svs"), glass(400, 400) * 0)
    outcomes = wsi_features.extract(**cohort, encoder=[model("nan_for_dark"), model("means")], backend="eager")
    unfinished = [(outcome.id, outcome.encoder) for outcome in outcomes if outcome.state != "done"]
    assert unfinished == [("s0", "nan_for_dark")]
    assert not list(cohort["out"].glob("nan_for_dark/*_files/s0.*"))


@pytest.mark.parametrize(
    ("option", "colour", "expected"), [("background", None, 255), ("background", 200, 200), ("black", 200, 0)]
)
def test_pixels_over_the_edge(cohort, monkeypatch, option, colour, expected):
    if colour:  # only formats that we cannot write, such as MIRAX, state one
        info = openslide_slide.slide_info
        stated = {"openslide.background-color": f"{colour:02X}" * 3}
        monkeypatch.setattr(
            openslide_slide, "slide_info", lambda properties, levels: info({**properties, **stated}, levels)
        )
    write_bag(cohort["bags"] / "s0.h5", [(370, 0)])
    extract("pixels", **cohort, transparent=option)
    (patch,) = patches_of(cohort["out"], "s0")
    assert (patch[:, 30:] == expected).all()  # the slide ends at 400
    assert (patch[:, :30] != expected).any()


@needs_data
def test_icc_conversion_is_applied_on_request_and_recorded(tmp_path):
    import openslide

    path = DATA / "slides" / "1065626.svs"
    write_bag(tmp_path / "1065626.h5", [(7900, 7200)])
    (tmp_path / "list.csv").write_text(f"path\n{path}\n")
    extract("pixels", csv=tmp_path / "list.csv", bags=tmp_path, out=tmp_path / "out", icc=True)

    plain = read_region(path, (7900, 7200), 0, 64).convert("RGB")
    profile = openslide.OpenSlide(path).color_profile
    expected = ImageCms.profileToProfile(
        plain, profile, ImageCms.createProfile("sRGB"), ImageCms.getDefaultIntent(profile)
    )
    assert not np.array_equal(expected, plain)
    np.testing.assert_array_equal(patches_of(tmp_path / "out", "1065626")[0], expected)
    assert load_features(tmp_path / "out", "1065626").recipe["patches"]["icc"] == "sRGB"


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("name", "harm", "recomputed"),
    [
        ("h5_files/s0.h5", truncate, True),
        ("h5_files/s0.h5", lambda path: path.unlink(), True),
        ("pt_files/s0.pt", truncate, False),
        ("pt_files/s0.pt", lambda path: path.unlink(), False),
        ("pt_files/s0.pt", lambda path: torch.save(torch.zeros(36, 12), path), False),
        ("recipe.json", truncate, False),
    ],
)
def test_a_plain_rerun_repairs_outputs(cohort, name, harm, recomputed):
    extract(**cohort)
    harm(cohort["out"] / "means" / name)
    outcomes = extract(**cohort)
    assert (outcomes["s0"].skipped, outcomes["s1"].skipped) == (not recomputed, True)
    assert_clean_result(cohort)
    assert json.loads((cohort["out"] / "means/recipe.json").read_text())["format_version"] == 1


def test_a_pt_is_never_derived_from_rotten_values(cohort):
    extract(**cohort)
    with h5py.File(cohort["out"] / "means/h5_files/s0.h5", "r+") as h5:
        h5["features"][3] = 0
    with pytest.raises(WsiFeaturesError, match="damaged"):
        load_features(cohort["out"], "s0")

    (cohort["out"] / "means/pt_files/s0.pt").unlink()
    assert not extract(**cohort)["s0"].skipped
    assert_clean_result(cohort)


def test_moved_slides_and_resaved_bags_are_still_done(cohort, tmp_path):
    extract(**cohort)
    (tmp_path / "elsewhere").mkdir()
    shutil.copy(tmp_path / "s0.svs", tmp_path / "elsewhere")
    for name in ("s0.svs", "s1.svs"):
        (tmp_path / name).unlink()
    write_bag(cohort["bags"] / "s0.h5", columns(400, 400), save_path="other")
    assert all(outcome.skipped for outcome in extract(**cohort).values())


def write_foreign_features(folder):
    path = write_bag(folder / "out/means/h5_files/s0.h5", [])
    with h5py.File(path, "a") as h5:
        h5["features"] = np.ones((3, 12))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda folder: write_bag(folder / "bags/s0.h5", columns(400, 400)[::-1]), "another bag"),
        (lambda folder: write_bag(folder / "bags/s0.h5", columns(400, 400), size=32), "another bag"),
        (lambda folder: write_slide(folder / "s0.svs", tissue(400, 400, seed=9)), "another slide"),
        (write_foreign_features, "another tool"),
    ],
)
def test_other_inputs_are_refused_until_overwritten(cohort, tmp_path, change, words):
    extract(**cohort)
    change(tmp_path)
    before = (cohort["out"] / "means/h5_files/s0.h5").read_bytes()
    outcomes = extract(**cohort)
    assert words in outcomes["s0"].reason
    assert outcomes["s1"].state == "done"
    assert (cohort["out"] / "means/h5_files/s0.h5").read_bytes() == before

    assert not any(outcome.skipped for outcome in extract(**cohort, overwrite=True).values())
    assert all(outcome.skipped for outcome in extract(**cohort).values())
    assert_clean_result(cohort)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "bf16"}, "precision was fp32 and is now bf16"),
        ({"transparent": "black"}, "transparent was background"),
        ({"bags": None}, "grid.mpp was not set"),
        ({"weights": "other.pt"}, "weights_sha256"),
    ],
)
def test_another_recipe_is_refused_by_name(cohort, tmp_path, monkeypatch, options, words):
    from tests.models import convolution

    monkeypatch.chdir(tmp_path)
    torch.save({name: value + 1 for name, value in convolution().state_dict().items()}, "other.pt")
    extract("convolution", **cohort)
    with pytest.raises(WsiFeaturesError, match=words):
        extract("convolution", **cohort | options)


def test_auto_precision_follows_the_folder_and_a_folder_without_work_takes_any_recipe(cohort):
    extract("convolution", **cohort, limit=0)
    extract("convolution", **cohort, limit=1, precision="bf16")
    extract("convolution", **cohort)
    assert load_features(cohort["out"], "s1").recipe["precision"] == "bf16"


def test_an_added_encoder_must_use_the_same_bag(cohort):
    extract(**cohort)
    write_bag(cohort["bags"] / "s0.h5", [(0, 0)])
    outcomes = extract("small", **cohort)
    assert "another bag" in outcomes["s0"].reason
    assert outcomes["s1"].state == "done"


def test_several_encoders_read_each_patch_once_and_resume_by_themselves(cohort, monkeypatch):
    reads = []
    read_mosaic = TiledLevel.read_mosaic

    def counting(level, lefts, top, width, height):
        if top % 64 == 5 and width == 64:  # a row of the bag's patches
            reads.extend(lefts)
        return read_mosaic(level, lefts, top, width, height)

    extract(**cohort, limit=1)
    monkeypatch.setattr(TiledLevel, "read_mosaic", counting)
    monkeypatch.setattr("wsi_features.extraction.bag_pixels.doubts_about", lambda *_: ())

    encoders = [model(name) for name in ("means", "small", "pixels")]
    outcomes = wsi_features.extract(**cohort, encoder=encoders, backend="eager")
    assert len(reads) == 36 + 16
    assert [(outcome.id, outcome.encoder) for outcome in outcomes if outcome.skipped] == [("s0", "means")]
    assert_clean_result(cohort)


def test_scratch_copies_are_read_and_removed_and_a_slide_over_the_cap_is_read_in_place(cohort, tmp_path, monkeypatch):
    opened = set()
    open_file = openslide_slide.OpenSlideSlide._open

    def recording(slide):
        opened.add(slide._path)
        return open_file(slide)

    monkeypatch.setattr(openslide_slide.OpenSlideSlide, "_open", recording)
    room = (tmp_path / "s1.svs").stat().st_size + 9  # for the smaller slide only

    extract(**cohort, scratch=tmp_path / "scratch", scratch_gb=room / 1e9)
    is_copy = {path.name: path.is_relative_to(tmp_path / "scratch") for path in opened}
    assert is_copy == {"s0.svs": False, "s1.svs": True}
    assert list((tmp_path / "scratch").iterdir()) == []
    assert_clean_result(cohort)
    assert all(outcome.skipped for outcome in extract(**cohort).values())


@pytest.mark.parametrize("numbers", [(0, 1), (1, 2)])
def test_shards_divide_the_list(cohort, numbers):
    slide_ids = []
    for number in numbers:
        slide_ids.extend(extract(**cohort, shard=f"{number}/2"))
    assert sorted(slide_ids) == ["s0", "s1"]


@needs_data
@pytest.mark.parametrize("tool", ["trident_10x", "trident_20x"])
def test_tridents_bags_give_tridents_features(tmp_path, tool):
    references = sorted((DATA / "matched" / tool / "features").iterdir())
    (tmp_path / "list.csv").write_text("wsi\n" + "".join(f"{path.stem}.svs\n" for path in references))
    wsi_features.extract(
        tmp_path / "list.csv",
        slides=DATA / "slides",
        bags=DATA / "matched" / tool,
        out=tmp_path / "out",
        weights=hub_file("timm/resnet50.a1_in1k"),
        transparent="black",
    )

    assert len(references) == 3
    for path in references:
        ours = load_features(tmp_path / "out", path.stem)
        with h5py.File(path) as theirs:
            np.testing.assert_array_equal(ours.coords, theirs["coords"])
            assert ours.patch_size_level0 == theirs["coords"].attrs["patch_size_level0"]
            assert relative_distance(ours.features, theirs["features"][:]) < 0.01
