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
    "torch",
    "torchvision",
    "timm",
    "transformers",
    "openvino",
    "numpy",
    "scikit-learn",
    "h5py",
    "pillow",
    "openslide-python",
    "openslide-bin",
    "tifffile",
    "imagecodecs",
    "simplejpeg",
    "opencv-python-headless",
)


def record_run(folder: Path, staging: Path, command: str, device: str, model: Mapping[str, Any]) -> None:
    """Record a run in one file for each day of its command, however many workers and restarts it has."""
    now = datetime.now(UTC)
    libraries = {"python": platform.python_version()}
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
    path = folder / "runs" / f"{now.date()}-{digest(run)[:8]}.json"
    if not path.exists():
        publish(path, lambda file: file.write(text.encode()), staging, replace=False)


def runs_in(folder: Path) -> list[dict[str, Any]]:
    """List the recorded runs, the earliest first."""
    contents = [read_json(path) for path in folder.glob("runs/*.json")]
    runs = [run for run in contents if isinstance(run, dict) and "date" in run]
    return sorted(runs, key=lambda run: run["date"])
