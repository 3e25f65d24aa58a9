"""`aggregate` and `load_vectors`: one vector for each slide or patient."""

import os
import signal

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.support import (
    DATA,
    extract,
    extract_arguments,
    forge_features,
    glass,
    needs_data,
    peak_megabytes,
    run,
    running,
    section,
    tissue,
    wait_until,
    write_slide,
)
from tests.vectors.user_methods import USER_METHODS
from wsi_features import WsiFeaturesError, aggregate, load_features, load_vectors
from wsi_features.encoders.catalogue.presets import presets
from wsi_features.encoders.vision.timm_models import skeleton


@pytest.fixture
def study(tmp_path):
    for number, name in enumerate("abc"):
        write_slide(tmp_path / f"{name}.svs", tissue(512 + 256 * number, 512, number))
    write_slide(tmp_path / "blank.svs", glass(512, 512))
    (tmp_path / "list.csv").write_text("slide_id,Case ID\na,24/1\nb,24/1\nc,007\nblank,007\n")
    (tmp_path / "own.py").write_text(USER_METHODS)
    options = {"csv": tmp_path / "list.csv", "out": tmp_path / "out"}
    extract(**options)
    return options


def rows(count, width, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


def stored(path, name):
    with h5py.File(path) as h5:
        return h5[name][:]


def test_pooling_by_slide_and_by_patient(study):
    out = study["out"]
    assert run("aggregate", out, "--with", "mean", "--with", "max").returncode == 0
    assert run("aggregate", out, "--with", "mean", "--by", "case_id").returncode == 0

    features = {name: load_features(out, name).features for name in "abc"}
    means = [values.mean(0) for values in features.values()]
    assert stored(out / "means/vectors/mean.h5", "ids").tolist() == [b"a", b"b", b"c"]
    np.testing.assert_allclose(stored(out / "means/vectors/mean.h5", "features"), means, 1e-5)
    np.testing.assert_array_equal(load_vectors(out, "max").loc["b"], features["b"].max(0))

    patients = load_vectors(out, "mean", by="case_id")
    assert (out / "means/vectors/mean-by-case_id.h5").exists()
    assert list(patients.index) == ["24/1", "007"]
    np.testing.assert_allclose(patients.loc["24/1"], np.concatenate([features["a"], features["b"]]).mean(0), 1e-5)

    with pytest.raises(WsiFeaturesError, match="Name the method"):
        load_vectors(out)


def test_a_slide_that_is_redone_changes_only_its_own_and_its_patients(study, tmp_path, caplog):
    out = study["out"]
    aggregate(out)
    aggregate(out, by="case_id")

    write_slide(tmp_path / "b.svs", tissue(512, 512, 9))
    extract(**study, redo_changed=True)
    assert list(load_vectors(out, "mean").index) == ["a", "c"]
    assert "1 vector(s) are left out" in caplog.text
    assert run("verify", out).stdout.count("have changed since") == 2

    assert [outcome.id for outcome in aggregate(out) if outcome.state == "done" and not outcome.skipped] == ["b"]
    assert [outcome.id for outcome in aggregate(out, by="case_id") if not outcome.skipped] == ["24/1"]
    assert run("verify", out).returncode == 0


def test_a_patient_with_an_unfinished_slide_is_left_out_and_named(study, tmp_path):
    out = study["out"]
    aggregate(out, by="case_id")
    study["csv"].write_text(study["csv"].read_text() + "gone,007\n")
    extract(**study)
    assert list(load_vectors(out).index) == ["24/1"]

    result = run("aggregate", out, "--with", "mean", "--by", "case_id")
    assert result.returncode == 1
    assert "007: It is left out, since the means features of gone" in result.stdout
    assert stored(out / "means/vectors/mean-by-case_id.h5", "ids").tolist() == [b"24/1"]

    (tmp_path / "kept.csv").write_text("slide_id\nc\n")
    aggregate(out, by="case_id", csv=tmp_path / "kept.csv")
    assert sorted(load_vectors(out).index) == ["007", "24/1"]  # a subset does not shrink the table


def test_damage_is_found_and_repaired_and_exports_carry_the_vectors(study, tmp_path):
    out = study["out"]
    aggregate(out)
    aggregate(out, by="case_id")

    with h5py.File(out / "means/vectors/mean.h5", "r+") as h5:
        h5["features"][1, 2] += 1
    (out / "means/vectors/mean/a.h5").write_bytes(b"")
    assert "do not match their checksum" in run("verify", out).stdout
    aggregate(out)
    assert run("verify", out).returncode == 0

    (tmp_path / "kept.csv").write_text("slide_id\na\nc\n")
    result = run("export", out, "--format", "clam", "--to", tmp_path / "e", "--csv", tmp_path / "kept.csv")
    assert stored(tmp_path / "e/vectors/mean.h5", "ids").tolist() == [b"a", b"c"]
    assert stored(tmp_path / "e/vectors/mean-by-case_id.h5", "ids").tolist() == [b"007"]
    assert "24/1" in result.stderr

    with h5py.File(out / "means/h5_files/c.h5", "r+") as h5:
        h5["features"][0, 0] += 1
    assert "checksum" in aggregate(out, "max")[-1].reason


def test_the_users_own_methods(study, tmp_path):
    out = study["out"]
    script = tmp_path / "own.py"
    aggregate(out, [f"{script}:leftmost", f"{script}:median"])
    features = load_features(out, "c").features
    np.testing.assert_allclose(load_vectors(out, "median").loc["c"], np.median(features, axis=0), 1e-5)
    assert stored(out / "means/vectors/leftmost/c.h5", "attention").tolist() == list(range(len(features)))

    with pytest.raises(WsiFeaturesError, match="depends on the number of patches"):
        aggregate(out, f"{script}:wrong")

    script.write_text(USER_METHODS.replace("0.5", "1.0"))  # the median becomes the maximum
    with pytest.raises(WsiFeaturesError, match="its code differ"):
        aggregate(out, f"{script}:median")
    aggregate(out, f"{script}:median", overwrite=True)
    np.testing.assert_allclose(load_vectors(out, "median").loc["c"], features.max(0))


def test_a_kill_keeps_the_finished_vectors_and_a_crash_costs_one(study, tmp_path):
    out = study["out"]
    method = f"{tmp_path}/own.py:leftmost"
    with running("aggregate", out, "--with", method, env={"TEST_BAG_SECONDS": "0.5"}) as process:
        wait_until(lambda: (out / "means/vectors/leftmost/a.h5").exists())
        os.killpg(process.pid, signal.SIGKILL)

    # Only the slide c has 8 patches.
    result = run("extract", *extract_arguments(study, slide_encoder=method), env={"TEST_CRASH_AT": "8"})
    assert result.returncode == 1
    assert "means/leftmost: 2 done (1 skipped as already done), 1 empty, 1 failed" in result.stdout
    assert run("status", out).returncode == 0
    assert list(load_vectors(out).index) == ["a", "b"]


@needs_data
def test_clams_real_checkpoint(tmp_path):
    features = stored(DATA / "matched/clam/features/CMU-1-Small-Region.h5", "features")
    forge_features(tmp_path, "resnet50_trunc", {"a": features})
    checkpoint = DATA / "weights/clam_sb_lung_demo.pt"
    aggregate(tmp_path, "clam", weights=checkpoint)

    state = {key.replace(".module", ""): value.numpy() for key, value in torch.load(checkpoint, "cpu").items()}
    logits = state["classifiers.weight"] @ load_vectors(tmp_path).loc["a"].to_numpy() + state["classifiers.bias"]
    scores = stored(tmp_path / "resnet50_trunc/vectors/clam/a.h5", "scores")[:, 0]
    np.testing.assert_allclose([*logits, *scores[:2]], [10.3488, -14.6958, -25.5795, -25.5127], atol=2e-3)
    assert scores.argmax() == 49


@needs_data
def test_chiefs_real_checkpoint_and_eagle(tmp_path):
    features = stored(DATA / "mil/TCGA-QG-A5YV.ctranspath.h5", "feats").astype(np.float32)
    checkpoint = DATA / "weights/chief_survival_fold0.pt"
    out = tmp_path / "chief"
    forge_features(out, "chief_ctranspath", {"a": features})
    aggregate(out, "chief", weights=checkpoint)

    vector = load_vectors(out).iloc[0]
    scores = stored(out / "chief_ctranspath/vectors/chief/a.h5", "scores")
    attention = stored(out / "chief_ctranspath/vectors/chief/a.h5", "attention")
    np.testing.assert_allclose([*vector.iloc[:2], *scores[:2, 0]], [0.0924, -0.1046, 0.5851, 0.4857], atol=2e-4)
    assert attention.argmax() == 516
    assert attention.sum() == pytest.approx(1)

    described = rows(len(features), 2560)
    for name, values in (("chief_ctranspath", features), ("virchow2", described)):
        forge_features(tmp_path / "eagle", name, {"a": values}, patch_size=224, mpp=2)
    aggregate(tmp_path / "eagle", "eagle", weights=checkpoint)
    top_patches = np.argsort(-scores[:, 0])[:25]
    wanted = described[top_patches, :1280].mean(0)  # of Virchow2's class tokens
    np.testing.assert_allclose(load_vectors(tmp_path / "eagle").loc["a"], wanted, atol=1e-6)


class Gate(nn.Module):
    """Gated attention whose scores are 40 times their usual size, so that the weights are far from even."""

    def __init__(self, width, inner):
        super().__init__()
        self.attention_a = nn.Sequential(nn.Linear(width, inner), nn.Tanh())
        self.attention_b = nn.Sequential(nn.Linear(width, inner), nn.Sigmoid())
        self.attention_c = nn.Linear(inner, 1)

    def forward(self, hidden):
        return (40 * self.attention_c(self.attention_a(hidden) * self.attention_b(hidden))).softmax(0)

    def state_dict(self, **options):
        state = super().state_dict(**options)
        for key in list(state):
            if key.startswith(options["prefix"] + "attention_c"):
                state[key] = 40 * state[key]
        return state


def feather(width, path):
    """Save a checkpoint in Feather's layout, and return the function that it computes on a whole bag."""
    torch.manual_seed(0)
    net = nn.ModuleDict({"patch_embed": nn.Sequential(nn.Linear(width, 512), nn.ReLU()), "global_attn": Gate(512, 384)})
    save_file(nn.ModuleDict({"model": net}).state_dict(), path)

    def forward(bag):
        hidden = net.patch_embed(bag)
        return (net.global_attn(hidden) * hidden).sum(0)

    return forward


def madeleine(width, path):
    """Do the same in MADELEINE's layout."""
    torch.manual_seed(0)
    layers = []
    for size in (512, 512, 2048):
        layers += [nn.Linear(512, size), nn.LayerNorm(size), nn.GELU(), nn.Identity()]
    heads = nn.ModuleList(Gate(512, 512) for _ in range(4))
    inner = nn.ModuleDict({"pre_attn": nn.Sequential(*layers), "attn": heads})
    net = nn.ModuleDict({"wsi_embedders": inner, "projector": nn.Linear(2048, 512)})
    torch.save(nn.ModuleDict({"module": net}).state_dict(), path)

    def forward(bag):
        values = inner.pre_attn(bag).view(-1, 512, 4)
        weights = torch.stack([inner.attn[head](values[..., head]) for head in range(4)], dim=-1)
        return net.projector((values * weights).sum(0).flatten())

    return forward


@pytest.mark.parametrize(
    ("make", "encoder"), [(feather, "conch_v15"), (feather, "uni_v1"), (madeleine, "conch_v1_224")]
)
def test_streamed_attention_equals_the_whole_bags(tmp_path, make, encoder):
    bag = rows(1500, presets()[encoder].dimensions)
    reference = make(bag.shape[1], tmp_path / "weights")
    forge_features(tmp_path / "out", encoder, {"a": bag})
    aggregate(tmp_path / "out", make.__name__, weights=tmp_path / "weights")

    expected = reference(torch.tensor(bag)).detach()
    np.testing.assert_allclose(load_vectors(tmp_path / "out").loc["a"], expected, atol=1e-4)


def test_a_huge_bag_streams(tmp_path):
    feather(1536, tmp_path / "weights")
    forge_features(tmp_path / "out", "uni_v2", {"a": np.tile(rows(1000, 1536), (100, 1))})
    for arguments in (["mean"], ["feather", "--weights", tmp_path / "weights"]):
        code, output, peak = peak_megabytes("aggregate", tmp_path / "out", "--with", *arguments)
        assert code == 0, output
        assert peak < 500, output
    (tmp_path / "out/uni_v2/h5_files/a.h5").unlink()


@pytest.mark.parametrize(
    ("encoder", "options", "message"),
    [
        ("uni_v1", {}, "has uni_v1"),
        ("conch_v15", {"patch_size": 256}, "conch_v15 with 256 px at 0.5"),
        ("conch_v15", {"pooling": "cls"}, "the pooling cls"),
    ],
)
def test_other_features_are_refused_with_the_right_command(tmp_path, encoder, options, message):
    forge_features(tmp_path, encoder, {"a": rows(2, 768)}, **options)
    with pytest.raises(WsiFeaturesError, match=f"conch_v15 at 512 px .*{message}.*extract .* --slide-encoder titan"):
        aggregate(tmp_path, "titan")
    assert not list(tmp_path.glob("*/vectors"))


@needs_data
def test_extract_chooses_the_features_and_does_both_steps(tmp_path):
    write_slide(tmp_path / "slides" / "a.svs", section(2048, 1536))
    torch.save(skeleton(presets()["chief_ctranspath"]).trunk.state_dict(), tmp_path / "patch.pth")

    arguments = ["--slides", tmp_path / "slides", "--out", tmp_path / "out"]
    arguments += ["--slide-encoder", "chief", "--backend", "eager"]
    arguments += ["--weights", f"chief_ctranspath={tmp_path}/patch.pth"]
    assert "--weights chief=PATH" in run("extract", *arguments).stderr
    assert not (tmp_path / "out").exists()

    arguments += ["--weights", f"chief={DATA}/weights/chief_survival_fold0.pt"]
    assert "Leave out --mpp" in run("extract", *arguments, "--mpp", 0.5).stderr
    assert "--slide-encoder=chief" in run("submit", *arguments, "--dry-run").stdout

    result = run("extract", *arguments, "--workers", 2)
    assert result.returncode == 0
    assert "chief_ctranspath/chief: 1 done" in result.stdout
    assert load_features(tmp_path / "out", "a").mpp == 1
    assert load_vectors(tmp_path / "out").shape == (1, 768)
