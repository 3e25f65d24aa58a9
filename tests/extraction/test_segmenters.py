import json

import cv2
import h5py
import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
from PIL import Image
from torchvision.models.segmentation import deeplabv3_resnet50
from torchvision.transforms.functional import normalize, to_tensor

from tests.support import DATA, extract, extract_arguments, glass, needs_data, run, section, tissue, write_slide
from wsi_features import WsiFeaturesError, load_features
from wsi_features.base.options.extracting import Patches, Runtime
from wsi_features.extraction.segmenter_networks import _decided
from wsi_features.extraction.segmenters import TissueFinder
from wsi_features.slides.tissue.tiling import Tiling

CODE = """
import os, signal, torch

def left_half(pixels):
    mask = pixels[..., 1] < 200
    mask[:, mask.shape[1] // 2 :] = False
    return mask

class Stained(torch.nn.Module):
    mpp = 1
    def forward(self, images):
        return 1 - images[:, 1:2]

def network():
    return Stained()

def blue(pixels, mpp):
    assert mpp == 1
    return pixels[..., 0] < 100
blue.mpp = 1

def broken(pixels):
    raise ValueError("no luck")

def crashes(pixels):
    if pixels.shape[0] == pixels.shape[1]:
        os.kill(os.getpid(), signal.SIGSEGV)
    return pixels[..., 1] < 200
"""
TISSUE = {(x, y) for x in range(512, 1536, 256) for y in (512, 768)}


@pytest.fixture
def study(tmp_path):
    write_slide(tmp_path / "slides" / "a.svs", section(2048, 1536), downsamples=(1, 4))
    (tmp_path / "own.py").write_text(CODE)
    return {"slides": tmp_path / "slides", "out": tmp_path / "out"}


def places(study):
    return set(map(tuple, load_features(study["out"], "a").coords.tolist()))


@pytest.mark.parametrize(("name", "right"), [("left_half", 1024), ("network", 2048)])
def test_the_users_function_or_network_finds_the_tissue(study, tmp_path, name, right):
    extract(**study, tissue=f"{tmp_path}/own.py:{name}")
    assert places(study) == {(x, y) for x, y in TISSUE if x < right}


def test_artefacts_are_taken_out_of_the_tissue(study, tmp_path):
    pixels = section(2048, 1536)
    pixels[512:768, 768:1024, 0] = 60
    write_slide(study["slides"] / "a.svs", pixels)
    extract(**study, tissue=f"{tmp_path}/own.py:network", artefacts=f"{tmp_path}/own.py:blue")
    assert places(study) == TISSUE - {(768, 512)}


def test_a_folder_is_tied_to_its_model(study, tmp_path):
    function = f"{tmp_path}/own.py:left_half"
    assert run("tile", *extract_arguments(study, tissue=function)).returncode == 0
    assert extract(**study)["a"].patches == 4

    write_slide(study["slides"] / "b.svs", section())
    with pytest.raises(WsiFeaturesError, match=r"tiled with --tissue own\.py:left_half"):
        extract(**study)

    (tmp_path / "own.py").write_text(CODE.replace("// 2", "// 3"))
    with pytest.raises(WsiFeaturesError, match=r"tissue was own\.py:left_half:"):
        extract(**study, tissue=function)


def test_a_crash_in_the_model_costs_one_slide_and_a_broken_model_none(study, tmp_path):
    result = run("tile", *extract_arguments(study, tissue=f"{tmp_path}/own.py:broken"))
    assert result.returncode == 2
    assert "no luck" in result.stderr

    write_slide(study["slides"] / "square.svs", section(1024, 1024))
    assert run("tile", *extract_arguments(study, tissue=f"{tmp_path}/own.py:crashes")).returncode == 1
    rows = json.loads(run("status", study["out"], "--json").stdout)
    assert [row["state"] for row in rows] == ["done", "failed"]


@needs_data
def test_a_real_onnx_model_agrees_with_the_rules(tmp_path):
    (tmp_path / "list.csv").write_text(f"path\n{DATA}/slides/CMU-1-Small-Region.svs\n")

    def places_with(search, out):
        extract(csv=tmp_path / "list.csv", out=out, tissue=search, min_tissue=0.5)
        return set(map(tuple, load_features(out, "CMU-1-Small-Region").coords.tolist()))

    by_rules = places_with("rules", tmp_path / "0")
    by_model = places_with(DATA / "weights" / "tissue_unet.onnx", tmp_path / "1")
    assert len(by_rules & by_model) > 0.7 * len(by_rules | by_model)


