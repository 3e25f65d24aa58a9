"""Each site is spoken of once, and the advice fits what was already held out."""

import h5py
import numpy as np
import pandas as pd
import pytest

from tests.training.cohorts import patients
from wsi_features import train
from wsi_features.cli.main import main

pytestmark = pytest.mark.usefixtures("without_figures")

COUNT = 72
SITES = np.array(["AA", "BB", "CC"])[np.arange(COUNT) % 3]
# Of each site's 24 patients, 3, 12 and 21 are positive.
LABELS = (np.arange(COUNT) // 3 < np.tile([3, 12, 21], COUNT // 3)).astype(int)


def trained(out, **options):
    return train(out, "y", out.parent / "model", model="linear", **options)


def site_warnings(result):
    return [text for text in result.warnings if "alone predicts" in text]


@pytest.mark.parametrize(
    ("named", "checked"),
    [(np.char.add("Hospital ", SITES), ["site:site"]), (np.sort(SITES), ["site:site", "site:barcode_site"])],
)
def test_the_barcodes_site_is_checked_only_if_no_column_repeats_it(tmp_path, named, checked):
    out = tmp_path / "features"
    out.mkdir()
    ids = [f"TCGA-{site}-{number:04}" for number, site in enumerate(SITES)]
    for name, rows in zip(ids, np.random.default_rng(0).standard_normal((COUNT, 6, 8)), strict=True):
        with h5py.File(out / f"{name}-01Z-00-DX1.h5", "w") as h5:
            h5["features"] = rows

    result = trained(out, clinical=pd.DataFrame({"case_id": ids, "site": named, "y": LABELS}))
    assert [title for title in result.predictions if title.startswith("site:")] == checked


def test_a_scanner_that_was_held_out_with_its_site_needs_no_further_training(tmp_path):
    result = trained(patients(tmp_path / "out", COUNT, y=LABELS, site=SITES, scanner=np.char.lower(SITES)))
    assert len(site_warnings(result)) == 2
    assert "--hold-out-by" not in result.page.read_text()


@pytest.mark.parametrize(
    ("design", "verdict"),
    [({"hold_out_by": "site"}, "to expect at a new hospital"), ({"test_on": "site=BB"}, "It may differ at another")],
)
def test_sites_that_were_held_out_are_not_warned_of(tmp_path, design, verdict):
    result = trained(patients(tmp_path / "out", COUNT, y=LABELS, site=SITES), **design)
    assert site_warnings(result) == []
    assert verdict in result.page.read_text()


def test_the_terminal_details_only_the_leading_model(tmp_path, capsys):
    signal = np.random.default_rng(0).standard_normal(COUNT)
    out = patients(tmp_path / "out", COUNT, signal, months=np.exp(-signal), dead=LABELS, age=40 + np.arange(COUNT) % 30)
    options = ["--time=months", "--event=dead", "--model=linear", "--covariate=age", "--folds=2", "--learning-curve"]

    assert main(["train", str(out), "--to", str(tmp_path / "model"), *options]) == 0

    said = capsys.readouterr()
    assert said.out.count("High against low risk") == 1
    assert said.out.count("Learning curve of") == 1
    assert said.err.count("is trained") == 6
