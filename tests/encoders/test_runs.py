"""Encoders' options in whole runs."""

import json
import sys

import numpy as np
import openslide
import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import load_file

import wsi_features
from tests.models import convolution
from tests.support import as_arguments, extract, hub_file, model, relative_distance, run, section, tissue, write_slide
from wsi_features import WsiFeaturesError, load_features


def test_float16_halves_the_values_and_overflow_is_never_done(cohort, tmp_path):
    extract(**cohort, store_dtype="float16")
    extract(**cohort | {"out": tmp_path / "full"})
    tensor = torch.load(cohort["out"] / "means/pt_files/s0.pt")
    assert tensor.dtype == torch.float16
    np.testing.assert_array_equal(tensor, load_features(tmp_path / "full", "s0").features.astype(np.float16))

    outcome = extract("huge", **cohort, store_dtype="float16")["s0"]
    assert outcome.state == "failed"
    assert "--store-dtype float32" in outcome.remedy
    assert extract("huge", **cohort)["s0"].state == "done"


def test_a_users_tokens_are_pooled_or_stored_whole(cohort, tmp_path):
    extract("quarters", **cohort, pooling="tokens", checkpoint_seconds=0)
    extract("quarters", **cohort | {"out": tmp_path / "mean"})
    tokens = torch.load(cohort["out"] / "quarters/pt_files/s0.pt")
    assert tokens.shape == (36, 4, 3)
    np.testing.assert_allclose(tokens.mean(1), load_features(tmp_path / "mean", "s0").features, atol=1e-6)

    with pytest.raises(WsiFeaturesError, match="pooling was tokens and is now mean"):
        extract("quarters", **cohort)
    for name in ("quarters", "means"):
        with pytest.raises(WsiFeaturesError, match="--pooling cls"):
            extract(name, **cohort, pooling="cls")
    with pytest.raises(WsiFeaturesError, match="It has mean, tokens"):
        wsi_features.extract(**cohort, pooling="cls")


def test_differing_grids_stop_the_run_before_any_download(cohort):
    with pytest.raises(WsiFeaturesError, match=r"uni_v1: 256 px.*virchow2: 224 px.*--mpp and --patch-size"):
        wsi_features.extract(cohort["csv"], out=cohort["out"], encoder=["uni_v1", "virchow2"])


@pytest.mark.parametrize(("mpp", "warned"), [(None, False), (2, True)])
def test_a_resolution_far_from_the_models_own_is_warned_of(tmp_path, caplog, mpp, warned):
    write_slide(tmp_path / "a.svs", tissue(224, 224))
    torch.save(timm.create_model("vit_small_patch16_224").state_dict(), tmp_path / "w.pth")
    options = {"encoder": "lunit-vits16", "weights": tmp_path / "w.pth", "backend": "eager"}
    wsi_features.extract(slides=tmp_path, out=tmp_path / "out", mpp=mpp, **options)
    assert ("far from the resolution" in caplog.text) == warned
    assert load_features(tmp_path / "out", "a").patch_size_level0 == (896 if warned else 224)


def test_remote_code_runs_only_when_trusted(cohort, tmp_path):
    repository = tmp_path / "repository"
    marker = tmp_path / "ran"
    config = transformers.ViTConfig(hidden_size=12, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    transformers.ViTModel(config).save_pretrained(repository, save_original_format=False)
    transformers.ViTImageProcessor().save_pretrained(repository)
    settings = json.loads((repository / "config.json").read_text()) | {"auto_map": {"AutoModel": "own.Own"}}
    (repository / "config.json").write_text(json.dumps(settings))
    (repository / "own.py").write_text(
        f"import transformers\nopen({str(marker)!r}, 'w')\nclass Own(transformers.ViTModel): pass\n"
    )

    arguments = ["extract", *as_arguments(cohort), "--encoder", f"hf:{repository}", "--backend", "eager"]
    result = run(*arguments)
    assert result.returncode == 2
    assert "--trust-remote-code" in result.stderr
    assert not marker.exists()

    result = run(*arguments, "--trust-remote-code", env={"HF_MODULES_CACHE": str(tmp_path / "modules")})
    assert result.returncode == 0, result.stderr
    assert marker.exists(), result.stderr
    assert load_features(cohort["out"], "s0").features.shape == (36, 12)


def test_after_fetch_a_run_opens_no_connection(cohort, tmp_path):
    hub_file("timm/resnet18.a1_in1k")
    hub_file("facebook/dinov2-small")
    names = ["resnet18", "timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"]
    assert run("fetch", *names).stdout.count("ready for offline runs") == 3

    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def watch(event, arguments):\n"
        "    if event in ('socket.connect', 'socket.getaddrinfo', 'socket.sendto'):\n"
        f"        print(event, arguments, file=open({str(tmp_path / 'attempts')!r}, 'a'))\n"
        "        raise OSError('blocked by the test')\n"
        "sys.addaudithook(watch)\n"
        f"open({str(tmp_path / 'attempts')!r}, 'a')\n"
    )
    # OpenVINO keeps quiet by itself under CI=true, which would hide a failure of ours.
    environment = {
        "PYTHONPATH": str(tmp_path),
        "CI": "",
        "WSI_FEATURES_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_TELEMETRY": "",
    }
    cohort["csv"].write_text("slide_id\ns1\n")
    encoders = [f"--encoder={name}" for name in names]
    result = run("extract", *as_arguments(cohort), *encoders, "--device=cpu", env=environment)

    assert result.returncode == 0, result.stderr
    assert result.stderr.count("OpenVINO on cpu") == 3, result.stderr
    assert (tmp_path / "attempts").read_text() == ""


