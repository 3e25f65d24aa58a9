"""Every preset against facts written here, and every loader family against a checkpoint in its authors' layout."""

import json
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torchvision import transforms

from tests.support import ROOT, relative_distance, run, tissue
from wsi_features.cli.models import markdown
from wsi_features.encoders.backends.backend import Backend, Hardware
from wsi_features.encoders.backends.network import Network
from wsi_features.encoders.catalogue import presets as preset_module
from wsi_features.encoders.catalogue.presets import preset_of, presets
from wsi_features.encoders.vision.pooling import pooled
from wsi_features.encoders.vision.resolve import resolve
from wsi_features.errors import RunError
from wsi_features.options.extracting import Models
from wsi_features.pixels import Picture

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
HALF = (0.5,) * 3, (0.5,) * 3
HOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HIBOU = (0.7068, 0.5755, 0.7220), (0.1950, 0.2316, 0.1816)
LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
RECIPES = {  # by the start of the name: resize, crop, filter, statistics
    "resnet50_baseline": (300, 300, "bilinear", IMAGENET),
    "resnet uni phikon openmidnight openpath ctranspath chief": (224, 224, "bilinear", IMAGENET),
    "conch_v1": (448, 448, "bicubic", CLIP),
    "conch_v15": (448, 448, "bilinear", IMAGENET),
    "virchow phikon_v2 gpfm keep": (224, 224, "bicubic", IMAGENET),
    "gigapath dinov2": (256, 224, "bicubic", IMAGENET),
    "dinov2_large_reg_336": (336, 336, "bicubic", IMAGENET),
    "hoptimus": (224, 224, "bilinear", HOPTIMUS),
    "h0-mini": (224, 224, "bicubic", HOPTIMUS),
    "hibou": (224, 224, "bicubic", HIBOU),
    "midnight kaiko": (224, 224, "bilinear", HALF),
    "lunit": (224, 224, "bilinear", LUNIT),
    "dinov3": (256, 256, "bicubic", IMAGENET),
    "plip quiltnet biomedclip conch_v1_224": (224, 224, "bicubic", CLIP),
    "rad-dino": (518, 518, "bicubic", ((0.5307,) * 3, (0.2583,) * 3)),
}
PATCHES = [tissue(300, 300, seed) for seed in range(2)]
SHALLOW = {"depth": 2}


def reference_inputs(name):
    starts = {start: recipe for names, recipe in RECIPES.items() for start in names.split() if name.startswith(start)}
    resize, crop, interpolation, statistics = starts[max(starts, key=len)]
    steps = [transforms.Resize(resize, transforms.InterpolationMode(interpolation)), transforms.CenterCrop(crop)]
    transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(*statistics)])
    return torch.stack([transform(Image.fromarray(patch)) for patch in PATCHES])


def skeleton(preset):
    with torch.device("meta"):
        return import_module(f"wsi_features.encoders.vision.{preset.loader}_models").skeleton(preset).eval()


@pytest.mark.parametrize("name", presets())
def test_each_preset_has_its_stated_size_and_its_authors_preprocessing(name):
    preset = presets()[name]
    model, steps = skeleton(preset), preset.preprocessing
    assert sum(parameter.numel() for parameter in model.parameters()) == preset.parameters
    images = torch.empty(2, 3, *steps.prepared_shape((256, 256)), device="meta")
    assert pooled(model, preset.pooling, name)(images).shape == (2, preset.dimensions)
    ours = (steps.prepare(Picture(PATCHES[0], (300, 300))) / 255 - steps.mean) / steps.std
    error = np.abs(ours - reference_inputs(name)[0].permute(1, 2, 0).numpy()) * steps.std * 255
    assert error.max() < 2.01 and error.mean() < 0.02
    assert preset.licence and preset.gpu_precision in ("tf32", "fp16", "bf16")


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
    assert features.device.type == "meta" and features.shape == (2, preset.dimensions)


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
    assert (len(model.trunk.blocks), block.attn.num_heads, model.trunk.pos_embed.shape[1:], model.prefix) == (
        blocks,
        heads,
        table,
        prefix,
    )
    assert (block.mlp.fc1.out_features, block.mlp.fc2.in_features, block.norm1.eps) == (fc1, fc2, 1e-6)
    assert isinstance(block.mlp.act, nn.SiLU if fc1 == 2 * fc2 else nn.GELU)


