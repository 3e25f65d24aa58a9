"""A model of the clinical columns alone, and that model added to one of the image."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wsi_features.training.models.calibration import Blend, TargetScale, calibrate
from wsi_features.training.models.linear import TUNING, Linear
from wsi_features.training.models.protocol import Fit, FittingTask, ModelInputs, ModelOutput, Samples, State


class Clinical(Linear):
    name = "clinical"

    def apply(
        self, state: State, inputs: ModelInputs, case: int, *, explains: bool = False, samples: Samples = ()
    ) -> ModelOutput:
        return super().apply(state, inputs, case)

    def describe(self, settings: Mapping[str, Any]) -> str:
        titles = [f'"{covariate["column"]}"' for covariate in settings["covariates"]]
        noun = "columns" if len(titles) > 1 else "column"
        names = f"the {noun} {' and '.join(titles)}"
        return f"a ridge-penalised linear model of {names}, in which a missing value counted as the mean. {TUNING}"

    def vectors(self, inputs: ModelInputs) -> np.ndarray:
        assert inputs.covariates is not None
        return inputs.covariates


class WithClinical:
    """A weighted sum of a model of the image and the clinical model.

    It takes the outputs of its two parts, so it is fitted and applied after them.
    """

    uses_patches = False

    def __init__(self, image_model: str) -> None:
        self.name = f"{image_model}+{Clinical.name}"
        self._parts = [image_model, Clinical.name]

    def fit(self, inputs: ModelInputs, task: FittingTask) -> Fit:
        scale = TargetScale.of(task)
        parts = [inputs.outputs[name][task.held_out] for name in self._parts]
        blend = calibrate([(part - scale.mean) / scale.std for part in parts], task, usual=1)
        weights = blend.weights / scale.std
        blend = Blend(weights, blend.bias - scale.mean * weights.sum())
        return Fit(blend._asdict(), blend.apply(parts))

    def apply(
        self, state: State, inputs: ModelInputs, case: int, *, explains: bool = False, samples: Samples = ()
    ) -> ModelOutput:
        blend = Blend(state["weights"], state["bias"])
        image_name, clinical_name = self._parts
        image = inputs.outputs[image_name][case]
        clinical = inputs.outputs[clinical_name][case]
        of_samples = inputs.sampled.get(image_name, {}).get(case)
        sampled = None
        if of_samples is not None:
            sampled = np.stack([blend.apply([of_sample, clinical]) for of_sample in of_samples])
        return ModelOutput(blend.apply([image, clinical]), sampled=sampled)

    def describe(self, settings: Mapping[str, Any]) -> str:
        return f"a weighted sum of the outputs of {' and '.join(self._parts)}, fitted on held-out training patients"
