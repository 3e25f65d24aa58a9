"""The names that users type for encoders and their weights."""

import re
from pathlib import Path

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import home_expanded


def is_user_code(spec: str) -> bool:
    """Whether an encoder is given as FILE.py:FUNCTION."""
    return ".py:" in spec and not spec.startswith(("timm:", "hf:"))


def folder_name(name: str) -> str:
    """Make a name safe to use for a folder."""
    return re.sub(r"[^\w.+-]+", "_", name).strip(".")


def checkpoints_of(specs: list[str], weights: tuple[str, ...]) -> dict[str, Path]:
    """Match each `--weights [NAME=]PATH` to one of the encoders. NAME is its spec, or the part after the last colon."""
    by_name = {}
    for spec in specs:
        by_name[spec.rpartition(":")[2]] = spec
        by_name[spec] = spec
    checkpoints = {}
    for text in weights:
        name, separator, path = text.partition("=")
        if separator and name in by_name:
            spec = by_name[name]
        elif separator and not Path(text).exists():
            raise RunError(f"--weights names {name!r}, which is not being run.", f"Use one of: {', '.join(specs)}.")
        elif len(specs) > 1:
            raise RunError("With several encoders, --weights must say whose they are.", "Write --weights NAME=PATH.")
        else:
            spec = specs[0]
            path = text
        if spec in checkpoints:
            raise RunError(f"--weights is given twice for {spec}.", "Give it once.")
        checkpoints[spec] = home_expanded(path)
    return checkpoints
