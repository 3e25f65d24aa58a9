"""Every preset's size, shape and preprocessing, against facts written down in the tests."""

import json
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.encoders.reference_inputs import PATCHES, SHALLOW, reference_inputs
from tests.support import ROOT, run
from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import Models
from wsi_features.base.pixels import Picture
from wsi_features.cli.encoders import markdown
from wsi_features.encoders.backends.network import Network
from wsi_features.encoders.catalogue.presets import preset_of, presets
from wsi_features.encoders.vision.pooling import pooled
from wsi_features.encoders.vision.resolve import resolve


def skeleton(preset):
    with torch.device("meta"):
        return import_module(f"wsi_features.encoders.vision.{preset.loader}_models").skeleton(preset).eval()


@pytest.mark.parametrize("name", presets())
def test_each_preset_has_its_stated_size_and_its_authors_preprocessing(name):
    preset = presets()[name]
    model = skeleton(preset)
    steps = preset.preprocessing
    assert sum(parameter.numel() for parameter in model.parameters()) == preset.parameters

    images = torch.empty(2, 3, *steps.prepared_shape((256, 256)), device="meta")
    assert pooled(model, preset.pooling, name)(images).shape == (2, preset.dimensions)

    ours = (steps.prepare(Picture(PATCHES[0], (300, 300))) / 255 - steps.mean) / steps.std
    expected = reference_inputs(name)[0].permute(1, 2, 0).numpy()
    error = np.abs(ours - expected) * steps.std * 255  # in 8-bit levels
    assert error.max() < 2.01
    assert error.mean() < 0.02

    assert preset.licence
    assert preset.gpu_precision in ("tf32", "fp16", "bf16")


def on_a_fake_gpu(build, steps):
    """Built on the CPU and then moved, as in a run. The meta device has no values, but refuses the CPU's tensors."""
    network = Network(build(), steps).to("meta")
    with torch.inference_mode():
        return network(torch.empty(2, *steps.prepared_shape((256, 256)), 3, dtype=torch.uint8, device="meta"))


def architecture(preset):
    return json.dumps([preset.loader, preset.architecture, preset.arguments, preset.head], sort_keys=True)


@pytest.mark.parametrize("name", {architecture(preset): name for name, preset in presets().items()}.values())
def test_no_tensor_of_any_architecture_stays_on_the_cpu(name, monkeypatch):
    monkeypatch.setattr(torch.nn.init, "_no_grad_trunc_normal_", lambda tensor, *_, **__: tensor)  # it is slow
    preset = presets()[name]
    if preset.loader == "transformers" or preset.architecture.startswith("vit_"):
        depth = "num_hidden_layers" if preset.loader == "transformers" else "depth"
        preset = replace(preset, arguments=preset.arguments | {depth: 1})
    loader = import_module(f"wsi_features.encoders.vision.{preset.loader}_models")
    features = on_a_fake_gpu(lambda: pooled(loader.skeleton(preset), preset.pooling, name), preset.preprocessing)
    assert features.device.type == "meta"
    assert features.shape == (2, preset.dimensions)


