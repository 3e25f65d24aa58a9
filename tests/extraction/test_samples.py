"""extract --sample: which patches it takes, filling it, and how the other commands treat it."""

import json
import shutil
from contextlib import suppress
from unittest import mock

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial import KDTree

import wsi_features
from tests.support import (
    columns,
    damage_tile,
    extract,
    make_cohort,
    model,
    run,
    section,
    tissue,
    write_bag,
    write_slide,
)
from wsi_features.base.errors import RunError
from wsi_features.extraction import unit
from wsi_features.slides.sampling import sample_rows
from wsi_features.store.parts import Parts


def lattice(width, height, left=0, top=0):
    return np.array([(left + x, top + y) for x in range(width) for y in range(height)]) * 256


def stored(out, slide_id="s0", encoder="small"):
    """All that the slide's two files hold."""
    with h5py.File(out / encoder / "h5_files" / f"{slide_id}.h5") as h5:
        content = {name: (dataset[:].tolist(), dataset.dtype, str(dict(dataset.attrs))) for name, dataset in h5.items()}
        content["attributes"] = dict(h5.attrs)
    content["pt"] = (out / encoder / "pt_files" / f"{slide_id}.pt").read_bytes()
    return content


@pytest.fixture
def embedded(monkeypatch):
    """The number of rows in each batch that has been embedded."""
    counts = []
    append = Parts.append

    def counting(parts, stop, positions, rows, losses):
        counts.append(len(positions))
        append(parts, stop, positions, rows, losses)

    monkeypatch.setattr(Parts, "append", counting)
    return counts


@given(st.sets(st.tuples(st.integers(-9, 10**6), st.integers(-9, 10**6)), min_size=1), st.integers(1, 40), st.randoms())
def test_a_sample_holds_the_smaller_whatever_the_order(places, count, random):
    coords = np.array(sorted(places))
    shuffled = np.array(random.sample(sorted(places), len(places)))
    chosen = set(map(tuple, coords[sample_rows(coords, count)]))
    assert len(chosen) == min(count, len(coords))
    assert chosen == set(map(tuple, shuffled[sample_rows(shuffled, count)]))
    assert chosen <= set(map(tuple, coords[sample_rows(coords, count + 1)]))


