"""Folding, compiling and the devices' threads, on the CPU under a name that takes a GPU's route."""

import copy
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from torch import nn

from tests.models import convolution
from tests.support import relative_distance, tissue
from wsi_features.base import liveness
from wsi_features.base.errors import RunError
from wsi_features.encoders.backends import compiling, late_compile
from wsi_features.encoders.backends.backend import Backend, Hardware
from wsi_features.encoders.backends.folding import folded, has_batch_norm
from wsi_features.encoders.backends.network import Network
from wsi_features.encoders.encoder import EncoderSpec
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.jobs.job import Job

RECIPE = Preprocessing(resize=32)
PATCHES = [tissue(32, 32, seed) for seed in range(11)]
CARD = "cpu:0"
TWO_CARDS = ("cpu:0", "cpu:1")


def start(module, devices=(CARD,), precision="fp32", **settings):
    """Return a backend with batches of 4 on each device, and the list of what it says."""
    said = []
    spec = EncoderSpec(name="m", preprocessing=RECIPE, pooling="model", identity={}, build=lambda: module)
    return Backend(spec, precision, Hardware(devices, 2, 8, openvino=False, **settings), said.append), said


def assert_plain_values(backend, module, patches=PATCHES):
    features = backend.submit(patches)()
    with torch.no_grad():
        expected = Network(module, RECIPE)(torch.from_numpy(np.stack(patches))).numpy()
    assert features.shape == expected.shape
    assert relative_distance(features, expected) < 1e-4


def trained(module):
    """Give the batch norms statistics that are not those of the identity."""
    torch.manual_seed(0)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats:
            for values in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
                values.data.uniform_(0.5, 1.5)
    return module.eval()


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])  # the second has BatchNormAct2d
def test_every_batch_norm_is_folded_and_the_users_module_is_left_alone(name):
    module = trained(timm.create_model(name, num_classes=0))
    before = copy.deepcopy(module.state_dict())
    assert not has_batch_norm(folded(Network(module, RECIPE)))
    backend, said = start(module, folds_batch_norm=True, channels_last=False)
    assert "channels first, batch norm folded" in said[-1]
    assert_plain_values(backend, module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


class Block(nn.Module):
    def __init__(self, wiring, **norm_settings):
        super().__init__()
        self.convolution = nn.Conv2d(3, 3, 3, padding=1)
        self.norm = nn.BatchNorm2d(3, **norm_settings)
        self.wiring = wiring

    def forward(self, images):
        return self.wiring(self, images).mean((2, 3))


def with_skip(block, images):
    convolved = block.convolution(images)
    return block.norm(convolved) + convolved


def in_order(block, images):
    return block.norm(block.convolution(images))


def with_a_lock():
    block = Block(in_order)
    block.lock = threading.Lock()
    return block


@pytest.mark.parametrize(
    "build",
    [
        lambda: Block(with_skip),
        lambda: Block(lambda block, images: in_order(block, block.convolution(images))),
        lambda: Block(lambda block, images: in_order(block, images) * block.convolution.weight.sum()),
        with_a_lock,
    ],
    ids=["output used twice", "convolution used twice", "weights read", "cannot be copied"],
)
def test_a_model_that_cannot_be_folded_stays_as_it_is(build):
    module = trained(build())
    backend, said = start(module, folds_batch_norm=True)
    assert "folded" not in said[-1]
    assert_plain_values(backend, module)


class Untraceable(nn.Sequential):
    def forward(self, images):
        if images.shape[1] != 3:
            raise ValueError("not a picture")
        return super().forward(images)


def test_the_parts_of_a_model_that_cannot_be_traced_are_folded():
    module = trained(Untraceable(convolution()))
    backend, said = start(module, folds_batch_norm=True)
    assert "batch norm folded" in said[-1]
    assert_plain_values(backend, module)


@pytest.mark.parametrize(
    ("slow_layer", "setting", "is_folded"),
    [
        (nn.BatchNorm2d, None, True),
        (nn.Identity, None, False),
        (nn.Identity, True, True),
        (nn.BatchNorm2d, False, False),
    ],
)
def test_folding_is_chosen_by_timing_unless_it_is_set(slow_layer, setting, is_folded):
    def wiring(block, images):
        if isinstance(block.norm, slow_layer):  # folding puts an Identity in the batch norm's place
            time.sleep(0.03)
        return in_order(block, images)

    _, said = start(Block(wiring), folds_batch_norm=setting, channels_last=True, torch_compile=False)
    assert "channels last" in said[-1]
    assert ("batch norm folded" in said[-1]) == is_folded


def noting(note):
    """Return a model that calls `note` with each batch, as do its copies."""
    module = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten())
    module.register_forward_pre_hook(lambda _, inputs: note(inputs[0]))
    return module


