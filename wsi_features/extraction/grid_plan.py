"""The output folders of a job's slides: the one that it names, or with --grid one for each grid inside that."""

from collections.abc import Sequence
from dataclasses import replace

from wsi_features.base.errors import RunError, parsing
from wsi_features.base.options.extracting import Slides
from wsi_features.encoders.vision.resolve import own_grids
from wsi_features.engine.events import Emit, Note
from wsi_features.extraction.grid_choice import stored_tiling
from wsi_features.extraction.segmenters import TissueFinder
from wsi_features.extraction.selection import SlideSelection, listed_entries
from wsi_features.slides.tissue.tiling import Tiling
from wsi_features.store.cohort_table import CohortTable
from wsi_features.store.files import read_json, update_json
from wsi_features.store.folder import OutputFolder

_SLIDES_IN_HAND = 8

Grid = tuple[int, float]  # patch size and mpp


class GridPlan:
    """A plan reads and checks the list when it is made. Only `record` writes.

    `selections` has each grid's slides, by the name of its folder, which is empty without --grid.
    """

    def __init__(self, options: Slides, encoders: Sequence[str], emit: Emit) -> None:
        self._options, self._out = options, OutputFolder(options.out)
        with parsing(RunError, f"{self._out.grids_path} is damaged", "Remove it, and give --grid again."):
            stored = read_json(self._out.grids_path) if self._out.grids_path.exists() else {"grid": (), "nest": ()}
            self._asked, anchor = options.patches.grid or tuple(stored["grid"]), tuple(stored["nest"])
        users = self._users(tuple(dict.fromkeys(encoders)))
        known = {name: row for out in self._out.grids() or [self._out] for name, row in CohortTable(out).rows.items()}
        self._entries = listed_entries(options, known, emit)
        finder = TissueFinder(options.patches, options.runtime, _SLIDES_IN_HAND * (len(users) > 1))
        self.selections: dict[str, SlideSelection] = {}
        if not users:
            self.selections[""] = SlideSelection(options, tuple(encoders), self._entries, finder, emit)
        # The first run's finest grid stays the one that the others line up with.
        self._anchor: Grid = anchor or min(users, key=lambda grid: (grid[0] * grid[1], grid), default=(0, 0))
        for (size, mpp), names in users.items():
            name, nest = f"{size}px_{mpp:g}mpp", None if (size, mpp) == self._anchor else self._anchor
            grid_options = replace(
                options, out=options.out / name, patches=replace(options.patches, mpp=mpp, patch_size=size, grid=())
            )
            self.selections[name] = SlideSelection(grid_options, names, self._entries, finder, emit, nest)
            if nest and not (stored_tiling(OutputFolder(grid_options.out)) or Tiling(mpp, size, nest=nest)).nesting:
                text = f"The patches of {name} do not nest with those of {nest[0]} px at {nest[1]:g} µm/px."
                emit(Note(f"{text} For that, one's side in µm must be a multiple of the other's.", warning=True))

    def settle_tilings(self, in_use: bool) -> None:
        for selection in self.selections.values():
            selection.settle_tiling(in_use)

    def record(self) -> None:
        """Call it during a turn. Grids that this run leaves out get its labels too, so that they all agree."""
        if not self._asked:
            return
        update_json(self._out.grids_path, {"grid": list(self._asked), "nest": list(self._anchor)}, self._out.work)
        for out in self._out.grids():
            if out.root.name not in self.selections:
                table = CohortTable(out)
                rows = [entry.as_row() for entry in self._entries if entry.id in table.rows]
                table.update(self._options.inputs.origin, rows, partial=True)
                table.save()

    def _users(self, encoders: tuple[str, ...]) -> dict[Grid, tuple[str, ...]]:
        if self._asked:
            self._require_room()
        users: dict[Grid, dict[str, None]] = {}
        for text in self._asked:
            for name in encoders:
                if text == "own":
                    mpp, size = next(iter(own_grids((name,)).values()), (None, None))
                else:
                    size, mpp = int(text.partition("@")[0]), float(text.partition("@")[2])
                users.setdefault((size or Tiling.patch_size, mpp or Tiling.mpp), {})[name] = None
        return {grid: tuple(names) for grid, names in users.items()}

    def _require_room(self) -> None:
        options, root = self._options, self._out.root
        has_grids = "--grid" if options.patches.grid else f"{root} has a folder for each grid, so it"
        if options.patches.mpp or options.patches.patch_size:
            raise RunError(
                f"{has_grids} takes no --mpp, --mag or --patch-size.", "Write each grid as in --grid 256@0.5."
            )
        if options.inputs.bags or options.inputs.tiles or options.clam:
            raise RunError(f"{has_grids} takes no bags, which have a grid of their own.", "Leave out one of the two.")
        if any(root.glob("patches/*.h5")) or any(folder.holds_work() for folder in self._out.encoders()):
            raise RunError(
                f"{root} holds one grid already, and --grid makes a folder for each.", "Choose another --out."
            )
