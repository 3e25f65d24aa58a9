"""The default model: gated-attention networks, blended with a linear model on the bag's mean.

Applying it needs only NumPy, so a prediction does not wait for PyTorch to be imported.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from wsi_features.training.models import linear
from wsi_features.training.models.calibration import calibrate
from wsi_features.training.models.protocol import Answer, Fit, Inputs, Samples, State, Task

WIDTH, GATE = 128, 64
LARGEST_Z = 8  # a value that hardly varies in training must not swamp the rest later
SAMPLE_SIZE, REMEMBERED = 1024, 32  # patches of a bag in a step, and the most attended and most unusual among them
BATCH_SIZE = 32
LEARNING_RATE, WEIGHT_DECAY, DROPOUT = 1e-3, 0.05, 0.2
EPOCHS, PATIENCE = 40, 6
_LINEAR = "linear."


class Attention:
    name = "attention"
    uses_patches = True

    def fit(self, inputs: Inputs, task: Task) -> Fit:
        from wsi_features.training.models.network import train_network

        assert inputs.bags
        mean, std = (values.astype(np.float32) for values in inputs.bags.scaling(task.fitted))
        coming = task.run_all(partial(train_network, inputs.bags, task, mean, std), range(len(task.splits)))
        probe = linear.fit_tuned(inputs.bags.means, task)
        networks: list[Fit] = list(coming)
        parts = [task.gathered([network.held_out for network in networks]), probe.held_out]
        blend = calibrate(parts, task, usual=0.5)
        state = {name: np.stack([network.state[name] for network in networks]) for name in networks[0].state}
        for name in ("head.weight", "head.bias"):
            state[name] *= blend.weights[0]
        probe.state["weight"] = blend.weights[1] * probe.state["weight"]
        probe.state["bias"] = blend.weights[1] * probe.state["bias"] + blend.bias
        state |= {"mean": mean, "deviation": std} | {_LINEAR + name: values for name, values in probe.state.items()}
        return Fit(state, blend.apply(parts))

    def apply(self, state: State, inputs: Inputs, bag: int, *, explains: bool = False, samples: Samples = ()) -> Answer:
        assert inputs.bags
        probe = {name.removeprefix(_LINEAR): state[name] for name in state if name.startswith(_LINEAR)}
        scores, logits, added = [], [], []
        for rows in inputs.bags.blocks(bag):
            own_scores, own_logits = _patch_values(state, rows)
            scores.append(own_scores)
            logits.append(own_logits)
            added.append(linear.apply_to(probe, rows) if probe else np.zeros(own_logits.shape[1:]))
        by_network, by_patch = np.concatenate(scores, axis=1), np.concatenate(logits, axis=1)
        log_weights = by_network - np.logaddexp.reduce(by_network.astype(np.float64), axis=1, keepdims=True)
        linear_part = np.concatenate(added)
        outputs = np.einsum("mn,mnk->k", np.exp(log_weights), by_patch) / len(by_patch) + linear_part.mean(axis=0)
        mean_scores = np.logaddexp.reduce(log_weights, axis=0) - np.log(len(log_weights))
        sampled = []
        for rows in samples:
            weights = np.exp(log_weights[:, rows] - np.logaddexp.reduce(log_weights[:, rows], axis=1, keepdims=True))
            pooled = np.einsum("mn,mnk->k", weights, by_patch[:, rows]) / len(by_patch)
            sampled.append(pooled + linear_part[rows].mean(axis=0))
        evidence = (by_patch.mean(axis=0) + linear_part).astype(np.float32)
        return Answer(outputs, mean_scores.astype(np.float32), evidence, np.stack(sampled) if samples else None)

    def describe(self, settings: Mapping[str, Any]) -> str:
        return (
            "an ensemble of gated-attention multiple-instance networks (Ilse et al., 2018, arXiv:1802.04712) with "
            f"{WIDTH} hidden units, on standardised patch features. Each was trained with AdamW (learning rate "
            f"{LEARNING_RATE:g}, weight decay {WEIGHT_DECAY:g}, dropout {DROPOUT:g}) on up to {BATCH_SIZE} bags a step "
            f"and {SAMPLE_SIZE:,} patches a bag (the {REMEMBERED} most attended, the {REMEMBERED} furthest from the "
            f"bag's mean, "
            f"and random others), for at most {settings.get('epochs') or EPOCHS} epochs, and kept as it "
            "was at its lowest loss on held-out training patients. Testing used every patch. The networks' mean output "
            "was blended with that of a tuned ridge model on the bag's mean patch, by weights that were fitted on the "
            "same held-out patients"
        )


def _patch_values(state: State, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute each network's score (M, N) and logits (M, N, K) for each patch."""

    def layer(name: str, values: np.ndarray) -> np.ndarray:
        return values @ state[f"{name}.weight"].swapaxes(1, 2) + state[f"{name}.bias"][:, None]

    hidden = np.maximum(layer("embed", np.clip((rows - state["mean"]) / state["deviation"], -LARGEST_Z, LARGEST_Z)), 0)
    first, second = np.split(layer("gate", hidden), 2, axis=2)
    sigmoid = (1 + np.tanh(second / 2)) / 2
    return layer("score", np.tanh(first) * sigmoid)[..., 0], layer("head", hidden)
