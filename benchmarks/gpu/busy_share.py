"""How much of the time a card was at work, by nvidia-smi."""

import statistics
import subprocess
import threading
import time
from contextlib import suppress

_INTERVAL_SECONDS = 0.2


class BusyShare:
    """Samples a card while its `with` block runs."""

    def __init__(self, card_id):
        self._command = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        if card_id:
            self._command.append(f"--id={card_id}")
        self._samples = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()

    def between(self, start, end):
        """Return the mean percentage between two readings of `time.monotonic`, or None if it is not known."""
        percentages = [percentage for moment, percentage in self._samples if start <= moment <= end]
        return statistics.mean(percentages) if percentages else None

    def _sample(self):
        due = time.monotonic()
        while not self._done.wait(max(0, due - time.monotonic())):
            due = time.monotonic() + _INTERVAL_SECONDS
            # There may be no nvidia-smi, and for a MIG slice it prints [N/A].
            with suppress(OSError, ValueError, subprocess.SubprocessError):
                result = subprocess.run(self._command, capture_output=True, text=True, check=True, timeout=5)
                self._samples.append((time.monotonic(), int(result.stdout)))
