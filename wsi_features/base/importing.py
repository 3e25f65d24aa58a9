"""Importing PyTorch quickly."""

import gc
import sys


def import_torch() -> None:
    """Import PyTorch with the garbage collector paused, which would spend a fifth of that time and find nothing."""
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        import torch  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
