"""Items from all over the input, to calibrate an int8 model on."""

from collections.abc import Sequence
from contextlib import closing, suppress

import numpy as np

from wsi_features.base.errors import ItemError, RunError, UnitError
from wsi_features.encoders.preprocessing import Preprocessor
from wsi_features.engine.batches.items import UnitOfItems
from wsi_features.engine.units import Empty

_PATCHES = 240
_UNITS = 16
_FEWEST_PATCHES = 24


def calibration_sample(units: Sequence[UnitOfItems], preprocessing: Preprocessor) -> list[np.ndarray]:
    """Return preprocessed items from random places in random units. They are the same in every run."""
    random = np.random.default_rng(0)
    patches = []
    share = _PATCHES // max(1, min(len(units), _UNITS))
    for index in random.permutation(len(units)):
        with suppress(UnitError, Empty, OSError), closing(units[index].open()) as items:  # the run reports them
            for position in np.sort(random.permutation(items.count)[:share]):
                with suppress(ItemError):
                    patches.append(preprocessing.prepare(items.load(int(position))))
        if len(patches) >= _PATCHES:
            break
    if len(patches) < _FEWEST_PATCHES or len({patch.shape for patch in patches}) > 1:
        raise RunError(
            f"int8 needs at least {_FEWEST_PATCHES} inputs of one size to calibrate on; there are {len(patches)}.",
            "Use --precision fp32. For slides, see also what `wsi-features check` says.",
        )
    return patches
