"""Another tool's folder as sets of features."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from wsi_features.base.errors import RunError, UnitError, WsiFeaturesError, parsing
from wsi_features.encoders.catalogue.cache import cache_folder
from wsi_features.encoders.catalogue.presets import Preset
from wsi_features.engine.events import Outcome
from wsi_features.engine.units import Empty
from wsi_features.features.feature_file import modified
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.foreign.files import (
    LEAVE_OUT,
    Description,
    ForeignFile,
    NoFeatures,
    describe,
)
from wsi_features.features.foreign.finding import Candidate, Candidates, bag_beside, candidates_by_folder
from wsi_features.features.foreign.names import preset_called
from wsi_features.features.foreign.positions import Placing, placing
from wsi_features.features.foreign.unreadable import AS_ARRAYS, are_patch_names, no_features
from wsi_features.features.samples import sample_attributes
from wsi_features.slides.readers import open_slide
from wsi_features.slides.readers.resolution import resolution_of
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.identity import digest
from wsi_features.store.index import Index, state_of
from wsi_features.store.recipe import Recipe

UNKNOWN = "unknown"
_INDEX_VERSION = "2"  # an index of another version counts as empty
_DESCRIBED_FILES = 10  # the first so many of a folder tell what kind of features it holds
_FEWEST_PATCH_FOLDERS = 3  # fewer may be encoders, with a vector for each of some numbered slides


class _SlideFile(NamedTuple):
    """The file that holds a slide's features."""

    path: Path
    bag: Path | None  # a file beside it that may have the coordinates
    description: Description
    modified: tuple[int, int]  # its size and time


def index_path(root: Path) -> Path:
    return cache_folder() / "indexes" / f"{digest(str(root.resolve()))}.json.gz"


def foreign_sets(root: Path, warn: Callable[[str], None]) -> list["ForeignFeatures"]:
    """Find each set of features under `root`. Folders that hold other slides of one kind, as LUAD and LUSC, are one."""
    index = Index(index_path(root), _INDEX_VERSION, private=True)
    sets: list[ForeignFeatures] = []
    folders = [
        ForeignFeatures(root, parts, candidates, index) for parts, candidates in candidates_by_folder(root).items()
    ]
    _refuse_single_patches(root, folders)
    for folder in folders:
        if not folder.descriptions:
            continue
        same_kind = [features for features in sets if features.continues_in(folder)]
        if same_kind:
            closest = max(same_kind, key=lambda features: SequenceMatcher(None, features.name, folder.name).ratio())
            closest.merge(folder)
        else:
            sets.append(folder)
    index.save()
    if not sets:
        raise no_features(root, [error for folder in folders for error in folder.errors])
    for features in sets:
        features.shorten_name({other.name for other in sets if other is not features})
        for text in features.notes:
            warn(text)
    return sets


def _refuse_single_patches(root: Path, folders: list["ForeignFeatures"]) -> None:
    """Refuse a file for each patch. Such files would pass for slides, and their folders for encoders."""
    of_patches = []
    for folder in folders:
        row_counts = {description.shape[0] for description in folder.descriptions}
        if row_counts == {1} and folder.recipe.encoder == UNKNOWN and are_patch_names(folder.stored_ids()):
            of_patches.append(folder)
    widths = {folder.descriptions[0].shape[1] for folder in of_patches}
    if len(of_patches) >= _FEWEST_PATCH_FOLDERS and len(widths) == 1:
        first = of_patches[0]
        example = first.paths(first.stored_ids()[0])[0]
        raise RunError(f"{root} holds a file for each patch, such as {example}.", f"Stack them. {AS_ARRAYS}")


