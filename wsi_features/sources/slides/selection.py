"""A job's slides and their grid, as `check`, `tile` and `extract` all see them."""

from collections.abc import Collection
from dataclasses import asdict, replace

from wsi_features.engine.events import Emit, Note
from wsi_features.errors import RunError
from wsi_features.options import Slides, flag
from wsi_features.remote.address import Access
from wsi_features.slides.lists.entries import Entry, find_entries
from wsi_features.slides.tissue.tiling import Tiling
from wsi_features.sources.slides.grid_choice import Grids, choose_tiling
from wsi_features.sources.slides.tiling import BagRules
from wsi_features.store.cohort_table import CohortTable
from wsi_features.store.files import update_json
from wsi_features.store.folder import OutputFolder

_MAGNIFICATIONS = (10, 20, 40)


class SlideSelection:
    """Making one reads and checks the list. Only `record` writes."""

    def __init__(self, options: Slides, emit: Emit) -> None:
        self._options = options
        self._emit = emit
        self.out = OutputFolder(options.out)
        self.table = CohortTable(self.out)
        access = Access(options.inputs.anonymous, options.scratch, int(options.scratch_gb * 1e9))
        self.entries = find_entries(options.inputs, options.clam, self.table.rows, self._warn, access)
        self.tiles = options.inputs.bags is None and not all(entry.bag for entry in self.entries)
        given = [flag(name) for name in asdict(Tiling()) if getattr(options.patches, name) is not None]
        if given and not self.tiles:
            raise RunError(
                f"{', '.join(given)} cannot apply: the bags decide where the patches lie, and their size.",
                "Leave that out, or leave out the bags to have the slides tiled.",
            )
        if options.patches.mpp in _MAGNIFICATIONS:
            self._warn(f"--mpp {options.patches.mpp:g} is very coarse. For {options.patches.mpp:g}x, write --mag.")

    @property
    def share(self) -> list[Entry]:
        """This run's part of the list, by --shard."""
        index, count = self._options.inputs.shard or (0, 1)
        return self.entries[index::count]

    def tiling(self, grids: Grids, in_use: bool = False) -> Tiling | None:
        if not self.tiles:
            return None
        return choose_tiling(self.out, self._options.patches, grids, self._options.overwrite, in_use)

    def rules(self, tiling: Tiling | None, encoders: Collection[str] = ()) -> BagRules:
        options = self._options
        return BagRules(
            self.out, tiling, self._emit, options.overwrite, options.redo_changed, encoders, bool(options.scratch)
        )

    def record(self, rules: BagRules) -> BagRules:
        """Note the grid and the list in the folder, and say what the list changes. Call it during a turn."""
        inputs = self._options.inputs
        if rules.tiling:
            update_json(self.out.tiling_path, asdict(rules.tiling), self.out.work)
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