@pytest.fixture
def embed(tmp_path, monkeypatch):
    """Saves a checkpoint and runs the preset on it, cut down to two blocks."""
    torch.manual_seed(0)

    def embed(name, state, pooling=None, shallow=SHALLOW, compiled=False):
        shortened = replace(presets()[name], arguments=presets()[name].arguments | shallow)
        monkeypatch.setattr(preset_module, "presets", lambda: {name: shortened})
        torch.save(state, tmp_path / (shortened.files or ["pytorch_model.bin"])[0].rpartition("/")[2])
        (item,) = resolve(Models((name,), (str(tmp_path),), pooling=pooling))
        backend = Backend(item, "fp32", Hardware(["cpu"], 2, 8, compiled), lambda _: None)
        return backend.submit([item.preprocessing.prepare(Picture(patch, (300, 300))) for patch in PATCHES])()

    with torch.no_grad():
        yield embed


def shaken(model):
    """Fresh LayerScales and norms would hide a mistake in loading them."""
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.02)
    return model.eval()


def prefixed(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def assert_close(ours, expected):
    assert ours.shape == expected.shape
    assert relative_distance(ours.reshape(2, -1), expected.reshape(2, -1).numpy()) < 2e-3


@pytest.mark.parametrize("pooling", [None, "cls", "mean", "tokens"])
def test_virchow2_in_every_pooling(embed, pooling):
    options = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU, "init_values": 1e-5, "global_pool": ""}
    model = shaken(
        timm.create_model("vit_huge_patch14_224", mlp_ratio=5.3375, reg_tokens=4, num_classes=0, depth=1, **options)
    )
    tokens = model(reference_inputs("virchow2"))
    expected = {"cls": tokens[:, 0], "mean": tokens[:, 5:].mean(1), "tokens": tokens[:, 5:]}
    expected[None] = torch.cat([expected["cls"], expected["mean"]], 1)
    assert_close(
        embed("virchow2", model.state_dict(), pooling, {"depth": 1}, compiled=pooling == "tokens"), expected[pooling]
    )


def attend(query, keys, values):
    """One query and eight heads, written out."""
    query, keys, values = (part.unflatten(-1, (8, -1)) for part in (query, keys, values))
    shares = (torch.einsum("hd,nthd->nht", query[0], keys) / query.shape[-1] ** 0.5).softmax(-1)
    return torch.einsum("nht,nthd->nhd", shares, values).flatten(1)


def pooler_parts(size, width, **layers):
    parts = nn.ModuleDict({"ln_q": nn.LayerNorm(size), "ln_k": nn.LayerNorm(width), **layers})
    parts.query = nn.Parameter(torch.randn(1, size))
    return shaken(parts), shaken(nn.LayerNorm(size))


def test_conch(embed):
    trunk = shaken(timm.create_model("vit_base_patch16_224", img_size=448, num_classes=0, **SHALLOW))
    pooler, norm = pooler_parts(512, 768, attn=nn.MultiheadAttention(512, 8, kdim=768, vdim=768))
    context, attention = pooler.ln_k(trunk.forward_features(reference_inputs("conch_v1"))), pooler.attn
    inputs = (pooler.ln_q(pooler.query), context, context)
    matrices = (attention.q_proj_weight, attention.k_proj_weight, attention.v_proj_weight)
    expected = norm(
        attention.out_proj(attend(*map(functional.linear, inputs, matrices, attention.in_proj_bias.chunk(3))))
    )
    state = (
        prefixed("visual.trunk.", trunk)
        | prefixed("visual.attn_pool_contrast.", pooler)
        | prefixed("visual.ln_contrast.", norm)
    )
    others = dict.fromkeys(["visual.proj_contrast", "visual.attn_pool_caption.query", "text.cls_emb"], torch.ones(3))
    assert_close(embed("conch_v1", state | others, compiled=True), expected)


