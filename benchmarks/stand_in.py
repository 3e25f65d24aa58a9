"""A command of ours, on a stand-in for a GPU, which takes a fixed time for each patch.

    python -m benchmarks.stand_in [--launches=N] SECONDS_A_PATCH VALUES extract ...

A patch's features are its first VALUES pixel values, as it was read. The output is of no use as features.

Like PyTorch, it must win Python's lock back for every kernel that it launches, and the card has only the work that has
been launched. A batch takes N launches: by default UNI's 492, or none if the patches take no time.

Its last line is JSON: the patches, those of the first batch, and the seconds from that batch's start to the last's end.
"""

import json
import math
import sys
import time
from functools import cached_property
from unittest import mock

import numpy as np

from wsi_features.base.mosaic import Cutout
from wsi_features.cli.main import main
from wsi_features.encoders.backends.shipment import pack
from wsi_features.jobs.worker import Worker

# The calls into PyTorch for one batch.
RESNET_LAUNCHES = 142
UNI_LAUNCHES = 492
_CUTTING_CALLS = 35


class Device:
    """Like a GPU, it queues work, and copies from our buffers by itself. A patch's features are its first values."""

    def __init__(self, seconds_a_patch, values, launches=None):
        self.seconds_a_patch = seconds_a_patch
        self.values = values
        self.launches = launches
        if launches is None:
            self.launches = UNI_LAUNCHES if seconds_a_patch else 0
        self.patches = 0
        self.first_batch = 0
        self.first_start = None
        self.busy_until = 0

    def submit(self, patches):
        features = self._upload(patches)
        if self.first_start is None:
            self.first_start = time.perf_counter()
            self.first_batch = len(patches)
        self.patches += len(patches)
        steps = max(1, self.launches)
        for _ in range(steps):
            self._launch(self.seconds_a_patch * len(patches) / steps)
        ready = self.busy_until

        def collect():
            time.sleep(max(0, ready - time.perf_counter()))
            return features

        return collect

    def _upload(self, patches):
        """Do the host's part of a real upload, and return the features."""
        plan = pack(patches).plan
        for _ in range(_CUTTING_CALLS + 2 * len(plan.blocks) if plan else 2):
            self._call_torch()
        return np.array([_first_values(patch, self.values) for patch in patches], np.float32)

    def _launch(self, seconds):
        self._call_torch()
        self.busy_until = max(time.perf_counter(), self.busy_until) + seconds

    def _call_torch(self):
        self._operand.neg_()

    @cached_property
    def _operand(self):
        import torch  # only now, so that the worker imports it as it does in a real run

        return torch.zeros(1)


def _first_values(patch, count):
    """Return a patch's first values. Only these few pixels are cut out here, since a card does the cutting."""
    if not isinstance(patch, Cutout):
        return patch[: math.ceil(count / patch[0].size)].reshape(-1)[:count]
    mosaic = patch.mosaic
    tile_height, tile_width, _ = mosaic.tile_shape
    left = mosaic.lefts[patch.number]
    pieces = []
    taken = 0
    while 3 * taken < count:
        row, column = divmod(taken, mosaic.width)
        tile_row, y = divmod(mosaic.top + row, tile_height)
        tile_column, x = divmod(left + column, tile_width)
        block, place = mosaic.tiles[tile_row * mosaic.columns + tile_column]
        pieces.append(block[place, y, x : x + mosaic.width - column])
        taken += len(pieces[-1])
    pixels = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
    return pixels.ravel()[:count]


class InThisProcess:
    def __init__(self, job, emit, stop):
        self.run = lambda: Worker(job, emit).run(stop)


def run(device, arguments):
    with (
        mock.patch("wsi_features.cli.runs.Supervisor", InThisProcess),
        mock.patch("wsi_features.jobs.embedding.choose_devices", return_value=["cuda:0"]),
        mock.patch("wsi_features.tools.check.forecast.choose_devices", return_value=["cuda:0"]),
        mock.patch("wsi_features.encoders.backends.backend.Backend", return_value=device),
    ):
        return main(arguments)


def command_line(words):
    launches = None
    if words[0].startswith("--launches="):
        launches = int(words.pop(0).partition("=")[2])
    device = Device(float(words[0]), int(words[1]), launches)
    status = run(device, words[2:])
    seconds = device.busy_until - (device.first_start or 0)
    print(json.dumps({"patches": device.patches, "first_batch": device.first_batch, "seconds": seconds}))
    return status


if __name__ == "__main__":
    sys.exit(command_line(sys.argv[1:]))
