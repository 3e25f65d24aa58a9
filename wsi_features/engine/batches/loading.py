"""What a reading thread does: load some items of a unit, and prepare each for the encoders."""

from collections.abc import Collection, Mapping

import numpy as np

from wsi_features.base.errors import ItemError, RunError
from wsi_features.base.mosaic import patches_of
from wsi_features.encoders.preprocessing import Preprocessor
from wsi_features.engine.batches.items import Items
from wsi_features.engine.task import outcome_of

Prepared = dict[Preprocessor, np.ndarray]
Loaded = dict[int, Prepared | str]  # by position: the item for each preprocessing, or why it is lost


def load_items(items: Items, positions: list[int], kinds: Collection[Preprocessor], lost: Mapping[int, str]) -> Loaded:
    """Load and prepare some items. Those in `lost` are known to crash a worker."""
    ready: Loaded = {}
    for together, strip in () if lost else items.load_strips(positions):
        prepared = [(kind, patches_of(kind.prepare(strip))) for kind in kinds]
        for index, position in enumerate(together):
            ready[position] = {kind: patches[index] for kind, patches in prepared}
    return {
        position: ready.get(position) or lost.get(position) or _one(items, position, kinds) for position in positions
    }


def _one(items: Items, position: int, kinds: Collection[Preprocessor]) -> Prepared | str:
    try:
        item = items.load(position)
        return {kind: kind.prepare(item) for kind in kinds}
    except ItemError as error:
        return error.cause
    except Exception as error:
        if isinstance(error, RunError) or not items.unrelated:
            raise
        return outcome_of(error, "", "").reason