def test_conch_v15(embed):
    trunk = shaken(timm.create_model("vit_large_patch16_224", init_values=1e-5, num_classes=0, **SHALLOW))
    trunk.pos_embed.normal_()
    sizes = {"to_q": (768, 768), "to_kv": (1024, 1536), "to_out": (768, 768)}
    pooler, norm = pooler_parts(768, 1024, **{name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
    table = trunk.pos_embed[0, 1:].T.reshape(1, 1024, 14, 14)
    table = functional.interpolate(table, scale_factor=(28.1 / 14,) * 2, mode="bicubic")
    patches = (trunk.patch_embed.proj(reference_inputs("conch_v15")) + table).flatten(2).transpose(1, 2)
    tokens = torch.cat([(trunk.cls_token + trunk.pos_embed[:, :1]).expand(2, 1, -1), patches], 1)
    pairs = pooler.to_kv(pooler.ln_k(trunk.norm(trunk.blocks(tokens))))
    expected = norm(pooler.to_out(attend(pooler.to_q(pooler.ln_q(pooler.query)), pairs[..., :768], pairs[..., 768:])))
    state = prefixed("trunk.", trunk) | prefixed("attn_pool_contrast.", pooler) | prefixed("ln_contrast.", norm)
    assert_close(embed("conch_v15", state), expected)


def test_keep(embed):
    trunk = shaken(timm.create_model("vit_large_patch16_224", init_values=1e-5, num_classes=0, **SHALLOW))
    head = nn.Sequential(nn.Linear(1024, 768), nn.GELU(), nn.Linear(768, 768))
    state = {name.replace("gamma", "weight"): value for name, value in prefixed("visual.", trunk).items()}
    expected = functional.normalize(head(trunk(reference_inputs("keep"))))
    assert_close(embed("keep", state | prefixed("visual_head.", head) | {"logit_scale": torch.ones(())}), expected)


@pytest.mark.parametrize("quick_gelu", [False, True])
def test_quiltnet_equals_open_clip(embed, tmp_path, quick_gelu):
    import open_clip

    settings = {
        "embed_dim": 512,
        "vision_cfg": {"layers": 2, "patch_size": 32},
        "text_cfg": {"layers": 1, "vocab_size": 9},
        "quick_gelu": quick_gelu,
    }
    model = shaken(open_clip.CLIP(**settings))
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": settings}))
    assert_close(embed("quiltnet_b32", model.state_dict()), model.encode_image(reference_inputs("quiltnet")))


def test_biomedclip_equals_open_clip(embed):
    import open_clip

    tower = {"timm_model_name": "vit_base_patch16_224", "timm_pool": "", "timm_proj": "linear"}
    model = open_clip.CLIP(512, tower, {"layers": 1, "vocab_size": 9})
    model.visual.trunk.blocks = model.visual.trunk.blocks[:2]
    assert_close(embed("biomedclip", shaken(model).state_dict()), model.encode_image(reference_inputs("biomedclip")))


def test_plip(embed):
    config = transformers.CLIPConfig(vision_config={"num_hidden_layers": 2}, text_config={"num_hidden_layers": 1})
    model = shaken(transformers.CLIPModel(config))
    state = model.state_dict() | {"vision_model.embeddings.position_ids": torch.arange(50)[None]}
    expected = model.get_image_features(reference_inputs("plip")).pooler_output
    assert_close(embed("plip", state, shallow={"num_hidden_layers": 2}), expected)


def published_state(model, folder):
    """As transformers saves it, which is not always as it names it in memory."""
    from safetensors.torch import load_file

    model.save_pretrained(folder / "published")
    return load_file(folder / "published" / "model.safetensors")


def dinov2(width, heads, registers=0, size=224):
    options = {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_hidden_layers": 1,
        "patch_size": 14,
        "image_size": size,
        "use_swiglu_ffn": True,
    }
    if registers:
        return shaken(transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**options)))
    return shaken(transformers.Dinov2Model(transformers.Dinov2Config(**options)))


@pytest.mark.parametrize(
    ("name", "make", "pooling", "skipped"),
    [
        (
            "phikon",
            lambda: shaken(transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=1, layer_norm_eps=1e-6))),
            "cls+mean",
            1,
        ),
        ("hibou_b", lambda: dinov2(768, 12, registers=4), "cls+mean", 5),
        ("midnight12k", lambda: dinov2(1536, 24), None, 1),
        ("midnight12k", lambda: dinov2(1536, 24, size=518), None, 1),
    ],
)
def test_transformers_checkpoints(embed, tmp_path, name, make, pooling, skipped):
    model = make()
    tokens = model(reference_inputs(name)).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, skipped:].mean(1)], 1)
    assert_close(embed(name, published_state(model, tmp_path), pooling, {"num_hidden_layers": 1}), expected)


@pytest.mark.parametrize("size", [224, 518])
def test_openmidnight_in_metas_layout_equals_transformers(embed, tmp_path, size):
    model = dinov2(1536, 24, registers=4, size=size)
    renamed = {
        "embeddings.position_embeddings": "pos_embed", "embeddings.patch_embeddings.projection": "patch_embed.proj",
        "embeddings.": "", "encoder.layer": "blocks", "attention.output.dense": "attn.proj", "layer_scale": "ls",
        "lambda1": "gamma", "weights_in": "w12", "weights_out": "w3", "layernorm": "norm",
    }  # fmt: skip
    state = {}
    for name, value in published_state(model, tmp_path).items():
        for old, new in renamed.items():
            name = name.replace(old, new)
        state[name] = value
    for kind in ("weight", "bias"):
        parts = [state.pop(f"blocks.0.attention.attention.{part}.{kind}") for part in ("query", "key", "value")]
        state[f"blocks.0.attn.qkv.{kind}"] = torch.cat(parts)
    assert_close(
        embed("openmidnight", state, shallow={"depth": 1}), model(reference_inputs("openmidnight")).pooler_output
    )


