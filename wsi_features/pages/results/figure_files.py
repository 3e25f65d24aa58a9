"""The names of a result's figures, and which files in `figures` are ours."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from wsi_features.encoders.catalogue.names import folder_name
from wsi_features.evaluation.scored import ModelResult
from wsi_features.training.model_folder import ModelFolder

CREATOR = "wsi-features"
_ENDINGS = ("-roc", "-forest", "-calibration", "-predictions", "-kaplan-meier", "-effects", "-confusion")


def figure_name(model: ModelResult | None, title: str) -> str:
    parts = [model.encoder, model.model] if model else []
    parts.append(title.lower().replace(" ", "-"))
    return folder_name("-".join(part for part in parts if part))


def remove_other_figures(folder: ModelFolder, names: Collection[str]) -> None:
    """Remove the figures of an earlier result. A user's own files stay, as does a figure that she has renamed."""
    paths = [*folder.root.glob("figures/*.svg"), *folder.root.glob("figures/*.pdf")]
    folder.remove([path for path in paths if path.stem not in names and _is_ours(path)])


def _is_ours(path: Path) -> bool:
    if path.stem in ("comparison", "learning-curve", "flow") or path.stem.endswith(_ENDINGS):
        with suppress(OSError):
            return CREATOR.encode() in path.read_bytes()
    return False
