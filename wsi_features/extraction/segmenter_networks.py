"""Loading a segmentation model, and running it on the job's device."""

import inspect
import io
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch import nn

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import ModelError, RunError, WorkerError, brief, missing_extra, parsing
from wsi_features.base.options.declaring import flag
from wsi_features.base.options.extracting import Runtime
from wsi_features.encoders.backends.arithmetic import float32_arithmetic
from wsi_features.encoders.backends.devices import choose_devices, using_device
from wsi_features.encoders.catalogue import weights
from wsi_features.encoders.catalogue.names import is_user_code
from wsi_features.encoders.catalogue.user_function import UserFunction
from wsi_features.encoders.preprocessing import Preprocessing
from wsi_features.slides.tissue.blocks import SIDE
from wsi_features.slides.tissue.search import Segmenter

_STRIDE = 32  # most networks halve a picture five times
_ONNX_THRESHOLD = 0.6
_ARTEFACTS = (2, 3, 4, 5, 6)  # fold, dark spot, pen, edge or bubble, blur
_MOST_LABELS = 16
_GPU_BATCH = 8

Mark = Callable[[list[np.ndarray], float], list[np.ndarray]]


def load(role: str, given: str, file: Path, checkpoint: list[Path], runtime: Runtime) -> Segmenter:
    """Load the model that is `given` for the option `role`, tissue or artefacts."""
    name = f"{flag(role)} {given}"
    threads = runtime.threads or usable_cores()
    if given.lower().endswith(".onnx"):
        return Segmenter(_guarded(_onnx(file, threads), name))
    device = choose_devices(runtime.device, lambda _: None)[0]
    if is_user_code(given):
        mark, mpp = _user_model(UserFunction.parse(given), checkpoint, device)
        return Segmenter(_guarded(mark, name), mpp)  # a user's model may be written for one picture
    mark, mpp = _hest(checkpoint, device) if given == "hest" else _grandqc(role, checkpoint, device)
    batch_size = 1 if device == "cpu" else _GPU_BATCH
    return Segmenter(_guarded(mark, name), mpp, batch_size)


def _hest(checkpoint: list[Path], device: str) -> tuple[Mark, float]:
    from torchvision.models.segmentation import deeplabv3_resnet50

    module = deeplabv3_resnet50(weights=None, weights_backbone=None, num_classes=2)
    weights.load(checkpoint, lambda state: weights.load_strictly(module, state, "hest", ["aux_classifier"]))
    classify = _on_device(module, device, _best_class)

    def mark_tissue(pictures: list[np.ndarray], _: float) -> list[np.ndarray]:
        return list(classify(pictures) == 1)

    return mark_tissue, 1


def _grandqc(role: str, checkpoint: list[Path], device: str) -> tuple[Mark, float]:
    try:
        import segmentation_models_pytorch as smp
    except ImportError as error:
        raise missing_extra("grandqc", f"{flag(role)} grandqc") from error

    if role == "tissue":
        module = smp.UnetPlusPlus("timm-efficientnet-b0", encoder_weights=None, classes=2)
    else:
        module = smp.Unet("timm-efficientnet-b0", encoder_weights=None, classes=8)
    weights.load(checkpoint, lambda state: weights.load_strictly(module, state, f"grandqc for {role}"))
    classify = _on_device(module, device, _best_class)

    def mark_artefacts(pictures: list[np.ndarray], _: float) -> list[np.ndarray]:
        return list(np.isin(classify(pictures), _ARTEFACTS))

    def mark_tissue(pictures: list[np.ndarray], _: float) -> list[np.ndarray]:
        compressed = [_through_jpeg(pixels) for pixels in pictures]
        return list(classify(compressed) == 0)

    if role == "artefacts":
        return mark_artefacts, 1
    return mark_tissue, 10


def _best_class(scores: torch.Tensor) -> torch.Tensor:
    return scores.argmax(dim=1).to(torch.uint8)


