"""A linear probe on one vector for each patient."""

from collections.abc import Mapping

import numpy as np
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.preprocessing import StandardScaler

from wsi_features.learning.targets import Target

_INVERSE_PENALTY = 0.5  # as in Patho-Bench


def fit(vectors: np.ndarray, target: Target) -> dict[str, np.ndarray]:
    scaler = StandardScaler().fit(vectors := vectors.astype(np.float64))
    scaled = scaler.transform(vectors)
    if target.task == "classification":
        probe = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced", max_iter=10_000).fit(
            scaled, target.values
        )
        weight, bias = probe.coef_, probe.intercept_
        if len(weight) == 1:  # two classes have one row, which is the second's
            weight, bias = np.vstack([0 * weight, weight]), np.hstack([0, bias])
    elif target.task == "regression":
        probe = RidgeCV(np.logspace(-2, 5, 15)).fit(scaled, target.values)
        weight, bias = probe.coef_[None], np.array([probe.intercept_])
    else:
        weight, bias = ridge_cox(scaled, target, penalty=max(1, scaled.shape[1] / 4))[None], np.zeros(1)
    return {"mean": scaler.mean_, "deviation": scaler.scale_, "weight": weight, "bias": bias}


def apply_to(state: Mapping[str, np.ndarray], vectors: np.ndarray) -> np.ndarray:
    return (vectors - state["mean"]) / state["deviation"] @ state["weight"].T + state["bias"]


def ridge_cox(rows: np.ndarray, target: Target, penalty: float) -> np.ndarray:
    """The weights that maximise Cox's partial likelihood, less `penalty` times half their squares."""
    import torch

    from wsi_features.learning.attention import cox_loss

    inputs, times, events = map(torch.tensor, (rows, target.values, target.events))

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        weight = torch.tensor(values, requires_grad=True)
        total = cox_loss(inputs @ weight, times, events) + penalty * weight.square().sum() / 2
        return total.item(), torch.autograd.grad(total, weight)[0].numpy()

    return minimize(loss, np.zeros(rows.shape[1]), jac=True, method="L-BFGS-B").x