@pytest.mark.parametrize("devices", [(CARD,), TWO_CARDS])
def test_each_device_is_timed_and_run_on_one_thread_under_the_runs_switches(devices):
    calls = []

    def note(_):
        if torch.is_inference_mode_enabled():  # the CPU's reference is computed without it
            calls.append((threading.current_thread(), torch.backends.cudnn.conv.fp32_precision))

    modules = [noting(note), noting(note)]
    for module in modules:
        backend, _ = start(module, devices, "tf32", chooses_batch_size=True)
        for count in (11, 1):
            with ThreadPoolExecutor(1) as pool:
                pool.submit(assert_plain_values, backend, module, PATCHES[:count]).result()
    assert len(set(calls)) == len(devices)
    assert {switch for _, switch in calls} == {"tf32"}


def test_the_cards_work_on_their_shares_at_the_same_time():
    together = threading.Barrier(2, timeout=10)
    sizes = []

    def note(images):
        if torch.is_inference_mode_enabled():
            together.wait()
            sizes.append(len(images))

    module = noting(note)
    backend, _ = start(module, TWO_CARDS)
    assert_plain_values(backend, module)
    assert sorted(sizes[-4:]) == [1, 2, 4, 4]  # 11 patches are batches of 8 and 3, each shared by two cards


def test_a_model_that_cannot_be_copied_is_refused_for_several_cards():
    with pytest.raises(RunError, match="cannot be copied to each GPU"):
        start(with_a_lock(), TWO_CARDS)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("compiles", [False, True])
def test_nothing_keeps_a_model_alive_after_its_backend(compiles):
    module = convolution()
    backend, _ = start(module, torch_compile=compiles, folds_batch_norm=False)
    backend.submit(PATCHES)()
    reference = weakref.ref(module)
    del module, backend
    start(nn.Flatten())  # so that the thread has surely left its last job
    gc.collect()
    assert reference() is None


class SlowUncompiled(nn.Module):
    """Notes the size of each batch that it runs uncompiled."""

    def __init__(self, inner=None, seconds_each=0.01):
        super().__init__()
        self.inner = inner or nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.seconds_each = seconds_each
        self.uncompiled = []

    def forward(self, images):
        if not torch.compiler.is_compiling():
            self.uncompiled.append(len(images))
            time.sleep(self.seconds_each * len(images))
        return self.inner(images)


def uncompiled_batches(backend, module, patches):
    """Embed the patches, check their values, and return the sizes of the batches that ran uncompiled."""
    module.uncompiled.clear()
    assert_plain_values(backend, module, patches)
    return module.uncompiled[:-1]  # the last is the reference's


def test_inductor_makes_one_graph_for_full_partial_and_single_batches(capfd, monkeypatch):
    from torch._dynamo.utils import counters
    from torch._inductor import config

    # Trying out vector instructions and precompiling headers would take most of the time.
    monkeypatch.setattr(config.cpp, "vec_isa_ok", False)
    monkeypatch.setattr(config, "cpp_cache_precompile_headers", False)
    graphs_before = counters["stats"]["unique_graphs"]
    module = SlowUncompiled(trained(convolution()), seconds_each=0.03)
    backend, said = start(module, torch_compile=True, folds_batch_norm=False, channels_last=True)
    assert "compiled, batches of 4" in said[-1]

    for count in (8, 11, 2, 1):
        assert uncompiled_batches(backend, module, PATCHES[:count]) == []
    for side in (40, 48):
        assert uncompiled_batches(backend, module, [tissue(32, side, 0)] * 4) == [4]
    assert counters["stats"]["unique_graphs"] == graphs_before + 1
    assert capfd.readouterr() == ("", "")


class Compiler:
    """Stands in for Inductor behind the real front end, and counts the graphs."""

    def __init__(self):
        self.graphs = 0
        self.before_compiling = lambda: None
        self.after_running = lambda rows: rows

    def __call__(self, graph, _):
        self.graphs += 1
        self.before_compiling()
        return lambda *inputs: [self.after_running(output) for output in graph(*inputs)]


@pytest.fixture
def compiler(monkeypatch):
    stand_in = Compiler()
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, dynamic, mode: real(function, dynamic=dynamic, backend=stand_in)
    )
    return stand_in


@pytest.fixture
def soon_repaid(monkeypatch):
    """At 100 items a second or fewer, compiling is repaid within the first 11."""
    monkeypatch.setattr(late_compile, "_COMPILE_SECONDS", 0.01)


def taking(seconds):
    def delay(rows):
        time.sleep(seconds)
        return rows

    return delay


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_a_short_run_is_not_compiled(compiler):
    module = SlowUncompiled()
    backend, said = start(module)
    for _ in range(2):
        assert uncompiled_batches(backend, module, PATCHES) == [4, 4, 3]
    assert compiler.graphs == 0
    assert len(said) == 1


@pytest.mark.usefixtures("soon_repaid")
@pytest.mark.parametrize(("setting", "graphs"), [(None, 1), (False, 0)])
def test_a_long_run_is_compiled_once_unless_that_is_forbidden(compiler, setting, graphs):
    module = SlowUncompiled()
    backend, said = start(module, torch_compile=setting)
    assert uncompiled_batches(backend, module, PATCHES) == [4, 4, 3]
    assert_plain_values(backend, module)
    assert uncompiled_batches(backend, module, PATCHES[:8]) == ([] if graphs else [4, 4])
    assert compiler.graphs == graphs
    assert ("times as fast" in said[-1]) == bool(graphs)


