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
from wsi_features.slides.lists.entries import Entry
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
from wsi_features.slides.tissue.search import Found, Search
from wsi_features.slides.tissue.tiling import Tiled, Tiling, plan_scale, tile
from wsi_features.store import migration
from wsi_features.store.files import publish, storing, write_text
from wsi_features.store.folder import OutputFolder
from wsi_features.store.hdf5 import open_h5
from wsi_features.store.identity import InputWatch, digest, fingerprint

WHOLE_FILE_BYTES = 64 << 20  # bags and masks are small, and differ in small ways
_EDITION = 4  # of the rules by which a bag is made; older_bags.py judges the earlier ones
_DECIDE_TISSUE = ("slide", "mask", "listed_mpp", "scene", "rules", "tissue", "artefacts")
_OVERLAY_MARK = b"wsi-features"


@dataclass(frozen=True)
class NewBag:
    """This bag is not saved yet. `watch` has looked at the slide before it was read."""

    bag: Bag
    tiled: Tiled
    info: SlideInfo
    slide_mpp: float
    watch: InputWatch


class OwnBag:
    """One slide's, as the files stand when this is made. Only `save` writes."""

    def __init__(self, out: OutputFolder, entry: Entry, tiling: Tiling) -> None:
        self._out = out
        self._entry = entry
        self._tiling = tiling
        self.path = out.bag(entry.id)

    @cached_property
    def stored(self) -> Bag | None:
        """Return the stored bag, or None if it is absent, damaged or another tool's."""
        with suppress(UnitError):
            if self.path.exists() and (bag := read_bag(self.path)).made_with:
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
        return self._entry.mask or (self._out.contours(self._entry.id) if self.contours_are_edited else None)

    @property
    def array(self) -> Path | None:
        """Return the file with the outline of the row's core, unless edited contours take its place."""
        entry = self._entry
        if not entry.core or (self.mask and not entry.mask):
            return None
        return entry.mask or entry.annotations

    def array_doubts(self) -> list[str]:
        """Raise InDoubt if the row would get a whole array unasked. Edited contours settle that."""
        doubt = whole_array_doubt(self._entry) if self._entry.mask or not self.mask else None
        return [doubt] if doubt else []

    def inputs(self, slide: str) -> dict[str, Any]:
        """Return all that decides the bag, given the slide's fingerprint."""
        mask = self.mask and fingerprint(self.mask, whole_below=WHOLE_FILE_BYTES)
        # The fingerprint tells the other scenes apart, but not the first from all of them.
        scene = {"scene": 1} if self._entry.scene == 1 else {}
        inputs = {"slide": slide, "mask": mask, "listed_mpp": self._entry.mpp, **self._tiling.settings(), **scene}
        if path := self._entry.annotations:
            inputs["annotations"] = fingerprint(path, whole_below=WHOLE_FILE_BYTES)
        if self._entry.core:
            inputs["core"] = self._entry.core
        if any(path and is_halo(path) for path in (self.mask, self._entry.annotations)):
            inputs["drawn_in"] = "HALO"  # earlier releases took such a file for empty, so their bags must not pass
        return inputs

    def current(self, slide: str) -> Bag | None:
        """Return the stored bag, if it was made from these inputs."""
        bag = self.stored
        if bag is None or bag.made_with is None:
            return None
        made_with = {name: value for name, value in bag.made_with.items() if name != "damage"}
        return bag if made_with == self.inputs(slide) | {"digest": bag.digest} and not self.is_mended else None

    @cached_property
    def is_mended(self) -> bool:
        """Whether the bag was made from a damaged overview, and the slide has since been replaced by a better copy."""
        damage = (self.stored.made_with or {}).get("damage") if self.stored else None
        path = self._entry.slide
        if not damage or not path or not is_present(path) or damage["seen"] == InputWatch(identifying_files(path)).seen:
            return False
        with open_slide(path, scene=self._entry.scene) as slide:
            return any_reads(slide.read_block, damage["blocks"])

    def may_be_misplaced(self) -> bool:
        """Whether an early release made it from a slide or a drawing that it may have misread. This opens the slide."""
        if self.stored is None or self.stored.edition >= _EDITION:
            return False
        return older_bags.bag_may_be_misplaced(self.stored, self._entry, self.mask, self._tiling)

    def require_ours(self) -> None:
        is_foreign = False
        if self.stored is None:
            with if_readable(), open_h5(self.path) as file:  # one that does not open is absent or damaged
                is_foreign = not {"wsi_features", "wsi_features_edition"} & set(file.get("coords", file).attrs)
        if is_foreign:
            raise UnitError(
                f"{self.path} is another tool's bag.",
                f"Use it with --bags {self._out.root}, or replace it with --overwrite.",
            )

    def make(self, finder: TissueFinder, copy: Path | None = None) -> NewBag:
        """Tile the slide. `copy` is where to read the slide, if not in its place."""
        entry = self._entry
        watch = InputWatch(
            [*identifying_files(path := entry.required_slide()), *filter(None, [self.mask, entry.annotations])]
        )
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

            def find() -> Found:
                if self.mask and not self.array:
                    return Search().run(slide, slide_mpp, read_mask(self.mask, slide.info, warn))
                return finder.search(self._tiling).run(slide, slide_mpp)

            # An array's tissue is found once for all of its cores.
            key = digest([None if self.array else entry.id, *map(inputs.get, _DECIDE_TISSUE)])
            found = finder.once(key, find, is_array=bool(self.array))
            if self.array and entry.core:
                found = within_core(found, self.array, entry.core, slide.info, warn)
            tiled = tile(slide, slide_mpp, self._tiling, found, drawn, finder.threads)
            doubts += filter(None, [found.doubt, *doubts_about(entry, slide, tiled.grid)])
        if blocks := found.overview.failed_blocks:
            inputs["damage"] = {"seen": seen, "blocks": some_of(blocks)}
        grid = tiled.grid
        bag = Bag(
            dialect="wsi_features",
            coords=grid.coords,
            size=grid.size,
            level=grid.level,
            read_size=grid.read_size,
            joins_scenes=bool(slide.info.scene_corners),
            doubt=self._without_folders("\n".join(map(printable, doubts))),
        )
        return NewBag(replace(bag, made_with=inputs | {"digest": bag.digest}), tiled, slide.info, slide_mpp, watch)

    def save(self, new: NewBag) -> Bag:
        require_same_grid(self._out, self._tiling)
        new.watch.require_unchanged()
        slide_id, grid, polygons = self._entry.id, new.tiled.grid, new.tiled.found.region.polygons()
        staging = self._out.tiles.unfinished(slide_id)
        if self.path.exists() or not _is_foreign_picture(self._out.overlay(slide_id)):
            chosen = polygons if new.tiled.chosen is new.tiled.found.region else new.tiled.chosen.polygons()
            overlay = draw_overlay(new.tiled.found.overview, grid, chosen)
            options = {"quality": 85, "comment": _OVERLAY_MARK}
            publish(self._out.overlay(slide_id), lambda file: overlay.save(file, "JPEG", **options), staging)
        if not self.contours_are_edited and not self._mask_is_contours():
            self._write_contours(contours.contours_text(polygons, new.info), staging)
        extra: dict[str, Any] = {
            "name": slide_id.encode(errors="replace").decode(),
            "save_path": "patches",
            "mpp": grid.microns(new.info.levels, new.slide_mpp) / grid.size,
            "wsi_features": json.dumps(new.bag.made_with),
            "wsi_features_edition": _EDITION,
        }
        if new.info.scene_corners:
            extra["scene_corners"] = new.info.scene_corners
        remarks = {"doubt": new.bag.doubt, "why_empty": printable(new.tiled.why_empty or "")}
        extra |= {name: text for name, text in remarks.items() if text}
        # Last, so that a bag always has its pictures.
        publish(self.path, lambda file: write_bag(file, grid, new.info.levels, new.tiled.measures, extra), staging)
        self._out.tiles.clear_unfinished(slide_id)
        return read_bag(self.path)

    def _without_folders(self, text: str) -> str:
        """Shorten the paths in a text that goes into pages and exports."""
        for path in filter(None, [self.mask, self._entry.annotations, self._out.contours(self._entry.id)]):
            text = text.replace(printable(str(path)), printable(path.name))
        return text

    def _mask_is_contours(self) -> bool:
        return self.mask is not None and self.mask.resolve() == self._out.contours(self._entry.id).resolve()

    def _write_contours(self, text: str, staging: Path) -> None:
        path = self._out.contours(self._entry.id)
        if path.is_file() and migration.are_unsealed_contours(old := contours.read_contours(path)):
            shapes = [[item.get("geometry") for item in content["features"]] for content in (old, json.loads(text))]
            if shapes[0] != shapes[1]:  # it has no seal, so it may hold an edit too small to show in the patches
                with storing(path):
                    path.replace(path.with_name(f"{path.name}.old"))
        write_text(path, text, staging)


def _is_foreign_picture(path: Path) -> bool:
    with suppress(OSError), Image.open(path) as image:
        return image.info.get("comment") != _OVERLAY_MARK
    return path.exists()
