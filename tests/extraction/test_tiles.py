"""Folders of pre-cut tiles as bags."""

import os
import shutil
import signal

import h5py
import numpy as np
import pytest
from PIL import Image

import wsi_features
from tests.support import extract, extract_arguments, model, running, wait_until, work_files
from wsi_features.base.errors import RunError
from wsi_features.cli.main import main
from wsi_features.extraction import precut_tiles
from wsi_features.slides.readers.storage import tile_folders
from wsi_features.slides.readers.storage.tile_folders import find_tile_folders
from wsi_features.slides.readers.storage.tile_names import positions_of
from wsi_features.store.identity import last_seen

PLACES = [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (2, 1)]


def write_tile(path, seed=0, shape=(16, 16, 3), brightest=255):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, brightest, shape, np.uint8)).save(path)


def write_bag(folder, name="{x}_{y}.png", seed=0, **options):
    for number, (x, y) in enumerate(PLACES):
        write_tile(folder / name.format(x=16 * x, y=16 * y, n=number), 10 * seed + number, **options)


def stored(out, bag, encoder="pixels"):
    with h5py.File(out / encoder / "h5_files" / f"{bag}.h5") as h5:
        return {name: h5[name][:] for name in h5} | dict(h5["coords"].attrs)


@pytest.mark.parametrize(
    ("form", "step", "kind", "side"),
    [
        ("{x}_{y}.png", 256, "pixels", 256),
        ("{x}_{y}.jpeg", 1, "grid", 256),
        ("{x}_{y}.png", 512, "pixels", 512),
        ("{x}_{y}.png", 128, "pixels", 256),
        ("s1_x{x}_y{y}.png", 256, "pixels", 256),
        ("s1_y{y}_x{x}.png", 256, "pixels", 256),
        ("s1_row{y}_col{x}.png", 1, "grid", 256),
        ("patch_patient_004_node_4_x_{x}_y_{y}.png", 256, "pixels", 256),
        ("s 1 [d=4,x={x},y={y},w=1024,h=1024].tif", 512, "pixels", 1024),
        ("TCGA-AA-3715_({x},{y}).jpg", 256, "pixels", 256),
        ("tile_{n}_level0_{x}-{y}-{right}-9.png", 512, "pixels", 512),
        ("slide-7-{x}-{y}.jpg", 256, "pixels", 256),
        ("0/10253_idx5_x{x}_y{y}_class0.png", 256, "pixels", 256),
        ("{n}_{x}_{y}.png", 256, "pixels", 256),
        ("case_{x}_{y}.png", 1, "unknown", 256),
        ("17_{n}.png", 1, "unknown", 256),
        ("tile_{n}.png", 1, "unknown", 256),
        ("slide{half}_x{x}_y{y}.png", 256, "unknown", 256),
    ],
)
def test_positions_in_names(form, step, kind, side):
    corners = np.array(PLACES) * step
    names = [form.format(x=x, y=y, n=n, half=n // 3, right=x + step) for n, (x, y) in enumerate(corners)]
    positions = positions_of(names, 256)
    wanted = {"pixels": corners, "grid": corners * 256, "unknown": np.full_like(corners, -1)}[kind]
    assert positions.kind == kind
    assert positions.side == side
    assert positions.coords.tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("files", "pattern", "counts"),
    [
        ("tumour/a/1.png normal/b/1.PNG normal/b/2.jpg", None, {"a": 1, "b": 2}),
        ("a/0/1.png a/1/2.png b/0/1.png", None, {"a": 2, "b": 1}),
        ("a_files/9/0_0.jpeg a_files/10/0_0.jpeg a_files/10/1_0.jpeg", None, {"a": 2}),
        ("a/tiles/1.png a/thumbnail.png a/masks/1.png b/tiles/1.png", None, {"a": 1, "b": 1}),
        ("a/1.png a/._1.png a/1_mask.png a/Thumbs.db __MACOSX/a/1.png b/.DS_Store", None, {"a": 1, "b": 0}),
        ("a/images/1.png a/labels/1.png b/images/1.png b/labels/1.png", None, {"a": 1, "b": 1}),
        ("a/5x/1.png a/20x/1.png a/20x/2.png", "([^/]+)/20x/", {"a": 2}),
        ("s_0_0.png s_0_256.png s_256_0.png", None, {"root": 3}),
        ("x/a_1.png y/a_2.png y/b_1.png", "^(.+?)_", {"a": 2, "b": 1}),
        ("x/a/1.png y/a/1.png", "^(.+)/", {"x_a": 1, "y_a": 1}),
    ],
)
def test_layouts(tmp_path, files, pattern, counts):
    for name in files.split():
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).touch()
    folders = find_tile_folders(tmp_path / "root", pattern, lambda _: None)
    assert {name: len(folder.names()) for name, folder in folders.items()} == counts


