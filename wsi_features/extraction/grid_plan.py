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
from wsi_features.store.cohort_table import CohortTable, Row
from wsi_features.store.files import read_json, update_json
from wsi_features.store.folder import OutputFolder

_REMEMBERED_SLIDES = 8  # whose tissue is kept for their other grids

Grid = tuple[int, float]  # patch size and mpp


class GridPlan:
    """A job's grids and their slides. It reads and checks the list when it is made, and only `record` writes.

    `selections` has each grid's slides, by the name of its folder, which is empty without --grid.
    """

    def __init__(self, options: Slides, encoders: Sequence[str], emit: Emit) -> None:
        self._options = options
        self._out = OutputFolder(options.out)
        with parsing(RunError, f"{self._out.grids_path} is damaged", "Remove it, and give --grid again."):
            stored = read_json(self._out.grids_path) if self._out.grids_path.exists() else {"grid": (), "nest": ()}
            self._asked = options.patches.grid or tuple(stored["grid"])
            stored_anchor = tuple(stored["nest"])
        encoders_by_grid = self._encoders_by_grid(tuple(dict.fromkeys(encoders)))
        self._entries = listed_entries(options, self._known_rows(), emit)
        remembered_slides = _REMEMBERED_SLIDES if len(encoders_by_grid) > 1 else 0
        finder = TissueFinder(options.patches, options.runtime, remembered_slides)
        self.selections: dict[str, SlideSelection] = {}
        if not encoders_by_grid:
            self.selections[""] = SlideSelection(options, tuple(encoders), self._entries, finder, emit)
        # The first run's finest grid stays the one that the others line up with.
        finest = min(encoders_by_grid, key=lambda grid: (grid[0] * grid[1], grid), default=(0, 0))
        self._anchor: Grid = stored_anchor or finest
        for grid, grid_encoders in encoders_by_grid.items():
            self._add_grid(grid, grid_encoders, finder, emit)

    def _known_rows(self) -> dict[str, Row]:
        """Return the slides that earlier runs have recorded, on any grid."""
        rows: dict[str, Row] = {}
        for out in self._out.grids() or [self._out]:
            rows.update(CohortTable(out).rows)
        return rows

    def _add_grid(self, grid: Grid, encoders: tuple[str, ...], finder: TissueFinder, emit: Emit) -> None:
        size, mpp = grid
        name = f"{size}px_{mpp:g}mpp"
        nest = None if grid == self._anchor else self._anchor
        patches = replace(self._options.patches, mpp=mpp, patch_size=size, grid=())
        options = replace(self._options, out=self._options.out / name, patches=patches)
        self.selections[name] = SlideSelection(options, encoders, self._entries, finder, emit, nest)
        if not nest:
            return
        tiling = stored_tiling(OutputFolder(options.out)) or Tiling(mpp, size, nest=nest)
        if not tiling.nesting:
            text = f"The patches of {name} do not nest with those of {nest[0]} px at {nest[1]:g} µm/px."
            emit(Note(f"{text} For that, one's side in µm must be a multiple of the other's.", warning=True))

    def settle_tilings(self, in_use: bool) -> None:
        for selection in self.selections.values():
            selection.settle_tiling(in_use)

    def record(self) -> None:
        """Note the grids in the folder. Call it under the settings lock.

        Grids that this run leaves out get its labels too, so that they all agree.
        """
        if not self._asked:
            return
        update_json(self._out.grids_path, {"grid": list(self._asked), "nest": list(self._anchor)}, self._out.work)
        for out in self._out.grids():
            if out.root.name not in self.selections:
                table = CohortTable(out)
                rows = [entry.as_row() for entry in self._entries if entry.id in table.rows]
                table.update(self._options.inputs.origin, rows, partial=True)
                table.save()

    def _encoders_by_grid(self, encoders: tuple[str, ...]) -> dict[Grid, tuple[str, ...]]:
        if self._asked:
            self._require_grids_allowed()
        by_grid: dict[Grid, tuple[str, ...]] = {}
        for text in self._asked:
            for encoder in encoders:
                grid = _parse_grid(text, encoder)
                earlier = by_grid.get(grid, ())
                if encoder not in earlier:
                    by_grid[grid] = (*earlier, encoder)
        return by_grid

    def _require_grids_allowed(self) -> None:
        options = self._options
        root = self._out.root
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


def _parse_grid(text: str, encoder: str) -> Grid:
    """Read one value of --grid: SIZE@MPP, or `own` for the grid that the encoder recommends."""
    if text == "own":
        recommended = list(own_grids((encoder,)).values())
        mpp, size = recommended[0] if recommended else (None, None)
    else:
        size_text, _, mpp_text = text.partition("@")
        size = int(size_text)
        mpp = float(mpp_text)
    return size or Tiling.patch_size, mpp or Tiling.mpp