def test_that_would_notice_a_tensor_that_stays():
    class Forgetful(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.ones(3, 1, 1)

        def forward(self, images):
            return images * self.table

    with pytest.raises(RuntimeError, match="device"):
        on_a_fake_gpu(Forgetful, presets()["resnet18"].preprocessing)


@pytest.mark.parametrize(
    ("name", "blocks", "heads", "table", "prefix", "fc1", "fc2"),
    [
        ("uni_v1", 24, 16, (197, 1024), 1, 4096, 4096),
        ("keep", 24, 16, (197, 1024), 1, 4096, 4096),
        ("uni_v2", 24, 24, (256, 1536), 9, 8192, 4096),
        ("conch_v1", 12, 12, (785, 768), 1, 3072, 3072),
        ("conch_v15", 24, 16, (785, 1024), 1, 4096, 4096),
        ("virchow", 32, 16, (257, 1280), 1, 6832, 3416),
        ("virchow2", 32, 16, (261, 1280), 5, 6832, 3416),
        ("gigapath", 40, 24, (197, 1536), 1, 8192, 4096),
        ("hoptimus1", 40, 24, (256, 1536), 5, 8192, 4096),
        ("h0-mini", 12, 12, (256, 768), 5, 4096, 2048),
        ("gpfm", 24, 16, (257, 1024), 1, 4096, 4096),
        ("kaiko-vitl14", 24, 16, (1369, 1024), 5, 4096, 4096),
    ],
)
def test_what_strict_loading_cannot_see(name, blocks, heads, table, prefix, fc1, fc2):
    model = skeleton(presets()[name])
    block = model.trunk.blocks[0]
    assert len(model.trunk.blocks) == blocks
    assert block.attn.num_heads == heads
    assert model.trunk.pos_embed.shape[1:] == table
    assert model.prefix == prefix
    assert block.mlp.fc1.out_features == fc1
    assert block.mlp.fc2.in_features == fc2
    assert block.norm1.eps == 1e-6
    assert isinstance(block.mlp.act, nn.SiLU if fc1 == 2 * fc2 else nn.GELU)


def test_the_two_ctranspaths_are_told_apart(tmp_path, monkeypatch):
    with pytest.raises(RunError, match=r"chief_ctranspath here.*--weights"):
        resolve(Models(("ctranspath",)))

    monkeypatch.setattr(
        "wsi_features.encoders.catalogue.weights.sha256",
        lambda _: presets()["ctranspath"].not_sha256["chief_ctranspath"],
    )
    with pytest.raises(RunError, match="Use --encoder chief_ctranspath"):
        resolve(Models(("ctranspath",), (__file__,)))


@pytest.mark.parametrize(("name", "variable"), [("uni_v1", "UNI_CKPT_PATH"), ("conch_v1", "CONCH_CKPT_PATH")])
def test_clams_variables_name_the_weights_and_their_digest_is_remembered(tmp_path, monkeypatch, name, variable):
    import hashlib

    path = tmp_path / "w.safetensors"
    save_file({"a": torch.ones(1)}, path)
    monkeypatch.setenv(variable, str(path))
    first = resolve(Models((name,)))[0].identity
    assert first == {"weights_sha256": hashlib.sha256(path.read_bytes()).hexdigest()}

    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert resolve(Models((name,)))[0].identity == first

    save_file({"a": torch.zeros(1)}, path)
    assert resolve(Models((name,)))[0].identity != first


def test_other_tools_names_work():
    ours_by_theirs = {
        "resnet50": "resnet50_trunc",
        "conch_v1_5": "conch_v15",
        "H-optimus-0": "hoptimus0",
        "kaiko_vits8": "kaiko-vits8",
    }
    for theirs, ours in ours_by_theirs.items():
        assert preset_of(theirs).about == presets()[ours].about


def test_the_table_needs_no_torch_and_the_docs_hold_it():
    result = run("encoders", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    rows = json.loads(result.stdout)
    assert len(rows) >= 30
    assert " torch\n" not in result.stderr
    tested = {row["name"] for row in rows if row["real_weights_tested"]}
    assert tested == {"resnet18", "resnet50_trunc", "resnet50_baseline", "dinov2_small"}

    table = run("encoders").stdout
    assert all(row["name"] in table for row in rows)
    assert markdown() in (ROOT / "docs" / "encoders.md").read_text(), "paste `wsi-features encoders --markdown` there"


def test_openpaths_training_checkpoint_is_read_from_its_chunks(tmp_path):
    from wsi_features.encoders.catalogue import weights
    from wsi_features.encoders.vision import timm_models

    preset = presets()["openpath"]
    preset = replace(preset, arguments=preset.arguments | SHALLOW | {"embed_dim": 48})
    trunk = timm_models.skeleton(preset).trunk.eval()

    state = trunk.state_dict()
    state["register_tokens"] = state.pop("reg_token")
    state["mask_token"] = torch.zeros(1, 48)
    state["pos_embed"] = torch.cat([torch.zeros(1, 1, 48), state["pos_embed"]], dim=1)
    teacher = {"dino_head.weight": torch.ones(1)}
    for key, value in state.items():
        key = key.replace("mlp.fc1", "mlp.w12").replace("mlp.fc2", "mlp.w3")
        key = key.replace("blocks.0", "blocks.0.0").replace("blocks.1", "blocks.1.1")
        teacher["backbone." + key] = value
    torch.save({"teacher": teacher}, tmp_path / "a.pth")

    model = weights.load([tmp_path / "a.pth"], lambda state: timm_models.build(preset, state), preset.take).eval()
    images = reference_inputs("openpath")
    torch.testing.assert_close(model(images), trunk(images))
