"""One slide's row of the report: its state, its counts and its pictures."""

import base64
import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from wsi_features.base.errors import UnitError
from wsi_features.base.remote.address import Address
from wsi_features.engine.events import Outcome
from wsi_features.engine.units import Empty
from wsi_features.features.feature_sets import FeatureSet, PatchSet
from wsi_features.features.pictures.drawing import Placed
from wsi_features.features.pictures.feature_space import FeatureSpace
from wsi_features.features.slide import CohortSlide, rows_at
from wsi_features.pages.rendering import data_address, map_layer
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.tissue.rules import is_about_tissue
from wsi_features.store.files import publish
from wsi_features.store.identity import digest

_INLINE_SLIDES = 100  # beyond this the pictures go into a folder, and are loaded when looked at
_SIDE = 1400
_RED = np.array([255, 0, 0], np.uint8)
_GREY = np.array([70, 80, 110], np.uint8)
_GREENS = np.array([[0, 220, 90], [0, 175, 60]], np.uint8)  # two, so that single patches show
# A name may have spaces and commas, so a path runs to a file's extension, or else to the end of the clause.
_PATH = re.compile(
    r"""(?<!\S)(?!\(?[µu]m/p)[^\s/\\]*[/\\]
    .*?
    (?: (?:…|\.[A-Za-z]\w{0,11})['"]? (?=[.,:;)]*(?:\s|$)) | (?=[.:;](?:\s|$)) | $ )""",
    re.VERBOSE | re.MULTILINE,
)


class Described(NamedTuple):
    row: dict[str, Any]
    source: str | None = None  # a digest of the slide's file
    mean: np.ndarray | None = None


def describe(patch_set: PatchSet, space: FeatureSpace | None, outcome: Outcome) -> Described:
    """Describe a slide. `patches` counts those that --inside and --outside chose, and `stored` all that it has."""
    slide = CohortSlide(patch_set, outcome.id)
    stored = outcome.patches
    try:
        if isinstance(patch_set, FeatureSet) and outcome.state == "done":
            slide.file = patch_set.file(outcome.id)
            outcome = replace(outcome, patches=slide.file.count)
        return _described(slide, space, outcome, stored)
    except Empty as error:
        assert isinstance(patch_set, FeatureSet)
        outcome = replace(outcome, state="empty", patches=0, reason=str(error))
        return _described(CohortSlide(patch_set.whole, outcome.id), None, outcome, stored)
    except UnitError as error:
        slide = CohortSlide(patch_set, outcome.id)
        slide.file = None
        outcome = replace(outcome, state="failed", patches=0, reason=error.cause, remedy=error.remedy)
        return _described(slide, space, outcome, 0)


def _described(slide: CohortSlide, space: FeatureSpace | None, outcome: Outcome, stored: int) -> Described:
    entry = slide.entry
    patch_set = slide.patch_set
    row: dict[str, Any] = {
        "id": outcome.id,
        "state": outcome.state,
        "patches": outcome.patches,
        "lost": outcome.lost,
        "reason": _without_paths(outcome.reason, entry, patch_set),
        "remedy": _without_paths(outcome.remedy, entry, patch_set),
        "stored": stored,
        "classes": {},
        "numbers": {},
        "flags": [],
        "mpp": None,
        "field": None,
    }
    row["in_bag"] = outcome.sample_of or stored
    row["scanner"] = slide.attributes.get("scanner", "")
    row |= _scales(slide.attributes)
    if outcome.state == "failed":
        row["cause"] = _cause(row["reason"], outcome.id)
    bag_doubts = slide.bag.doubt.splitlines() if slide.bag else []
    for text in dict.fromkeys([*bag_doubts, *outcome.doubts]):
        row["flags"].append(["implausible tissue" if is_about_tissue(text) else "in doubt", text])
    # A slide that failed may be one that crashes its reader, and one at an address is slow to reach.
    is_distant = isinstance(entry.slide, Address) and patch_set.out.overlay(entry.id).exists()
    clean = slide.thumbnail(_SIDE) if outcome.state in ("done", "empty") and not is_distant else None
    image = clean or slide.overlay()
    if image:
        row["thumbnail"] = _picture_address(patch_set, data_address(image))
        row["is_drawn_on"] = not clean
    mean = None
    layers = {}
    if space and slide.file:
        points, mean = space.project(slide.file)
        if slide.placed:
            layers["features"] = map_layer(slide.placed, space.colours(points))
    if slide.placed:
        row["extent"] = slide.placed.extent
        layers["tiled"], row["uncounted"] = _patch_layer(slide, slide.placed, outcome)
    for name, layer in layers.items():
        row[name] = layer | {"image": _picture_address(patch_set, layer["image"])}
    if slide.file:
        return Described(row, slide.file.slide_digest, mean)
    return Described(row, slide.bag.made_with.get("slide") if slide.bag else None)


def _patch_layer(slide: CohortSlide, placed: Placed, outcome: Outcome) -> tuple[dict[str, Any], int]:
    """Draw the patches that count in green, the lost ones in red, and the others in grey. Count those others."""
    lost = slide.places[1]
    tiled = placed.coords
    if slide.file and slide.bag and slide.bag.made_with.get("digest") == slide.file.bag_digest:
        tiled = slide.bag.coords  # it has more than the features do after --sample
    elif slide.file:
        tiled = slide.file.source.coords()
    counted = placed.coords if outcome.state == "done" else placed.coords[:0]
    coloured = np.vstack([counted, lost])
    others = tiled[rows_at(coloured, tiled) < 0] if len(coloured) else tiled
    greens = _GREENS[(counted // placed.side).sum(axis=1) % 2]
    colours = np.vstack([np.tile(_GREY, (len(others), 1)), greens, np.tile(_RED, (len(lost), 1))])
    return map_layer(placed._replace(coords=np.vstack([others, coloured])), colours), len(others)


def _scales(attributes: dict[str, Any]) -> dict[str, float]:
    mpp = attributes.get("level0_mpp")
    if not mpp:
        return {}
    return {
        "mpp": round(mpp, 4),
        "patch_mpp": round(attributes["mpp"], 4),
        "field": round(mpp * attributes["patch_size_level0"], 1),
    }


def _without_paths(text: str, entry: Entry, patch_set: PatchSet) -> str:
    """Take the files and folders out of a message, since they are often named after patients."""
    if not text:
        return text
    files = [file for file in (entry.slide, entry.bag, entry.mask, entry.annotations) if file]
    paths = {str(patch_set.out.root)}
    for file in files:
        paths |= {str(file), str(file.parent)}
    names = {path for path in paths if len(path) > 1 and re.search(r"[/\\]", path)}
    names |= {file.name for file in files} - {entry.id, ""}
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "/…", text)
    return _PATH.sub("…", text)


def _cause(reason: str, slide_id: str) -> str:
    """Return the reason without what is particular to the slide, so that like failures are counted together."""
    text = re.sub(rf"\S*(?<![^\W_]){re.escape(slide_id)}(?![^\W_])(\S*[^\s.,:;])?", "…", reason)
    return re.sub(r"\d+([.,]\d+)*", "#", text)


def _picture_address(patch_set: PatchSet, address: str) -> str:
    """Return a picture's data address, or for a large cohort the file that it is saved in."""
    if len(patch_set.slide_ids) <= _INLINE_SLIDES:
        return address
    kind, _, content = address.removeprefix("data:image/").partition(";base64,")
    path = patch_set.out.root / "report_files" / f"{digest(content)[:16]}.{kind}"
    if not path.exists():
        publish(path, lambda file: file.write(base64.b64decode(content)))
    return f"report_files/{path.name}"
