"""The bags that we make ourselves, under `OUT/patches`, with their overlays and contours."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from wsi_features.base.errors import UnitError, if_readable, printable
from wsi_features.extraction import older_bags
from wsi_features.extraction.damage import any_reads, some_of
from wsi_features.extraction.grid_choice import require_same_grid
from wsi_features.extraction.microarrays import whole_array_doubt
from wsi_features.extraction.segmenters import TissueFinder
from wsi_features.slides.bags.dialects import Bag, read_bag, write_bag
from wsi_features.slides.doubts import doubts_about, scale_doubt
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.base import SlideInfo
from wsi_features.slides.readers.resolution import resolution_of
from wsi_features.slides.readers.storage.files import identifying_files, is_present, slide_fingerprint
from wsi_features.slides.tissue import contours
from wsi_features.slides.tissue.annotations import NO_ANNOTATIONS, read_annotations
from wsi_features.slides.tissue.drawings import is_halo
from wsi_features.slides.tissue.masks import read_mask
from wsi_features.slides.tissue.microarrays import within_core
from wsi_features.slides.tissue.overlay import draw_overlay
from wsi_features.slides.tissue.search import FoundTissue, Search
from wsi_features.slides.tissue.tiling import Tiled, Tiling, plan_scale, tile
from wsi_features.store import migration
from wsi_features.store.files import publish, storing, write_text
from wsi_features.store.folder import OutputFolder
from wsi_features.store.hdf5 import open_h5
from wsi_features.store.identity import InputWatch, digest, fingerprint

WHOLE_FILE_BYTES = 64 << 20  # bags and masks are small, and differ in small ways
_EDITION = 4  # of the rules by which a bag is made; older_bags.py judges the earlier ones
# The inputs of a bag that decide where its tissue is, whatever the grid.
_DECIDE_TISSUE = ("slide", "mask", "listed_mpp", "scene", "rules", "tissue", "artefacts")
_OVERLAY_MARK = b"wsi-features"


@dataclass(frozen=True)
class NewBag:
    """A bag that is not saved yet. `watch` has looked at the slide before it was read."""

    bag: Bag
    tiled: Tiled
    info: SlideInfo
    slide_mpp: float
    watch: InputWatch


class NativeBag:
    """The bag that we tile for one slide. Its files are read once, so make a new one to see changes.

    Only `save` writes.
    """

    def __init__(self, out: OutputFolder, entry: Entry, tiling: Tiling) -> None:
        self._out = out
        self._entry = entry
        self._tiling = tiling
        self.path = out.bag(entry.id)

    @cached_property
    def stored(self) -> Bag | None:
        """Return the stored bag, or None if it is absent, damaged or another tool's."""
        with suppress(UnitError):
            if self.path.exists():
                bag = read_bag(self.path)
                if bag.made_with:
                    return bag
        return None

    @cached_property
    def contours_are_edited(self) -> bool:
        path = self._out.contours(self._entry.id)
        if not path.is_file():
            return False
        content = contours.read_contours(path)
        if contours.is_sealed(content):
            return False
        return not older_bags.contours_are_unedited(content, path, self.stored, self.path)

    @property
    def mask(self) -> Path | None:
        """Return the list's mask, or else the contours if someone has edited them."""
        if self._entry.mask:
            return self._entry.mask
        return self._out.contours(self._entry.id) if self.contours_are_edited else None

    @property
    def array(self) -> Path | None:
        """Return the file with the outline of the row's microarray core, unless edited contours take its place."""
        entry = self._entry
        if not entry.core or (self.mask and not entry.mask):
            return None
        return entry.mask or entry.annotations

    def array_doubts(self) -> list[str]:
        """Raise InDoubt if the row would get a whole array unasked. Edited contours settle that."""
        if not self._entry.mask and self.contours_are_edited:
            return []
        doubt = whole_array_doubt(self._entry)
        return [doubt] if doubt else []

    def inputs(self, slide: str) -> dict[str, Any]:
        """Return all that decides the bag, given the slide's fingerprint."""
        mask = fingerprint(self.mask, whole_below=WHOLE_FILE_BYTES) if self.mask else None
        inputs = {"slide": slide, "mask": mask, "listed_mpp": self._entry.mpp, **self._tiling.settings()}
        if self._entry.scene == 1:  # the fingerprint tells the other scenes apart, but not the first from all of them
            inputs["scene"] = 1
        if self._entry.annotations:
            inputs["annotations"] = fingerprint(self._entry.annotations, whole_below=WHOLE_FILE_BYTES)
        if self._entry.core:
            inputs["core"] = self._entry.core
        if any(is_halo(path) for path in self._region_files()):
            inputs["drawn_in"] = "HALO"  # earlier releases took such a file for empty, so their bags must not pass
        return inputs

    def current(self, slide: str) -> Bag | None:
        """Return the stored bag, if it was made from these inputs."""
        bag = self.stored
        if bag is None or bag.made_with is None:
            return None
        made_with = {name: value for name, value in bag.made_with.items() if name != "damage"}
        expected = self.inputs(slide) | {"digest": bag.digest}
        if made_with != expected or self.has_better_copy:
            return None
        return bag

    @cached_property
    def has_better_copy(self) -> bool:
        """Whether the bag was made from a damaged overview, and the slide has since been replaced by a better copy."""
        if not self.stored or not self.stored.made_with:
            return False
        damage = self.stored.made_with.get("damage")
        path = self._entry.slide
        if not damage or not path or not is_present(path):
            return False
        if damage["seen"] == InputWatch(identifying_files(path)).seen:
            return False
        with open_slide(path, scene=self._entry.scene) as slide:
            return any_reads(slide.read_block, damage["blocks"])

    def may_be_misplaced(self) -> bool:
        """Whether an early release made it from a slide or a drawing that it may have misread. This opens the slide."""
        if self.stored is None or self.stored.edition >= _EDITION:
            return False
        return older_bags.bag_may_be_misplaced(self.stored, self._entry, self.mask, self._tiling)

    def require_ours(self) -> None:
        """Refuse to replace a bag that another tool wrote."""
        is_foreign = False
        if self.stored is None:
            with if_readable(), open_h5(self.path) as file:  # one that does not open is absent or damaged
                attributes = file.get("coords", file).attrs
                is_foreign = "wsi_features" not in attributes and "wsi_features_edition" not in attributes
        if is_foreign:
            raise UnitError(
                f"{self.path} is another tool's bag.",
                f"Use it with --bags {self._out.root}, or replace it with --overwrite.",
            )

    def make(self, finder: TissueFinder, copy: Path | None = None) -> NewBag:
        """Tile the slide. `copy` is where to read the slide, if not in its place."""
        entry = self._entry
        path = entry.required_slide()
        watch = InputWatch([*identifying_files(path), *self._region_files()])
        seen = InputWatch(identifying_files(path)).seen
        doubts = self.array_doubts()
        warn = doubts.append
        inputs = self.inputs(slide_fingerprint(copy or path, entry.scene))
        if entry.mask and self.contours_are_edited and not self._mask_is_contours():
            warn(f"{self._out.contours(entry.id)} was edited, but the list gives a mask, which is used instead.")
        with open_slide(copy or path, scene=entry.scene) as slide:
            scale_doubt(entry, slide.info)
            slide_mpp = resolution_of(slide.info, entry.mpp).required()
            plan_scale(slide.info, slide_mpp, self._tiling)
            drawn = NO_ANNOTATIONS
            if entry.annotations:
                drawn = read_annotations(entry.annotations, slide.info, warn, entry.core)

            def find() -> FoundTissue:
                if self.mask and not self.array:
                    return Search().run(slide, slide_mpp, read_mask(self.mask, slide.info, warn))
                return finder.search(self._tiling).run(slide, slide_mpp)

            # An array's tissue is found once for all of its cores.
            owner = None if self.array else entry.id
            key = digest([owner, *(inputs.get(name) for name in _DECIDE_TISSUE)])
            tissue = finder.once(key, find, is_array=bool(self.array))
            if self.array and entry.core:
                tissue = within_core(tissue, self.array, entry.core, slide.info, warn)
            tiled = tile(slide, slide_mpp, self._tiling, tissue, drawn, finder.threads)
            for doubt in [tissue.doubt, *doubts_about(entry, slide, tiled.grid)]:
                if doubt:
                    doubts.append(doubt)
        if tissue.overview.failed_blocks:
            inputs["damage"] = {"seen": seen, "blocks": some_of(tissue.overview.failed_blocks)}
        grid = tiled.grid
        bag = Bag(
            dialect="wsi_features",
            coords=grid.coords,
            size=grid.size,
            level=grid.level,
            read_size=grid.read_size,
            joins_scenes=bool(slide.info.scene_corners),
            doubt=self._without_folders("\n".join(printable(doubt) for doubt in doubts)),
        )
        bag = replace(bag, made_with=inputs | {"digest": bag.digest})
        return NewBag(bag, tiled, slide.info, slide_mpp, watch)

    def save(self, new: NewBag) -> Bag:
        """Write the overlay, the contours and the bag, and return the bag as it is stored."""
        require_same_grid(self._out, self._tiling)
        new.watch.require_unchanged()
        slide_id = self._entry.id
        tiled = new.tiled
        polygons = tiled.tissue.region.polygons()
        staging = self._out.tiles.unfinished(slide_id)
        if self.path.exists() or not _is_foreign_picture(self._out.overlay(slide_id)):
            chosen = polygons if tiled.chosen is tiled.tissue.region else tiled.chosen.polygons()
            overlay = draw_overlay(tiled.tissue.overview, tiled.grid, chosen)
            options = {"quality": 85, "comment": _OVERLAY_MARK}
            publish(self._out.overlay(slide_id), lambda file: overlay.save(file, "JPEG", **options), staging)
        if not self.contours_are_edited and not self._mask_is_contours():
            self._write_contours(contours.contours_text(polygons, new.info), staging)
        attributes = self._attributes(new)
        levels = new.info.levels
        # Last, so that a bag always has its pictures.
        publish(self.path, lambda file: write_bag(file, tiled.grid, levels, tiled.measures, attributes), staging)
        self._out.tiles.clear_unfinished(slide_id)
        return read_bag(self.path)

    def _attributes(self, new: NewBag) -> dict[str, Any]:
        grid = new.tiled.grid
        attributes: dict[str, Any] = {
            "name": self._entry.id.encode(errors="replace").decode(),
            "save_path": "patches",
            "mpp": grid.microns(new.info.levels, new.slide_mpp) / grid.size,
            "wsi_features": json.dumps(new.bag.made_with),
            "wsi_features_edition": _EDITION,
        }
        if new.info.scene_corners:
            attributes["scene_corners"] = new.info.scene_corners
        if new.bag.doubt:
            attributes["doubt"] = new.bag.doubt
        if new.tiled.why_empty:
            attributes["why_empty"] = printable(new.tiled.why_empty)
        return attributes

    def _region_files(self) -> list[Path]:
        """List the slide's mask and its annotations, as far as it has them."""
        return [path for path in (self.mask, self._entry.annotations) if path]

    def _without_folders(self, text: str) -> str:
        """Shorten the paths in a text that goes into pages and exports."""
        for path in [*self._region_files(), self._out.contours(self._entry.id)]:
            text = text.replace(printable(str(path)), printable(path.name))
        return text

    def _mask_is_contours(self) -> bool:
        return self.mask is not None and self.mask.resolve() == self._out.contours(self._entry.id).resolve()

    def _write_contours(self, text: str, staging: Path) -> None:
        path = self._out.contours(self._entry.id)
        if path.is_file():
            old = contours.read_contours(path)
            # Without a seal, it may hold an edit too small to show in the patches.
            if migration.are_unsealed_contours(old) and _geometries(old) != _geometries(json.loads(text)):
                with storing(path):
                    path.replace(path.with_name(f"{path.name}.old"))
        write_text(path, text, staging)


def _geometries(geojson: Any) -> list[Any]:
    return [feature.get("geometry") for feature in geojson["features"]]


def _is_foreign_picture(path: Path) -> bool:
    with suppress(OSError), Image.open(path) as image:
        return image.info.get("comment") != _OVERLAY_MARK
    return path.exists()