def test_the_rule_never_changes():
    assert sample_rows(lattice(16, 16)[:, ::-1] // 256, 8).tolist() == [13, 34, 37, 112, 124, 164, 197, 234]


def test_a_sample_is_more_even_than_chance():
    fragments = [lattice(64, 64), lattice(30, 11, 90, 7), lattice(10, 10, 5, 100), lattice(3, 70, 130, 30)]
    coords = np.vstack(fragments)
    rows = sample_rows(coords, len(coords) // 16)

    sizes = np.array([len(fragment) for fragment in fragments])
    fragment_of_row = np.repeat(range(4), sizes)
    assert np.abs(np.bincount(fragment_of_row[rows]) - sizes / 16).max() < 3

    phases = np.bincount((coords[rows] // 256 % 2) @ [1, 2])  # stripes of the grid's own period get their share
    assert phases.min() > 0.18 * len(rows)

    random = np.random.default_rng(0)
    by_chance = [KDTree(random.permutation(coords)[: len(rows)]).query(coords)[0].mean() for _ in range(20)]
    assert KDTree(coords[rows]).query(coords)[0].mean() < 0.9 * min(by_chance)


@pytest.mark.parametrize("kind", ["bags", "stain", "lost", "grids", "tiles"])
def test_filling_embeds_only_the_rest_and_ends_as_a_whole_run(tmp_path, embedded, kind):
    options = make_cohort(tmp_path, [400])
    folders = [""]
    if kind == "stain":
        options |= {"stain": "macenko", "store_dtype": "float16"}
    elif kind == "lost":
        damage_tile(tmp_path / "s0.svs", 5)
        options["max_bad_patches"] = 0.9
    elif kind == "grids":
        options = {"csv": write_slide(tmp_path / "s0.svs", section()), "grid": ["64@0.5", "64@1"]}
        folders = ["64px_0.5mpp", "64px_1mpp"]
    elif kind == "tiles":
        (tmp_path / "tiles" / "s0").mkdir(parents=True)
        for number, name in enumerate("abcdefghijklmn"):
            Image.fromarray(tissue(32, 32, number)).save(tmp_path / "tiles" / "s0" / f"{name}.png")
        options = {"tiles": tmp_path / "tiles"}

    extract("small", **options | {"out": tmp_path / "whole"})
    whole_count = sum(embedded)
    embedded.clear()

    out = tmp_path / "pilot"
    for sample, size in ((4, 4), (7, 7), (2, 7), (None, 7)):
        outcome = extract("small", **options | {"out": out, "sample": sample})["s0"]
        assert (outcome.state, outcome.patches + outcome.lost) == ("done", size)
    recompute = ["--recompute", 2] if kind == "bags" else []
    assert not run("verify", out, *recompute).returncode

    extract("small", **options | {"out": out, "sample": "all"})
    extract("small", **options | {"out": out, "sample": 3})
    assert sum(embedded) == whole_count
    for folder in folders:
        assert stored(out / folder) == stored(tmp_path / "whole" / folder)
        assert json.loads((out / folder / "small" / "recipe.json").read_text())["format_version"] == 1


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    options = make_cohort(tmp_path_factory.mktemp("reference"), [400, 300])
    extract(**options | {"encoder": "small"})
    extract(**options | {"encoder": "resized_pixels"})
    return options


_RUNS = st.fixed_dictionaries(
    {
        "sample": st.sampled_from([None, 3, 7, 20, "all"]),
        "encoders": st.sampled_from([["small"], ["resized_pixels"], ["small", "resized_pixels"]]),
        "limit": st.sampled_from([1, None]),
        "writes": st.integers(0, 12),
    }
)


@settings(max_examples=8)
@given(st.lists(_RUNS, min_size=2, max_size=4))
def test_any_runs_and_kills_leave_right_rows(reference, tmp_path_factory, runs):
    out = tmp_path_factory.mktemp("out")
    options = reference | {"out": out, "backend": "eager", "device": "cpu", "checkpoint_seconds": 0, "batch_size": 4}
    rows_so_far = {}
    for step in runs:
        writes = iter(range(step["writes"]))

        def dying(*arguments, publish=unit.publish, writes=writes, **keywords):
            if next(writes, None) is None:
                raise Killed
            return publish(*arguments, **keywords)

        with mock.patch.object(unit, "publish", dying), mock.patch("wsi_features.store.parts.publish", dying):
            encoders = [model(name) for name in step["encoders"]]
            with suppress(Killed):
                wsi_features.extract(**options, encoder=encoders, sample=step["sample"], limit=step["limit"])

        for path in out.glob("*/h5_files/*.h5"):
            with h5py.File(path) as h5, h5py.File(reference["out"] / path.relative_to(out)) as whole:
                rows = sample_rows(whole["coords"][:], len(h5["coords"]))
                assert np.array_equal(h5["features"][:], whole["features"][:][rows])
                assert len(rows) >= rows_so_far.get(path, 0)
                rows_so_far[path] = len(rows)

    wsi_features.extract(**options, encoder=[model("small"), model("resized_pixels")], sample="all")
    for encoder in ("small", "resized_pixels"):
        for slide_id in ("s0", "s1"):
            assert stored(out, slide_id, encoder) == stored(reference["out"], slide_id, encoder)


def test_a_damaged_sample_is_not_built_on(reference, tmp_path):
    options = reference | {"out": tmp_path}
    extract("small", **options, sample=5)
    with h5py.File(tmp_path / "small" / "h5_files" / "s0.h5", "r+") as h5:
        h5["features"][0, 0] += 1
    extract("small", **options, sample="all")
    assert stored(tmp_path) == stored(reference["out"])


def test_later_encoders_and_slides_follow_the_folder(reference, tmp_path):
    options = reference | {"out": tmp_path}
    extract("small", **options, sample=5, limit=1)
    for encoder in ("small", "resized_pixels"):
        outcomes = extract(encoder, **options).values()
        assert {(outcome.patches, outcome.sample_of) for outcome in outcomes} == {(5, 36), (5, 16)}
    assert json.loads((tmp_path / "small" / "recipe.json").read_text())["format_version"] == 2
    assert wsi_features.load_features(tmp_path, "s0", "small").sample_of == 36


def test_a_sample_reads_only_its_own_tiles(tmp_path):
    options = make_cohort(tmp_path, [1024])
    write_bag(tmp_path / "bags" / "s0.h5", columns(1025, 1025, 128, 0), 128)
    with mock.patch("wsi_features.slides.bags.patches.SlidePatches.expect", autospec=True) as expect:
        extract("small", **options, sample=6)
    assert len(expect.call_args.args[1]) == 6


def test_samples_and_whole_bags_are_not_mixed_unasked(tmp_path):
    options = make_cohort(tmp_path, [300] * 12)
    out = options["out"]
    options["csv"].write_text("slide_id,case_id,y\n" + "".join(f"s{n},p{n},{'ab'[n % 2]}\n" for n in range(12)))
    extract("small", **options, sample=6)
    wsi_features.aggregate(out)
    training = {"label": "y", "model": "linear", "folds": 2, "to": tmp_path / "model"}
    wsi_features.train(out, **training)
    assert "a sample of 6 evenly spread patches" in (tmp_path / "model" / "results.html").read_text()

    new = {"to": tmp_path / "new", "encoder": model("small"), "bags": options["bags"], "backend": "eager"}
    wsi_features.predict(tmp_path / "model", tmp_path / "s0.svs", **new)
    assert len(wsi_features.load_features(tmp_path / "new" / "features", "s0").features) == 6

    extract("small", **options, sample=8)
    with pytest.raises(RunError, match=r"trained on samples of 6 patches\. These features are samples of 8 patches"):
        wsi_features.train(out, **training)

    extract("small", **options, sample="all", limit=4)
    shutil.copytree(out / "small" / "h5_files", tmp_path / "copied")
    for mixing in (
        lambda: wsi_features.train(out, **training),
        lambda: wsi_features.train(tmp_path / "copied", csv=options["csv"], **training),
        lambda: wsi_features.aggregate(out),
        lambda: wsi_features.BagDataset(out),
        lambda: wsi_features.predict(tmp_path / "model", out, to=tmp_path / "answers"),
    ):
        with pytest.raises(RunError, match="--pool sample"):
            mixing()

    assert len(wsi_features.BagDataset(out, pool="sample")) == 12
    wsi_features.train(out, **training, pool="sample", overwrite=True)


def test_an_export_marks_samples_and_mixes_them_only_if_asked(tmp_path):
    options = make_cohort(tmp_path, [400, 300])
    out = options["out"]
    to = tmp_path / "exported"

    def marks(*more):
        assert not run("export", out, "--format", "clam", "--to", to, *more).returncode
        table = pd.read_csv(to / "dataset.csv", dtype=str, keep_default_na=False)
        return list(table.get("sample_of", []))

    extract("small", **options, sample=5)
    assert marks() == ["36", "16"]

    extract("small", **options, sample="all", limit=1)
    for kind in ("clam", "trident", "patches"):
        assert "--pool sample" in run("export", out, "--format", kind, "--to", tmp_path / kind).stderr
        assert not (tmp_path / kind).exists()
    assert not run("export", out, "--format", "qupath", "--to", tmp_path / "qupath").returncode
    for name, sample_of in (("s0", None), ("s1", 16)):
        tiles = json.loads((tmp_path / "qupath" / f"{name}.geojson").read_text())["features"]
        assert {tile["properties"]["measurements"].get("sample_of") for tile in tiles} == {sample_of}
    for command in ("verify", "report"):
        result = run(command, out)
        assert "Of 1 of the 2 slides, only a sample of 5" in result.stdout + result.stderr
    assert marks("--pool", "sample") == ["", "16"]

    extract("small", **options, sample="all")
    assert marks() == []
    with h5py.File(to / "h5_files" / "s1.h5") as h5:
        assert len(h5["features"]) == 16


def test_areas_are_estimated_for_the_whole_slide(tmp_path):
    slide = write_slide(tmp_path / "s0.svs", section())
    out = tmp_path / "out"
    areas = {}
    for sample in (20, "all"):
        extract("small", csv=slide, out=out, patch_size=64, overlap=32, sample=sample)
        assert not run("map", out, "--name", f"m{sample}", "--clusters", 2).returncode
        areas[sample] = pd.read_csv(out / "small" / "maps" / f"m{sample}" / "areas.csv")

    assert set(areas[20]["estimated"]) == {"from a sample"}
    assert "estimated" not in areas["all"]
    assert areas[20]["mm2"].sum() == pytest.approx(areas["all"]["mm2"].sum(), rel=1e-4)


def test_a_study_with_a_larger_sample_is_out_of_date(tmp_path):
    make_cohort(tmp_path, [300])
    study = tmp_path / "study.toml"
    inputs = f'[extract]\ncsv = "list.csv"\nbags = "bags"\nout = "out"\nencoder = "{model("small")}"\nbackend = "eager"'
    for sample, count in (("5", 5), ('"all"', 16)):
        study.write_text(f"{inputs}\nsample = {sample}\n")
        wsi_features.run(study)
        assert len(wsi_features.load_features(tmp_path / "out", "s0").features) == count


@pytest.mark.parametrize("sample", [0, -1, 0.1, "half", True])
def test_a_wrong_sample_is_refused(sample):
    with pytest.raises(RunError, match="--sample cannot be"):
        extract(sample=sample)
