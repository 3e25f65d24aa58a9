"""A GPU must give the CPU's answer for the test inputs before any of its rows are kept."""

from collections.abc import Callable

import numpy as np

from wsi_features.base.errors import WorkerError, brief, translating
from wsi_features.encoders.backends.agreement import relative_distances
from wsi_features.encoders.backends.network import TOLERANCES, agrees


def prove(answer: Callable[[str], np.ndarray], reference: np.ndarray, precision: str, name: str, device: str) -> float:
    """Check the device's answers against the CPU's.

    `answer` computes on the device, at the precision that it is given. Returns the worst relative distance.
    """

    def explain(error: Exception) -> WorkerError:
        return WorkerError(
            f"{name} runs on the CPU, but fails on {device}: {brief(error)}.",
            "Try another GPU, or --device cpu. In your own model, register every tensor as a buffer.",
        )

    def attempt(asked: str) -> np.ndarray:
        with translating(explain):
            return answer(asked)

    features = attempt(precision)
    distance = np.nan
    if features.shape == reference.shape:
        distance = float(relative_distances(features, reference).max())
    if distance <= TOLERANCES[precision]:
        return distance
    how = f"is {distance:.1%} off" if np.isfinite(distance) else "has no valid values, unlike"
    cause = f"On {device} in {precision}, the answer of {name} for the test input {how} the CPU's fp32."
    if precision != "fp32" and agrees(attempt("fp32"), reference, TOLERANCES["fp32"]):
        better = "bf16 or fp32" if precision == "fp16" else "fp32"
        raise WorkerError(cause, f"In fp32 it is right. Use --precision {better}.")
    raise WorkerError(cause, "The card or its driver may be faulty. Use another GPU, or --device cpu.")
