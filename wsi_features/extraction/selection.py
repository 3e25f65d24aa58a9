"""A job's slides and their grid, as `check`, `tile` and `extract` all see them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import flag
from wsi_features.base.options.extracting import Slides
from wsi_features.base.remote.address import Access
from wsi_features.engine.events import Emit, Note, warner
from wsi_features.extraction.drawn_classes import require_classes, require_no_strays, without_annotations
from wsi_features.extraction.grid_choice import (
    SWITCHED_OFF,
    Grids,
    as_flags,
    asked_for,
    stored_tiling,
    tiling_in,
    with_encoders_grid,
)
from wsi_features.extraction.microarrays import with_cores
from wsi_features.extraction.segmenters import NamedModel, TissueFinder
from wsi_features.extraction.slide_bag import BagRules
from wsi_features.slides.lists.entries import find_entries
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.lists.finding import annotation_files
from wsi_features.slides.tissue.tiling import Tiling
from wsi_features.store.cohort_table import CohortTable, Row
from wsi_features.store.files import update_json
from wsi_features.store.folder import OutputFolder


def listed_entries(options: Slides, known: Mapping[str, Row], emit: Emit) -> list[Entry]:
    """Read the job's list. `known` has the rows that the output folder records already."""
    access = Access(options.inputs.anonymous, options.runtime.scratch, int(options.runtime.scratch_gb * 1e9))
    entries = find_entries(options.inputs, options.clam, known, warner(emit), access)
    if not options.inputs.tiles:
        return with_cores(entries, known)
    recorded = {slide_id: row.mpp for slide_id, row in known.items() if row.tiles is not None}
    return [replace(entry, mpp=entry.mpp or options.patches.mpp or recorded.get(entry.id)) for entry in entries]


class SlideSelection:
    """The slides of one run on one grid. Only `record` writes.

    `nest` is the grid that a new folder lines up with.
    """

    def __init__(
        self,
        options: Slides,
        encoders: tuple[str, ...],
        entries: list[Entry],
        finder: TissueFinder,
        emit: Emit,
        nest: tuple[int, float] | None = None,
    ) -> None:
        self.options = options
        self.encoders = encoders  # as the user named them
        self.entries = entries
        self.finder = finder
        self._emit = emit
        self._fresh = Tiling(nest=nest)
        self.out = OutputFolder(options.out)
        self.needs_tiling = options.inputs.bags is None and not all(entry.bag for entry in self.entries)
        self.tiling: Tiling | None = None  # it stays None if every slide comes with its bag
        self._chosen: dict[str, Any] = {}
        self._refuse_unused_options()

    def _refuse_unused_options(self) -> None:
        """Refuse options of tiling where nothing is tiled."""
        options = self.options
        flags = [flag(name) for name in asked_for(options.patches, {})]
        if options.inputs.annotations:
            flags.append("--annotations")
        if options.inputs.tiles:
            flags = [name for name in flags if name != "--mpp"]  # it gives the tiles' scale
            if options.patches.icc:
                flags.append("--icc")
            if flags:
                raise RunError(f"{', '.join(flags)} cannot apply to tiles that are cut already.", "Leave that out.")
        if flags and not self.needs_tiling:
            raise RunError(
                f"{', '.join(flags)} cannot apply: the bags decide where the patches lie, and their size.",
                "Leave that out, or leave out the bags to have the slides tiled.",
            )

    @cached_property
    def table(self) -> CohortTable:
        return CohortTable(self.out)

    @property
    def share(self) -> list[Entry]:
        """Return this run's part of the list, by --shard."""
        index, count = self.options.inputs.shard or (0, 1)
        return self.entries[index::count]

    def choose_tiling(self, grids: Grids, *, fetch: bool = True) -> None:
        """Set `tiling`, from the options and the encoders' own grids, and check it against the slides.

        Without `fetch`, a model on the hub is taken to be the folder's own, if it has the same name.
        """
        if not self.needs_tiling:
            return
        identities = {role: self._identity(model, fetch) for role, model in self.finder.models.items()}
        self._chosen = with_encoders_grid(asked_for(self.options.patches, identities), grids)
        self.tiling = self._tiling_in_folder(in_use=False)
        self._check(self.tiling, self._chosen)

    def settle_tiling(self, in_use: bool) -> None:
        """Look at the folder again under its settings lock, since another run may have begun there meanwhile."""
        if self.tiling:
            self.tiling = self._tiling_in_folder(in_use)

    def _tiling_in_folder(self, in_use: bool) -> Tiling:
        return tiling_in(self.out, self._chosen, self._fresh, overwrite=self.options.overwrite, in_use=in_use)

    def rules(self, encoders: Collection[str] = ()) -> BagRules:
        """Return what its slides share in getting their bags, for a run that embeds with these encoders."""
        options = self.options
        return BagRules(
            self.out,
            self.tiling,
            self._emit,
            self.finder,
            overwrite=options.overwrite,
            redo_changed=options.redo_changed,
            encoders=encoders,
            copies_local=bool(options.runtime.scratch),
        )

    def _identity(self, model: NamedModel, fetch: bool) -> str:
        if fetch or not model.is_preset:
            return model.identity
        stored = getattr(stored_tiling(self.out), model.role, None) or ""
        return stored if stored.startswith(f"{model.name}:") else f"{model.name}:"

    def _check(self, tiling: Tiling, given: Collection[str]) -> None:
        patches = self.options.patches
        folder = self.options.inputs.annotations
        classes = [*(patches.inside or ()), *(patches.outside or ())]
        require_classes(tiling, classes, self._all_annotations(tiling))
        if folder and self.options.inputs.limit is None:
            require_no_strays(self.entries, annotation_files(folder), self.table.rows)
        for text in without_annotations(tiling, self.entries):
            self._warn(text)
        inherited = {
            name: getattr(tiling, name) for name in SWITCHED_OFF if name not in given and getattr(tiling, name)
        }
        if inherited:
            self._warn(f"{self.out.root} was tiled with {as_flags(inherited)}, which holds for this run too.")

    def _all_annotations(self, tiling: Tiling) -> list[Path]:
        """List the files in which to look for a class. A retry list, or --limit, may lack one that the cohort has."""
        files = [entry.annotations for entry in self.entries if entry.annotations]
        if tiling.inside or tiling.outside:
            files += [Path(row.annotations) for row in self.table.rows.values() if row.annotations]
        if self.options.inputs.annotations:
            for paths in annotation_files(self.options.inputs.annotations).values():
                files += paths
        return list(dict.fromkeys(files))

    def record(self, rules: BagRules) -> BagRules:
        """Note the grid and the list in the folder, and say what the list changes. Call it under the settings lock."""
        inputs = self.options.inputs
        if rules.tiling:
            update_json(self.out.tiling_path, rules.tiling.settings(), self.out.work)
        table = CohortTable(self.out)  # another run may have changed it since we read it
        rows = [entry.as_row() for entry in self.entries]
        changes = table.update(inputs.origin, rows, partial=inputs.limit is not None)
        is_new = table.save()
        for text in changes.additions:
            self._emit(Note(text))
        for text in [*changes.corrections, *table.warnings()]:
            self._warn(text)
        return replace(rules, new_list=is_new)

    def _warn(self, text: str) -> None:
        self._emit(Note(text, warning=True))
