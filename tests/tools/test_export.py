import csv

import h5py
import numpy as np
import pytest
import torch

from tests.support import damage_tile, extract, forge_features, tissue, write_slide
from wsi_features import load_features
from wsi_features.cli.main import main
from wsi_features.encoders.catalogue.presets import preset_of
from wsi_features.features.foreign.names import name_in
from wsi_features.slides.bags.dialects import read_bag
from wsi_features.slides.grid import Level
from wsi_features.store.recipe import Recipe
from wsi_features.tools.export.names import RESERVED_NAMES, file_names


@pytest.fixture
def out(cohort, tmp_path):
    write_slide(tmp_path / "s0.svs", tissue(400, 400), 0.265)
    write_slide(tmp_path / "s1.svs", tissue(300, 300), None)
    damage_tile(tmp_path / "s0.svs", 0)
    cohort["csv"].write_text("slide_id,path,Patient,y,=note\ns0,,p1,1,=1+1\n@s1,s1.svs,p2,0,-2.5\n=gone,,p3,1,\n")
    extract(**cohort, max_bad_patches=0.2, store_dtype="float16")
    return cohort["out"]


def read_rows(path):
    return list(csv.reader(path.read_text().splitlines()))


def export(out, name):
    """Export in that format. Return the folder, and the rows of its dataset.csv and its left_out.csv."""
    to = out.with_name(name)
    assert main(["export", str(out), "--format", name, "--to", str(to)]) == 0
    return to, read_rows(to / "dataset.csv"), read_rows(to / "left_out.csv")


def test_clam_gets_float32_and_tables_without_formulas(out):
    to, dataset, left_out = export(out, "clam")
    assert dataset == [
        ["case_id", "slide_id", "Patient", "y", "'=note"],
        ["p1", "s0", "p1", "1", "'=1+1"],
        ["p2", "_@s1", "p2", "0", "-2.5"],
    ]
    slide_id, reason, _ = left_out[1]
    assert slide_id == "'=gone"
    assert "no bag" in reason

    tensor = torch.load(to / "pt_files/_@s1.pt")
    assert tensor.dtype == torch.float32
    np.testing.assert_array_equal(tensor, load_features(out, "@s1").features)


def test_stamp_gets_microns(out):
    to, dataset, left_out = export(out, "stamp")
    assert dataset[1][:2] == ["p1", "s0.h5"]
    _, reason, _ = left_out[1]
    assert "mpp is unknown" in reason

    with h5py.File(to / "means/s0.h5") as h5:
        assert set(h5) == {"feats", "coords"}
        assert h5["feats"].dtype == np.float16
        assert h5["coords"].dtype == np.float32
        np.testing.assert_allclose(h5["coords"], load_features(out, "s0").coords * 0.265, rtol=1e-6)
        assert dict(h5.attrs) == {
            "extractor": "means",
            "unit": "um",
            "feat_type": "tile",
            "tile_size_um": 64 * 0.265,
            "tile_size_px": 64,
        }


def test_torchmil_trains_a_step_on_the_trident_export(out):
    from torchmil.data import collate_fn
    from torchmil.datasets import TridentWSIDataset
    from torchmil.models import ABMIL

    to, *_ = export(out, "trident")
    (grid,) = to.glob("*x_64px_0px_overlap")
    assert read_bag(grid / "patches/s0_patches.h5").grid([Level(400, 400, 1)]).footprint == 64

    columns = {"wsi_name_col": "slide_id", "wsi_label_col": "y"}
    bags = TridentWSIDataset(
        f"{grid}/", str(to / "dataset.csv"), "means", bag_keys=["X", "Y", "coords"], patch_size=64, **columns
    )
    assert bags[1]["X"].shape == (32, 12)
    assert bags[1]["coords"].shape == (32, 2)

    batch = collate_fn([bags[0], bags[1]])
    model = ABMIL((12,))
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    losses = []
    for _ in range(2):
        _, terms = model.compute_loss(batch["Y"].flatten(), batch["X"], batch["mask"])
        loss = sum(terms.values())
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[1] < losses[0]


