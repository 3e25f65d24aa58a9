"""Doubts about a slide that we can read. A grave one fails it, and a lesser one is kept with its bag and features."""

from collections.abc import Iterator

from wsi_features.base.errors import UnitError
from wsi_features.slides.grid import PatchGrid
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.lists.vouching import VOUCHED, how_to_give, is_vouched
from wsi_features.slides.readers.base import Slide, SlideInfo
from wsi_features.slides.readers.resolution import resolution_of
from wsi_features.slides.tissue.colours import MISREAD, examine_colours

VOUCHED_FOR = "The list vouches for it."


class InDoubt(UnitError):
    """The slide's features may well be wrong, and only the user can tell."""


def doubts_about(entry: Entry, slide: Slide, grid: PatchGrid | None) -> Iterator[str]:
    """Yield the lesser doubts about a slide, and the grave ones that the list vouches for.

    Raises InDoubt for any other grave one, and UnitError if its patches show fluorescence.
    """
    info = slide.info
    doubt = scale_doubt(entry, info)
    if doubt:
        yield doubt
    resolution = resolution_of(info, entry.mpp)
    if resolution.problem and resolution.source:
        yield f"{resolution.problem} Its field of view is unknown."
    scenes_read = len(info.scene_corners) or 1
    if info.scenes > scenes_read and entry.scene is None:
        yield (
            f"Its file holds {info.scenes} scenes, of which its bag or their scales let us read {scenes_read}. Give "
            f"each other scene a row, with the same path, a slide_id of its own and a tiff_scene up to {info.scenes}."
        )
    elif info.scene_corners:
        yield f"Its file holds {info.scenes} scenes, which are embedded as one slide. A tiff_scene column parts them."
    if info.plane:
        yield f"Its file holds several planes, and only {info.plane} is read."
    oddity = examine_colours(slide, grid, allow_dark=entry.mask is not None)
    if oddity:
        yield _colour_doubt(entry, oddity)


def scale_doubt(entry: Entry, info: SlideInfo) -> str | None:
    """Raise InDoubt if the file states two scales and the list does not settle it. Return one that is vouched for."""
    if not (info.mpp and info.other_mpp) or entry.mpp is not None:
        return None
    cause = f"Its TIFF resolution gives {info.mpp[0]:.4g} µm/px, but its description says {info.other_mpp:.4g}."
    if is_vouched(entry.columns):
        return f"{cause} The first is used. {VOUCHED_FOR}"
    remedy = (
        f"Give the right one in an mpp column of the list, or take the first with yes in a {VOUCHED} column. "
        f"{how_to_give(entry.id, entry.line, 'mpp', 'NUMBER')}"
    )
    raise InDoubt(cause, remedy)


def _colour_doubt(entry: Entry, oddity: str) -> str:
    cause = f"Its colours are no usual brightfield stain's: {oddity}."
    if oddity not in MISREAD:
        return f"{cause} Compare them with the scanner's own viewer."
    if is_vouched(entry.columns):
        return f"{cause} {VOUCHED_FOR}"
    remedy = (
        "Export or convert the slide again. If it really has those colours, give it yes in a "
        f"{VOUCHED} column of the list. {how_to_give(entry.id, entry.line, VOUCHED, 'yes')}"
    )
    raise InDoubt(cause, remedy)
