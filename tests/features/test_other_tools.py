"""Folders of features that other tools made, as they really are."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch

from tests.support import DATA, needs_data
from wsi_features import BagDataset, WsiFeaturesError, aggregate, load_features, load_vectors, similar_patches, train
from wsi_features.cli.main import main

BAGS = {f"s{n}": np.random.default_rng(n).normal(n % 2, 1, (6 + n, 16)).astype(np.float16) for n in range(8)}


def places(rows):
    return np.column_stack([np.arange(len(rows)) % 3, np.arange(len(rows)) // 3]) * 512


def h5(path, attributes=None, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, chunks=True)
        for name, values in (attributes or {}).items():
            file[name].attrs.update(values)


def pt(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)


def clam(root, name, rows):
    h5(root / f"h5_files/{name}.h5", features=rows.astype(np.float32), coords=places(rows).astype(np.int32))
    pt(root / f"pt_files/{name}.pt", torch.tensor(rows).float())


def trident(root, name, rows, encoder="uni_v2", size=256):
    grid = {"patch_size": size, "patch_size_level0": 512.0, "level0_magnification": 40}
    attributes = {"coords": grid | {"target_magnification": size * 40 / 512}, "features": {"encoder": encoder}}
    h5(root / f"20x_256px_0px_overlap/features_{encoder}/{name}.h5", attributes, features=rows, coords=places(rows))
    h5(root / f"20x_256px_0px_overlap/patches/{name}_patches.h5", {"coords": grid}, coords=places(rows))


def stamp(root, name, rows):
    stated = {"extractor": "uni2", "unit": "um", "tile_size_um": 256.0, "tile_size_px": 512}
    h5(root / f"uni2-0a1b2c3d/{name}-uuid/{name}.h5", {"/": stated}, feats=rows, coords=places(rows) / np.float32(2))


def split(root, name, rows):
    clam(root / ("LUAD" if name < "s4" else "LUSC"), name, rows)


def pt_beside_bags(root, name, rows):
    pt(root / f"pt_files/{name}.pt", torch.tensor(rows)[None])
    h5(root / f"patches/{name}.h5", {"coords": {"patch_size": 512, "patch_level": 0}}, coords=places(rows))


LAYOUTS = [
    *(clam, trident, stamp, split, pt_beside_bags),
    lambda root, name, rows: h5(root / f"{name}.svs.h5", Embeddings=rows.T, coordinates=places(rows).T),
    lambda root, name, rows: pt(
        root / f"{name}_features.pt", {"feats": torch.tensor(rows), "coords": torch.tensor(places(rows))}
    ),
]


def made(root, write):
    for name, rows in BAGS.items():
        write(root, name, rows)
    root.with_name("list.csv").write_text("slide_id,y\n" + "".join(f"s{n},{n % 2}\n" for n in range(8)))
    return root


@pytest.mark.parametrize("write", LAYOUTS)
def test_every_command_reads_them_and_changes_none(tmp_path, write):
    root = made(tmp_path / "theirs", write)
    (root / "loop").symlink_to(root)
    (root / "up").symlink_to(tmp_path)
    before = {path: path.read_bytes() for path in root.rglob("*.*") if path.is_file()}
    listed = ["--csv", str(tmp_path / "list.csv")]
    for command in (["status"], ["verify"], ["report"], ["aggregate", "--with=mean"], ["verify"]):
        assert main([*command, str(root), *listed]) == 0
    assert main(["export", str(root), "--format=clam", f"--to={tmp_path / 'clam'}"]) == 0
    for folder in (root, tmp_path / "clam"):
        for item in BagDataset(folder, label="y", csv=tmp_path / "list.csv"):
            np.testing.assert_array_equal(item["features"], BAGS[item["slide_id"]])
            is_placed = folder == root or write is not stamp  # its µm need the slide's scale to become CLAM's pixels
            np.testing.assert_array_equal(item["coords"], places(item["features"]) if is_placed else -1)
    np.testing.assert_allclose(load_vectors(root).loc["s3"], BAGS["s3"].mean(axis=0, dtype=float), atol=1e-5)
    assert load_features(root, "s3").patch_size_level0 == 512 and len(similar_patches(root, "s0", (0, 0))) == 10
    result = train(
        root, "y", tmp_path / "model", csv=tmp_path / "list.csv", folds=2, epochs=1, patient_column="slide_id"
    )
    assert result.predictions.encoder.nunique() == 1 and len(result.predictions) == 8
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize("suffix", [".pt", ".npy"])
def test_bare_arrays_have_no_places_and_that_is_said(tmp_path, caplog, suffix):
    def write(root, name, rows):
        root.mkdir(exist_ok=True)
        pt(root / f"{name}.pt", torch.tensor(rows.T)) if suffix == ".pt" else np.save(root / name, rows)

    bags = BagDataset(root := made(tmp_path / "theirs", write))
    assert bags[2]["features"].shape == (8, 16) and (bags[2]["coords"] == -1).all()
    assert "do not say which encoder made them, or where the patches lie" in caplog.text
    assert main(["report", str(root)]) == 0
    assert main(["export", str(root), "--format=qupath", f"--to={tmp_path / 'q'}"]) == 1


def test_two_encoders_of_a_split_cohort_stay_two(tmp_path, capsys):
    for name, rows in BAGS.items():
        for encoder, values in (("first", rows), ("second", -rows)):
            clam(tmp_path / ("LUAD" if name < "s4" else "LUSC") / encoder, name, values)
    main(["status", str(tmp_path), "--json"])
    assert [row["encoder"] for row in json.loads(capsys.readouterr().out)] == ["first"] * 8 + ["second"] * 8
    np.testing.assert_array_equal(load_features(tmp_path, "s7", "second").features, -BAGS["s7"])


def test_files_that_do_not_fit_are_left_out_with_the_reason(tmp_path):
    root = made(tmp_path / "theirs", clam)
    h5(root / "h5_files/s1.h5", features=BAGS["s1"], coords=places(BAGS["s2"]))
    h5(root / "h5_files/s2.h5", features=np.ones((3, 5)), coords=places(range(3)))
    (root / "h5_files/s3.h5").write_bytes(b"half")
    h5(root / "h5_files/s4.h5", features=np.full((3, 16), np.nan), coords=places(range(3)))
    bags = BagDataset(root)
    wanted = {"s1": "7 rows of features, but 8 coordinates", "s2": "other features than", "s3": "damaged"}
    assert bags.left_out.keys() == wanted.keys() and all(wanted[name] in bags.left_out[name] for name in wanted)
    with pytest.raises(WsiFeaturesError, match="NaN"):
        bags[1]


@pytest.mark.parametrize(
    ("encoder", "size", "words"), [("uni_v1", 256, "has 20x"), ("conch_v15", 256, "256 px at 0.5")]
)
def test_a_slide_encoder_checks_what_the_tool_recorded(tmp_path, encoder, size, words):
    trident(tmp_path, "s", np.ones((4, 768), np.float32), encoder, size)
    with pytest.raises(WsiFeaturesError, match=f"trained on conch_v15 at 512 px.*{words}"):
        aggregate(tmp_path, "titan")


@needs_data
@pytest.mark.parametrize("tool", ["clam", "trident_20x"])
def test_the_tools_own_files_find_their_patches_on_the_slide(tmp_path, tool):
    from tests.support import read_region

    root = shutil.copytree(DATA / "matched" / tool, tmp_path / tool)
    found = load_features(root, "CMU-1-Small-Region", slides=DATA / "slides")
    wanted = read_region(DATA / "slides/CMU-1-Small-Region.svs", found.coords[7], 0, 256).convert("RGB")
    np.testing.assert_array_equal(found.picture(7), wanted)
    assert main(["report", str(root), "--slides", str(DATA / "slides")]) == 0
    assert (root / "report.html").read_text().count('"thumbnail":') == 3
