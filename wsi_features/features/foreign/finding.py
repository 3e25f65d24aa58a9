"""Finding another tool's feature files under a folder, and the files that accompany them."""

import os
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from wsi_features.encoders.catalogue.presets import canonical_name, presets
from wsi_features.features.foreign.arrays import SUFFIXES
from wsi_features.features.foreign.records import FILE_MAP, RECORD_NAMES, read_file_map
from wsi_features.slides.readers.storage.names import without_suffix

_CLAM_FOLDERS = ("h5_files", "pt_files")
_POSITION_FOLDERS = ("coords", "coordinates", "positions")
_NAME_ENDINGS = (".features", "_features", "_feats", "_embeddings", ".feats", ".embeddings", "_feat", "_embedding")
_BAG_PLACES = (
    *("h5_files/{}.h5", "patches/{}.h5", "patches/{}_patches.h5", "tiles/{}.coordinates.npz"),
    *("coords/{}.npy", "coords/{}.h5"),
)
_OUR_MARKS = {"training.json", "prediction.json", "method.json"}  # of folders that hold what is made from features
_POSITIONS = re.compile(r"(?:(?:tile|patch)_|(.+?)[._-])??(?:index|positions?|coords?|coordinates|locations?|xy)", re.I)
_OUTPUT = re.compile(r"(.+)\.features\.(\d+)")  # TIAToolbox numbers a model's outputs
_PLAIN_WORDS = re.compile(r"(?<![a-z0-9])(feat(ure)?s?|emb(ed|edding)?s?|tiles?|patch(es)?|bag|data)(?![a-z0-9])")
_MOST_EXTRAS = 3  # such as a mask, in a slide's folder
_FEWEST_NAMESAKES = 4  # folders with a lone file of one name, for them to be slides and not one slide's encoders


class Candidate(NamedTuple):
    """A file that may hold a slide's features, and its companions."""

    path: Path
    positions: Path | None
    records: tuple[Path, ...]  # the nearest first


Candidates = dict[str, list[Candidate]]  # by slide, the best first


_Owners = dict[str, tuple[str, tuple[str, ...]]]  # by a file's stem: its slide, and the folder that it counts under


class _Folder(NamedTuple):
    path: Path
    names: set[str]
    features: dict[str, list[str]]  # the files' names, by their stem
    positions: dict[str, str]  # by the stem without its last word, which is empty for `coords.npy`


def candidates_by_folder(root: Path) -> dict[tuple[str, ...], Candidates]:
    """Gather the files by their folder under `root`. CLAM's two folders, or a slide's, count as the one above."""
    folders = {path: _classify_files(path, names) for path, names in walk(root)}
    # By a parent folder and a stem: how many of its subfolders hold features under that stem alone.
    namesakes = Counter(
        (path.parent, *folder.features) for path, folder in folders.items() if len(folder.features) == 1
    )
    by_folder: dict[tuple[str, ...], Candidates] = {}
    for path, folder in folders.items():
        if path != root and path.name in _POSITION_FOLDERS:
            continue
        parts = tuple(part for part in path.relative_to(root).parts if part not in _CLAM_FOLDERS)
        shared_records = _records_in(folder)
        kinds = _kinds_of_one_slide(folder, namesakes[(path.parent, *folder.features)], is_root=path == root)
        if kinds:  # the folder is one slide's, and is named after it
            slide_id = without_suffix(root.resolve().name if path == root else path.name)
            owners: _Owners = {stem: (slide_id, (*parts[:-1], *kind)) for stem, kind in kinds.items()}
            if path != root:
                shared_records += _records_in(folders[path.parent])
        else:
            owners = _slides_in(folder, parts)
        position_folders = [folders[path.parent / name] for name in _POSITION_FOLDERS if path.parent / name in folders]
        is_one_slide = len({slide_id for slide_id, _ in owners.values()}) == 1
        for stem, (slide_id, place) in owners.items():
            keys = [stem, _bare(stem), slide_id]  # what its companions may be named after
            positions = _positions(folder, [*keys, ""] if is_one_slide else keys, position_folders)
            records = (*_records_named(folder, keys), *shared_records)
            candidates = by_folder.setdefault(place, {}).setdefault(slide_id, [])
            candidates += [Candidate(path / name, positions, records) for name in folder.features[stem]]
    for by_slide in by_folder.values():
        for candidates in by_slide.values():
            candidates.sort(key=lambda candidate: SUFFIXES.index(candidate.path.suffix))
    return dict(sorted(by_folder.items()))


def _records_in(folder: _Folder) -> list[Path]:
    """List the records that are about all the files of a folder."""
    return [folder.path / name for name in RECORD_NAMES if name in folder.names]


