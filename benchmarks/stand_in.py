"""A command of ours, on a stand-in for a GPU: it takes a fixed time for each patch, and no CPU.

    python -m benchmarks.stand_in SECONDS_A_PATCH VALUES extract ...

Its last line is JSON: the patches, those of the first batch, and the seconds from that batch's start to the last's end.
"""

import json
import sys
import time
from unittest import mock

import numpy as np

from wsi_features.cli.main import main
from wsi_features.launch.worker import Worker
from wsi_features.pixels import stack


class Device:
    """Like a GPU, it queues batches, and is fed from one buffer. A patch's features are its first values."""

    def __init__(self, seconds_a_patch, values):
        self.seconds_a_patch, self.values = seconds_a_patch, values
        self.patches, self.first_start, self.busy_until, self.buffer = 0, None, 0, ()
        self.first_batch = 0

    def submit(self, patches):
        if len(self.buffer) < len(patches):
            self.buffer = np.empty((len(patches), *patches[0].shape), np.uint8)
        stack(patches, batch := self.buffer[: len(patches)])
        features = batch.reshape(len(batch), -1)[:, : self.values].astype(np.float32)
        start = max(time.perf_counter(), self.busy_until)
        self.first_start, self.patches = self.first_start or start, self.patches + len(patches)
        self.first_batch = self.first_batch or len(patches)
        self.busy_until = ready = start + self.seconds_a_patch * len(patches)
        return lambda: time.sleep(max(0, ready - time.perf_counter())) or features


class InThisProcess:
    def __init__(self, job, emit, stop):
        self.run = lambda: Worker(job, emit).run(stop)


def run(device, arguments):
    with (
        mock.patch("wsi_features.cli.runs.Supervisor", InThisProcess),
        mock.patch("wsi_features.launch.embedding.choose_devices", return_value=["cuda:0"]),
        mock.patch("wsi_features.launch.measuring.choose_devices", return_value=["cuda:0"]),
        mock.patch("wsi_features.encoders.backends.backend.Backend", return_value=device),
    ):
        return main(arguments)


if __name__ == "__main__":
    stand_in = Device(float(sys.argv[1]), int(sys.argv[2]))
    status = run(stand_in, sys.argv[3:])
    seconds = stand_in.busy_until - (stand_in.first_start or 0)
    print(json.dumps({"patches": stand_in.patches, "first_batch": stand_in.first_batch, "seconds": seconds}))
    sys.exit(status)
