"""Which grid a run tiles with: the options', the encoders' own, or the one that the folder has."""

from collections.abc import Mapping
from dataclasses import asdict, replace

from wsi_features.errors import RunError, parsing
from wsi_features.options import Patches, flag
from wsi_features.slides.tissue.tiling import Tiling
from wsi_features.store.files import read_json
from wsi_features.store.folder import OutputFolder

Grids = Mapping[str, tuple[float | None, int | None]]  # by encoder: its own mpp and patch size


def stored_tiling(out: OutputFolder) -> Tiling | None:
    with parsing(RunError, f"{out.tiling_path} is not a grid that we wrote", "Move it away, or choose another --out."):
        return Tiling(**settings) if (settings := read_json(out.tiling_path)) else None


def choose_tiling(out: OutputFolder, options: Patches, grids: Grids, overwrite: bool, in_use: bool = False) -> Tiling:
    """`in_use` says that another run is at work in the folder."""
    stored = stored_tiling(out)
    given = {name: value for name in asdict(Tiling()) if (value := getattr(options, name)) is not None}
    for index, name in enumerate(("mpp", "patch_size")):
        wanted = {grid[index] for grid in grids.values()} - {None}
        if name not in given and len(wanted) > 1:
            listed = "; ".join(f"{encoder}: {size} px at {mpp} µm/px" for encoder, (mpp, size) in grids.items() if size)
            raise RunError(
                f"One output folder has one grid, but the encoders recommend different ones ({listed}).",
                "Choose one with --mpp and --patch-size, or run them into separate folders.",
            )
        if wanted:
            given.setdefault(name, wanted.pop())
    tiling = replace(stored or Tiling(), **given)
    if tiling.overlap >= tiling.patch_size:
        raise RunError(f"--overlap {tiling.overlap} is not less than the patch size, {tiling.patch_size}.", "Lower it.")
    if stored and stored != tiling and (in_use or any(out.root.glob("patches/*.h5"))):
        is_fixed = in_use or any(folder.holds_work() for folder in out.encoders())
        if is_fixed or not overwrite:
            changed = {name: old for name, old in asdict(stored).items() if old != getattr(tiling, name)}
            what = "; ".join(
                f"{name} was {old:g} and is now {getattr(tiling, name):g}" for name, old in changed.items()
            )
            flags = " ".join(f"{flag(name)} {old:g}" for name, old in changed.items())
            other = "choose another --out" if is_fixed else "--overwrite to tile it anew"
            raise RunError(
                f"{out.root} {'is being' if in_use else 'was'} tiled with another grid: {what}.",
                f"Add {flags} to keep it, or {other}.",
            )
    return tiling
