"""Models by name from timm, transformers and a user's file, against those libraries' own pipelines."""

import http.server
import threading

import numpy as np
import pytest
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision import transforms

from tests.support import hub_file, relative_distance, run, tissue
from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import Models
from wsi_features.base.pixels import Picture
from wsi_features.encoders.backends.backend import Backend, Hardware
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.encoders.vision.resolve import resolve

PATCHES = [tissue(300, 300, seed) for seed in range(2)]
IMAGES = [Image.fromarray(patch) for patch in PATCHES]


def spec(typed, weights=None):
    checkpoints = (str(weights),) if weights else ()
    return resolve(Models((typed,), checkpoints))[0]


def embed(typed, weights=None, openvino=False):
    encoder = spec(typed, weights)
    backend = Backend(encoder, "fp32", Hardware(["cpu"], 2, 8, openvino), lambda _: None)
    prepared = [encoder.preprocessing.prepare(Picture(patch, patch.shape[:2])) for patch in PATCHES]
    return backend.submit(prepared)()


@given(
    st.integers(20, 300),
    st.integers(20, 300),
    st.integers(16, 99),
    st.sampled_from(["bilinear", "bicubic"]),
    st.integers(0, 7),
)
def test_preprocessing_equals_torchvisions_on_a_pillow_image(height, width, size, interpolation, margin):
    pixels = tissue(width, height)
    recipe = Preprocessing(resize=size, interpolation=interpolation, crop=size - margin)
    steps = [transforms.Resize(size, transforms.InterpolationMode(interpolation)), transforms.CenterCrop(size - margin)]
    ours = recipe.prepare(Picture(pixels, (height, width)))
    assert ours.shape[:2] == recipe.prepared_shape((height, width))
    expected = transforms.Compose(steps)(Image.fromarray(pixels))
    assert np.abs(ours.astype(int) - expected).max() <= 2


@pytest.mark.parametrize("typed", ["timm:resnet18.a1_in1k", "hf:timm/resnet18.a1_in1k"])
def test_timm_models_equal_timms_own_pipeline(typed):
    hub_file("timm/resnet18.a1_in1k")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        expected = model(torch.stack([transform(image) for image in IMAGES])).numpy()
    assert relative_distance(embed(typed), expected) < 3e-3


@pytest.mark.parametrize(
    ("typed", "repo", "openvino"),
    [
        ("dinov2_small", "facebook/dinov2-small", True),
        ("hf:facebook/dinov2-small", "facebook/dinov2-small", False),
        ("hf:google/vit-base-patch16-224", "google/vit-base-patch16-224", False),
        ("hf:microsoft/resnet-50", "microsoft/resnet-50", False),
    ],
)
def test_transformers_models_equal_transformers_own_pipeline(typed, repo, openvino):
    hub_file(repo)
    inputs = transformers.AutoImageProcessor.from_pretrained(repo)(IMAGES, return_tensors="pt")
    with torch.no_grad():
        output = transformers.AutoModel.from_pretrained(repo).eval()(**inputs)
    expected = output.pooler_output.flatten(1) if "resnet" in repo else output.last_hidden_state[:, 0]
    assert relative_distance(embed(typed, openvino=openvino), expected.numpy()) < 3e-3


def test_a_local_sharded_clip_gives_its_projected_features(tmp_path):
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=tower, vision_config=tower, projection_dim=8)
    model = transformers.CLIPModel(config).eval()
    processor = transformers.CLIPImageProcessor()
    model.save_pretrained(tmp_path, max_shard_size="1MB")
    processor.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()

    with torch.no_grad():
        expected = model.get_image_features(**processor(IMAGES, return_tensors="pt")).pooler_output
    assert relative_distance(embed(f"hf:{tmp_path}"), expected.numpy()) < 3e-3


