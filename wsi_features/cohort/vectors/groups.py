"""The slides that make up one vector, and their features."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from wsi_features.cohort.features import checked_coords
from wsi_features.cohort.labels import is_blank
from wsi_features.cohort.stored import Cohort, opened
from wsi_features.encoders.slide.rows import chosen_blocks
from wsi_features.errors import UnitError
from wsi_features.sources.slides.standing import Condition
from wsi_features.store.feature_files import Header
from wsi_features.store.feature_rows import row_blocks
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.identity import digest

Headers = dict[str, list[Header]]  # by slide, one for each encoder that the method needs


def groups_of(cohort: Cohort, folder: EncoderFolder, by: str | None) -> dict[str, list[str]]:
    """By the column's value. Slides that have none are under the empty name."""
    if by is None:
        return {slide_id: [slide_id] for slide_id in cohort.slide_ids(folder)}
    title, groups = cohort.title(by), defaultdict(list)
    for slide_id in cohort.slide_ids(folder):
        cell = cohort.entry(slide_id).columns.get(title, "")
        groups["" if is_blank(cell) else cell].append(slide_id)
    return {name: sorted(slides) for name, slides in groups.items()}


def finished_headers(cohort: Cohort, folders: Sequence[EncoderFolder], slides: Sequence[str]) -> Headers:
    """Of the slides that have tissue. Raises UnitError if any is unfinished."""
    headers = defaultdict(list)
    for slide_id, folder in ((slide_id, folder) for slide_id in slides for folder in folders):
        found = cohort.standing(folder, slide_id)
        if found.header and found.condition in (Condition.DONE, Condition.NO_PT) and not (found.note or found.mark):
            headers[slide_id].append(found.header)
        elif (outcome := found.outcome).state != "empty":
            raise UnitError(
                f"It is left out, since the {folder.name} features of {slide_id} are not finished. "
                f"{outcome.reason}".strip(),
                "Finish those slides with extract, or leave them out of a list given with --csv.",
            )
    for slide_id, own in headers.items():
        if len(own) < len(folders) or len({(item.source["bag"], item.coords_crc32, item.patches) for item in own}) > 1:
            raise UnitError(f"The encoders' rows of {slide_id} do not line up.", "Run extract again with both.")
    return headers


def sources_of(headers: Headers) -> dict[str, str]:
    return {
        slide_id: digest(
            [[item.crc32, item.patches, item.lost, item.source["bag"], item.source.get("slide")] for item in own]
        )
        for slide_id, own in headers.items()
    }


class JoinedRows:
    """The slides lie side by side, a patch apart, at the first one's scale. With `limit`, it is a fixed sample."""

    def __init__(self, folder: EncoderFolder, headers: dict[str, Header], limit: int | None) -> None:
        self._folder, self._headers = folder, headers
        self.count = sum(header.patches for header in headers.values())
        self.side: int = next(iter(headers.values())).attributes["patch_size_level0"]
        self.is_chosen: np.ndarray | None = None
        if limit and self.count > limit:
            self.is_chosen = np.random.RandomState(0).permutation(self.count) < limit

    @cached_property
    def own_coords(self) -> list[np.ndarray]:
        """Each slide's, at its own level 0."""
        found = []
        for slide_id, header in self._headers.items():
            with opened(self._folder, slide_id) as h5:
                found.append(checked_coords(h5, header)[0])
        return found

    @cached_property
    def coords(self) -> np.ndarray:
        placed, left = [], 0
        for coords, header in zip(self.own_coords, self._headers.values(), strict=True):
            placed.append(coords * self.side // header.attributes["patch_size_level0"] + (left, 0))
            left = (placed[-1][:, 0].max() // self.side + 2) * self.side
        return np.concatenate(placed)[slice(None) if self.is_chosen is None else self.is_chosen]

    def blocks(self) -> Iterator[np.ndarray]:
        paths = {self._folder.h5(slide_id): header for slide_id, header in self._headers.items()}
        blocks = (block for path, header in paths.items() for block in row_blocks(path, header))
        return blocks if self.is_chosen is None else chosen_blocks(blocks, self.is_chosen)

    def for_every_patch(self, values: np.ndarray) -> np.ndarray:
        """NaN for those that were not in the sample."""
        result = np.full((self.count, *values.shape[1:]), np.nan, np.float32)
        result[slice(None) if self.is_chosen is None else self.is_chosen] = values
        return result
