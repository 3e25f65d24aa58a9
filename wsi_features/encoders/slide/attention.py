"""The small attention models. They take a bag block by block, so its size does not matter.

They are in NumPy: a few cores keep up with the storage, and PyTorch alone would take more memory than all the rest.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.encoders.slide.methods import Method
from wsi_features.encoders.slide.rows import PatchRows, Summary, chosen_blocks

_TOP_PATCHES = 25


class GatedAttention:
    """CLAM's, CHIEF's and Feather's network. It takes only the tensors that decide the vector."""

    def __init__(self, method: Method, state: Mapping[str, np.ndarray]) -> None:
        self._method = method
        self._layout = method.layout
        self._state = {key.replace(".module.", "."): value.astype(np.float32) for key, value in state.items()}
        if self._layout:
            gate_without_dropout = self._layout["gate"].replace(".3.", ".2.")  # as CLAM then numbers its layers
            if f"{gate_without_dropout}attention_c.weight" in self._state:
                self._layout = self._layout | {"gate": gate_without_dropout}
        try:
            self.width = self._state[f"{self._first_layer}weight"].shape[1]
            values, scores = self._step(np.zeros((2, self.width), np.float32))
            self._finish(values[0])
            if scores.shape[1] != values.shape[2]:
                raise KeyError("a single branch of attention")
        except (KeyError, ValueError) as error:
            lacks = f"it lacks {error.args[0]}" if isinstance(error, KeyError) else "its tensors have other shapes"
            raise RunError(f"The checkpoint does not fit {method.name}: {lacks}.", "Check --weights.") from error

    def __call__(self, inputs: Sequence[PatchRows]) -> Summary:
        highest = np.array(-np.inf, np.float32)
        weighted_sum = np.zeros(())
        total_weight = np.zeros(())
        block_scores = []
        for block in inputs[0].blocks():
            values, scores = self._step(block)
            # A running softmax: what has been summed is rescaled whenever a higher score turns up.
            highest_before = highest
            highest = np.maximum(highest, scores.max(axis=0))
            weights = np.exp(scores - highest)
            rescale = np.exp(highest_before - highest, dtype=np.float64)
            weighted_sum = weighted_sum * rescale + np.einsum("ndh,nh->dh", values, weights)
            total_weight = total_weight * rescale + weights.sum(axis=0)
            block_scores.append(scores)
        scores = np.concatenate(block_scores)
        vector = self._finish(weighted_sum / total_weight)
        attention = (np.exp(scores - highest) / total_weight).mean(axis=1)
        return Summary(vector, attention, scores)

    @property
    def _first_layer(self) -> str:
        return self._layout["layer"]

    def _step(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what is summed, (N, D, heads), and the scores, (N, heads)."""
        hidden = np.maximum(self._linear(self._first_layer, rows), 0)
        values = rows if self._layout["sums"] == "input" else hidden
        return values[..., None], self._gate(self._layout["gate"], hidden)

    def _finish(self, summed: np.ndarray) -> np.ndarray:
        """Turn the weighted mean, (D, heads), into the vector."""
        return summed.ravel()

    def _gate(self, prefix: str, hidden: np.ndarray) -> np.ndarray:
        """Score each row: a tanh branch times a sigmoid branch, and then a linear layer."""
        tanh_input = self._linear(f"{prefix}attention_a.0.", hidden)
        sigmoid_input = self._linear(f"{prefix}attention_b.0.", hidden)
        gated = np.tanh(tanh_input) * (np.tanh(sigmoid_input / 2) + 1) / 2  # sigmoid(x) is (tanh(x / 2) + 1) / 2
        return self._linear(f"{prefix}attention_c.", gated)

    def _linear(self, prefix: str, values: np.ndarray) -> np.ndarray:
        return values @ self._state[f"{prefix}weight"].T + self._state[f"{prefix}bias"]


class TopPatches(GatedAttention):
    """EAGLE: the attention chooses patches, and a second encoder describes them."""

    def __call__(self, inputs: Sequence[PatchRows]) -> Summary:
        _, attention, scores = super().__call__(inputs)
        assert scores is not None
        best_first = np.argsort(-scores[:, 0], kind="stable")
        is_top = np.zeros(len(scores), bool)
        is_top[best_first[:_TOP_PATCHES]] = True
        rows = np.concatenate(list(chosen_blocks(inputs[1].blocks(), is_top)))
        class_tokens = rows[:, : self._method.dimensions]  # they come first in a row
        return Summary(class_tokens.mean(axis=0), attention, scores)


class Madeleine(GatedAttention):
    """MADELEINE: three hidden layers, several heads of gated attention, and a projection."""

    _first_layer = "wsi_embedders.pre_attn.0."

    def _step(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from scipy.special import erf

        for index in (0, 4, 8):
            rows = self._linear(f"wsi_embedders.pre_attn.{index}.", rows)
            gain = self._state[f"wsi_embedders.pre_attn.{index + 1}.weight"]
            bias = self._state[f"wsi_embedders.pre_attn.{index + 1}.bias"]
            rows = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5) * gain + bias
            rows = rows * (1 + erf(rows / math.sqrt(2))) / 2  # GELU
        head_width = self._state["wsi_embedders.attn.0.attention_a.0.weight"].shape[1]
        values = rows.reshape(len(rows), head_width, -1)
        heads = np.ascontiguousarray(np.moveaxis(values, 2, 0))
        scores = [self._gate(f"wsi_embedders.attn.{number}.", head) for number, head in enumerate(heads)]
        return values, np.hstack(scores)

    def _finish(self, summed: np.ndarray) -> np.ndarray:
        return self._linear("projector.", summed.ravel())


NETWORKS = {"attention": GatedAttention, "top": TopPatches, "madeleine": Madeleine}