@pytest.mark.parametrize("files", ["a_1.png a_2.png b_1.png", "x/a/1.png y/a/1.png", "a/5x/1.png a/20x/1.png"])
def test_unclear_bags_are_refused_with_the_option(tmp_path, files):
    for name in files.split():
        write_tile(tmp_path / name)
    with pytest.raises(RunError, match="--tile-pattern"):
        find_tile_folders(tmp_path, None, lambda _: None)


def test_rows_are_the_tiles_and_bad_ones_are_listed(tmp_path):
    folder = tmp_path / "tiles" / "a"
    write_bag(folder, "tile{n}.png")
    write_tile(folder / "tile1.png", shape=(16, 16))
    write_tile(folder / "tile6.jpg")
    write_tile(folder / "tile7.png", shape=(16, 4, 3))
    (folder / "tile2.png").write_bytes((folder / "tile2.png").read_bytes()[:200])
    options = {"tiles": folder.parent, "out": tmp_path / "out"}

    assert extract("pixels", **options)["a"].state == "failed"
    assert extract("pixels", max_bad_patches=0.3, **options)["a"].state == "done"

    datasets = stored(options["out"], "a")
    assert datasets["failed_tiles"].tolist() == [b"tile2.png", b"tile7.png"]
    assert (datasets["coords"] == -1).all()
    for name, row in zip(datasets["tiles"], datasets["features"], strict=True):
        assert np.array_equal(row, np.ravel(Image.open(folder / name.decode()).convert("RGB")))


def test_a_mask_in_another_format_is_never_embedded(tmp_path):
    write_bag(tmp_path / "tiles" / "a", "{n}.jpg")
    write_bag(tmp_path / "tiles" / "a", "{n}.png")
    options = {"tiles": tmp_path / "tiles", "out": tmp_path / "out"}
    refused = extract(**options)["a"]
    assert refused.state == "failed"

    suggested_pattern = refused.remedy.split("'")[1]
    assert extract(tile_pattern=suggested_pattern, **options)["a"].patches == len(PLACES)


def test_columns_and_rows_are_not_exported_as_pixels(tmp_path):
    write_bag(tmp_path / "tiles" / "pixels")
    for x, y in PLACES:
        write_tile(tmp_path / "tiles" / "grid" / f"{x}_{y}.png")
    extract(tiles=tmp_path / "tiles", out=tmp_path / "out")
    export = ["export", str(tmp_path / "out")]

    assert main([*export, "--format=qupath", f"--to={tmp_path / 'qupath'}"]) == 0
    assert [path.stem for path in (tmp_path / "qupath").glob("*.geojson")] == ["pixels"]

    assert main([*export, "--format=clam", f"--to={tmp_path / 'clam'}"]) == 0
    assert [stored(tmp_path, bag, "clam")["coords"].max() for bag in ("pixels", "grid")] == [32, -1]


