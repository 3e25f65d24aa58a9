"""The names that users type for encoders and their weights."""

import re
from pathlib import Path

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import home_expanded


def is_own_code(spec: str) -> bool:
    return ".py:" in spec and not spec.startswith(("timm:", "hf:"))


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", name).strip(".")


def checkpoints_of(specs: list[str], given: tuple[str, ...]) -> dict[str, Path]:
    by_name = {name: spec for spec in specs for name in (spec.rpartition(":")[2], spec)}
    result = {}
    for text in given:
        name, separator, path = text.partition("=")
        if separator and name in by_name:
            spec = by_name[name]
        elif separator and not Path(text).exists():
            raise RunError(f"--weights names {name!r}, which is not being run.", f"Use one of: {', '.join(specs)}.")
        elif len(specs) > 1:
            raise RunError("With several encoders, --weights must say whose they are.", "Write --weights NAME=PATH.")
        else:
            spec, path = specs[0], text
        if spec in result:
            raise RunError(f"--weights is given twice for {spec}.", "Give it once.")
        result[spec] = home_expanded(path)
    return result
