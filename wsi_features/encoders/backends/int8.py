"""An int8 model, calibrated on the user's patches, as one file that all workers of a run share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np

from wsi_features.base.errors import RunError, brief, missing_extra, translating
from wsi_features.encoders.backends import openvino_runner
from wsi_features.encoders.backends.agreement import cosines
from wsi_features.encoders.backends.network import Network, answer_probe
from wsi_features.encoders.encoder import EncoderSpec

FLOOR = 0.95  # for the mean cosine to fp32 after centring, on patches that calibration has not seen
_GOOD_ENOUGH = 0.99
_SHARES_IN_FLOAT = (0, 0.12, 0.25)  # of the layers, tried in turn; 0.12 is a ResNet-50's stem and first block
_HELD_OUT = 3  # every third patch


@dataclass(frozen=True)
class Quantised:
    """An int8 model, with `patches` and their `features` so that each worker can check its own CPU's answers."""

    model: Any
    patches: np.ndarray
    features: np.ndarray
    agreement: np.ndarray  # the centred cosine of each held-out patch

    def describe(self) -> str:
        return (
            f"cosine to fp32 after centring {self.agreement.mean():.3f} on average, "
            f"{self.agreement.min():.3f} at worst, on {len(self.agreement)} held-out patches"
        )

    def write(self, file: BinaryIO) -> None:
        with TemporaryDirectory() as folder:
            openvino_runner.openvino.save_model(self.model, Path(folder, "model.xml"), compress_to_fp16=False)
            graph = np.fromfile(Path(folder, "model.xml"), np.uint8)
            weights = np.fromfile(Path(folder, "model.bin"), np.uint8)
        np.savez(
            file, graph=graph, weights=weights, patches=self.patches, features=self.features, agreement=self.agreement
        )


def read(path: Path) -> Quantised:
    with np.load(path) as stored:
        model = openvino_runner.openvino.Core().read_model(stored["graph"].tobytes(), stored["weights"].tobytes())
        return Quantised(model, stored["patches"], stored["features"], stored["agreement"])


@openvino_runner.hushed()
def quantise(spec: EncoderSpec[Any], patches: Sequence[np.ndarray], threads: int) -> Quantised:
    """Calibrate an int8 model on the patches, keeping more layers in float until it is close enough to fp32."""
    try:
        import nncf  # after `openvino_runner`, which has blocked the telemetry that NNCF shares with OpenVINO
    except ImportError as error:
        raise missing_extra("int8", "--precision int8") from error
    network = Network(spec.build(), spec.preprocessing)
    probe = spec.preprocessing.probe(patches[0].shape[:2])
    held_out = list(patches[::_HELD_OUT])
    calibration = [patch[None] for index, patch in enumerate(patches) if index % _HELD_OUT]
    reference = answer_probe(network, probe, spec.name, spec.pooling == "tokens")
    attempts = []
    remedy = "Use --precision fp32."
    with translating(lambda error: RunError(f"{spec.name} cannot be quantised: {brief(error)}.", remedy)):
        model = openvino_runner.convert(network, probe, singly=True)
        exact = openvino_runner.checked_runner(model, reference, probe, "fp32", threads).embed(held_out)
        for share in _SHARES_IN_FLOAT:
            settings = _settings(nncf, model, share)
            quantised = nncf.quantize(model, nncf.Dataset(calibration), subset_size=len(calibration), **settings)
            features = openvino_runner.OpenVinoRunner(quantised, "int8", threads).embed(held_out)
            _, agreement = cosines(features, exact)
            attempts.append(Quantised(quantised, np.stack(held_out[:4]), features[:4], agreement))
            if agreement.mean() >= _GOOD_ENOUGH:
                break
    best = max(attempts, key=lambda attempt: attempt.agreement.mean())
    if not best.agreement.mean() >= FLOOR:  # so that NaN fails too
        raise RunError(
            f"In int8, {spec.name} strays too far: {best.describe()}; the floor is {FLOOR}.",
            "Use --precision bf16 or fp32.",
        )
    return best


def _settings(nncf: Any, model: Any, share_in_float: float) -> dict[str, Any]:
    """Return NNCF's arguments. The layers that stay in float are the first, whose wide ranges lose the most."""
    operations = [(node.get_type_name(), node.get_friendly_name()) for node in model.get_ordered_ops()]
    layers = [name for kind, name in operations if kind in ("Convolution", "GroupConvolution", "MatMul")]
    has_attention = any(kind in ("ScaledDotProductAttention", "Softmax") for kind, _ in operations)
    return {
        "ignored_scope": nncf.IgnoredScope(names=layers[: round(share_in_float * len(layers))], validate=False),
        "model_type": nncf.ModelType.TRANSFORMER if has_attention else None,
    }