def test_dinov2_at_336_resamples_the_stored_position_table(embed):
    model = shaken(timm.create_model("vit_large_patch14_reg4_dinov2", dynamic_img_size=True, **SHALLOW))
    assert_close(embed("dinov2_large_reg_336", model.state_dict()), model(reference_inputs("dinov2_large_reg_336")))


def test_ctranspath_in_the_old_swin_layout(embed):
    swin = shaken(timm.create_model("swin_tiny_patch4_window7_224", num_classes=0))
    stages = [
        layer
        for a, b in ((3, 12), (12, 24))
        for layer in (nn.Conv2d(a, b, 3, 2, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
    ]
    swin.patch_embed.proj = shaken(nn.Sequential(*stages, nn.Conv2d(24, 96, 1)))
    state = dict.fromkeys(
        ["layers.0.blocks.1.attn_mask", "layers.0.blocks.0.attn.relative_position_index"], torch.ones(3)
    )
    for name, value in swin.state_dict().items():
        state[f"layers.{int(name[7]) - 1}{name[8:]}" if "downsample" in name else name] = value
    assert_close(embed("ctranspath", {"model": state}, shallow={}), swin(reference_inputs("ctranspath")))


def test_a_checkpoint_of_a_sibling_model_is_refused(embed):
    with pytest.raises(RunError, match=r"does not fit uni_v1.*missing"):
        embed("uni_v1", timm.create_model("vit_large_patch16_224", **SHALLOW).state_dict())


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

    save_file({"a": torch.ones(1)}, path := tmp_path / "w.safetensors")
    monkeypatch.setenv(variable, str(path))
    first = resolve(Models((name,)))[0].identity
    assert first == {"weights_sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert resolve(Models((name,)))[0].identity == first
    save_file({"a": torch.zeros(1)}, path)
    assert resolve(Models((name,)))[0].identity != first


def test_other_tools_names_work():
    assert [preset_of(name).about for name in ("resnet50", "conch_v1_5", "H-optimus-0", "kaiko_vits8")] == [
        presets()[name].about for name in ("resnet50_trunc", "conch_v15", "hoptimus0", "kaiko-vits8")
    ]


def test_the_table_needs_no_torch_and_the_docs_hold_it():
    result = run("encoders", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    rows = json.loads(result.stdout)
    assert len(rows) >= 30 and " torch\n" not in result.stderr
    assert {row["name"] for row in rows if row["real_weights_tested"]} == {"resnet18", "dinov2_small"}
    assert all(row["name"] in run_table for run_table in [run("encoders").stdout] for row in rows)
    assert markdown() in (ROOT / "docs" / "encoders.md").read_text(), "paste `wsi-features encoders --markdown` there"


def test_openpaths_training_checkpoint_is_read_from_its_chunks(tmp_path):
    from wsi_features.encoders.catalogue import weights
    from wsi_features.encoders.vision import timm_models

    preset = presets()["openpath"]
    preset = replace(preset, arguments=preset.arguments | SHALLOW | {"embed_dim": 48})
    trunk = timm_models.skeleton(preset).trunk.eval()
    state = trunk.state_dict()
    state["register_tokens"], state["mask_token"] = state.pop("reg_token"), torch.zeros(1, 48)
    state["pos_embed"] = torch.cat([torch.zeros(1, 1, 48), state["pos_embed"]], dim=1)
    teacher = {"dino_head.weight": torch.ones(1)}
    for key, value in state.items():
        key = key.replace("mlp.fc1", "mlp.w12").replace("mlp.fc2", "mlp.w3")
        teacher["backbone." + key.replace("blocks.0", "blocks.0.0").replace("blocks.1", "blocks.1.1")] = value
    torch.save({"teacher": teacher}, tmp_path / "a.pth")
    model = weights.load([tmp_path / "a.pth"], lambda state: timm_models.build(preset, state), preset.take).eval()
    torch.testing.assert_close(model(images := reference_inputs("openpath")), trunk(images))