def test_a_full_torchvision_checkpoint_fits_the_truncated_resnet(tmp_path):
    import torchvision

    model = torchvision.models.resnet50().eval()
    state = {f"module.{name}": value for name, value in model.state_dict().items() if "num_batches" not in name}
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "full.pth")
    steps = [
        transforms.Resize(224),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    images = torch.stack([transforms.Compose(steps)(image) for image in IMAGES])
    up_to_layer3 = torch.nn.Sequential(*list(model.children())[:7])
    with torch.no_grad():
        maps = up_to_layer3(images)

    assert relative_distance(embed("resnet50_trunc", tmp_path), maps.mean((2, 3)).numpy()) < 3e-3


@pytest.mark.parametrize(
    ("typed", "repo"), [("resnet18", "timm/resnet18.a1_in1k"), ("dinov2_small", "facebook/dinov2-small")]
)
@pytest.mark.parametrize("fault", ["missing", "unexpected", "misshapen"])
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, typed, repo, fault):
    state = load_file(hub_file(repo))
    name = min(name for name in state if name.endswith("weight"))
    if fault == "missing":
        del state[name]
    elif fault == "misshapen":
        state[name] = torch.zeros(3)
    else:
        state["extra.weight"] = torch.zeros(3)
    save_file(state, tmp_path / "w.safetensors")

    with pytest.raises(RunError, match=f"does not fit {typed}.* 1 {fault}"):
        spec(typed, tmp_path / "w.safetensors").build()


def test_pickled_code_is_not_run(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "whole.pt")
    with pytest.raises(RunError, match="not a plain checkpoint"):
        spec("resnet18", tmp_path / "whole.pt").build()


@pytest.mark.parametrize(
    ("encoders", "weights", "words"),
    [
        (["resnet50_trnc"], [], "Did you mean resnet50_trunc"),
        (["timm:nonsense"], [], "timm has no model"),
        (["timm:resnet18.nonsense"], [], "a1_in1k"),
        (["nowhere.py:f"], [], "does not exist"),
        (["resnet18"], ["nowhere.pt"], "do not exist"),
        (["resnet18", "dinov2_small"], ["w.pt"], "NAME=PATH"),
        (["resnet18"], ["uni=w.pt"], "not being run"),
    ],
)
def test_mistakes_in_naming_a_model(encoders, weights, words):
    with pytest.raises(RunError, match=words):
        resolve(Models(tuple(encoders), tuple(weights)))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return 3", "returned int"),
        ("return 1 / 0", "ZeroDivisionError"),
        ("return nn.Linear(5, 5)", "fails on a test batch"),
        ("return nn.ReLU()", "returns the shape"),
    ],
)
def test_mistakes_in_a_users_function(tmp_path, body, words):
    (tmp_path / "m.py").write_text(f"from torch import nn\ndef f():\n    {body}\n")
    with pytest.raises(RunError, match=words):
        spec(f"{tmp_path}/m.py:f")


def test_a_change_in_a_users_code_is_refused_but_a_comment_is_not(cohort, tmp_path):
    import wsi_features

    def extract(pool, comment):
        module = f"nn.Sequential(nn.Adaptive{pool}Pool2d(1), nn.Flatten())"
        text = f"from torch import nn\n{comment}\ndef f():\n    return {module}\n"
        (tmp_path / "m.py").write_text(text)
        return wsi_features.extract(**cohort, encoder=f"{tmp_path}/m.py:f", backend="eager")

    extract("Avg", "")
    assert all(outcome.skipped for outcome in extract("Avg", "# a remark"))
    with pytest.raises(RunError, match="code now computes other values"):
        extract("Max", "# a remark")


@pytest.fixture
def refusing_hub():
    """Answers with the status that a test sets."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.agents.append(self.headers["User-Agent"])
            self.send_response(server.status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.agents = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "words"),
    [(401, "hf auth login"), (403, "Request access"), (404, "Check the name"), (None, "internet access")],
)
def test_each_failure_to_download_has_its_remedy_and_nothing_is_started(cohort, tmp_path, refusing_hub, status, words):
    refusing_hub.status = status
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{refusing_hub.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_TOKEN": "hf_secret",
        "HF_HUB_OFFLINE": str(int(status is None)),
        "HF_HUB_DISABLE_TELEMETRY": "0",
    }
    result = run("extract", "--csv", cohort["csv"], "--out", cohort["out"], "--debug", env=environment)

    assert result.returncode == 2
    assert words in result.stderr
    assert "--weights" in result.stderr
    assert "hf_secret" not in result.stdout + result.stderr
    assert not cohort["out"].exists()
    assert not any("torch" in agent for agent in refusing_hub.agents)
