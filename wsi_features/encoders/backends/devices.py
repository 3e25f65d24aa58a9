"""Which devices this process may use."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from wsi_features.base.errors import RunError, WorkerError, brief
from wsi_features.encoders.backends import cuda_install

# The variables by which a job is given GPUs, and their values when it is given none.
_GRANTS = ("CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
_NO_GRANT = ("", "-1", "NoDevFiles")
# PyTorch raises most of its libraries' faults as a plain RuntimeError.
DEVICE_FAULT = re.compile(r"\b(CUDA (\w+ )?error|CUBLAS|CUDNN|CUFFT|CUSOLVER|NCCL|HIP error|MPS backend)", re.I)


def choose_devices(asked: str, warn: Callable[[str], None]) -> list[str]:
    """Turn --device into the names of the devices to use."""
    if asked == "cpu":
        return ["cpu"]
    if not re.fullmatch(r"auto|mps|cuda(:\d+(,(cuda:)?\d+)*)?", asked):
        raise RunError(f"--device cannot be {asked!r}.", "Use auto, cpu, cuda, cuda:0,1 or mps.")
    if asked == "auto" and not _may_have_gpu():
        return _fall_back_to_cpu(warn)
    import torch

    if asked == "mps":
        if not torch.backends.mps.is_available():
            raise RunError("--device mps needs an Apple GPU, and PyTorch sees none.", "Use --device cpu.")
        return ["mps"]
    visible, misfits = _survey_cards()
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GRANT
    if not visible and not is_hidden:
        error = cuda_install.why_unavailable()
        if error:
            if asked != "auto" or torch.version.cuda:
                raise error
            warn(f"The run uses the CPU. {error}")
            return ["cpu"]
    if asked == "auto" and not visible:
        if torch.backends.mps.is_available():
            return ["mps"]
        return _fall_back_to_cpu(warn)
    return _choose_cards(asked, visible, misfits, warn)


def _survey_cards() -> tuple[int, dict[int, RunError]]:
    """Count the cards that CUDA can use, and say by index why this PyTorch does not suit some of them."""
    misfits = {}
    with warnings.catch_warnings(action="ignore"):  # we say what is wrong ourselves
        visible = _count_cards()
        for index in range(visible):
            error = cuda_install.lacks_kernels(index)
            if error:
                misfits[index] = error
    return visible, misfits


def _choose_cards(asked: str, visible: int, misfits: dict[int, RunError], warn: Callable[[str], None]) -> list[str]:
    """Return the cards that `asked` names, or else all that suit this PyTorch."""
    named = list(dict.fromkeys(int(number) for number in re.findall(r"\d+", asked)))
    indices = named or list(range(visible))
    if not indices or max(indices) >= visible:
        raise RunError(
            f"--device {asked} is not available: PyTorch sees {visible} CUDA GPUs.",
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --device cpu.",
        )
    for index in misfits.keys() & indices:
        if named or len(misfits) == visible:
            raise misfits[index]
        warn(f"cuda:{index} is not used. {misfits[index].cause}")
    return [f"cuda:{index}" for index in indices if index not in misfits]


def _count_cards() -> int:
    """Count the cards that CUDA can use, which is 0 if it cannot start."""
    import torch

    if not torch.cuda.is_available():
        return 0
    # Until CUDA has started, PyTorch asks the driver's NVML, which counts cards that a MIG slice may not use.
    # Starting it creates no context, so a supervisor takes none of a card's memory.
    try:
        torch.cuda.init()
    except (RuntimeError, torch.cuda.DeferredCudaCallError):
        return 0
    return torch.cuda.device_count()


def _fall_back_to_cpu(warn: Callable[[str], None]) -> list[str]:
    """Choose the CPU, with a warning if the environment says that this job was given a GPU."""
    grants = [name for name in _GRANTS if name in os.environ]
    if grants and os.environ[grants[0]] not in _NO_GRANT:
        grant = grants[0]
        warn(
            f"The run uses the CPU: this job was given a GPU ({grant}={os.environ[grant]}), but none can be seen. "
            "Check nvidia-smi, and start a container with --nv or --gpus."
        )
    return ["cpu"]


def _may_have_gpu() -> bool:
    """Say whether any GPU driver is there, which spares other machines the seconds that importing torch takes."""
    if sys.platform != "linux":
        return True
    return any(Path("/dev", name).exists() for name in ("nvidiactl", "dxg", "kfd", "nvmap"))


@contextmanager
def using_device(device: str) -> Iterator[None]:
    """Make the device the current one. If it is full, taken or broken, only this worker stops."""
    import torch

    is_cuda = device.startswith("cuda")
    try:
        with torch.cuda.device(device) if is_cuda else nullcontext():
            yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not is_device_fault(error, device):
            raise
        if re.search("out of memory|busy or unavailable|ALLOC_FAILED", str(error)):
            cause = f"{device} is full, or another program has it to itself: {brief(error)[:100]}."
            raise WorkerError(cause, "See nvidia-smi for who is using it, or choose another --device.") from error
        raise WorkerError(f"{device} failed: {brief(error)}.", "Run again, on another GPU if it recurs.") from error


def is_device_fault(error: BaseException, device: str) -> bool:
    """Say whether an error comes from the device or its libraries, and not from a model's own code."""
    import torch

    if isinstance(error, torch.AcceleratorError):
        return True
    return device != "cpu" and isinstance(error, RuntimeError) and bool(DEVICE_FAULT.search(str(error)))


def shareable_memory(device: str) -> int:
    """Return the bytes of a card that several workers could share, without taking any of them.

    That is 0 for other devices, and for a MIG slice, which is too slow to need a second worker.
    """
    if not device.startswith("cuda"):
        return 0
    import torch

    card = torch.cuda.get_device_properties(device)
    return 0 if "MIG" in card.name else card.total_memory


def is_mostly_taken(device: str) -> bool:
    """Say whether other processes hold more than half of a card's memory."""
    if not device.startswith("cuda"):
        return False
    import torch

    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) < total / 2


def automatic_precision(preferred: str, device: str) -> str:
    """Choose the precision for a new folder. `preferred` is the encoder's own, for a GPU."""
    if not device.startswith("cuda"):
        return "fp32"
    if preferred == "bf16":
        import torch

        if torch.cuda.get_device_capability(device) < (8, 0):  # older cards only imitate it, slowly
            return "tf32"
    return preferred


def device_name(device: str) -> str:
    """Name the device's make, for the record of a run."""
    if device.startswith("cuda"):
        import torch

        return torch.cuda.get_device_name(device) if torch.cuda.is_available() else device
    if device == "cpu":
        with suppress(OSError):
            match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
            if match:
                return f"{match[1]} (CPU)"
    return device
