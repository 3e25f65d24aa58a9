"""Which devices and how many cores this process may use."""

import math
import os
import re
import sys
from contextlib import suppress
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


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The affinity mask, cut down to the tightest CPU quota of this process's cgroup and those above it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    groups = {Path()}
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups |= {Path(name.lstrip("/")), *Path(name.lstrip("/")).parents}
    for group in groups:
        version_1 = [cgroups / "cpu" / group / name for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        for files in ([cgroups / group / "cpu.max"], version_1):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    cores = min(cores, math.ceil(quota / period))
    return cores
