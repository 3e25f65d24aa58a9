"""The CUDA path, on a real card. These tests need no download and no OpenVINO."""

import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import wsi_features
from tests.models import convolution
from tests.support import extract, extract_arguments, relative_distance, run, section, tissue, write_slide
from wsi_features.encoders.backends.backend import Backend, Hardware
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"), pytest.mark.xdist_group("gpu")]
PATCHES = [tissue(32, 32, seed) for seed in range(150)]


def backend(build, devices=("cuda:0",), precision="fp32", warn=pytest.fail, say=lambda _: None, **settings):
    spec = EncoderSpec(name="m", preprocessing=Preprocessing(resize=32), pooling="model", identity={}, build=build)
    return Backend(spec, precision, Hardware(devices, 2, 64, openvino=False, **settings), say, warn)


def on_cpu(build):
    return backend(build, ["cpu"]).submit(PATCHES)()


@contextmanager
def card_filled(leaving_megabytes):
    """Another process takes the card's memory."""
    script = (
        "import sys, torch; torch.zeros(1, device='cuda'); free = torch.cuda.mem_get_info()[0];"
        f"held = torch.empty(free - ({leaving_megabytes} << 20), dtype=torch.uint8, device='cuda');"
        "print(flush=True); sys.stdin.read()"
    )
    torch.cuda.empty_cache()
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("tf32", 5e-3), ("fp16", 5e-3), ("bf16", 3e-2)])
def test_batches_of_any_size_get_the_cpus_values_while_others_are_queued(count, precision, tolerance):
    if torch.cuda.device_count() < count:
        pytest.skip("too few GPUs")
    runner = backend(convolution, [f"cuda:{index}" for index in range(count)], precision)
    queued = [runner.submit(PATCHES[start:stop]) for start, stop in [(0, 1), (1, 100), (100, 117), (117, 150)]]
    features = np.concatenate([collect() for collect in queued])
    assert relative_distance(features, on_cpu(convolution)) < tolerance


def test_two_encoders_with_cuda_graphs_keep_their_rows_while_other_batches_are_queued():
    said = []
    builds = [convolution, lambda: nn.Sequential(convolution(), nn.Tanh())]
    runners = [backend(build, say=said.append, torch_compile=True, folds_batch_norm=True) for build in builds]
    assert all("batch norm folded, compiled with CUDA graphs" in line for line in said)

    queued = {runner: [] for runner in runners}
    for start, stop in [(0, 64), (64, 127), (127, 128), (128, 150)]:
        for runner in runners:
            queued[runner].append(runner.submit(PATCHES[start:stop]))
    for build, runner in zip(builds, runners, strict=True):
        features = np.concatenate([collect() for collect in queued[runner]])
        assert relative_distance(features, on_cpu(build)) < 1e-4


class Greedy(nn.Module):
    """Takes 64 MB for each patch on a GPU."""

    def forward(self, images):
        ballast = images.new_zeros(len(images), 16 << 20 if images.is_cuda else 1)
        return images.mean((2, 3)) + ballast[:, :1]


def test_the_batch_shrinks_on_a_card_that_is_nearly_full():
    warnings = []
    with card_filled(leaving_megabytes=1500):
        features = backend(Greedy, warn=warnings.append).submit(PATCHES)()
    assert relative_distance(features, on_cpu(Greedy)) < 1e-5
    assert "ran out of memory" in warnings[0]


def test_a_full_card_blames_no_slide_and_names_the_remedy(cohort):
    with card_filled(leaving_megabytes=20):
        result = run("extract", *extract_arguments(cohort, "convolution", device="cuda:0"), fresh=True)
    assert result.returncode == 2
    assert "cuda:0 is full" in result.stderr
    assert "nvidia-smi" in result.stderr


def test_a_run_gives_the_cpus_features_and_a_new_folder_gets_tf32(cohort):
    runs = {"cpu": {}, "fp32": {"device": "cuda", "precision": "fp32"}, "auto": {"device": "cuda"}}
    features = {}
    for name, options in runs.items():
        extract("convolution", **cohort | options | {"out": cohort["out"] / name})
        features[name] = wsi_features.load_features(cohort["out"] / name, "s0").features

    assert relative_distance(features["fp32"], features["cpu"]) < 1e-5
    assert relative_distance(features["auto"], features["cpu"]) < 5e-3
    assert '"precision": "tf32"' in (cohort["out"] / "auto" / "convolution" / "recipe.json").read_text()


def test_a_tissue_model_in_batches_finds_what_it_finds_on_the_cpu(tmp_path):
    from torchvision.models.segmentation import deeplabv3_resnet50

    from wsi_features.base.options.extracting import Runtime
    from wsi_features.extraction.segmenter_networks import load
    from wsi_features.slides.readers import open_slide
    from wsi_features.slides.tissue.search import Search

    torch.manual_seed(0)
    network = deeplabv3_resnet50(weights=None, weights_backbone=None, num_classes=2).eval()
    with torch.no_grad():  # so that both classes occur
        scores = network(torch.from_numpy(section(512, 512)).permute(2, 0, 1)[None] / 58 - 2)["out"]
        network.classifier[-1].bias -= scores.flatten(2).median(dim=2).values[0]
    weights = tmp_path / "hest.pt"
    torch.save(network.state_dict(), weights)

    shares = {}
    with open_slide(write_slide(tmp_path / "s.svs", section(2560, 1024), mpp=1)) as slide:
        for device in ("cpu", "cuda"):
            model = load("tissue", "hest", weights, [weights], Runtime(device=device))
            region = Search(tissue=model, threads=2).run(slide, 1).region
            shares[device] = np.array([region.coverage(np.arange(0, 2560, 128), y, 128) for y in range(0, 1024, 128)])

    assert np.ptp(shares["cpu"]) > 0.5
    np.testing.assert_allclose(shares["cuda"], shares["cpu"], atol=0.05)
