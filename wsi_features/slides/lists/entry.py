"""One slide of a job: its id, its files, and whatever is wrong with its row."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from wsi_features.base.errors import UnitError
from wsi_features.base.remote.address import Access, Address, Location
from wsi_features.slides.readers.storage.tile_folders import TileFolder
from wsi_features.store.cohort_table import Row


@dataclass(frozen=True, slots=True)
class Entry:
    """One slide of a job, with the files and values that its row gives it."""

    id: str
    line: int = 0
    slide: Location | None = None
    bag: Path | None = None
    mask: Path | None = None
    mpp: float | None = None
    scene: int | None = None  # counted from 1
    columns: dict[str, str] = field(default_factory=dict)
    bag_listed: bool = False
    problem: UnitError | None = None
    no_slide: UnitError | None = None  # no problem for a bag of stored pixels
    annotations: Path | None = None
    tiles: TileFolder | None = None  # then `bag` is their folder
    core: str | None = None  # of a tissue microarray, as its mask or else its annotations call it

    def required_slide(self) -> Location:
        if self.tiles:
            raise UnitError("It was given as pre-cut tiles, so there is no slide to open.")
        if self.slide is None:
            raise self.no_slide or UnitError("The slide was not found.")
        return self.slide

    def require_valid(self) -> None:
        if self.problem:
            raise self.problem
        if self.tiles:
            return
        if self.bag:
            _require_file(self.bag, "bag", "bag")
        else:
            _require_file(self.mask, "mask", "mask")
            _require_file(self.annotations, "file of annotations", "annotations")

    def as_row(self) -> Row:
        anonymous = isinstance(self.slide, Address) and self.slide.access.anonymous
        return Row(
            slide_id=self.id,
            path=_absolute(self.slide),
            anonymous=anonymous,
            bag=_absolute(self.bag),
            bag_listed=self.bag_listed,
            mask=_absolute(self.mask),
            mpp=self.mpp,
            scene=self.scene,
            tiles=self.tiles.pattern if self.tiles else None,
            annotations=_absolute(self.annotations),
            core=self.core,
            columns=self.columns,
        )

    @classmethod
    def from_row(cls, row: Row, access: Access) -> "Entry":
        address = Address.parse(row.path or "", access.as_anonymous if row.anonymous else access)
        bag = _optional_path(row.bag)
        return cls(
            row.slide_id,
            slide=address or _optional_path(row.path),
            bag=bag,
            mask=_optional_path(row.mask),
            mpp=row.mpp,
            scene=row.scene,
            columns=row.columns,
            bag_listed=row.bag_listed,
            tiles=TileFolder(bag, row.slide_id, row.tiles) if bag and row.tiles is not None else None,
            core=row.core,
            annotations=_optional_path(row.annotations),
        )


def _require_file(path: Path | None, what: str, column: str) -> None:
    if path and not os.path.isfile(path):  # noqa: PTH113  False for a name too long
        raise UnitError(f"The {what} {path} does not exist.", f"Correct it in the {column} column of the list.")


def _absolute(path: Location | None) -> str | None:
    return str(path.absolute()) if path else None


def _optional_path(text: str | None) -> Path | None:
    return Path(text) if text else None
