"""Several workers for one GPU, with a made-up card and scripted workers."""

import multiprocessing
import threading
from types import SimpleNamespace

import pytest
import torch

from wsi_features.base.errors import WorkerError
from wsi_features.engine.events import Advanced, Holding, Note, Planned
from wsi_features.jobs.job import Job
from wsi_features.launch import local, worker_process
from wsi_features.launch.shares import Shares, plan_workers


@pytest.mark.parametrize(
    ("card", "gigabytes", "cores", "options", "threads"),
    [
        ("H100", 80, 16, {}, [16, 8]),
        ("H100", 80, 8, {}, [8]),
        ("H100", 80, 96, {}, [96, 24, 24, 24]),
        ("T4", 16, 32, {}, [32]),
        ("H100 MIG 3g.40gb", 40, 16, {}, [16]),
        ("H100", 80, 16, {"encoders": ("uni_v2", "virchow2", "gigapath")}, [16]),
        ("H100", 80, 16, {"slide_encoder": "titan"}, [16]),
        ("H100", 80, 16, {"workers": 1}, [16]),
        ("H100", 80, 16, {"threads": 4}, [4]),
    ],
)
def test_the_workers_of_a_gpu_follow_from_its_cores_and_memory(monkeypatch, card, gigabytes, cores, options, threads):
    properties = SimpleNamespace(name=card, total_memory=gigabytes * 10**9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    job = Job.from_options(**options)

    first, extra = plan_workers(job, ["cuda:0"], cores)

    assert [runtime.threads for runtime in first + extra] == threads
    assert len(first) == 1
    assert sum(runtime.scratch_gb for runtime in first + extra) == pytest.approx(job.runtime.scratch_gb)


def test_a_cpu_gets_one_worker():
    assert plan_workers(Job.from_options(), ["cpu"], 64).extra == []


def supervise(monkeypatch, first_worker, extra_worker):
    """Run a supervisor over two scripted workers, each a function of `send` and `stop`. Return its notes."""
    scripts = iter([first_worker, extra_worker])

    def start(job, history, cwd):
        ours, theirs = multiprocessing.Pipe()
        stop = threading.Event()

        def work(script):
            with theirs:
                script(theirs.send, stop)

        thread = threading.Thread(target=work, args=[next(scripts)], daemon=True)
        thread.start()
        process = SimpleNamespace(wait=thread.join, send_signal=lambda _: stop.set(), kill=stop.set, returncode=1)
        return process, ours

    monkeypatch.setattr(worker_process, "start", start)
    monkeypatch.setattr(local, "plan_workers", lambda job, *_: Shares([job.runtime], [job.runtime]))
    events = []
    local.Supervisor(Job.from_options(device="cpu"), events.append, threading.Event()).run()
    return " ".join(event.text for event in events if isinstance(event, Note))


def embedding(slide_ids):
    """Script a worker that plans these slides, embeds one batch of the first, and completes a second later."""

    def script(send, stop):
        send(Planned(dict.fromkeys(slide_ids, 1), ("encoder",)))
        send(Holding(slide_ids[0], True))
        send(Advanced(slide_ids[0], 1, 2, 1))
        stop.wait(1)
        send(worker_process.Complete())

    return script


def test_a_single_slide_gets_no_second_worker(monkeypatch):
    assert supervise(monkeypatch, embedding(["a"]), None) == ""


def test_the_run_goes_on_when_an_extra_worker_finds_the_card_full(monkeypatch):
    notes = supervise(monkeypatch, embedding(["a", "b"]), lambda send, _: send(WorkerError("The card is full.")))
    assert "gets another worker" in notes
    assert "An extra worker on cpu has stopped, and the others go on. The card is full." in notes


def test_an_extra_worker_that_crashes_while_it_starts_is_not_replaced(monkeypatch):
    notes = supervise(monkeypatch, embedding(["a", "b"]), lambda *_: None)
    assert "An extra worker crashed (exit status 1), and the others go on." in notes


def test_a_complete_run_does_not_wait_for_an_extra_worker_that_is_loading(monkeypatch):
    was_stopped = []
    supervise(monkeypatch, embedding(["a", "b"]), lambda _, stop: was_stopped.append(stop.wait(20)))
    assert was_stopped == [True]
