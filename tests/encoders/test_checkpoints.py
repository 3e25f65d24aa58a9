"""Checkpoints in their authors' layouts, against their authors' computations."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional

from tests.encoders.reference_inputs import PATCHES, SHALLOW, reference_inputs
from tests.support import relative_distance
from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import Models
from wsi_features.base.pixels import Picture
from wsi_features.encoders.backends.backend import Backend, Hardware
from wsi_features.encoders.catalogue import presets as preset_module
from wsi_features.encoders.catalogue.presets import presets
from wsi_features.encoders.vision.resolve import resolve


@pytest.fixture
def embed(tmp_path, monkeypatch):
    """Saves a checkpoint and runs the preset on it, cut down to two blocks."""
    torch.manual_seed(0)

    def embed(name, state, pooling=None, shallow=SHALLOW, openvino=False):
        shortened = replace(presets()[name], arguments=presets()[name].arguments | shallow)
        monkeypatch.setattr(preset_module, "presets", lambda: {name: shortened})
        published_name = shortened.files[0] if shortened.files else "pytorch_model.bin"
        torch.save(state, tmp_path / Path(published_name).name)
        (spec,) = resolve(Models((name,), (str(tmp_path),), pooling=pooling))
        backend = Backend(spec, "fp32", Hardware(["cpu"], 2, 8, openvino), lambda _: None)
        prepared = [spec.preprocessing.prepare(Picture(patch, (300, 300))) for patch in PATCHES]
        return backend.submit(prepared)()

    with torch.no_grad():
        yield embed


def shaken(model):
    """Add noise to every parameter, since fresh LayerScales and norms would hide a mistake in loading them."""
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

    ours = embed("virchow2", model.state_dict(), pooling, {"depth": 1}, openvino=pooling == "tokens")
    assert_close(ours, expected[pooling])


def attend(query, keys, values):
    """One query and eight heads, written out."""
    query = query.unflatten(-1, (8, -1))
    keys = keys.unflatten(-1, (8, -1))
    values = values.unflatten(-1, (8, -1))
    shares = (torch.einsum("hd,nthd->nht", query[0], keys) / query.shape[-1] ** 0.5).softmax(-1)
    return torch.einsum("nht,nthd->nhd", shares, values).flatten(1)


def pooler_parts(size, width, **layers):
    parts = nn.ModuleDict({"ln_q": nn.LayerNorm(size), "ln_k": nn.LayerNorm(width), **layers})
    parts.query = nn.Parameter(torch.randn(1, size))
    return shaken(parts), shaken(nn.LayerNorm(size))


def test_conch(embed):
    trunk = shaken(timm.create_model("vit_base_patch16_224", img_size=448, num_classes=0, **SHALLOW))
    pooler, norm = pooler_parts(512, 768, attn=nn.MultiheadAttention(512, 8, kdim=768, vdim=768))
    context = pooler.ln_k(trunk.forward_features(reference_inputs("conch_v1")))
    attention = pooler.attn
    query_bias, key_bias, value_bias = attention.in_proj_bias.chunk(3)
    query = functional.linear(pooler.ln_q(pooler.query), attention.q_proj_weight, query_bias)
    keys = functional.linear(context, attention.k_proj_weight, key_bias)
    values = functional.linear(context, attention.v_proj_weight, value_bias)
    expected = norm(attention.out_proj(attend(query, keys, values)))

    state = (
        prefixed("visual.trunk.", trunk)
        | prefixed("visual.attn_pool_contrast.", pooler)
        | prefixed("visual.ln_contrast.", norm)
    )
    others = dict.fromkeys(["visual.proj_contrast", "visual.attn_pool_caption.query", "text.cls_emb"], torch.ones(3))
    assert_close(embed("conch_v1", state | others, openvino=True), expected)


def test_conch_v15(embed):
    trunk = shaken(timm.create_model("vit_large_patch16_224", init_values=1e-5, num_classes=0, **SHALLOW))
    trunk.pos_embed.normal_()
    sizes = {"to_q": (768, 768), "to_kv": (1024, 1536), "to_out": (768, 768)}
    pooler, norm = pooler_parts(768, 1024, **{name: nn.Linear(*size, bias=False) for name, size in sizes.items()})

    table = trunk.pos_embed[0, 1:].T.reshape(1, 1024, 14, 14)
    table = functional.interpolate(table, scale_factor=(28.1 / 14,) * 2, mode="bicubic")
    patches = (trunk.patch_embed.proj(reference_inputs("conch_v15")) + table).flatten(2).transpose(1, 2)
    class_tokens = (trunk.cls_token + trunk.pos_embed[:, :1]).expand(2, 1, -1)
    tokens = trunk.norm(trunk.blocks(torch.cat([class_tokens, patches], 1)))
    pairs = pooler.to_kv(pooler.ln_k(tokens))
    query = pooler.to_q(pooler.ln_q(pooler.query))
    expected = norm(pooler.to_out(attend(query, pairs[..., :768], pairs[..., 768:])))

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
    """Return the state as transformers saves it, which is not always as it names it in memory."""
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

    ours = embed("openmidnight", state, shallow={"depth": 1})
    assert_close(ours, model(reference_inputs("openmidnight")).pooler_output)


def test_dinov2_at_336_resamples_the_stored_position_table(embed):
    model = shaken(timm.create_model("vit_large_patch14_reg4_dinov2", dynamic_img_size=True, **SHALLOW))
    assert_close(embed("dinov2_large_reg_336", model.state_dict()), model(reference_inputs("dinov2_large_reg_336")))


def test_ctranspath_in_the_old_swin_layout(embed):
    swin = shaken(timm.create_model("swin_tiny_patch4_window7_224", num_classes=0))
    stem = []
    for inputs, outputs in ((3, 12), (12, 24)):
        stem += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    swin.patch_embed.proj = shaken(nn.Sequential(*stem, nn.Conv2d(24, 96, 1)))

    state = dict.fromkeys(
        ["layers.0.blocks.1.attn_mask", "layers.0.blocks.0.attn.relative_position_index"], torch.ones(3)
    )
    for name, value in swin.state_dict().items():
        if "downsample" in name:  # it ended the stage before
            _, stage, rest = name.split(".", 2)
            state[f"layers.{int(stage) - 1}.{rest}"] = value
        else:
            state[name] = value
    assert_close(embed("ctranspath", {"model": state}, shallow={}), swin(reference_inputs("ctranspath")))


def test_a_checkpoint_of_a_sibling_model_is_refused(embed):
    with pytest.raises(RunError, match=r"does not fit uni_v1.*missing"):
        embed("uni_v1", timm.create_model("vit_large_patch16_224", **SHALLOW).state_dict())
