"""Which grid a run tiles with: the options', the encoders' own, or the one that the folder has."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from wsi_features.base.errors import RunError, parsing
from wsi_features.base.options.declaring import flag
from wsi_features.base.options.extracting import SEGMENTERS, Patches
from wsi_features.slides.tissue.annotations import class_key
from wsi_features.slides.tissue.rules import RULES
from wsi_features.slides.tissue.tiling import Tiling
from wsi_features.store.files import read_json
from wsi_features.store.folder import OutputFolder

Grids = Mapping[str, tuple[float | None, int | None]]  # by encoder: its own mpp and patch size
GEOMETRY = ("mpp", "patch_size", "overlap", "min_tissue")
# The optional steps of tiling, each with the value of its option that switches it off.
SWITCHED_OFF = {"tissue": "rules", "artefacts": "none", "inside": "", "outside": "", "min_sharpness": 0}


def stored_tiling(out: OutputFolder) -> Tiling | None:
    """Read the folder's tiling. If its file is lost, the recipes still know it."""
    with parsing(RunError, f"{out.tiling_path} is not a grid that we wrote", "Move it away, or choose another --out."):
        settings = read_json(out.tiling_path) or _grid_in_recipes(out)
        return Tiling.from_settings(settings) if settings else None


def _grid_in_recipes(out: OutputFolder) -> Any:
    for folder in out.encoders():
        recipe = folder.stored_recipe()
        if recipe and recipe.patches.get("grid"):
            return recipe.patches["grid"]
    return None


def asked_for(options: Patches, models: Mapping[str, str]) -> dict[str, Any]:
    """Return the fields of the Tiling that the options set.

    `models` has the identity of each segmenter that they name.
    """
    settings: dict[str, Any] = {}
    for name in (*GEOMETRY, *SWITCHED_OFF, "rules", "nest"):
        value = getattr(options, name)
        if value is None:
            continue
        if name in ("inside", "outside"):
            keys = {class_key(class_name) for class_name in value} - {""}
            value = tuple(sorted(keys)) if keys else SWITCHED_OFF[name]
        settings[name] = value
    switched_off = {name: None for name, off in SWITCHED_OFF.items() if settings.get(name) == off}
    return settings | dict(models) | switched_off


def with_encoders_grid(given: Mapping[str, Any], grids: Grids) -> dict[str, Any]:
    """Add the mpp and the patch size that the encoders recommend, unless the options give them."""
    settings = dict(given)
    for index, name in enumerate(("mpp", "patch_size")):
        recommended = {grid[index] for grid in grids.values()} - {None}
        if name in given or not recommended:
            continue
        if len(recommended) > 1:
            listed = "; ".join(f"{encoder}: {size} px at {mpp} µm/px" for encoder, (mpp, size) in grids.items() if size)
            raise RunError(
                f"One output folder has one grid, but the encoders recommend different ones ({listed}).",
                "Give each its own with --grid own, or choose one with --mpp and --patch-size.",
            )
        settings[name] = recommended.pop()
    return settings


def tiling_in(out: OutputFolder, chosen: Mapping[str, Any], fresh: Tiling, *, overwrite: bool, in_use: bool) -> Tiling:
    """Complete the chosen settings with the folder's, and refuse those that its bags or features contradict.

    `fresh` is what a new folder starts from. `in_use` says that another run is at work in the folder.
    """
    stored = stored_tiling(out)
    tiling = replace(stored or fresh, **chosen)
    if tiling.overlap >= tiling.patch_size:
        raise RunError(f"--overlap {tiling.overlap} is not less than the patch size, {tiling.patch_size}.", "Lower it.")
    is_fixed = in_use or any(folder.holds_work() for folder in out.encoders())
    if not stored or not (is_fixed or _keeps_bags(out, overwrite)):
        return replace(tiling, rules=chosen.get("rules", RULES))
    changed = _changed(stored, tiling)
    if changed:
        keep = "Give the options as they were" if changed.keys() & SWITCHED_OFF else f"Add {as_flags(changed)}"
        other = "choose another --out" if is_fixed else "--overwrite to tile it anew"
        verb = "is being" if in_use else "was"
        raise RunError(
            f"{out.root} {verb} tiled with another grid: {_differences(stored, tiling)}.",
            f"{keep} to keep it, or {other}.",
        )
    return tiling


def _keeps_bags(out: OutputFolder, overwrite: bool) -> bool:
    return not overwrite and any(out.root.glob("patches/*.h5"))


def require_same_grid(out: OutputFolder, tiling: Tiling | None) -> None:
    """Stop a run whose folder has been given another grid since it began."""
    if not tiling:
        return
    settings = read_json(out.tiling_path)
    if not settings:
        return
    stored = Tiling.from_settings(settings)
    if _changed(tiling, stored):
        raise RunError(
            f"Another run has changed the grid of {out.root} since this one began: {_differences(tiling, stored)}.",
            "Let that run finish, and give this one another --out.",
        )


def _changed(old: Tiling, new: Tiling) -> dict[str, Any]:
    """Return the old values of the settings that differ."""
    return {name: value for name, value in asdict(old).items() if value != getattr(new, name)}


def _differences(old: Tiling, new: Tiling) -> str:
    return "; ".join(
        f"{name} was {_shown(name, value)} and is now {_shown(name, getattr(new, name))}"
        for name, value in _changed(old, new).items()
    )


def as_flags(settings: Mapping[str, Any]) -> str:
    """Write a tiling's settings as the options that would give them."""
    words = []
    for name, setting in settings.items():
        values = setting if isinstance(setting, tuple) else (setting,)
        for value in values:
            text = value.rpartition(":")[0] if name in SEGMENTERS else _shown(name, value)  # a model, less its digest
            words += [flag(name), text]
    return shlex.join(words)


def _shown(name: str, value: Any) -> str:
    if value is None:
        return str(SWITCHED_OFF.get(name) or "not set")
    if isinstance(value, tuple):
        return " and ".join(str(part) for part in value)
    if isinstance(value, str):
        return value
    return f"{value:g}"
