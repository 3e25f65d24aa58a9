"""Each slide's bag: the one that was given, the one that an earlier run made, or a new one."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

from wsi_features.errors import RunError, UnitError
from wsi_features.job import Job, flag
from wsi_features.slides.bags import Bag, read_bag, write_bag
from wsi_features.slides.entries import Entry
from wsi_features.slides.overlay import draw_overlay
from wsi_features.slides.readers import open_slide
from wsi_features.slides.regions import to_geojson
from wsi_features.slides.resolution import resolution_of
from wsi_features.slides.tiling import Tiling, tile
from wsi_features.store.feature_files import read_header
from wsi_features.store.files import fingerprint, publish, read_json, update_json, write_text
from wsi_features.store.folder import OutputFolder

WHOLE_FILE_BYTES = 64 << 20  # bags and masks are small, and differ in small ways


def choose_tiling(job: Job, wishes: dict[str, tuple[float | None, int | None]]) -> Tiling:
    """The options given, else the encoders' own mpp and patch size (`wishes`), else what the folder has."""
    out = OutputFolder(job.out)
    stored = Tiling(**settings) if (settings := read_json(out.tiling_path)) else None
    given = {name: value for name in asdict(Tiling()) if (value := getattr(job.patches, name)) is not None}
    for index, name in enumerate(("mpp", "patch_size")):
        wanted = {wish[index] for wish in wishes.values()} - {None}
        if name not in given and len(wanted) > 1:
            grids = "; ".join(f"{encoder}: {size} px at {mpp} µm/px" for encoder, (mpp, size) in wishes.items() if size)
            raise RunError(
                f"One output folder has one grid, but the encoders recommend different ones ({grids}).",
                "Choose one with --mpp and --patch-size, or run them into separate folders.",
            )
        if wanted:
            given.setdefault(name, wanted.pop())
    tiling = replace(stored or Tiling(), **given)
    if tiling.overlap >= tiling.patch_size:
        raise RunError(f"--overlap {tiling.overlap} is not less than the patch size, {tiling.patch_size}.", "Lower it.")
    if stored and stored != tiling and any(out.root.glob("patches/*.h5")):
        has_features = any(folder.holds_work() for folder in out.encoders())
        if has_features or not job.overwrite:
            changed = {name: old for name, old in asdict(stored).items() if old != getattr(tiling, name)}
            what = "; ".join(
                f"{name} was {old:g} and is now {getattr(tiling, name):g}" for name, old in changed.items()
            )
            options = " ".join(f"{flag(name)} {old:g}" for name, old in changed.items())
            other = "choose another --out" if has_features else "--overwrite to tile it anew"
            raise RunError(f"{job.out} was tiled with another grid: {what}.", f"Add {options} to keep it, or {other}.")
    return tiling


@dataclass(frozen=True)
class Tiler:
    """Makes and keeps the bags under `OUT/patches`. `redone` names the encoders that this run overwrites."""

    out: OutputFolder
    tiling: Tiling
    overwrite: bool = False
    redone: Collection[str] = ()

    def record(self) -> None:
        update_json(self.out.tiling_path, asdict(self.tiling), self.out.work)

    def inputs(self, entry: Entry, slide_fingerprint: str) -> dict[str, Any]:
        """All that decides the bag."""
        if entry.mask and not entry.mask.is_file():
            raise UnitError(f"The mask {entry.mask} does not exist.", "Correct the list's mask column.")
        mask = entry.mask and fingerprint(entry.mask, whole_below=WHOLE_FILE_BYTES)
        return {"slide": slide_fingerprint, "mask": mask, "listed_mpp": entry.mpp, **asdict(self.tiling)}

    def existing(self, entry: Entry, slide_fingerprint: str) -> Bag | None:
        path = self.out.bag(entry.id)
        if self.overwrite or not path.exists():
            return None
        try:
            bag = read_bag(path)
        except UnitError:
            return None
        if bag.made_with is None:
            raise UnitError(
                f"{path} is another tool's bag.", f"Use it with --bags {self.out.root}, or replace it with --overwrite."
            )
        return bag if bag.made_with == self.inputs(entry, slide_fingerprint) | {"digest": bag.digest} else None

    def make(self, entry: Entry, slide_fingerprint: str) -> Bag:
        made_with = self.inputs(entry, slide_fingerprint)
        with open_slide(entry.required_slide()) as slide:
            slide_mpp = resolution_of(slide.info, entry.mpp).required()
            tiled = tile(slide, slide_mpp, self.tiling, entry.mask)
        grid, polygons = tiled.grid, tiled.region.polygons()
        bag = Bag(
            dialect="wsi_features", coords=grid.coords, size=grid.size, level=grid.level, read_size=grid.read_size
        )
        require_same_rows(self.out, entry.id, bag, self.redone)
        staging = self.out.staging(entry.id)
        overlay = draw_overlay(tiled.overview, grid, polygons)
        publish(self.out.overlay(entry.id), lambda file: overlay.save(file, "JPEG", quality=85), staging)
        write_text(self.out.contours(entry.id), json.dumps(to_geojson(polygons)), staging)
        extra = {
            "name": entry.id.encode(errors="replace").decode(),
            "save_path": "patches",
            "mpp": grid.microns(slide.info.levels, slide_mpp) / grid.size,
            "wsi_features": json.dumps(made_with | {"digest": bag.digest}),
        }
        # Last, so that a bag always has its pictures.
        publish(self.out.bag(entry.id), lambda file: write_bag(file, grid, slide.info.levels, extra), staging)
        self.out.clear_staging(entry.id)
        return read_bag(self.out.bag(entry.id))


def require_same_rows(out: OutputFolder, slide_id: str, bag: Bag, redone: Collection[str]) -> None:
    """All encoders of a folder must line up, row by row."""
    for folder in out.encoders():
        to_be_replaced = folder.name in redone or folder.fault(slide_id).exists()
        header = None if to_be_replaced else read_header(folder.h5(slide_id))
        if header and header.recipe and header.source["bag"] != bag.digest:
            raise UnitError(
                f"{folder.h5(slide_id)} was made from another bag: the grid, the mask, the mpp or the slide differs.",
                f"Choose another --out, or redo it by running {folder.name} with --overwrite.",
            )
