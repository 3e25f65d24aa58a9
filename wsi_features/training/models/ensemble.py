"""The mean of one model's predictions on the features of several encoders."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wsi_features.training.models.protocol import Fit, FittingTask, ModelInputs, ModelOutput, Samples, State

MEAN_OF = "mean_of"  # in a model's record: the encoders whose models it averages


class Ensemble:
    """The mean of its members' outputs, so it is fitted and applied after them. It learns no weights."""

    uses_patches = False

    def __init__(self, name: str, encoders: Sequence[str]) -> None:
        self.name = name
        self._encoders = encoders

    def fit(self, inputs: ModelInputs, task: FittingTask) -> Fit:
        held_out = _mean([outputs[task.held_out] for outputs in inputs.members])
        if task.target.task == "survival":  # each member's median is 0, but that of their mean is not
            return Fit({"median_risk": np.median(held_out, axis=0)}, held_out)
        return Fit({}, held_out)

    def apply(
        self, state: State, inputs: ModelInputs, case: int, *, explains: bool = False, samples: Samples = ()
    ) -> ModelOutput:
        return ModelOutput(_mean([outputs[case] for outputs in inputs.members]))

    def describe(self, settings: Mapping[str, Any]) -> str:
        encoders = " and ".join(f'"{name}"' for name in self._encoders)
        return f'the unweighted mean of the predictions of "{self.name}" on the features of {encoders}, in each fold'


def _mean(outputs: Sequence[np.ndarray]) -> np.ndarray:
    """Average numbers or risks. For classes, return the outputs that give the mean of the probabilities."""
    from scipy.special import softmax

    stacked = np.array(outputs, np.float64)
    if stacked.shape[-1] == 1:
        return stacked.mean(axis=0)
    probabilities = softmax(stacked, axis=-1).mean(axis=0)
    return np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
