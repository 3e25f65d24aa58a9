"""Which devices this process may use."""

import re
import sys
from pathlib import Path

from wsi_features.errors import RunError


def choose_devices(asked: str) -> list[str]:
    if asked == "cpu":
        return ["cpu"]
    if not re.fullmatch(r"auto|mps|cuda(:\d+(,(cuda:)?\d+)*)?", asked):
        raise RunError(f"--device cannot be {asked!r}.", "Use auto, cpu, cuda, cuda:0,1 or mps.")
    if asked == "auto" and not _may_have_gpu():
        return ["cpu"]
    import torch

    visible = torch.cuda.device_count()
    if asked == "mps" or (asked == "auto" and not visible):
        if torch.backends.mps.is_available():
            return ["mps"]
        if asked == "auto":
            return ["cpu"]
        raise RunError("--device mps needs an Apple GPU, and PyTorch sees none.", "Use --device cpu.")
    indices = list(dict.fromkeys(map(int, re.findall(r"\d+", asked)))) or list(range(visible))
    if not indices or max(indices) >= visible:
        raise RunError(
            f"--device {asked} is not available: PyTorch sees {visible} CUDA GPUs.",
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu.",
        )
    return [f"cuda:{index}" for index in indices]


def _may_have_gpu() -> bool:
    """Spares a machine without any driver (NVIDIA, WSL, AMD, Jetson) the seconds that importing torch takes."""
    return sys.platform != "linux" or any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg", "kfd", "nvmap"))
