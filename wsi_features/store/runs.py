"""What was run, when, with which software, and on what. It changes no value, so it is no part of a recipe."""

import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from wsi_features.base.errors import without_secrets
from wsi_features.store.files import publish, read_json
from wsi_features.store.identity import digest
from wsi_features.version import __version__

_LIBRARIES = (
    *("torch", "torchvision", "timm", "transformers", "openvino", "numpy", "scikit-learn", "h5py", "pillow"),
    *("openslide-python", "openslide-bin", "tifffile", "imagecodecs", "simplejpeg", "opencv-python-headless"),
)


def record_run(folder: Path, staging: Path, command: str, device: str, model: Mapping[str, Any]) -> None:
    """Record a run in one file for each day of its command, however many workers and restarts it has."""
    libraries, now = {"python": platform.python_version()}, datetime.now(UTC)
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            libraries[name] = version(name)
    run = {
        "command": without_secrets(command),
        "wsi_features": __version__,
        "libraries": libraries,
        "device": device,
        **model,
    }
    text = json.dumps({"date": now.isoformat(timespec="seconds"), **run}, indent=2)
    if not (path := folder / "runs" / f"{now.date()}-{digest(run)[:8]}.json").exists():
        publish(path, lambda file: file.write(text.encode()), staging, replace=False)


def runs_in(folder: Path) -> list[dict[str, Any]]:
    """List the recorded runs, the earliest first."""
    runs = (read_json(path) for path in folder.glob("runs/*.json"))
    return sorted((run for run in runs if isinstance(run, dict) and "date" in run), key=lambda run: run["date"])