@pytest.mark.usefixtures("soon_repaid")
@pytest.mark.parametrize(
    ("step", "fault", "reason"),
    [
        ("after_running", lambda rows: rows + 1, "it changed the values"),
        ("after_running", taking(0.12), "it is no faster"),
        ("after_running", raising(torch.OutOfMemoryError()), "memory is short"),
        ("before_compiling", raising(RuntimeError("no C compiler")), ""),
    ],
)
def test_a_run_goes_on_uncompiled_if_compiling_does_not_help(compiler, capfd, step, fault, reason):
    setattr(compiler, step, fault)
    module = SlowUncompiled()
    backend, said = start(module, channels_last=False)
    for _ in range(2):
        assert_plain_values(backend, module)
    assert said[-1].startswith(f"m: goes on uncompiled ({reason}")
    assert uncompiled_batches(backend, module, PATCHES[:4]) == [4]
    assert compiler.graphs == 1
    assert capfd.readouterr() == ("", "")


def test_a_batch_is_padded_only_if_that_is_quicker(compiler):
    compiler.after_running = taking(0.075)  # as long as one and a half items take uncompiled
    module = SlowUncompiled(seconds_each=0.05)
    backend, _ = start(module, torch_compile=True, channels_last=False)
    assert uncompiled_batches(backend, module, PATCHES[:3]) == []
    assert uncompiled_batches(backend, module, PATCHES[:1]) == [1]


class Centring(nn.Module):
    def forward(self, images):
        means = images.mean((2, 3))
        return means - means.mean(0)


@pytest.mark.usefixtures("compiler")
def test_a_model_whose_rows_padding_would_change_is_not_compiled():
    _, said = start(Centring(), torch_compile=True)
    assert said[0] == "m runs without --compile, which failed (it changed the values)"


def test_rows_survive_a_graph_that_overwrites_its_output(compiler):
    output = torch.empty(4, 3)
    compiler.after_running = output.copy_
    module = SlowUncompiled()
    backend, _ = start(module, torch_compile=True)
    assert_plain_values(backend, module)


class Trimming(nn.Module):
    """Its shapes depend on the pixels, as a text model's may on the length of the texts."""

    def forward(self, images):
        length = 1 + int(images[0, 0, 0, 0].abs() * 1000) % 30
        kept = images[:, :, :length]
        return images.mean((2, 3)) + 0 * kept.mean((2, 3))


def test_nothing_is_compiled_after_the_warm_up(compiler):
    module = Trimming()
    backend, said = start(module, torch_compile=True)
    graphs = compiler.graphs
    for first in range(7):
        assert_plain_values(backend, module, PATCHES[first : first + 4])
    assert "compiled" in said[-1]
    assert compiler.graphs == graphs


def test_each_of_many_encoders_gets_its_graph(compiler):
    with torch._dynamo.config.patch(recompile_limit=1):
        modules = [nn.Flatten(), nn.Sequential(nn.Flatten()), nn.Sequential(nn.ReLU(), nn.Flatten())]
        backends = [start(module, torch_compile=True)[0] for module in modules]
    assert compiler.graphs == len(modules)
    for backend, module in zip(backends, modules, strict=True):
        assert_plain_values(backend, module)


def test_a_compiled_model_that_runs_out_of_memory_goes_on_uncompiled(compiler):
    module = SlowUncompiled()
    backend, said = start(module, torch_compile=True)
    compiler.after_running = raising(torch.OutOfMemoryError())
    assert uncompiled_batches(backend, module, PATCHES[:5]) == [4, 1]
    assert "ran out of memory" in said[-1]


@pytest.mark.parametrize(("limit", "shows_life"), [(60, True), (0, False)])
def test_a_compiling_worker_shows_life_but_not_for_ever(compiler, monkeypatch, limit, shows_life):
    monkeypatch.setattr(compiling, "_LONGEST_COMPILE_SECONDS", limit)
    pulses = []

    def compile_slowly():
        liveness.working.clear()
        pulses.append(liveness.working.wait(5 if shows_life else 0.5))

    compiler.before_compiling = compile_slowly
    start(nn.Flatten(), torch_compile=True)
    assert pulses == [shows_life]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        ({"compile": True}, True),
        ({"compile": False}, False),
        ({"no_compile": True}, False),
        ({"backend": "eager"}, False),
        ({"backend": "eager", "compile": True}, True),
    ],
)
def test_the_options_say_whether_to_compile(options, expected):
    assert Job.from_options(**options).runtime.torch_compile is expected


def test_compile_and_no_compile_are_refused_together():
    with pytest.raises(RunError, match="contradict"):
        Job.from_options(compile=True, no_compile=True)
