"""The same workers on a Ray cluster: an actor for each GPU, each supervising its workers as on one machine."""

import logging
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from wsi_features.base.errors import RunError, WorkerError, WsiFeaturesError, as_reportable, brief, missing_extra
from wsi_features.base.options.extracting import Runtime
from wsi_features.engine.events import Emit, Event, Note
from wsi_features.jobs.job import Job
from wsi_features.launch.local import Supervisor

_POLL_SECONDS = 0.25
_PARTING_SECONDS = 10


class Place(NamedTuple):
    node: str
    cpus: float
    gpus: int


class Actor:
    """An Actor starts in its constructor, which Ray runs again after a restart. A repeated poll loses only progress."""

    def __init__(self, job: Job, cwd: Path, cores: int) -> None:
        self._events: queue.SimpleQueue[Event | WsiFeaturesError] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(job, cwd, cores), daemon=True)
        self._thread.start()

    def poll(self, stop: bool) -> tuple[list[Event | WsiFeaturesError], bool]:
        if stop:
            self._stop.set()
        self._thread.join(_POLL_SECONDS)
        ended = not self._thread.is_alive()
        return [self._events.get() for _ in range(self._events.qsize())], ended

    def _run(self, job: Job, cwd: Path, cores: int) -> None:
        try:
            if not cwd.is_dir():
                raise RunError(f"A Ray node does not see {cwd}.", "Run from a folder that all nodes share.")
            Supervisor(job, self._events.put, self._stop, cwd, cores).run()
        except Exception as error:  # noqa: BLE001  the driver reports it
            self._events.put(as_reportable(error))


def run_on_ray(job: Job, address: str, emit: Emit, stop: threading.Event) -> None:
    ray = connect(address)
    try:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        places = plan_actors(job.runtime, [node for node in ray.nodes() if node["Alive"]])
        factory, actors = ray.remote(max_restarts=-1, max_task_retries=-1)(Actor), []
        for place in places:
            device = "cuda" if place.gpus else "cpu"
            cores = max(1, int(place.cpus))
            runtime = replace(job.runtime, device=device)
            if runtime.workers or runtime.threads:  # these have decided the actors, and then each has one worker
                runtime = replace(runtime, workers=1, threads=cores)
            # Soft, so that an actor whose node has gone can start on another.
            strategy = NodeAffinitySchedulingStrategy(place.node, soft=True)
            options = factory.options(num_cpus=place.cpus, num_gpus=place.gpus, scheduling_strategy=strategy)
            actors.append(options.remote(replace(job, runtime=runtime), Path.cwd(), cores))
        cpus = " or ".join(f"{count:g}" for count in sorted({place.cpus for place in places}))
        emit(Note(f"Ray: {len(places)} actor(s), each with {cpus} CPU(s) and {places[0].gpus} GPU(s)"))
        _follow(ray, actors, emit, stop)
    except ray.exceptions.RayError as error:
        raise RunError(
            f"Ray failed: {brief(error)}.", "Install the same wsi-features on every node, then run the command again."
        ) from error
    finally:
        ray.shutdown()


def connect(address: str) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_DISABLE_FAILURE_SIGNAL_HANDLER"] = "1"  # it aborts the process three seconds after a SIGTERM
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, keeps a local cluster on loopback
    try:
        import ray
    except ImportError as error:
        raise missing_extra("ray", "--ray") from error
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    # Ray would take SIGTERM for itself, and exit before the workers have saved their rows.
    with mock.patch("ray._private.utils.set_sigterm_handler"):
        try:
            if address == "local":
                # Even with usage reports off, Ray's API server asks the clouds' metadata services where it runs.
                with mock.patch("ray._private.node.Node.start_api_server"):
                    ray.init("local", include_dashboard=False, object_store_memory=100 << 20, **quiet)
            else:
                ray.init(address, **quiet)
        except (OSError, ValueError, RuntimeError) as error:
            raise RunError(f"Cannot reach Ray at {address}: {brief(error)}.", "Check it with `ray status`.") from error
    return ray


def plan_actors(runtime: Runtime, nodes: Sequence[Mapping[str, Any]]) -> list[Place]:
    """Return one for each GPU, or else for each node, with a share of its own node's cores.

    `nodes` are as Ray lists them.
    """
    if runtime.device not in ("auto", "cpu", "cuda") or runtime.data_parallel:
        raise RunError("Ray assigns the GPUs itself.", "With --ray, give --device auto, cpu or cuda, and no more.")
    cpus, gpus = ({node["NodeID"]: node["Resources"].get(kind, 0) for node in nodes} for kind in ("CPU", "GPU"))
    # In rounds, so that a few workers are spread over the nodes.
    slots = [node for number in range(int(max(gpus.values()))) for node in gpus if gpus[node] >= number + 1]
    if runtime.device == "cuda" and not slots:
        raise RunError("The Ray cluster has no GPU.", "Use --device cpu.")
    has_gpus = bool(slots) and runtime.device != "cpu"
    if has_gpus:
        chosen, sharers = slots[: runtime.workers], Counter(slots)
    else:
        usable = sorted((node for node in cpus if cpus[node]), key=lambda node: -cpus[node])
        if not usable:
            raise RunError("No node of the Ray cluster offers a CPU.", "Check it with `ray status`.")
        chosen = list(islice(cycle(usable), runtime.workers or len(usable)))
        sharers = Counter(chosen)

    def cores(node: str) -> float:
        share = cpus[node] / sharers[node]
        return min(runtime.threads, cpus[node]) if runtime.threads else int(share) or int(share * 100) / 100

    return [Place(node, cores(node), int(has_gpus)) for node in chosen]


def _follow(ray: Any, actors: list[Any], emit: Emit, stop: threading.Event) -> None:
    # One worker that ends by itself has seen the whole cohort end; the others may not even have found a node.
    polls = {actor.poll.remote(False): actor for actor in actors}
    errors: list[WsiFeaturesError] = []
    broken: dict[Any, WorkerError] = {}
    deadline = None
    while polls and (deadline is None or time.monotonic() < deadline):
        ready, _ = ray.wait(list(polls), timeout=_POLL_SECONDS)
        ending = stop.is_set()
        for poll in ready:
            actor = polls.pop(poll)
            events, ended = ray.get(poll)
            for event in events:
                if isinstance(event, WorkerError):
                    broken[actor] = event
                    emit(
                        Note(f"An actor has stopped, and leaves its slides to any others. {event.cause}", warning=True)
                    )
                elif isinstance(event, WsiFeaturesError):
                    errors.append(event)
                else:
                    emit(event)
            ending |= ended and actor not in broken
            if not ended:
                polls[actor.poll.remote(deadline is not None)] = actor
        if ending and deadline is None:
            deadline = time.monotonic() + _PARTING_SECONDS
    if errors or len(broken) == len(actors):
        raise [*errors, *broken.values()][0]
