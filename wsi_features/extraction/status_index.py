"""The status of an encoder's slides, answered from an index for those whose files have not changed."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from wsi_features.base.errors import UnitError
from wsi_features.engine.events import Outcome
from wsi_features.extraction.status import FileState, SlideInputs, SlideStatus, slide_status, tiling_of
from wsi_features.slides.bags.dialects import bag_files
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.lists.vouching import is_unvouched
from wsi_features.slides.readers.storage.files import companion_folder, identifying_files
from wsi_features.store.feature_files import Header
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.index import Index, state_of
from wsi_features.store.recipe import Recipe

_FIELDS = "3"  # the version of a record's fields, which must change when they do
_FINISHED = (FileState.DONE, FileState.NO_PT)
_HEADER_FIELDS = [field.name for field in fields(Header) if field.name != "recipe"]  # the index has one recipe


class StatusIndex:
    """Remembers each slide's status while its files stay unchanged.

    Only finished and empty slides are recorded, so a fault is always looked at again.
    """

    def __init__(self, out: OutputFolder, folder: EncoderFolder, recipe: Recipe) -> None:
        self._out = out
        self._folder = folder
        self._recipe = recipe
        self._tiling = tiling_of(recipe)
        self.index = Index(folder.status_index_path, f"{_FIELDS} {recipe.digest}", folder.work)
        path_makers = [folder.h5, folder.pt, folder.note, folder.fault]
        if self._tiling:
            path_makers += [out.bag, out.contours]
        # The text before and after the id in each path, since joining text is much quicker than making a Path.
        self._patterns: list[tuple[str, str]] = []
        for path_of in path_makers:
            start, _, end = str(path_of("\0")).partition("\0")
            self._patterns.append((start, end))
        self._no_pt = str(folder.no_pt_path)

    def known(self, entry: Entry) -> SlideStatus | None:
        """Return the recorded status if it still holds. This opens no file."""
        record = self.index.get(entry.id)
        if record is None or record["state"] != self._state(entry, record["companions"]):
            return None
        name = self._folder.name
        header = self._header(record)
        note = None
        if record["why_empty"]:
            note = Outcome(entry.id, name, "empty", reason=record["why_empty"], doubts=tuple(record["doubts"]))
        reason, remedy = record["words"]
        condition = FileState[record["condition"]]
        return SlideStatus(
            entry.id, name, condition, reason, remedy, header, note=note, lacks_slide=record["lacks_slide"]
        )

    def of(self, entry: Entry) -> SlideStatus:
        """Return the recorded status, or else judge the slide's files and record the result."""
        status = self.known(entry)
        if status:
            return status
        # The states are taken first, so that a change during the look outdates its record.
        companions = _companions(entry)
        # Only a slide with features or a note can be settled, and the state of a bag of tiles costs a look at each.
        has_result = any(os.path.exists(path(entry.id)) for path in (self._folder.h5, self._folder.note))  # noqa: PTH110
        state = self._state(entry, companions) if has_result else None
        h5_state = state_of([self._folder.h5(entry.id)])
        record = self.index.get(entry.id)
        header = None
        if record and h5_state and record["h5_state"] == h5_state:
            header = self._header(record)
        status = slide_status(self._folder, self._recipe, SlideInputs(self._out, entry, self._tiling), header)
        if state and _is_settled(status):
            self.index.put(
                entry.id, {"state": state, "h5_state": h5_state, "companions": companions, **_record(status)}
            )
        return status

    def _header(self, record: dict[str, Any]) -> Header | None:
        return Header(self._recipe, *record["header"]) if record["header"] else None

    def _state(self, entry: Entry, companions: list[str]) -> str | None:
        """Sum up all that `slide_status` looks at. A slide at an address has no state that is cheap to ask for."""
        if entry.slide and not isinstance(entry.slide, Path):
            return None
        inputs = [entry.slide, entry.mask, entry.annotations, entry.bag]
        paths: list[str | Path] = [start + entry.id + end for start, end in self._patterns]
        paths += [self._no_pt, *companions, *(path for path in inputs if isinstance(path, Path))]
        if entry.bag and entry.bag.suffix != ".h5":
            paths += bag_files(entry.bag)
        state = state_of(paths)
        if not state:
            return state
        if entry.tiles:
            try:
                state += f" {entry.tiles.seen()}"
            except OSError:  # `slide_status` says what is wrong
                return None
        if is_unvouched(entry.columns):
            state += " unvouched"
        which_inputs = "".join("1" if path else "0" for path in inputs)
        return f"{state} {entry.mpp} {entry.scene} {which_inputs}{entry.core or ''}"


def _is_settled(status: SlideStatus) -> bool:
    """Whether the slide is finished or empty, with nothing left for a run to do but derive its `.pt`."""
    if status.mark or status.lacks_bag:
        return False
    if status.note:
        return status.note.state == "empty" and status.condition is FileState.ABSENT
    return status.condition in _FINISHED


def _record(status: SlideStatus) -> dict[str, Any]:
    header = status.header
    note = status.note
    return {
        "condition": status.condition.name,
        "words": [status.reason, status.remedy],
        "header": [getattr(header, name) for name in _HEADER_FIELDS] if header else None,
        "why_empty": note.reason if note else None,
        "doubts": list(note.doubts) if note else None,
        "lacks_slide": status.lacks_slide,
    }


def _companions(entry: Entry) -> list[str]:
    """List the other files of a slide that has several, and the folders in which a further one would appear."""
    if not isinstance(entry.slide, Path) or not os.path.exists(entry.slide):  # noqa: PTH110  False for a name too long
        return []
    try:
        files = [file for file in identifying_files(entry.slide) if file != entry.slide]
    except (UnitError, OSError):
        return []
    folders = {file.parent for file in files} | {companion_folder(entry.slide)}
    return [str(path) for path in (*files, *folders) if path]