@pytest.fixture
def varied_cohort(cohort, tmp_path):
    for number, side in enumerate((400, 300)):
        shades = tissue(side // 10, side // 10, number).repeat(10, 0).repeat(10, 1)
        write_slide(tmp_path / f"s{number}.svs", tissue(side, side) // 4 + shades // 2)
    return cohort | {"backend": "auto"}


def test_int8_is_calibrated_once_reported_and_kept_with_the_output(varied_cohort, tmp_path, caplog):
    cohort = varied_cohort
    with caplog.at_level("INFO", "wsi_features"):
        extract("convolution", **cohort, precision="int8", limit=1)
        (stored,) = cohort["out"].glob("convolution/int8-*.npz")
        extract("convolution", **cohort)
    assert caplog.text.count("calibrating") == 1
    assert caplog.text.count("held-out patches") == 2

    extract("convolution", **cohort | {"out": tmp_path / "exact"})
    ours = load_features(cohort["out"], "s1")
    exact = load_features(tmp_path / "exact", "s1")
    assert ours.recipe["int8_sha256"]
    assert 1e-4 < relative_distance(ours.features, exact.features) < 0.05

    stored.unlink()
    with pytest.raises(WsiFeaturesError, match="int8_sha256 was"):
        extract("convolution", **cohort)


def test_int8_is_refused_below_the_floor_or_without_its_extra(varied_cohort, monkeypatch):
    with pytest.raises(WsiFeaturesError, match=r"strays too far.*floor is 0\.95"):
        extract("lopsided", **varied_cohort, precision="int8")
    assert not (varied_cohort["out"] / "lopsided").exists()

    monkeypatch.setitem(sys.modules, "nncf", None)
    with pytest.raises(WsiFeaturesError, match=r"\[int8\]"):
        extract("convolution", **varied_cohort, precision="int8")


@pytest.mark.parametrize(
    ("encoder", "prefix"), [("resnet18", "model."), (model("convolution"), "module.net.backbone.")]
)
def test_a_checkpoint_whose_keys_share_a_prefix_is_the_same_model(tmp_path, encoder, prefix):
    state = load_file(hub_file("timm/resnet18.a1_in1k")) if encoder == "resnet18" else convolution().state_dict()
    torch.save({"state_dict": {prefix + key: value for key, value in state.items()}}, tmp_path / "w.ckpt")
    write_slide(tmp_path / "a.svs", tissue(256, 256))
    for out, weights in (("prefixed", tmp_path / "w.ckpt"), ("plain", None)):
        wsi_features.extract(slides=tmp_path, out=tmp_path / out, encoder=encoder, weights=weights, backend="eager")

    prefixed = load_features(tmp_path / "prefixed", "a")
    plain = load_features(tmp_path / "plain", "a")
    np.testing.assert_array_equal(prefixed.features, plain.features)


FOR_TRANSFORMERS_4 = """
import torch, transformers

class Settings(transformers.PretrainedConfig):
    model_type = "older"

class Older(transformers.PreTrainedModel):  # it never calls post_init, and computes a buffer
    config_class = Settings
    def __init__(self, config):
        super().__init__(config)
        self.layer = torch.nn.Linear(3, 3, bias=False)
        self.register_buffer("offsets", torch.arange(3.0), persistent=False)
    def forward(self, pixel_values):
        pooled = self.layer(pixel_values.mean((2, 3))) + self.offsets
        return transformers.modeling_outputs.BaseModelOutputWithPooling(pooled[:, None], pooled)
"""


@pytest.mark.parametrize("first_line", ["", "from transformers.modeling_utils import find_pruneable_heads_and_indices"])
def test_code_for_transformers_4_is_loaded_or_its_fault_is_named(cohort, tmp_path, monkeypatch, first_line):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    repository = tmp_path / f"older{len(first_line)}"  # each case needs its own name as a module
    transformers.ViTImageProcessor().save_pretrained(repository)
    (repository / "older.py").write_text(first_line + FOR_TRANSFORMERS_4)
    classes = {"AutoConfig": "older.Settings", "AutoModel": "older.Older"}
    settings = {"model_type": "older", "auto_map": classes, "transformers_version": "4.40.1"}
    (repository / "config.json").write_text(json.dumps(settings))
    torch.save({"layer.weight": torch.zeros(3, 3)}, repository / "pytorch_model.bin")

    options = cohort | {"encoder": f"hf:{repository}", "backend": "eager", "trust_remote_code": True}
    if first_line:
        with pytest.raises(WsiFeaturesError, match=r"fails under transformers 5.*find_pruneable.*saved with 4\.40\.1"):
            wsi_features.extract(**options)
    else:
        wsi_features.extract(**options)
        assert load_features(cohort["out"], "s0").features[0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("encoder", "side"), [("resnet50_trunc", 224), ("resnet50_baseline", 256)])
def test_the_default_weights_give_what_a_clam_style_loop_gives(tmp_path, encoder, side):
    """The loop is OpenSlide, and torchvision's transforms and network."""
    network = torchvision.models.resnet50().eval()
    network.load_state_dict(load_file(hub_file("timm/resnet50.tv_in1k")))
    slide = write_slide(tmp_path / "a.svs", section())
    wsi_features.extract(slide, out=tmp_path / "out", encoder=encoder)
    ours = load_features(tmp_path / "out", "a")

    steps = torchvision.transforms
    normalise = steps.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepare = steps.Compose([steps.Resize(side), steps.ToTensor(), normalise])
    up_to_layer3 = torch.nn.Sequential(*list(network.children())[:7])
    with openslide.OpenSlide(slide) as opened, torch.no_grad():
        patches = [prepare(opened.read_region(xy, 0, (256, 256)).convert("RGB")) for xy in ours.coords.tolist()]
        expected = up_to_layer3(torch.stack(patches)).mean((2, 3))
    assert relative_distance(ours.features, expected.numpy()) < 3e-3
