"""What every kind of input gets from the engine."""

import io
import json
import os
import re
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tests.inputs import embed, encoded, read_tar, samples, tiny_bert, write_files, write_jsonl, write_tar
from tests.support import as_arguments, make_cohort, model, running, tissue, wait_until
from wsi_features.base.errors import RunError
from wsi_features.cli.main import main


@dataclass
class Kind:
    """A kind of input: how to run its command, and how to find and read what that writes."""

    command: str
    options: dict
    results: str  # a glob pattern
    read: Callable
    items: int
    out_option: str = "out"

    def options_for(self, out):
        return {"encoder": model("means")} | self.options | {self.out_option: out}

    def embed(self, out, **more):
        return embed(self.command, **self.options_for(out) | more)[0]

    def start(self, out):
        options = self.options_for(out) | {"backend": "eager", "device": "cpu", "checkpoint_seconds": 0.1, "threads": 1}
        return running(self.command, *as_arguments(options), env={"TEST_ROW_SECONDS": "0.004"})

    def files(self, out):
        return sorted(out.glob(self.results))

    def values(self, out):
        return {path.relative_to(out): self.read(path) for path in self.files(out)}

    def inodes(self, out):
        return {(path.stat().st_ino, path.stat().st_mtime_ns) for path in self.files(out)}


def slides(folder):
    options = make_cohort(folder, [1000, 1000, 900])
    return Kind("extract", options, "*/pt_files/*.pt", torch.load, 225 + 225 + 169)


def images(folder):
    write_files(folder, {f"{number % 3}/{number}.png": encoded(tissue(30, 24, number)) for number in range(700)})
    return Kind("images", {"root": folder}, "*/?/*.pt", torch.load, 700)


def shards(folder):
    def read(path):
        return np.array([np.load(io.BytesIO(data)) for name, data in read_tar(path).items() if name.endswith(".npy")])

    for number in range(3):
        write_tar(folder / f"{number:05}.tar", samples(200, number))
    return Kind("shards", {"src": folder}, "*.tar", read, 600, "dest")


def prompts(folder):
    write_jsonl(folder / "p.jsonl", [{"prompt": f"a cat {number}"} for number in range(698)])
    options = {"jsonl": folder / "p.jsonl", "encoder": f"hf:{tiny_bert(folder / 'bert')}", "max_length": 128}
    return Kind("prompts", options, "*.pth", lambda path: torch.load(path)["prompt_embeds"], 700)


@pytest.fixture(scope="module", params=[slides, images, shards, prompts], ids=lambda make: make.__name__)
def kind(request, tmp_path_factory):
    kind = request.param(tmp_path_factory.mktemp("input"))
    kind.reference = tmp_path_factory.mktemp("reference")
    outcomes = kind.embed(kind.reference)
    assert sum(outcome.patches for outcome in outcomes) == kind.items
    return kind


def assert_complete(kind, out):
    got = kind.values(out)
    wanted = kind.values(kind.reference)
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], atol=1e-5)
    assert [path for path in out.rglob("*") if ".work" in path.parts and path.is_file()] == []


def test_after_a_kill_two_workers_share_what_is_left(kind, tmp_path):
    with kind.start(tmp_path) as process:
        wait_until(lambda: any(tmp_path.rglob("*.part")) or len(kind.files(tmp_path)) > 20)
        os.killpg(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
    assert len(kind.values(tmp_path)) < len(kind.files(kind.reference))  # `values` also shows that each file loads

    with ExitStack() as stack:
        workers = [stack.enter_context(kind.start(tmp_path)) for _ in range(2)]
        texts = [worker.communicate(timeout=120)[0] for worker in workers]
        assert [worker.returncode for worker in workers] == [0, 0], texts
    embedded = sum(int(re.search(r"This run: (\d+)", text)[1]) for text in texts)
    assert 0 < embedded < kind.items
    assert_complete(kind, tmp_path)


def test_a_limit_is_extended_and_only_a_damaged_file_is_made_again(kind, tmp_path):
    kind.embed(tmp_path, limit=2)
    first = kind.inodes(tmp_path)
    assert len(first) == (4 if kind.command == "prompts" else 2)

    kind.embed(tmp_path)
    before = kind.inodes(tmp_path)
    assert first < before

    victim = kind.files(tmp_path)[1]
    os.truncate(victim, victim.stat().st_size // 2)
    kind.embed(tmp_path)
    after = kind.inodes(tmp_path)
    assert len(after - before) == 1

    assert all(outcome.skipped for outcome in kind.embed(tmp_path))
    assert kind.inodes(tmp_path) == after
    assert_complete(kind, tmp_path)


def test_overwrite_redoes_all_and_another_recipe_is_refused(kind, tmp_path):
    kind.embed(tmp_path, limit=1)
    before = kind.inodes(tmp_path)
    with pytest.raises(RunError, match="precision was fp32 and is now bf16"):
        kind.embed(tmp_path, limit=1, precision="bf16")
    assert kind.inodes(tmp_path) == before

    kind.embed(tmp_path, limit=1, overwrite=True)
    assert len(kind.inodes(tmp_path) - before) == len(before)


def test_a_lower_precision_stays_close(kind, tmp_path):
    kind.embed(tmp_path, limit=1, precision="bf16", store_dtype="float16")
    values = kind.values(tmp_path)
    assert values
    for name, got in values.items():
        assert np.asarray(got).dtype == np.float16
        np.testing.assert_allclose(got, kind.read(kind.reference / name), atol=0.05)


def test_status_and_verify_find_a_missing_file_and_a_flipped_bit_and_the_next_run_mends_both(kind, tmp_path, capsys):
    def states():
        capsys.readouterr()
        assert main(["status", str(tmp_path), "--json"]) == 0
        return Counter(row["state"] for row in json.loads(capsys.readouterr().out))

    kind.embed(tmp_path, limit=3)
    assert states().keys() == {"done"}
    assert main(["verify", str(tmp_path)]) == 0

    gone, flipped = kind.files(tmp_path)[:2]
    gone.unlink()
    wanted = kind.read(flipped)
    first_values = np.asarray(wanted).ravel()[:8].tobytes()
    data = bytearray(flipped.read_bytes())
    data[data.index(first_values)] ^= 1
    flipped.write_bytes(data)

    assert states()["pending"] in (1, 2)
    assert main(["verify", str(tmp_path)]) == 1
    assert "2 faults" in capsys.readouterr().out
    assert states()["pending"] == 2

    kind.embed(tmp_path, limit=3)
    np.testing.assert_allclose(kind.read(flipped), wanted, atol=1e-6)
    assert main(["verify", str(tmp_path)]) == 0
