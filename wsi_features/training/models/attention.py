"""The default model: gated-attention networks, blended with linear models on the bag's mean and on its extremes.

Applying it needs only NumPy, so a prediction does not wait for PyTorch to be imported.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from wsi_features.store.sealed_arrays import under
from wsi_features.training.models import extremes, linear
from wsi_features.training.models.calibration import calibrate
from wsi_features.training.models.protocol import Fit, FittingTask, ModelInputs, ModelOutput, Samples, State

WIDTH = 128
GATE = 64
NARROW_WIDTH = 64  # for large bags, whose first layer takes most of the time
LARGEST_Z = 8  # a value that hardly varies in training must not swamp the rest later
POOL_SIZE = 1024  # patches of a slide that are set aside to train on
SAMPLE_SIZE = 128  # patches of a bag in a step. Where most bags are small, it is the pool's size.
UNUSUAL = 32  # of either, the most unusual
ATTENDED = 16  # of a step's, those that last had the most attention
BATCH_SIZE = 32
LEARNING_RATE = 1e-3
WEIGHT_DECAY = 0.05
DROPOUT = 0.2
EPOCHS = 40
PATIENCE = 6
_LINEAR = "linear."
_EXTREMES = "extremes."


class Attention:
    name = "attention"
    uses_patches = True

    def fit(self, inputs: ModelInputs, task: FittingTask) -> Fit:
        from wsi_features.training.models.network import train_network

        assert inputs.bags
        mean, std = inputs.bags.scaling(task.fitted)
        mean = mean.astype(np.float32)
        std = std.astype(np.float32)
        # The networks may train side by side while the probes are fitted.
        pending = task.run_all(partial(train_network, inputs.bags, task, mean, std), range(len(task.splits)))
        probes = {_LINEAR: linear.fit_tuned(inputs.bags.means, task)}
        if inputs.extremes:
            probes[_EXTREMES] = extremes.fit(inputs.extremes, task)
        networks: list[Fit] = list(pending)
        parts = [task.gathered([network.held_out for network in networks])]
        parts += [probe.held_out for probe in probes.values()]
        blend = calibrate(parts, task, usual=0.5)
        state = {name: np.stack([network.state[name] for network in networks]) for name in networks[0].state}
        for name in ("head.weight", "head.bias"):
            state[name] *= blend.weights[0]
        for (prefix, probe), weight in zip(probes.items(), blend.weights[1:], strict=True):
            weighted = probe.state | {name: weight * probe.state[name] for name in ("weight", "bias")}
            state |= {prefix + name: values for name, values in weighted.items()}
        state[_LINEAR + "bias"] += blend.bias
        state |= {"mean": mean, "deviation": std, "pool_size": np.array([POOL_SIZE])}
        return Fit(state, blend.apply(parts))

    def apply(
        self, state: State, inputs: ModelInputs, case: int, *, explains: bool = False, samples: Samples = ()
    ) -> ModelOutput:
        assert inputs.bags
        probe = under(_LINEAR, state)
        of_extremes = under(_EXTREMES, state)
        blocks = []
        for rows in inputs.bags.blocks(case):
            scores, logits = _patch_values(state, rows)
            linear_part = linear.apply_to_patches(probe, rows) if probe else np.zeros(logits.shape[1:])
            components = extremes.whitened(of_extremes, rows) if of_extremes else np.empty((len(rows), 0))
            blocks.append((scores.T, logits.swapaxes(0, 1), linear_part, components))
        scores, logits, linear_part, components = (np.concatenate(parts) for parts in zip(*blocks, strict=True))

        def outputs_of(rows: np.ndarray | slice) -> np.ndarray:
            attention = np.exp(_log_softmax(scores[rows]))
            outputs = np.einsum("nm,nmk->k", attention, logits[rows]) / scores.shape[1]
            if of_extremes:
                outputs += linear.apply_to(of_extremes, extremes.extremes_of(of_extremes, components[rows]))
            return outputs + linear_part[rows].mean(axis=0)

        log_attention = np.logaddexp.reduce(_log_softmax(scores), axis=1) - np.log(scores.shape[1])
        evidence = logits.mean(axis=1) + linear_part
        if of_extremes:
            added = extremes.added_by_patch(of_extremes, components)
            evidence += linear.apply_to(of_extremes, of_extremes["ordinary"]) + added
            target_std = np.ravel(state.get("target_scale", 1))[-1]
            log_attention = _with_extremes(log_attention, added / target_std)
        sampled = np.stack([outputs_of(rows) for rows in samples]) if samples else None
        outputs = outputs_of(slice(None))
        return ModelOutput(outputs, log_attention.astype(np.float32), evidence.astype(np.float32), sampled)

    def describe(self, settings: Mapping[str, Any]) -> str:
        return (
            "an ensemble of gated-attention multiple-instance networks (Ilse et al., 2018, arXiv:1802.04712) on "
            f"standardised patch features. Each was trained with AdamW (learning rate {LEARNING_RATE:g}, weight decay "
            f"{WEIGHT_DECAY:g}, dropout {DROPOUT:g}) on up to {BATCH_SIZE} bags a step, for at most "
            f"{settings.get('epochs') or EPOCHS} epochs, and kept as it was at its lowest loss on held-out training "
            f"patients. Where the median training bag had at least {extremes.LEAST_PATCHES} patches, a network had "
            f"{NARROW_WIDTH} hidden units and a step took up to {SAMPLE_SIZE} patches a bag; otherwise these were "
            f"{WIDTH} and {POOL_SIZE:,}. They were the {UNUSUAL} most unusual in their slides, the {ATTENDED} most "
            f"attended, and random others, from a fixed pool of up to {POOL_SIZE:,} a slide. Testing used every patch. "
            "The networks' mean output was blended with that of a tuned ridge model on the bag's mean patch and, with "
            f"the larger bags, of one on the bag's maxima and minima along up to {extremes.COMPONENTS} whitened "
            "principal components of the training patches (corrected for sizes beyond the training bags'), by weights "
            "that were fitted on the same held-out patients"
        )


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    return scores - np.logaddexp.reduce(scores.astype(np.float64), axis=0)


def _with_extremes(log_attention: np.ndarray, added: np.ndarray) -> np.ndarray:
    """Give a patch, beside the networks' attention, the square of how far it moves the outputs by being extreme."""
    moved = np.ptp(added, axis=1) if added.shape[1] > 1 else abs(added[:, 0])
    with np.errstate(divide="ignore"):
        return _log_softmax(np.logaddexp(log_attention, 2 * np.log(moved)))


def _patch_values(state: State, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute each network's score (M, N) and logits (M, N, K) for each patch."""

    def layer(name: str, values: np.ndarray) -> np.ndarray:
        return values @ state[f"{name}.weight"].swapaxes(1, 2) + state[f"{name}.bias"][:, None]

    scaled = rows - state["mean"]
    scaled /= state["deviation"]
    hidden = np.maximum(layer("embed", scaled.clip(-LARGEST_Z, LARGEST_Z, out=scaled)), 0)
    first, second = np.split(layer("gate", hidden), 2, axis=2)
    sigmoid = (1 + np.tanh(second / 2)) / 2
    return layer("score", np.tanh(first) * sigmoid)[..., 0], layer("head", hidden)
