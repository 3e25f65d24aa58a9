"""Deciding, when a worker dies, whether a slide is at fault and whether to go on."""

import signal
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from wsi_features.base.errors import RunError, UnitError
from wsi_features.engine.events import Attempting, History

TRIES = 3
OUT_OF_MEMORY = "ran out of memory"
HUNG = "hung for"
_CRASHED = "crashed"
_MAX_FRUITLESS_KILLS = 30
_MAX_GIVEN_UP_IN_A_ROW = 10
_OUTSIDE_SIGNALS = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}


def stopped_a_worker(reason: str) -> bool:
    """Whether a slide failed by a crash or a hang. The stored note of a failure has only its words to go by."""
    return _CRASHED in reason or HUNG in reason


class CrashLog:
    """The deaths of one run's workers, and the slides and items that are blamed for them."""

    def __init__(self) -> None:
        self._tries: Counter[str] = Counter()
        self._given_up: dict[str, UnitError] = {}
        self._lost_items: dict[str, dict[int, str]] = defaultdict(dict)
        self._blameless_faults = 0
        self._kills = 0
        self._given_up_in_a_row = 0
        self._memory_kills = _memory_kills()

    @property
    def history(self) -> History:
        return History(set(self._tries), dict(self._given_up), dict(self._lost_items))

    def progress(self) -> None:
        """Start the counts again, since a worker has got something done."""
        self._blameless_faults = 0
        self._kills = 0
        self._given_up_in_a_row = 0

    def fault_of(self, returncode: int) -> str | None:
        """Return what went wrong in words, or None for a pre-emption, which is no slide's fault."""
        before = self._memory_kills
        self._memory_kills = _memory_kills()
        if returncode == -signal.SIGKILL and self._memory_kills > before:
            return OUT_OF_MEMORY
        if returncode == 0 or -returncode in _OUTSIDE_SIGNALS:
            return None
        how = signal.strsignal(-returncode) if returncode < 0 else f"exit status {returncode}"
        return f"{_CRASHED} ({how})"

    def death(self, fault: str | None, held: Collection[str], attempt: Attempting | None = None) -> None:
        """Record a worker's death.

        `attempt` is the one item that was in hand, if that is known. Raises RunError when going on is hopeless.
        """
        if fault is None:
            self._kills += 1
            if self._kills >= _MAX_FRUITLESS_KILLS:
                raise RunError("Something keeps killing the workers.", "Check the job's memory and time limits.")
        elif attempt and attempt.position is not None:
            self._lost_items[attempt.id][attempt.position] = f"The worker {fault} on it."
            self._count_given_up(fault)
        elif not held:
            self._blameless_faults += 1
            if self._blameless_faults >= TRIES:
                raise RunError(
                    f"The worker {fault} {TRIES} times while starting or loading the model.",
                    "Give the job more memory, or try --backend eager.",
                )
        else:
            # Of several that were open, none is given up before it has failed alone.
            most_tries = TRIES if len(held) == 1 else TRIES - 1
            for unit_id in held:
                self._tries[unit_id] = min(self._tries[unit_id] + 1, most_tries)
                if self._tries[unit_id] == TRIES and unit_id not in self._given_up:
                    self._give_up(unit_id, fault)

    def _give_up(self, unit_id: str, fault: str) -> None:
        self._given_up[unit_id] = UnitError(
            f"The worker {fault} on it, and gave up after {TRIES} tries.",
            "Check that it opens in a viewer, and copy or convert it again. On slow storage, raise --hang-seconds.",
        )
        self._count_given_up(fault)

    def _count_given_up(self, fault: str) -> None:
        self._given_up_in_a_row += 1
        if self._given_up_in_a_row >= _MAX_GIVEN_UP_IN_A_ROW:
            raise RunError(
                f"The worker {fault} on {_MAX_GIVEN_UP_IN_A_ROW} inputs in a row, so they are hardly the cause.",
                "Check the storage and the memory, or try --backend eager.",
            )


def _memory_kills() -> int:
    """Count the processes that the kernel has killed for memory, which by the signal alone look pre-empted."""
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