def test_a_copy_is_the_same_bag_and_another_tile_is_not(tmp_path):
    for seed, name in enumerate("abcd"):
        write_bag(tmp_path / "first" / name, "{x}_{y}.bmp", seed)
    extract(tiles=tmp_path / "first", out=tmp_path / "out", mpp=0.5)
    assert stored(tmp_path / "out", "a", "means")["mpp"] == 0.5

    tiles = shutil.copytree(tmp_path / "first", tmp_path / "second")
    write_tile(tiles / "b" / "0_0.bmp", seed=99)
    write_tile(tiles / "c" / "48_0.bmp")
    (tiles / "d" / "0_0.bmp").unlink()
    outcomes = extract(tiles=tiles, out=tmp_path / "out").values()
    assert [outcome.state for outcome in outcomes] == ["done", "failed", "failed", "failed"]

    redone = extract(tiles=tiles, out=tmp_path / "out", redo_changed=True).values()
    assert [outcome.skipped for outcome in redone] == [True, False, False, False]
    assert [outcome.patches for outcome in redone] == [6, 6, 7, 5]


def test_from_tiles_to_a_prediction(tmp_path):
    rows = ["slide_id,case_id,label"]
    for number in range(12):
        write_bag(tmp_path / "tiles" / f"p{number}", seed=number, brightest=255 - 100 * (number % 2))
        rows.append(f"p{number},p{number},{'ab'[number % 2]}")
    (tmp_path / "list.csv").write_text("\n".join(rows))
    extract(tiles=tmp_path / "tiles", csv=tmp_path / "list.csv", out=tmp_path / "out", mpp=0.5)
    wsi_features.train(tmp_path / "out", label="label", to=tmp_path / "model", model="linear", folds=2)

    write_bag(tmp_path / "new" / "placed", seed=20)
    write_bag(tmp_path / "new" / "unplaced", "tile{n}.png", seed=21, brightest=155)
    to = tmp_path / "answers"
    result = wsi_features.predict(tmp_path / "model", tmp_path / "new", to, encoder=model("means"), backend="eager")
    assert result.predictions["prediction"].tolist() == ["a", "b"]
    assert sorted(path.stem for path in (to / "heatmaps").glob("*.png")) == ["placed", "unplaced"]


@pytest.mark.slow
def test_a_killed_run_of_tiles_resumes(tmp_path):
    for number in range(400):
        write_tile(tmp_path / "tiles" / "a" / f"{number}.png", number)
    options = {"tiles": tmp_path / "tiles", "out": tmp_path / "out", "batch_size": 1, "checkpoint_seconds": 0}
    with running("extract", *extract_arguments(options, lease_seconds=1)) as process:
        wait_until(lambda: work_files(options["out"], ".part"))
        os.killpg(process.pid, signal.SIGKILL)

    assert not extract(tiles=options["tiles"], out=options["out"], lease_seconds=1)["a"].skipped
    extract(tiles=options["tiles"], out=tmp_path / "clean")
    resumed = stored(tmp_path / "out", "a", "means")
    clean = stored(tmp_path / "clean", "a", "means")
    assert np.array_equal(resumed["tiles"], clean["tiles"])
    assert np.allclose(resumed["features"], clean["features"], atol=1e-6)


def test_tiles_that_are_resized_together_get_the_pixels_of_tiles_resized_alone(tmp_path, monkeypatch):
    write_bag(tmp_path / "tiles" / "a", shape=(20, 18, 3))
    extract("small", tiles=tmp_path / "tiles", out=tmp_path / "together")
    monkeypatch.setattr(precut_tiles, "_LARGEST_IN_STRIPS", 0)
    extract("small", tiles=tmp_path / "tiles", out=tmp_path / "alone")

    together, alone = (stored(tmp_path / name, "a", "small")["features"] for name in ("together", "alone"))
    np.testing.assert_array_equal(together, alone)


def test_a_run_looks_at_a_tiles_times_twice_and_a_later_change_is_still_noticed(tmp_path, monkeypatch):
    write_bag(tmp_path / "tiles" / "a")
    options = {"tiles": tmp_path / "tiles", "out": tmp_path / "out"}
    looks = []
    monkeypatch.setattr(tile_folders, "last_seen", lambda status: looks.append(status) or last_seen(status))

    assert extract(**options)["a"].state == "done"
    assert len(looks) == 2 * len(PLACES)

    write_tile(tmp_path / "tiles" / "a" / "0_0.png", seed=99)
    assert extract(**options)["a"].state == "failed"
