"""Finding another tool's feature files under a folder."""

import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from wsi_features.cohort.foreign.arrays import SUFFIXES
from wsi_features.slides.readers.storage.names import without_suffix

_CLAM_FOLDERS = ("h5_files", "pt_files")
_NAME_ENDINGS = (".features", "_features", "_feats", "_embeddings")
_BAG_PLACES = ("h5_files/{}.h5", "patches/{}.h5", "patches/{}_patches.h5", "tiles/{}.coordinates.npz")
_OUR_MARKS = {"training.json", "prediction.json", "method.json"}  # of folders that hold what is made from features

Candidates = dict[str, list[Path]]  # by slide, the files that may hold its features, the best first


def candidates_by_folder(root: Path) -> dict[tuple[str, ...], Candidates]:
    """Gather the files by their folder under `root`. CLAM's two folders count as the one that holds them."""
    found: dict[tuple[str, ...], Candidates] = {}
    for folder, names in _walk(root):
        files = [Path(folder, name) for name in names if name.endswith(SUFFIXES) and not name.startswith(".")]
        if files:
            parts = tuple(part for part in folder.relative_to(root).parts if part not in _CLAM_FOLDERS)
            ending = next((ending for ending in _NAME_ENDINGS if all(path.stem.endswith(ending) for path in files)), "")
            for path in files:
                slide_id = without_suffix(path.stem.removesuffix(ending))
                found.setdefault(parts, {}).setdefault(slide_id, []).append(path)
    for paths in (paths for candidates in found.values() for paths in candidates.values()):
        paths.sort(key=lambda path: SUFFIXES.index(path.suffix))
    return dict(sorted(found.items()))


def bag_beside(path: Path, slide_id: str) -> Path | None:
    """Find the file in which CLAM, TRIDENT or slide2vec keeps the coordinates of these features."""
    above = os.path.dirname(os.path.dirname(os.path.abspath(path)))  # noqa: PTH100, PTH120  for each of many files
    bags = (f"{above}/{place.format(slide_id)}" for place in _BAG_PLACES)
    return next((Path(bag) for bag in bags if os.path.isfile(bag) and not path.samefile(bag)), None)  # noqa: PTH113


def _walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Visit each folder once. Links are followed last, so that a folder goes by its own name."""
    real_root, seen, tops = root.resolve(), set(), deque([root])
    while tops:
        for place, subfolders, names in os.walk(tops.popleft()):
            folder = Path(place)
            real = folder.resolve()
            if real in seen or real in real_root.parents or _OUR_MARKS.intersection(names):
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            tops.extend(folder / name for name in subfolders if (folder / name).is_symlink())
            yield folder, sorted(names)
