"""PyTorch's switches for precision, which are set around each of our forward passes and then put back."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_lock = threading.RLock()  # PyTorch has one setting for all threads


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    if precision not in _HALF_TYPES:
        return nullcontext()
    # Cached copies of the weights would be freed under a CUDA graph that still reads them.
    return torch.autocast(device.type, _HALF_TYPES[precision], cache_enabled=False)


@contextmanager
def float32_arithmetic(precision: str, *, time_kernels: bool = False) -> Iterator[None]:
    """Allow TF32 only if `precision` asks for it. With `time_kernels`, cuDNN chooses its kernels by timing them.

    PyTorch has older and newer switches for TF32. Its older getters, which some models call, raise an error unless
    both agree, so both are set.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    matmul = backends.cuda.matmul
    on_gpu = (cudnn.conv, cudnn.rnn, matmul)
    on_cpu = (backends.mkldnn.conv, backends.mkldnn.matmul)
    allowed = precision == "tf32"
    with _lock, ExitStack() as restore:
        for switch in (*on_gpu, *on_cpu):
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        cudnn_allowed, matmul_precision = _older_switches()
        restore.callback(setattr, cudnn, "allow_tf32", cudnn_allowed)
        restore.callback(torch.set_float32_matmul_precision, matmul_precision)
        restore.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = time_kernels
        cudnn.allow_tf32 = allowed
        matmul.allow_tf32 = allowed
        for switch in on_gpu:
            switch.fp32_precision = "tf32" if allowed else "ieee"
        for switch in on_cpu:
            switch.fp32_precision = "ieee"
        yield


def _older_switches() -> tuple[bool, str]:
    """Return cuDNN's `allow_tf32` and the precision of matrix products."""
    try:
        return torch.backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()
    except RuntimeError:  # the calling program uses the newer switches, so these are at their defaults
        return True, "highest"
