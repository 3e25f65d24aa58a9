"""Whether the classes that a run chooses by are in its annotations."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from wsi_features.base.errors import RunError, UnitError
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.tissue.annotations import class_key, classes_in
from wsi_features.slides.tissue.tiling import Tiling

_SHOWN = 30
_ADDED_WORD = re.compile(
    "anno|annot|annotated|annotations?|rois?|regions?|masks?|labels?|qupath|asap|export|final|copy"
)


def require_classes(tiling: Tiling, wanted: Iterable[str], files: Sequence[Path]) -> None:
    """Refuse a class that no file has, reading only as many files as it takes."""
    missing = {class_key(name): name for name in wanted if name.strip()}
    both = set(tiling.inside or ()) & set(tiling.outside or ())
    if both:
        raise RunError(f"The class {min(both)!r} is both --inside and --outside.", "Give it to one of them.")
    if missing and not files:
        raise RunError(
            "--inside and --outside choose among annotations, and no slide has any.",
            "Give --annotations DIR, or an annotations column in the list.",
        )
    seen: set[str] = set()
    read_error = None
    for path in files:
        if not missing:
            return
        try:
            names = classes_in(path)
        except UnitError as error:  # it fails its own slide
            read_error = error
            continue
        seen.update(names)
        for name in names:
            missing.pop(class_key(name), None)
    if missing and read_error and not seen:
        raise RunError(read_error.cause, read_error.remedy)
    if missing:
        listed = ", ".join(sorted(seen)[:_SHOWN])
        if len(seen) > _SHOWN:
            listed += ", ..."
        raise RunError(
            f"No annotations have the class {min(missing.values())!r}.", f"Their classes are: {listed or 'none'}."
        )


def require_no_strays(entries: Sequence[Entry], files: Mapping[str, list[Path]], known: Iterable[str]) -> None:
    """Refuse a file of no slide whose name is nearly that of a slide without one, which would pass for undrawn."""
    undrawn = {_name_parts(slide_id): slide_id for slide_id in _undrawn_ids(entries)}
    taken = {name.casefold() for name in known} | {entry.id.casefold() for entry in entries}
    used = {entry.annotations.name for entry in entries if entry.annotations}
    for name, paths in files.items():
        if name in taken or any(path.name in used for path in paths):
            continue
        slide_id = undrawn.get(_name_parts(name))
        if slide_id:
            raise RunError(
                f"{slide_id} has no annotations, and {paths[0]} belongs to no slide but has nearly its name.",
                f"If it is that slide's, rename it to {slide_id}{paths[0].suffix}. Otherwise move it away.",
            )


def _undrawn_ids(entries: Sequence[Entry]) -> list[str]:
    """List the slides that are to be tiled and have no annotations."""
    return [entry.id for entry in entries if not entry.annotations and not entry.bag]


def _name_parts(name: str) -> tuple[str, ...]:
    """Split a name into its words and numbers, without the words that people add to a drawing's name."""
    parts = re.findall(r"\d+|[^\W\d_]+", name.casefold())
    return tuple(part.lstrip("0") for part in parts if not _ADDED_WORD.fullmatch(part))


def without_annotations(tiling: Tiling, entries: Sequence[Entry]) -> Iterator[str]:
    """Yield a warning if slides lack the annotations that others have, or that the run chooses by."""
    undrawn = _undrawn_ids(entries)
    if undrawn and (tiling.inside or tiling.outside or len(undrawn) < len(entries)):
        effect = "They will be empty." if tiling.inside else "All of their tissue is tiled."
        yield f"{len(undrawn):,} slide(s) have no annotations, such as {undrawn[0]}. {effect}"
