"""An output folder as every reader sees it: its slides, their labels, and how each stands."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from wsi_features.errors import RunError, UnitError, parsing
from wsi_features.options import SHARD_RECORDS
from wsi_features.remote.address import Access, Address, Location
from wsi_features.slides.lists.entries import Entry, read_labels
from wsi_features.slides.lists.finding import SlideFinder
from wsi_features.slides.readers.files import is_present
from wsi_features.sources.slides.standing import SlideInputs, Standing, standing, tiling_of
from wsi_features.store.cohort_table import CohortTable, matching_title
from wsi_features.store.feature_rows import REPAIR
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.hdf5 import open_h5
from wsi_features.store.recipe import Recipe


class Cohort:
    """`csv` is a list of the reader's own, which chooses the slides and whose columns go before the folder's.

    `slides` says where the slides lie now. Nothing is written.
    """

    def __init__(
        self,
        out: Path,
        csv: Path | None = None,
        id_column: str | None = None,
        slides: Location | None = None,
        access: Access | None = None,
    ) -> None:
        if id_column and not csv:
            raise RunError("--id-column names a column of --csv, which is not given.", "Give the list too.")
        if grids := OutputFolder(out).grids():
            raise _several_grids(out, [grid.root for grid in grids])
        of_shards = out / SHARD_RECORDS  # beside the copies
        self.out = OutputFolder(of_shards if any(of_shards.glob("*/recipe.json")) else out)
        self.warnings: list[str] = []
        self.recipe = cache(_recipe_of)
        table = CohortTable(self.out)
        self.stored_columns = {row.slide_id: dict(row.columns) for row in table.rows.values()}
        self.chosen: list[str] | None = None
        if csv:
            known = {*table.rows, *(name for folder in self.out.encoders() for name in _with_features(folder))}
            own = read_labels(csv, id_column, known, self.warnings.append)
            self.chosen = [entry.id for entry in own]
            if known.isdisjoint(self.chosen):
                raise RunError(
                    f"{out} has none of the slides of {csv}, such as {self.chosen[0]!r}.",
                    "Check the list; --id-column chooses another column for the ids.",
                )
            for row, title, value in table.cells([entry.as_row() for entry in own]):
                row.settle(title, value)
        self.warnings += table.warnings(self.chosen)
        self.listed = [row.slide_id for row in table.rows.values() if row.lists]
        access = access or Access()
        self.entries = {name: Entry.from_row(row, access) for name, row in table.rows.items()}
        if slides:
            finder = SlideFinder([slides], access)
            self.entries = {name: _moved(entry, finder) for name, entry in self.entries.items()}

    def encoder_folders(self) -> list[EncoderFolder]:
        kinds = {folder: folder.stored_input() for folder in self.out.encoders()}
        folders = [folder for folder, kind in kinds.items() if kind is None]
        if kinds and not folders:
            kind = next(iter(kinds.values()))
            raise RunError(
                f"{self.out.root} holds features of {kind}, and this command is for slides.",
                "Only `status` and `verify` serve other inputs.",
            )
        if not folders:
            raise RunError(
                f"{self.out.root} holds no features from wsi-features.", "Give the folder that was extract's --out."
            )
        return folders

    def folder(self, encoder: str | None) -> EncoderFolder:
        folders = self.encoder_folders()
        chosen = [folder for folder in folders if encoder in (None, folder.name)]
        if len(chosen) != 1:
            names = ", ".join(folder.name for folder in folders)
            raise RunError(f"{self.out.root} holds features of {names}.", "Name one, with --encoder.")
        return chosen[0]

    def slide_ids(self, folder: EncoderFolder) -> list[str]:
        return self.all_ids(folder) if self.chosen is None else self.chosen

    def all_ids(self, folder: EncoderFolder) -> list[str]:
        """Those that the folder's lists name, and then any others that have features."""
        return list(dict.fromkeys([*self.listed, *sorted(_with_features(folder))]))

    def entry(self, slide_id: str) -> Entry:
        return self.entries.get(slide_id) or Entry(slide_id)

    def title(self, name: str) -> str:
        """Of the column that a user means."""
        return required_title(name, {title for entry in self.entries.values() for title in entry.columns})

    def inputs(self, folder: EncoderFolder, slide_id: str, *, thorough: bool = False) -> SlideInputs:
        """Only a thorough look asks the network."""
        entry = self.entry(slide_id)
        if isinstance(entry.slide, Address) and not thorough:
            entry = replace(entry, slide=None)
        return SlideInputs(self.out, entry, tiling_of(self.recipe(folder)), thorough=thorough)

    def standing(self, folder: EncoderFolder, slide_id: str) -> Standing:
        return standing(folder, self.recipe(folder), self.inputs(folder, slide_id))


def required_title(name: str, titles: Collection[str]) -> str:
    if (title := matching_title(name, titles)) is None:
        listed = ", ".join(sorted(titles)) or "none"
        raise RunError(f"The list has no column {name!r}.", f"Its label columns are: {listed}.")
    return title


def grid_folders(out: Path, encoder: str | None = None) -> dict[str, Path]:
    """By name, those of --grid that hold the encoder. A folder of one grid is its own, with an empty name."""
    grids = OutputFolder(out).grids()
    chosen = [grid for grid in grids if encoder is None or encoder in (folder.name for folder in grid.encoders())]
    return {grid.root.name: grid.root for grid in chosen or grids[:1]} or {"": out}


def sole_grid(out: Path, encoder: str | None) -> Path:
    first, *others = grid_folders(out, encoder).values()
    if others:
        raise _several_grids(out, [first, *others])
    return first


def _several_grids(out: Path, grids: list[Path]) -> RunError:
    names = ", ".join(grid.name for grid in grids)
    return RunError(f"{out} holds several grids: {names}.", f"Give the folder of one, such as {grids[0]}.")


def _with_features(folder: EncoderFolder) -> Iterator[str]:
    return (path.stem for path in folder.root.glob("h5_files/*.h5"))


def _moved(entry: Entry, finder: SlideFinder) -> Entry:
    if (old := entry.slide) is None:
        return entry
    found = finder.candidates(str(Path(old.parent.name, old.name))) or finder.candidates(old.name)
    return replace(entry, slide=next(filter(is_present, found), None))


def _recipe_of(folder: EncoderFolder) -> Recipe:
    if (recipe := folder.stored_recipe()) is None:
        raise RunError(f"{folder.recipe_path} is damaged.", "Run extract again, which rewrites it.")
    return recipe


@contextmanager
def opened(folder: EncoderFolder, slide_id: str) -> Iterator[Any]:
    with parsing(UnitError, f"{folder.h5(slide_id)} is damaged", REPAIR), open_h5(folder.h5(slide_id)) as h5:
        yield h5