class ForeignFeatures(FeatureSet):
    """The files in one folder, or in several that share a cohort between them."""

    is_ours = False

    def __init__(self, root: Path, parts: tuple[str, ...], candidates: Candidates, index: Index) -> None:
        self.out = OutputFolder(root)
        self._folder_parts = [parts]  # each of its folders, as the parts of its path under `root`
        self._candidates = candidates
        self._index = index
        self._second_files: dict[str, Path] = {}  # of the slides that have two, and so cannot be used
        self._set_name(parts)
        self.descriptions: list[Description] = []  # of its first few files that have any rows
        self.errors: list[UnitError] = []  # of those among the first few that cannot be read
        for slide_id, files in candidates.items():
            if len(files) > 1 and files[0].path.suffix == files[1].path.suffix:
                self._second_files[slide_id] = files[1].path
        for slide_id in islice(candidates, _DESCRIBED_FILES):
            try:
                description = self._slide_file(slide_id).description
            except UnitError as error:  # a damaged one is named later
                self.errors.append(error)
                continue
            if all(description.shape):
                self.descriptions.append(description)

    def continues_in(self, other: "ForeignFeatures") -> bool:
        """Whether the other folder holds the same kind of features, mostly of other slides."""
        shared = len(self._candidates.keys() & other._candidates.keys())
        return self._kind == other._kind and shared < min(len(self._candidates), len(other._candidates)) / 4

    def merge(self, other: "ForeignFeatures") -> None:
        self._folder_parts += other._folder_parts
        for slide_id, paths in other._candidates.items():
            if slide_id in self._candidates:
                self._second_files[slide_id] = paths[0].path
            else:
                self._candidates[slide_id] = paths

    def shorten_name(self, taken: set[str]) -> None:
        """Name the set by the parts of the path that all of its folders share, unless that name is taken."""
        shared = tuple(part for part in self._folder_parts[0] if all(part in parts for parts in self._folder_parts))
        if self._name_of(shared) not in taken:
            self._set_name(shared)

    def is_called(self, name: str) -> bool:
        return super().is_called(name) or name in (self._extractor, self.recipe.encoder)

    def could_be(self, preset: Preset) -> bool:
        return self.recipe.encoder == UNKNOWN and self._width == preset.dimensions

    def stored_ids(self) -> list[str]:
        return sorted(self._candidates)

    @property
    def identity(self) -> dict[str, Any]:
        stated = {"extractor": self._extractor, "grid": self.recipe.patches["grid"]}
        return {"width": self._width} | {name: value for name, value in stated.items() if value}

    @cached_property
    def recipe(self) -> Recipe:  # type: ignore[override]
        """Return as much as its files, or else its folders' names, tell."""
        first = self.descriptions[0]
        preset, pooling = self._preset
        attributes = placing(first.stated, first.spacing, None).attributes
        mpp = attributes.get("mpp")
        grid = None
        if mpp:
            grid = {
                "patch_size": attributes["patch_size"],
                "mpp": round(mpp, 3),
                "overlap": first.stated.get("overlap", 0),
            }
        return Recipe(
            encoder=preset.name if preset else self._extractor or UNKNOWN,
            model={},
            preprocessing=preset.preprocessing.settings() if preset else {},
            pooling=pooling or UNKNOWN,
            precision=UNKNOWN,
            patches={"grid": grid},
            stored_dtype=first.dtype,
        )

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        first = self.descriptions[0]
        has_scale = bool(self.recipe.patches["grid"])
        has_other_unit = first.stated.get("counts") in ("scaled", "tiles")
        unknown = []
        if not self._extractor:
            guess = f" (by its folder's name, {self.recipe.encoder})" if self._preset[0] else ""
            unknown.append(f"which encoder made them{guess}")
        if first.coords_count is None:
            unknown.append("where the patches lie")
        elif not has_scale and has_other_unit:
            unknown.append("at which resolution their coordinates count, so that these cannot be laid on the slides")
        elif not has_scale:
            unknown.append("the patches' scale")
        notes = [f"The files of {self.name} do not say {', or '.join(unknown)}."] if unknown else []
        if has_scale and has_other_unit:
            notes.append(
                f"The coordinates of {self.name} become a slide's pixels only where --slides or an mpp column "
                "gives its scale."
            )
        if len(self._folder_parts) > 1:
            folders = ", ".join("/".join(parts) or "." for parts in self._folder_parts[:3])
            more = f" and {len(self._folder_parts) - 3:,} more" if len(self._folder_parts) > 3 else ""
            notes.append(f"The folders {folders}{more} hold other slides of one kind, and are taken as one cohort.")
        return notes

    def file(self, slide_id: str) -> ForeignFile:
        if slide_id not in self._candidates:
            raise UnitError(f"It has no file among the {self.name} features.", "Check its id, or make that file.")
        if slide_id in self._second_files:
            first = self._candidates[slide_id][0].path
            raise UnitError(f"It has two files, {first} and {self._second_files[slide_id]}.", "Move one away.")
        slide_file = self._slide_file(slide_id)
        path = slide_file.path
        description = slide_file.description
        count, width = description.shape[::-1] if self._is_transposed else description.shape
        if count == 0 or width == 0:
            raise Empty("It has no patches.")
        if (width, description.extractor) != (self._width, self._extractor):
            raise UnitError(
                f"{path} has other features than the files beside it: {width} values from "
                f"{description.extractor or UNKNOWN}, not {self._width} from {self._extractor or UNKNOWN}.",
                LEAVE_OUT,
            )
        if description.coords_count not in (None, count):
            raise UnitError(
                f"{path} has {count:,} rows of features, but {description.coords_count:,} coordinates.", LEAVE_OUT
            )
        placed = self._placing(slide_id, description)
        return ForeignFile(
            path=path,
            modified=slide_file.modified,
            count=count,
            row_shape=(width,),
            dtype=description.dtype,
            offset=None if self._is_transposed else description.offset,
            attributes=placed.attributes | sample_attributes(description.stated),
            identity=[count, width, *slide_file.modified, *self._companions_state(slide_id, slide_file)],
            has_coords=description.coords_count is not None,
            remedy=LEAVE_OUT,
            key=description.key,
            is_transposed=self._is_transposed,
            bag=slide_file.bag,
            placing=placed,
            has_tile_columns="has_tile_columns" in description.stated,
        )

    def _placing(self, slide_id: str, description: Description) -> Placing:
        """Place the patches at level 0. The slide is opened for its scale only where that helps."""
        stated = description.stated
        placed = placing(stated, description.spacing, None)
        states_pixels = any(name in stated for name in ("patch_size", "patch_size_level0", "side"))
        states_microns = "tile_um" in stated or "tile_mpp" in stated
        if states_microns or (states_pixels and "mpp" not in placed.attributes):
            return placing(stated, description.spacing, self._level0_mpp(slide_id))
        return placed

    def outcome(self, item: str) -> Outcome:
        try:
            return Outcome(item, self.name, "done", self.file(item).count)
        except Empty as error:
            return Outcome(item, self.name, "empty", reason=str(error))
        except UnitError as error:
            return Outcome(item, self.name, "failed", reason=error.cause, remedy=error.remedy)

    def paths(self, slide_id: str) -> list[Path]:
        """List the slide's own files, without the records that all slides share."""
        paths = []
        for path, positions, records in self._candidates.get(slide_id, []):
            is_its_folder = path.parent.name.startswith(slide_id)
            named = [record for record in records if record.name.startswith(slide_id)]
            inside = [record for record in records if is_its_folder and record.parent == path.parent]
            paths.append(path)
            if positions:
                paths.append(positions)
            paths += [*named, *inside]
        return list(dict.fromkeys(paths))

    @property
    def index(self) -> Index:
        return self._index

    def _companions_state(self, slide_id: str, slide_file: _SlideFile) -> list[Any]:
        """Return what changes with a slide's record or positions.

        A bag counts only if it is newer than the features, since the one that they were made from is older.
        """
        record = slide_file.description.record
        states: list[Any] = [record] if record else []
        bag = slide_file.bag
        if bag:
            with parsing(UnitError, f"Cannot read {bag}", LEAVE_OUT):
                size, time = modified(bag.stat())
            _, features_time = slide_file.modified
            if time > features_time or bag == self._candidates[slide_id][0].positions:
                states += [size, time]
        return states

    def _set_name(self, parts: tuple[str, ...]) -> None:
        self.name = self._name_of(parts)
        self.folder = EncoderFolder(self.name, self.out.root.joinpath(*parts), self.out.work / "parts" / self.name)

    def _name_of(self, parts: tuple[str, ...]) -> str:
        if parts:
            return "/".join(parts)
        root = self.out.root.resolve()
        return root.parent.name if root.name in ("h5_files", "pt_files") else root.name

    def _slide_file(self, slide_id: str) -> _SlideFile:
        """Describe the first of the slide's files that holds features. An .h5 may hold only coordinates."""
        *others, last = self._candidates[slide_id]
        for candidate in others:
            with suppress(NoFeatures):
                return self._described(candidate, slide_id)
        return self._described(last, slide_id)

    def _described(self, candidate: Candidate, slide_id: str) -> _SlideFile:
        path, positions, records = candidate
        with parsing(UnitError, f"Cannot read {path}", LEAVE_OUT):
            size_and_time = modified(path.stat())
            bag = positions or bag_beside(path, slide_id)
        name = str(path.relative_to(self.out.root))
        state = state_of(file for file in (path, bag, *records) if file)
        values = self._index.remembered(name, state, lambda: describe(path, bag, records))
        return _SlideFile(path, bag, Description(*values), size_and_time)

    def _level0_mpp(self, slide_id: str) -> float | None:
        entry = self.entry(slide_id)
        if entry.mpp or entry.slide is None:
            return entry.mpp

        def read_mpp() -> float | None:
            with suppress(WsiFeaturesError, OSError), open_slide(entry.required_slide(), scene=0) as slide:
                return resolution_of(slide.info, None).mpp
            return None

        state = state_of([entry.slide]) if isinstance(entry.slide, Path) else None
        return self._index.remembered(f"the mpp of {slide_id}", state, read_mpp)

    @cached_property
    def _is_transposed(self) -> bool:
        """Whether the patches run along the second axis, as the coordinates or the files' differing lengths show."""
        with_coords = [description for description in self.descriptions if description.coords_count is not None]
        along_rows = sum(description.shape[0] == description.coords_count for description in with_coords)
        along_columns = sum(description.shape[1] == description.coords_count for description in with_coords)
        if along_rows or along_columns:
            return along_columns > along_rows
        row_counts = {description.shape[0] for description in self.descriptions}
        column_counts = {description.shape[1] for description in self.descriptions}
        return len(row_counts) == 1 and len(column_counts) > 2

    @cached_property
    def _width(self) -> int:
        axis = 0 if self._is_transposed else 1
        return Counter(description.shape[axis] for description in self.descriptions).most_common(1)[0][0]

    @cached_property
    def _extractor(self) -> str | None:
        return Counter(description.extractor for description in self.descriptions).most_common(1)[0][0]

    @cached_property
    def _preset(self) -> tuple[Preset | None, str | None]:
        names = [self._extractor] if self._extractor else [*self._folder_parts[0][::-1], self._name_of(())]
        return preset_called(self.descriptions[0].tool, names, self._width)

    @property
    def _kind(self) -> tuple[object, ...]:
        return self._width, self._extractor, self.recipe.encoder, self.recipe.patches["grid"]
