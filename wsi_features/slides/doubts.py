"""What a user should know about a slide that we can read, but perhaps not as she expects."""

from collections.abc import Iterator

from wsi_features.slides.grid import PatchGrid
from wsi_features.slides.lists.entries import Entry
from wsi_features.slides.readers.base import Slide
from wsi_features.slides.tissue.colours import examine_colours


def doubts_about(entry: Entry, slide: Slide, grid: PatchGrid | None) -> Iterator[str]:
    """Yield warnings about a slide, and raise UnitError if its patches show fluorescence."""
    info = slide.info
    if info.scenes > (read := len(info.scene_corners) or 1) and entry.scene is None:
        yield (
            f"Its file holds {info.scenes} scenes, of which its bag or their scales let us read {read}. Give each "
            f"other scene a row, with the same path, a slide_id of its own and a tiff_scene up to {info.scenes}."
        )
    elif info.scene_corners:
        yield f"Its file holds {info.scenes} scenes, which are embedded as one slide. A tiff_scene column parts them."
    if info.plane:
        yield f"Its file holds several planes, and only {info.plane} is read."
    if info.mpp and info.other_mpp and entry.mpp is None:
        yield (
            f"Its TIFF resolution, which is used, gives {info.mpp[0]:.4g} µm/px, but its description says "
            f"{info.other_mpp:.4g}. Give the right one in an mpp column."
        )
    if warning := examine_colours(slide, grid, allow_dark=entry.mask is not None):
        yield warning
