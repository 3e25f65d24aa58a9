"""What each way of making a map gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Layer(NamedTuple):
    """A map as one linear layer on the features, for each of its fits. The fields are those of a PatchMap."""

    about: Mapping[str, Any]
    weights: np.ndarray
    biases: np.ndarray
    held_out: Mapping[str, Mapping[str, int]] = {}
