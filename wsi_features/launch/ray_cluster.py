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
_GRACE_SECONDS = 10  # for the actors to stop; longer than they give their own workers


class Place(NamedTuple):
    """The node that an actor runs on, and its share of that node."""

    node: str
    cpus: float
    gpus: int


class Actor:
    """A supervisor on one node, which the driver polls for its events.

    It starts in the constructor, which Ray runs again after a restart. A repeated poll loses only progress.
    """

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
        places = plan_actors(job.runtime, [node for node in ray.nodes() if node["Alive"]])
        factory = ray.remote(max_restarts=-1, max_task_retries=-1)(Actor)
        actors = [_start_actor(factory, job, place) for place in places]
        cpus = " or ".join(f"{count:g}" for count in sorted({place.cpus for place in places}))
        emit(Note(f"Ray: {len(places)} actor(s), each with {cpus} CPU(s) and {places[0].gpus} GPU(s)"))
        _follow(ray, actors, emit, stop)
    except ray.exceptions.RayError as error:
        raise RunError(
            f"Ray failed: {brief(error)}.", "Install the same wsi-features on every node, then run the command again."
        ) from error
    finally:
        ray.shutdown()


def _start_actor(factory: Any, job: Job, place: Place) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    cores = max(1, int(place.cpus))
    runtime = replace(job.runtime, device="cuda" if place.gpus else "cpu")
    if runtime.workers or runtime.threads:  # these have decided the actors, and then each has one worker
        runtime = replace(runtime, workers=1, threads=cores)
    # Soft, so that an actor whose node has gone can start on another.
    strategy = NodeAffinitySchedulingStrategy(place.node, soft=True)
    options = factory.options(num_cpus=place.cpus, num_gpus=place.gpus, scheduling_strategy=strategy)
    return options.remote(replace(job, runtime=runtime), Path.cwd(), cores)


def connect(address: str) -> Any:
    """Join the cluster, or start one if the address is `local`, and return the module `ray`."""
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
    """Return a place for each GPU, or else for each node, with a share of its own node's cores.

    `nodes` are as Ray lists them.
    """
    if runtime.device not in ("auto", "cpu", "cuda") or runtime.data_parallel:
        raise RunError("Ray assigns the GPUs itself.", "With --ray, give --device auto, cpu or cuda, and no more.")
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes}
    gpus = {node["NodeID"]: node["Resources"].get("GPU", 0) for node in nodes}
    # A node's id for each of its GPUs. In rounds, so that a few workers are spread over the nodes.
    slots = []
    for number in range(1, int(max(gpus.values())) + 1):
        slots += [node for node in gpus if gpus[node] >= number]
    if runtime.device == "cuda" and not slots:
        raise RunError("The Ray cluster has no GPU.", "Use --device cpu.")
    has_gpus = bool(slots) and runtime.device != "cpu"
    if has_gpus:
        chosen = slots[: runtime.workers]
        sharers = Counter(slots)
    else:
        usable = sorted((node for node in cpus if cpus[node]), key=lambda node: -cpus[node])
        if not usable:
            raise RunError("No node of the Ray cluster offers a CPU.", "Check it with `ray status`.")
        chosen = list(islice(cycle(usable), runtime.workers or len(usable)))
        sharers = Counter(chosen)

    def cores(node: str) -> float:
        if runtime.threads:
            return min(runtime.threads, cpus[node])
        share = cpus[node] / sharers[node]
        if share >= 1:
            return int(share)
        return int(share * 100) / 100

    gpus_each = 1 if has_gpus else 0
    return [Place(node, cores(node), gpus_each) for node in chosen]


def _follow(ray: Any, actors: list[Any], emit: Emit, stop: threading.Event) -> None:
    """Pass on the actors' events until the run ends, and then raise the first error."""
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
                    text = f"An actor has stopped, and leaves its slides to any others. {event.cause}"
                    emit(Note(text, warning=True))
                elif isinstance(event, WsiFeaturesError):
                    errors.append(event)
                else:
                    emit(event)
            if not ended:
                should_stop = deadline is not None
                polls[actor.poll.remote(should_stop)] = actor
            elif actor not in broken:
                ending = True
        if ending and deadline is None:
            deadline = time.monotonic() + _GRACE_SECONDS
    if errors:
        raise errors[0]
    if len(broken) == len(actors):
        raise next(iter(broken.values()))