def _through_jpeg(pixels: np.ndarray) -> np.ndarray:
    """Compress a picture as GrandQC's training pictures were."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=80)
    return np.asarray(Image.open(file))


def _user_model(user_function: UserFunction, checkpoint: list[Path], device: str) -> tuple[Mark, float | None]:
    function = user_function.load_model(checkpoint, takes="the pixels")
    mpp = getattr(function, "mpp", None)
    if isinstance(function, nn.Module):
        return _user_module(function, device), mpp
    takes_mpp = "mpp" in inspect.signature(function).parameters

    def mark(pixels: np.ndarray, mpp: float) -> np.ndarray:
        answer = np.asarray(function(pixels.copy(), mpp=mpp) if takes_mpp else function(pixels.copy()))
        return _decided(answer[None], 0.5) if answer.ndim == 2 else answer

    return _one_by_one(mark), mpp


def _user_module(module: nn.Module, device: str) -> Mark:
    score = _on_device(module, device, lambda scores: scores.float() if scores.is_floating_point() else scores)

    def mark(pictures: list[np.ndarray], _: float) -> list[np.ndarray]:
        return [_decided(scores, 0.5) for scores in score(pictures)]

    return mark


def _onnx(file: Path, threads: int) -> Mark:
    from wsi_features.encoders.backends.openvino_runner import compile_file

    with parsing(RunError, f"Cannot load the model {file}", "Give an ONNX file that takes one RGB picture."):
        compiled = compile_file(file, threads)
        _, *sides = (side.get_length() if side.is_static else None for side in compiled.input().partial_shape)
        channels_last = sides.index(3) == 2
        height, width = sides[:2] if channels_last else sides[1:]

    def mark(pixels: np.ndarray, _: float) -> np.ndarray:
        # A side that the model leaves open is the picture's, rounded up to the stride.
        rows, columns = pixels.shape[:2]
        size = (width or math.ceil(columns / _STRIDE) * _STRIDE, height or math.ceil(rows / _STRIDE) * _STRIDE)
        picture = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)[None] / np.float32(255)
        if not channels_last:
            picture = picture.transpose(0, 3, 1, 2)
        scores = compiled(picture)[0][0]
        if channels_last or scores.ndim == 2:
            scores = np.moveaxis(np.atleast_3d(scores), 2, 0)
        return _decided(scores, _ONNX_THRESHOLD)

    return _one_by_one(mark)


def _one_by_one(mark: Callable[[np.ndarray, float], np.ndarray]) -> Mark:
    return lambda pictures, mpp: [mark(pixels, mpp) for pixels in pictures]


def _on_device(
    module: nn.Module, device: str, reduce: Callable[[torch.Tensor], torch.Tensor]
) -> Callable[[list[np.ndarray]], np.ndarray]:
    """Make a function that runs the module on pictures of one size. `reduce` takes its scores, (N, classes, H, W)."""
    usual = Preprocessing()
    with using_device(device):
        module = module.eval().to(device)
        mean = 255 * torch.tensor(usual.mean)[:, None, None].to(device)
        std = 255 * torch.tensor(usual.std)[:, None, None].to(device)
        # On the encoder's stream, each batch would wait for all the patches that are queued there.
        stream = torch.cuda.Stream() if device.startswith("cuda") else None

    @torch.inference_mode()
    def run(pictures: list[np.ndarray]) -> np.ndarray:
        height, width, _ = pictures[0].shape
        padding = ((0, 0), (0, -height % _STRIDE), (0, -width % _STRIDE), (0, 0))
        padded = np.pad(np.stack(pictures), padding, "edge")
        with using_device(device), stream or nullcontext():
            batch = (torch.from_numpy(padded).to(device).permute(0, 3, 1, 2) - mean) / std
            with float32_arithmetic("tf32") if stream else nullcontext():
                answer = module(batch)
            scores = answer["out"] if isinstance(answer, Mapping) else answer
            scores = scores.reshape(len(pictures), -1, *scores.shape[-2:])
            if not scores.isfinite().all():
                raise ValueError("its scores are not finite")
            rows = math.ceil(height * scores.shape[2] / padded.shape[1])
            columns = math.ceil(width * scores.shape[3] / padded.shape[2])
            return reduce(scores[:, :, :rows, :columns]).cpu().numpy()

    return run


def _decided(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Mark any class but the first. A single layer holds labels, probabilities from 0 to 1 or to 255, or logits."""
    if not np.isfinite(scores).all():
        raise ValueError("its scores are not finite")
    if len(scores) > 1:
        return scores.argmax(axis=0) > 0
    if scores.dtype.kind in "iu" and scores.min() >= 0:
        are_labels = scores.max() < _MOST_LABELS
        return scores[0] > (0 if are_labels else 255 * threshold)
    are_probabilities = scores.min() >= 0 and scores.max() <= 1
    return scores[0] > (threshold if are_probabilities else 0)


def _guarded(mark: Mark, name: str) -> Mark:
    """Run one batch at a time. A model that also fails on blank glass is broken, and must not fail every slide."""
    lock = threading.Lock()

    def checked(pictures: list[np.ndarray], mpp: float) -> list[np.ndarray]:
        masks = mark(pictures, mpp)
        for mask in masks:
            if mask.ndim != 2 or not mask.size:
                raise ValueError(f"it gave the shape {mask.shape}, not a height and a width")
        return masks

    def guarded(pictures: list[np.ndarray], mpp: float) -> list[np.ndarray]:
        with lock:
            try:
                return checked(pictures, mpp)
            except WorkerError:
                raise
            except Exception as error:
                cause = f"{name} failed with {type(error).__name__}: {brief(error)}."
                try:
                    checked([np.full((SIDE, SIDE, 3), 240, np.uint8)], mpp)
                except Exception:  # noqa: BLE001
                    raise WorkerError(cause, "Check the model and the device; --debug shows where.") from error
                raise ModelError(cause, "Give the slide a mask; --debug shows where.") from error

    return guarded
