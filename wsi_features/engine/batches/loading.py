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


def load_items(
    items: Items, positions: list[int], preprocessors: Collection[Preprocessor], lost: Mapping[int, str]
) -> Loaded:
    """Load and prepare some items. Those in `lost` are known to crash a worker, so no strip is loaded if it has any."""
    from_strips = {} if lost else _load_strips(items, positions, preprocessors)
    loaded: Loaded = {}
    for position in positions:
        if from_strips.get(position):
            loaded[position] = from_strips[position]
        elif lost.get(position):
            loaded[position] = lost[position]
        else:
            loaded[position] = _load_one(items, position, preprocessors)
    return loaded


def _load_strips(items: Items, positions: list[int], preprocessors: Collection[Preprocessor]) -> dict[int, Prepared]:
    """Load and prepare the positions that the unit can read together."""
    loaded: dict[int, Prepared] = {}
    for strip_positions, strip in items.load_strips(positions):
        prepared = [(preprocessor, patches_of(preprocessor.prepare(strip))) for preprocessor in preprocessors]
        for index, position in enumerate(strip_positions):
            loaded[position] = {preprocessor: patches[index] for preprocessor, patches in prepared}
    return loaded


def _load_one(items: Items, position: int, preprocessors: Collection[Preprocessor]) -> Prepared | str:
    """Return the prepared item, or why it is lost."""
    try:
        item = items.load(position)
        return {preprocessor: preprocessor.prepare(item) for preprocessor in preprocessors}
    except ItemError as error:
        return error.cause
    except Exception as error:
        if isinstance(error, RunError) or not items.unrelated:
            raise
        return outcome_of(error, "", "").reason
