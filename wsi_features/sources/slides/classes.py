"""Whether the classes that a run chooses by are in its annotations."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from wsi_features.errors import RunError, UnitError
from wsi_features.slides.lists.entries import Entry
from wsi_features.slides.tissue.annotations import class_key, classes_in
from wsi_features.slides.tissue.tiling import Tiling

_SHOWN = 30


def require_classes(tiling: Tiling, wanted: Iterable[str], files: Sequence[Path]) -> None:
    """Refuse a class that no file has, reading only as many files as it takes."""
    missing, seen = {class_key(name): name for name in wanted if name.strip()}, set()
    if both := set(tiling.inside or ()) & set(tiling.outside or ()):
        raise RunError(f"The class {min(both)!r} is both --inside and --outside.", "Give it to one of them.")
    if missing and not files:
        raise RunError(
            "--inside and --outside choose among annotations, and no slide has any.",
            "Give --annotations DIR, or an annotations column in the list.",
        )
    trouble = None
    for path in files:
        if not missing:
            return
        try:
            seen.update(names := classes_in(path))
        except UnitError as error:  # it fails its own slide
            trouble = error
            continue
        for name in names:
            missing.pop(class_key(name), None)
    if missing and trouble and not seen:
        raise RunError(trouble.cause, trouble.remedy)
    if missing:
        listed = ", ".join(sorted(seen)[:_SHOWN]) + (", ..." if len(seen) > _SHOWN else "")
        raise RunError(
            f"No annotations have the class {min(missing.values())!r}.", f"Their classes are: {listed or 'none'}."
        )


def without_annotations(tiling: Tiling, entries: Sequence[Entry]) -> Iterator[str]:
    # A warning, since a misspelt file name looks just like a slide on which nothing was drawn.
    bare = [entry.id for entry in entries if not entry.annotations and not entry.bag]
    if bare and (tiling.inside or tiling.outside or len(bare) < len(entries)):
        effect = "They will be empty." if tiling.inside else "All of their tissue is tiled."
        yield f"{len(bare):,} slide(s) have no annotations, such as {bare[0]}. {effect}"