def test_it_overwrites_only_its_own_export_and_drops_what_has_gone_bad(out, capsys):
    assert main(["export", str(out), "--format", "clam", "--to", str(out / "means")]) == 2
    assert "a new folder" in capsys.readouterr().err

    export(out, "clam")
    with h5py.File(out / "means/h5_files/s0.h5", "r+") as h5:
        h5["features"][0] = 0
    to, dataset, _ = export(out, "clam")
    assert len(dataset) == 2  # the titles, and one slide
    assert not list(to.glob("*_files/s0.*"))


def test_a_second_export_writes_only_what_is_missing(out):
    to, *_ = export(out, "clam")
    before = {path.name: path.stat().st_mtime_ns for path in to.glob("*_files/*")}
    (to / "pt_files/s0.pt").write_bytes(b"PK")

    export(out, "clam")
    rewritten = {path.name for path in to.glob("*_files/*") if path.stat().st_mtime_ns != before[path.name]}
    assert rewritten == {"s0.h5", "s0.pt"}
    assert not (to / ".work").exists()


@pytest.mark.parametrize(
    ("encoder", "pooling", "stamp", "trident"),
    [
        ("virchow", None, "virchow-full", "virchow"),
        ("virchow", "cls", "virchow", "virchow_wsi_features"),
        ("virchow2", None, "virchow2_wsi_features", "virchow2"),
        ("virchow2", "cls", "virchow2", "virchow2-cls"),
        ("chief_ctranspath", None, "chief-ctranspath", "ctranspath"),
        ("ctranspath", None, "ctranspath", "ctranspath_wsi_features"),
        ("uni2-h", None, "uni2", "uni_v2"),
        ("uni", "mean", "uni_wsi_features", "uni"),
        ("prov-gigapath", None, "gigapath", "gigapath"),
        ("midnight12k", None, "midnight12k", "midnight12k_wsi_features"),
    ],
)
def test_other_tools_names_go_only_to_the_features_that_they_mean(encoder, pooling, stamp, trident):
    preset = preset_of(encoder)
    recipe = Recipe(encoder, {}, preset.preprocessing.settings(), pooling or preset.pooling, "fp32")
    assert name_in("stamp", encoder, recipe) == stamp
    assert name_in("trident", encoder, recipe) == trident
    assert name_in("clam", encoder, recipe) == encoder


@pytest.mark.parametrize("scan_mpp", [0.2527, 0.2456, 0.499, 0.25])
def test_stamps_titan_finds_each_patch_in_a_cell_of_its_own(tmp_path, scan_mpp):
    columns = {"case_id": ["p", "p", "q"], "label": ["x", "X", "y"], "stain": ["HE", "PAS", "HE"], "FILENAME": "def"}
    bags = {name: np.ones((900, 4)) for name in "abc"}
    forge_features(tmp_path / "out", "conch_v15", bags, columns, dict.fromkeys(bags, scan_mpp))

    to, dataset, _ = export(tmp_path / "out", "stamp")
    with h5py.File(to / "conch1_5/a.h5") as h5:  # the arithmetic is STAMP's, and then TITAN's
        mpp = h5.attrs["tile_size_um"] / h5.attrs["tile_size_px"]
        cells = (h5["coords"][:] / np.float32(mpp)).astype(int) // int(256 / mpp)
    assert cells.tolist() == [[x, y] for y in range(30) for x in range(30)]

    patients = (to / "clini_table.csv").read_text("utf-8-sig").split()
    assert patients == ["PATIENT,case_id,label", "p,p,x", "q,q,y"]
    first_slide = dict(zip(dataset[0], dataset[1], strict=True))
    assert first_slide["listed_FILENAME"] == "d"


def test_names_that_differ_stay_apart():
    names = file_names(["a", "A", "_a", "dataset.csv", "=b", "_=b"], RESERVED_NAMES)
    assert names == {"A": "A", "a": "__a", "_a": "_a", "dataset.csv": "_dataset.csv", "=b": "__=b", "_=b": "_=b"}