@pytest.mark.parametrize(
    ("role", "name", "network", "classes", "mpp"),
    [
        ("tissue", "hest", lambda: deeplabv3_resnet50(weights_backbone=None, num_classes=2, aux_loss=True), [1], 1),
        ("tissue", "grandqc", lambda: smp.UnetPlusPlus("timm-efficientnet-b0", 5, None, classes=2), [0], 10),
        ("artefacts", "grandqc", lambda: smp.Unet("timm-efficientnet-b0", 5, None, classes=8), [2, 3, 4, 5, 6], 1),
    ],
)
def test_presets_agree_with_their_libraries_on_made_up_weights(tmp_path, role, name, network, classes, mpp):
    torch.manual_seed(0)
    pixels = section(128, 128)
    module = network().eval()
    Image.fromarray(pixels).save(tmp_path / "a.jpg", quality=80)
    seen = Image.open(tmp_path / "a.jpg") if mpp == 10 else pixels  # GrandQC's tissue model takes JPEG pictures
    batch = normalize(to_tensor(seen), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))[None]

    def scores():
        return module(batch)["out"] if name == "hest" else module(batch)

    with torch.no_grad():
        head = module.classifier[-1] if name == "hest" else module.segmentation_head[0]
        head.bias -= scores().mean((0, 2, 3))  # so that every class occurs
        wanted = np.isin(scores()[0].argmax(0), classes)
    checkpoint = module.state_dict()
    if name == "hest":
        checkpoint = {"state_dict": {f"model.{key}": value for key, value in checkpoint.items()}}
    torch.save(checkpoint, tmp_path / "w")

    finder = TissueFinder(Patches(**{role: name}, segmenter_weights=(f"{role}={tmp_path}/w",)), Runtime("cpu"))
    search = finder.search(Tiling(**{role: finder.models[role].identity}))
    segmenter = getattr(search, role)
    assert segmenter.mpp == mpp
    assert 0.05 < wanted.mean() < 0.95
    assert (segmenter.mark([pixels], mpp)[0] == wanted).mean() > 0.99


@pytest.mark.parametrize(("tissue", "message"), [("otsu", "rules, hest, grandqc"), ("gone.onnx", "does not exist")])
def test_an_unknown_model_is_refused(study, tissue, message):
    with pytest.raises(WsiFeaturesError, match=message):
        extract(**study, tissue=tissue)


@needs_data
def test_blurred_patches_of_a_real_slide_are_dropped(tmp_path):
    import openslide

    with openslide.OpenSlide(DATA / "slides" / "CMU-1-Small-Region.svs") as slide:
        pixels = np.array(slide.read_region((512, 1792), 0, (1280, 1024)).convert("RGB"))
    pixels[512:] = cv2.GaussianBlur(pixels, (0, 0), 4)[512:]
    write_slide(tmp_path / "slides" / "a.svs", pixels, downsamples=(1, 4))
    options = {"slides": tmp_path / "slides", "min_tissue": 0.5}

    extract(**options, out=tmp_path / "all")
    extract(**options, out=tmp_path / "sharp", min_sharpness=0.5)
    everything = load_features(tmp_path / "all", "a")
    sharp = load_features(tmp_path / "sharp", "a")
    is_sharp = everything.coords[:, 1] < 512
    assert 3 < is_sharp.sum() < len(is_sharp) - 3
    np.testing.assert_array_equal(sharp.coords, everything.coords[is_sharp])
    assert "less sharp" in extract(**options, out=tmp_path / "none", min_sharpness=1)["a"].reason


def test_implausible_tissue_is_said_in_the_run_and_the_report(study):
    faint = glass(4096, 4096)
    faint[500:3000, 500:3000] = (239, 235, 239)
    faint[1000:1200, 500:3000] = tissue(2500, 200)
    write_slide(study["slides"] / "faint.svs", faint)
    write_slide(study["slides"] / "full.svs", tissue(1024, 1024))

    result = run("extract", *extract_arguments(study))
    assert "faint: Only" in result.stdout
    assert "full: Nearly all" in result.stdout
    assert "  a:" not in result.stdout

    run("report", study["out"])
    assert (study["out"] / "report.html").read_text().count("implausible tissue") == 2


def test_a_folder_begun_under_the_first_rules_finishes_by_them(study, tmp_path):
    pixels = section(4096, 3072)
    pixels[200:450, 200:3800] = (250, 150, 40)  # orange pen, which they keep
    write_slide(study["slides"] / "b.svs", pixels, mpp=2)
    run("tile", *extract_arguments(study, limit=1))
    settings = json.loads((study["out"] / "tiling.json").read_text())
    settings.pop("rules", None)
    (study["out"] / "tiling.json").write_text(json.dumps(settings))

    extract(**study)
    extract(**study | {"out": tmp_path / "new"})
    for out, has_pen in ((study["out"], True), (tmp_path / "new", False)):
        with h5py.File(out / "patches" / "b.h5") as bag:
            assert (bag["coords"][:, 1] < 500).any() == has_pen


@pytest.mark.parametrize(
    ("values", "marked"), [([0, 1], [1]), ([0, 2, 3], [2, 3]), ([0, 9, 120, 130, 255], [130, 255])]
)
def test_bytes_are_labels_or_probabilities_and_never_logits(values, marked):
    scores = np.array([[values]], np.uint8)
    assert scores[0][_decided(scores, 0.5)].tolist() == marked