def _records_named(folder: _Folder, keys: list[str]) -> list[Path]:
    """List the records that are named after one file or its slide."""
    names = dict.fromkeys(f"{key}{ending}" for key in keys for ending in (".json", ".meta.json"))
    return [folder.path / name for name in names if name in folder.names]


def _classify_files(path: Path, names: list[str]) -> _Folder:
    """Tell features from positions. A slide may be called `A_index`, so one of the latter must have a partner."""
    folder = _Folder(path, set(names), {}, {})
    stems = {name: name.rpartition(".")[0] for name in names if name.endswith((*SUFFIXES, ".csv")) and name[0] != "."}
    matches = {name: _POSITIONS.fullmatch(stem) for name, stem in stems.items()}
    partner_of = {name: match[1] or "" for name, match in matches.items() if match}  # "a" for a_coords.npy
    partners = {"", *stems.values(), *(_bare(stem) for stem in stems.values())}
    has_companions = path.name in _POSITION_FOLDERS or not partners.isdisjoint(partner_of.values())
    for name, stem in stems.items():
        if has_companions and name in partner_of:
            folder.positions[partner_of[name]] = name
        elif not name.endswith(".csv"):
            folder.features.setdefault(stem, []).append(name)
    return folder


def _bare(stem: str) -> str:
    """Remove the word that says that a file holds features."""
    output = _OUTPUT.fullmatch(stem)
    if output:
        return output[1]
    return stem.removesuffix(_common_ending([stem]))


def _common_ending(stems: Collection[str]) -> str:
    """Find the word for features that all the stems end with. It is empty if there is none."""
    for ending in _NAME_ENDINGS:
        if all(stem.endswith(ending) for stem in stems):
            return ending
    return ""


def _kinds_of_one_slide(folder: _Folder, namesakes: int, is_root: bool) -> dict[str, tuple[str, ...]]:
    """If the folder is one slide's, give the set that each of its stems belongs to. Otherwise the result is empty.

    There the files' names say what they hold, and not whose it is: `features.npy`, or an encoder's name, which then
    names the set.
    """
    if FILE_MAP in folder.names:
        return {}
    kinds: dict[str, tuple[str, ...]] = {}
    for stem in folder.features:
        rest = _without_plain_words(stem)
        if not rest or (list(folder.features) == ["0.features.0"] and not is_root):
            kinds[stem] = ()
        elif _is_encoder(rest):
            kinds[stem] = (rest,)
        elif namesakes >= _FEWEST_NAMESAKES and not _is_encoder(_without_plain_words(folder.path.name)):
            kinds[stem] = (stem,)
    extras = len(folder.features) - len(kinds)
    allowed_extras = 0 if is_root else _MOST_EXTRAS
    return kinds if extras <= allowed_extras else {}


def _without_plain_words(name: str) -> str:
    return _PLAIN_WORDS.sub("", name.lower()).strip("._-")


def _is_encoder(name: str) -> bool:
    return canonical_name(name) in presets()


def _slides_in(folder: _Folder, parts: tuple[str, ...]) -> _Owners:
    """Give each stem's slide and set, in a folder whose files are named after their slides."""
    has_map = folder.features and FILE_MAP in folder.names
    slides = read_file_map(folder.path / FILE_MAP) if has_map else {}
    ending = _common_ending(folder.features)
    owners: _Owners = {}
    for stem in folder.features:
        output = _OUTPUT.fullmatch(stem)
        if output:
            place = (*parts, f"output_{output[2]}") if int(output[2]) else parts
            owners[stem] = (slides.get(output[1], without_suffix(output[1])), place)
        else:
            owners[stem] = (without_suffix(stem.removesuffix(ending)), parts)
    return owners


def _positions(folder: _Folder, keys: list[str], position_folders: list[_Folder]) -> Path | None:
    """Look beside the features, and then in the folders that hold only positions."""
    for key in keys:
        for place in (folder, *position_folders):
            if key in place.positions:
                return place.path / place.positions[key]
            if place is not folder and key in place.features:
                return place.path / place.features[key][0]
    return None


def bag_beside(path: Path, slide_id: str) -> Path | None:
    """Find the file in which CLAM, TRIDENT or slide2vec keeps the coordinates of these features."""
    above = os.path.dirname(os.path.dirname(os.path.abspath(path)))  # noqa: PTH100, PTH120  for each of many files
    for place in _BAG_PLACES:
        bag = f"{above}/{place.format(slide_id)}"
        if os.path.isfile(bag) and not path.samefile(bag):  # noqa: PTH113
            return Path(bag)
    return None


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Visit each folder once. Links are followed last, so that a folder goes by its own name."""
    real_root = root.resolve()
    seen: set[Path] = set()
    tops = deque([root])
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
