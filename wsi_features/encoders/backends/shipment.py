"""The host's side of an upload: the arrays in which a batch travels to a device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wsi_features.base.buffers import reused_buffer
from wsi_features.base.mosaic import Cutout, CuttingPlan, plan_cutting
from wsi_features.base.pixels import stack


class Shipment(NamedTuple):
    """A batch as it is sent to a device.

    The device cuts out the patches of `plan`, appends the `copied` items, and takes the result in `order`.
    """

    plan: CuttingPlan | None
    copied: np.ndarray
    order: np.ndarray


def pack(items: Sequence[np.ndarray | Cutout]) -> Shipment:
    """Pack items of one shape. Of the cutouts, those with tiles like the first one's are left to the device."""
    tile_shape = _first_tile_shape(items)
    cutouts = {}
    others = {}
    for position, item in enumerate(items):
        if isinstance(item, Cutout) and item.mosaic.tile_shape == tile_shape:
            cutouts[position] = item
        else:
            others[position] = np.asarray(item)
    plan = plan_cutting(list(cutouts.values())) if cutouts else None
    copied = _stacked(list(others.values()), items[0].shape)
    order = np.argsort([*cutouts, *others])
    return Shipment(plan, copied, order)


def _first_tile_shape(items: Sequence[np.ndarray | Cutout]) -> tuple[int, ...] | None:
    for item in items:
        if isinstance(item, Cutout):
            return item.mosaic.tile_shape
    return None


def _stacked(items: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    if items and items[0].dtype != np.uint8:  # the tokens of texts
        return np.stack(items)
    batch = reused_buffer((len(items), *shape))
    if items:
        stack(items, batch)
    return batch
