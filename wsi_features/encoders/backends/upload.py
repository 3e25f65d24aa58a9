"""Bringing a batch of prepared items to the device."""

from collections import deque
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from wsi_features.base import buffers
from wsi_features.encoders.backends.shipment import Shipment, pack

_MOST_INT32 = 2**31 - 1


class Upload:
    """A callable that stacks items into a batch on a device.

    Patches that still lie in their tiles travel as those tiles, and the device cuts them out. A GPU copies on a stream
    of its own, while it still works on the batch before.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._in_flight: deque[tuple[torch.cuda.Event, Sequence[np.ndarray]]] = deque()
        if device.type == "cuda":
            _pin_buffers()

    def __call__(self, items: Sequence[np.ndarray]) -> Tensor:
        shipment = pack(items)
        if shipment.plan is None:
            return self._send([shipment.copied])[0]
        return self._assemble(shipment, items[0].shape)

    def _assemble(self, shipment: Shipment, shape: tuple[int, ...]) -> Tensor:
        assert shipment.plan
        blocks, tiles, patches = shipment.plan
        sent = self._send([tiles, patches, shipment.order, shipment.copied, *blocks])
        tiles_there, patches_there, order, copied, *blocks_there = sent
        batch = cut_out(torch.cat(blocks_there), tiles_there, patches_there, shape)
        if len(copied):
            batch = torch.cat([batch, copied]).index_select(0, order)
        return batch

    def _send(self, arrays: Sequence[np.ndarray]) -> list[Tensor]:
        if self._copy_stream is None:
            return [torch.from_numpy(array).to(self._device) for array in arrays]
        with torch.cuda.stream(self._copy_stream):
            sent = [torch.from_numpy(array).to(self._device, non_blocking=True) for array in arrays]
        self._keep_until(self._copy_stream.record_event(), arrays)
        working_stream = torch.cuda.current_stream(self._device)
        working_stream.wait_stream(self._copy_stream)
        for tensor in sent:
            tensor.record_stream(working_stream)
        return sent

    def _keep_until(self, copied: torch.cuda.Event, arrays: Sequence[np.ndarray]) -> None:
        """Hold on to the arrays, since a reader would overwrite one that went back to the pool too early."""
        while self._in_flight:
            oldest_copy, _ = self._in_flight[0]
            if not oldest_copy.query():
                break
            self._in_flight.popleft()
        self._in_flight.append((copied, arrays))


def cut_out(pixels: Tensor, tiles: Tensor, patches: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Carry out a CuttingPlan, whose blocks are joined in `pixels`. Returns (N, *shape)."""
    height, width, channels = shape
    _, tile_height, tile_width, _ = pixels.shape
    index_type = torch.int32 if pixels.numel() <= _MOST_INT32 else torch.int64
    start, columns, top, left = patches.to(index_type).T[:, :, None, None]
    y = top + torch.arange(height, dtype=index_type, device=pixels.device)[:, None]
    x = left + torch.arange(width, dtype=index_type, device=pixels.device)
    cell = (start + y // tile_height * columns) + x // tile_width
    tile_starts = tiles.to(index_type) * (tile_height * tile_width)
    position = tile_starts.index_select(0, cell.flatten()).view_as(cell)
    position += y % tile_height * tile_width
    position += x % tile_width
    return pixels.view(-1, channels).index_select(0, position.flatten()).view(-1, *shape)


@cache
def _pin_buffers() -> None:
    """Have the readers write into page-locked memory, from which a GPU copies without the CPU's help."""

    def pinned(size: int) -> np.ndarray:
        try:
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()
        except RuntimeError:  # this is a reading thread, and neither a limit nor a broken card is the slide's fault
            return np.empty(size, np.uint8)

    buffers.allocate_with(pinned)
