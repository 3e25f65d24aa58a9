"""The Cohort, through which every command reads a folder of features, ours or another tool's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import SHARD_RECORDS
from wsi_features.base.options.reading import Reading
from wsi_features.base.remote.address import Access, Location
from wsi_features.engine.events import Emit, LeftOut, Note, warner
from wsi_features.features.criteria import Criterion, unknown_value, unmet, worded_alike
from wsi_features.features.feature_sets import FeatureSet, NativeFeatures, PatchSet, StoredOutput
from wsi_features.features.foreign.feature_set import foreign_sets
from wsi_features.features.maps.choosing import ChosenFeatures
from wsi_features.features.maps.map_set import MapSet
from wsi_features.features.tiled_slides import TiledSlides
from wsi_features.slides.lists.entries import read_labels
from wsi_features.slides.lists.entry import Entry
from wsi_features.slides.lists.finding import SlideFinder
from wsi_features.slides.readers.storage.files import is_present
from wsi_features.store.cohort_table import CohortTable
from wsi_features.store.exclusions import exclusion_files, read_exclusions
from wsi_features.store.folder import EncoderFolder, OutputFolder
from wsi_features.store.index import state_of
from wsi_features.tables.cells import some
from wsi_features.tables.reading import Source

if TYPE_CHECKING:
    from wsi_features.tables.slides import SlideTable

ResultsT = TypeVar("ResultsT", bound=StoredOutput)
SetT = TypeVar("SetT", bound=PatchSet)


class Cohort:
    """The slides of a folder with all its grids, their patients and columns, and each set of features.

    It changes no feature or table. Warnings go to `emit`. `only` chooses slides, as a list would.
    `listed_ids` are the slides before any criterion, `slide_ids` those that remain, and `left_out` has a step for each
    reason of `exclude` and each condition. With `keep_excluded`, only the conditions apply.
    """

    def __init__(
        self,
        root: Path,
        options: Reading | None = None,
        emit: Emit = lambda _: None,
        only: list[str] | None = None,
        *,
        keep_excluded: bool = False,
    ) -> None:
        self._only = only
        self._keep_excluded = keep_excluded
        options = options or Reading()
        self.options = options
        if options.id_column and not options.csv:
            raise RunError("--id-column names a column of --csv, which is not given.", "Give the list too.")
        if not root.is_dir():
            raise RunError(f"{root} is not a folder.", "Give the folder that was extract's --out, or another tool's.")
        if isinstance(options.slides, Path) and not options.slides.exists():  # the features can be read without them
            text = f"--slides names {options.slides}, which does not exist, so no slide is found there."
            emit(Note(text, warning=True))
        self._emit = emit
        self._access = Access(options.anonymous)
        self.root, only_encoder = _output_folder(root)
        grids = {grid.root.name: grid for grid in OutputFolder(self.root).grids()}
        self.outs = grids or {"": OutputFolder(self.root)}  # by grid, which without --grid has no name
        self._state = self._settings_state()
        self.tables = {grid: CohortTable(out) for grid, out in self.outs.items()}
        self.results: list[PatchSet] = []  # each encoder's features, and each grid that is only tiled
        self.other_inputs: list[tuple[OutputFolder, EncoderFolder]] = []  # of images, prompts or shards
        self._find_results(only_encoder)
        self.entry = cache(self._entry)
        self._narrowed = cache(self._narrow)
        self._read_slides()
        for features in self.whole_sets:
            if isinstance(features, NativeFeatures) and features.sample:
                emit(Note(f"{features.label} is a sample: it was extracted with --sample {features.sample}."))

    @cached_property
    def table(self) -> SlideTable:
        from wsi_features.tables.slides import SlideTable  # it needs pandas, which `status` can do without

        columns: dict[str, dict[str, str]] = {slide_id: {} for slide_id in self.all_ids}
        columns |= {slide_id: row.columns for slide_id, row in self._rows.items()}
        table = SlideTable(columns, self.options.patient_column, self.options.patient_pattern, self._file_columns)
        table.excluded = set(self._exclusions)
        table.chosen = set(self.slide_ids)
        for row in self._rows.values():
            for title in row.disputed:
                table.disputes[title][row.slide_id] = RunError(
                    f"Lists that were run into {self.root} disagree on the {title} of {row.slide_id}.",
                    "Give the right list with --csv, or run extract with it, which skips the finished slides.",
                )
        if self.options.clinical:
            table.add_clinical(self.options.clinical, warner(self._emit))
            self._emit(Note(table.describe_matches(self.listed_ids)))
        return table

    def is_current(self) -> bool:
        """Whether its tables and recipes are still as they were read."""
        return self._state is not None and self._state == self._settings_state()

    def patch_sets(self, encoder: str | None = None) -> list[PatchSet]:
        """Return the sets of features, and the grids that are only tiled."""
        if not self.results:
            kind = self.other_inputs[0][1].stored_input()
            items = "samples" if kind == "shards" else kind
            raise RunError(
                f"{self.root} holds features of {items}, and this command is for slides.",
                "Only `status` and `verify` serve other inputs.",
            )
        sets = self.called(self.results, [encoder] if encoder else [])
        return [self.narrowed(patches, self.options.inside, self.options.outside) for patches in sets]

    @cached_property
    def map_set(self) -> MapSet:
        return MapSet(self.whole_sets, lambda slide_id: self.table.patient_of.get(slide_id, slide_id))

    @property
    def whole_sets(self) -> list[FeatureSet]:
        """Return the sets of features, with all their patches."""
        return [results for results in self.results if isinstance(results, FeatureSet)]

    def narrowed(self, patches: SetT, inside: Sequence[str], outside: Sequence[str]) -> SetT | FeatureSet:
        """Return the set with only the patches that lie inside some classes, and outside others."""
        if not inside and not outside:
            return patches
        return self._narrowed(patches, tuple(inside), tuple(outside))

    def _narrow(self, patches: PatchSet, inside: tuple[str, ...], outside: tuple[str, ...]) -> FeatureSet:
        if not isinstance(patches, FeatureSet):
            raise RunError(f"{self.root} is only tiled, so it has no features to choose among.", "Give tile the class.")
        return ChosenFeatures(patches.whole, self.map_set, inside, outside)

    def feature_sets(self, encoders: Sequence[str] = ()) -> list[FeatureSet]:
        """Return the sets of features that have those names, or else all."""
        sets = [patches for patches in self.patch_sets() if isinstance(patches, FeatureSet)]
        if not sets:
            raise RunError(f"{self.root} holds no features, and is only tiled.", "Run extract first.")
        return self.called(sets, encoders)

    def feature_set(self, encoder: str | None = None) -> FeatureSet:
        """Return the one set of features that is meant."""
        sets = self.feature_sets([encoder] if encoder else [])
        grids = list(dict.fromkeys(features.grid for features in sets))
        if len(grids) > 1:
            raise RunError(
                f"{self.root} holds several grids: {', '.join(grids)}.",
                f"Give the folder of one, such as {self.root / grids[0]}.",
            )
        return self.one_for_each_grid(sets)[0]

    def one_for_each_grid(self, sets: Sequence[ResultsT]) -> Sequence[ResultsT]:
        """Return the sets, or refuse them if a grid has several."""
        if len({results.grid for results in sets}) < len(sets):
            names = ", ".join(dict.fromkeys(results.name for results in sets))
            raise RunError(f"{self.root} holds features of {names}.", "Name one, with --encoder.")
        return sets

    def called(self, sets: list[ResultsT], names: Sequence[str]) -> list[ResultsT]:
        """Keep the sets that have those names, or all if none is given. An unknown name is refused."""
        if not names:
            return list(sets)
        for name in names:
            if not any(results.is_called(name) for results in sets):
                labels = ", ".join(results.label for results in sets)
                raise RunError(f"{self.root} has no features called {name}. It holds {labels}.", "Check --encoder.")
        return [results for results in sets if any(results.is_called(name) for name in names)]

    def _find_results(self, only_encoder: str | None) -> None:
        for grid, out in self.outs.items():
            folders = list(out.encoders())
            of_slides = [folder for folder in folders if folder.stored_input() is None]
            if of_slides:
                self.results += [NativeFeatures(out, folder, grid) for folder in of_slides]
            elif folders:
                self.other_inputs += [(out, folder) for folder in folders if only_encoder in (None, folder.name)]
            elif out.tiling_path.exists():
                self.results.append(TiledSlides(out, grid))
        self.results = [results for results in self.results if only_encoder in (None, results.name)]
        if not self.results and not self.other_inputs:
            self.results = list(foreign_sets(self.root, warner(self._emit)))

    def _read_slides(self) -> None:
        """Settle which slides there are and what their columns hold, and tell each set."""
        sets = self.results
        if self.options.csv and not sets:
            raise RunError(f"--csv chooses among slides, and {self.root} holds none.", "Leave it out.")
        table, *other_tables = self.tables.values()  # the first grid's table takes in the rows of the others
        for patches in sets:
            listed = [row.slide_id for row in self.tables[patches.grid].rows.values() if row.lists]
            patches.all_ids = list(dict.fromkeys([*listed, *patches.stored_ids()]))
        for other in other_tables:
            table.rows = other.rows | table.rows
        self._rows = table.rows
        self.all_ids = list(dict.fromkeys(slide_id for patches in sets for slide_id in patches.all_ids))
        self.stored_columns = {row.slide_id: dict(row.columns) for row in table.rows.values()}
        self._listed_files: dict[str, str] = {}
        self._listed_mpps: dict[str, float] = {}
        self.chosen = self._read_list(table, self.options.csv) if self.options.csv else self._only
        self.listed_ids = self.all_ids if self.chosen is None else self.chosen  # None chooses all
        self.slide_ids = self.listed_ids
        self.left_out: dict[str, list[LeftOut]] = {}
        self.criteria: dict[str, Criterion] = {}  # by the same steps as `left_out`
        for text in table.warnings(self.chosen):
            self._emit(Note(text, warning=True))
        if any(isinstance(patches, NativeFeatures) for patches in sets):
            self._warn_of_unlisted()
        self._choose_slides_in(sets)  # a condition may ask for what their files say
        self._apply_criteria()
        if self.left_out:
            self.chosen = self.slide_ids
            self._choose_slides_in(sets)

    def _choose_slides_in(self, sets: list[PatchSet]) -> None:
        """Give each set the listed slides that are not left out."""
        left_out_ids = {slide.slide_id for slides in self.left_out.values() for slide in slides}
        for patches in sets:
            listed = patches.all_ids if self.listed_ids is self.all_ids else self.listed_ids
            patches.choose([slide_id for slide_id in listed if slide_id not in left_out_ids], self.entry)

    def _apply_criteria(self) -> None:
        """Leave out the excluded slides, and then those that fail each condition in turn."""
        self._exclusions = read_exclusions(self.root)
        if not self._keep_excluded:
            for slide_id in self.slide_ids:
                reason = self._exclusions.get(slide_id)
                if reason:
                    self._leave_out(worded_alike(f"excluded ({reason})"), slide_id, f"It is excluded: {reason}")
            self.slide_ids = [slide_id for slide_id in self.slide_ids if slide_id not in self._exclusions]
        if self.options.clinical or self.options.patient_column or self.options.patient_pattern:
            self.table.identifiers()  # so that a wrong table, column or pattern is refused before any work
        for condition in self.options.where:
            self._apply_condition(condition)
        for step, slides in self.left_out.items():
            self._emit(Note(f"{len(slides):,} slide(s) are left out: {step}."))
        if self.left_out and not self.slide_ids:
            steps = "; ".join(f"{len(slides):,} {step}" for step, slides in self.left_out.items())
            raise RunError(f"No slide is left: {steps}.", "Loosen --where, or take slides back with exclude --undo.")

    def _apply_condition(self, condition: str) -> None:
        answers = self.table.holds(condition, self.slide_ids)
        title = self.table.title_in(condition)
        unknown = [slide_id for slide_id, answer in answers.items() if answer is None]
        failing = [slide_id for slide_id, answer in answers.items() if answer is False]
        for slide_id in unknown:
            has_row = self.table.has_clinical_row(slide_id)
            criterion = unknown_value(title) if has_row else worded_alike("not in the clinical table")
            self._leave_out(criterion, slide_id, self.table.why_blank(slide_id, title))
        for slide_id in failing:
            self._leave_out(unmet(condition), slide_id, f"It does not meet {condition}.")
        self.slide_ids = [slide_id for slide_id in self.slide_ids if answers[slide_id]]
        self.table.chosen = set(self.slide_ids)

    def _leave_out(self, criterion: Criterion, slide_id: str, reason: str) -> None:
        self.criteria[criterion.step] = criterion
        self.left_out.setdefault(criterion.step, []).append(LeftOut(slide_id, reason))

    def _file_columns(self) -> dict[str, dict[str, str]]:
        """Read what the features say of each slide. The field of view is that of a set in which it varies, if any."""
        columns: dict[str, dict[str, str]] = {"scanner": {}, "colour_profile": {}}
        sizes = []
        for features in self.whole_sets:
            files = features.files_for(features.all_ids)
            for title, cells in columns.items():
                cells |= {name: file.attributes[title] for name, file in files.items() if file.attributes.get(title)}
            microns = {name: round(file.field_of_view) for name, file in files.items() if file.field_of_view}
            if microns:
                sizes.append(microns)
        most_varied = max(sizes, key=_largest_to_smallest, default={})
        return columns | {"field_of_view": {slide_id: str(size) for slide_id, size in most_varied.items()}}

    def _read_list(self, table: CohortTable, csv: Source) -> list[str]:
        """Lay a list's columns over the table's, in memory, and return its slides."""
        known = {*table.rows, *self.all_ids}
        listed = read_labels(csv, self.options.id_column, known, warner(self._emit))
        if known.isdisjoint(entry.id for entry in listed):
            raise RunError(
                f"{self.root} has none of the slides of {csv}, such as {listed[0].id!r}. "
                f"It has {next(iter(self.all_ids), 'none')!r}.",
                "--id-column chooses another column for the ids. A table of patients goes to --clinical.",
            )
        self._listed_files = {entry.id: str(entry.slide) for entry in listed if entry.slide}
        if not any(results.is_ours for results in self.results):  # ours record it
            self._listed_mpps = {entry.id: entry.mpp for entry in listed if entry.mpp}
        for row, title, value in table.cells([replace(entry, slide=None).as_row() for entry in listed]):
            row.settle(title, value)
        return [entry.id for entry in listed]

    def _warn_of_unlisted(self) -> None:
        unlisted = [slide_id for slide_id in self.slide_ids if slide_id not in self._rows]
        if unlisted:
            text = (
                f"{len(unlisted):,} slide(s) have features but no row in the table of {self.root}, so their patients "
                f"and labels are unknown: {some(unlisted)}. Run extract with their list, which skips the finished "
                "slides, or give a list of all slides with --csv."
            )
            self._emit(Note(text, warning=True))

    def _entry(self, slide_id: str) -> Entry:
        row = self._rows.get(slide_id)
        entry = Entry.from_row(row, self._access) if row else Entry(slide_id)
        if slide_id in self._listed_mpps:
            entry = replace(entry, mpp=self._listed_mpps[slide_id])
        if self.options.slides or (entry.slide is None and slide_id in self._listed_files):
            return replace(entry, slide=self._find_slide(entry))
        return entry

    def _find_slide(self, entry: Entry) -> Location | None:
        if entry.slide:
            names = [str(Path(entry.slide.parent.name, entry.slide.name)), entry.slide.name]
        else:
            names = [self._listed_files.get(entry.id, entry.id), entry.id]
        for name in names:
            for path in self._finder.candidates(name):
                if is_present(path):
                    return path
        return None

    @cached_property
    def _finder(self) -> SlideFinder:
        csv = self.options.csv
        beside_list = None
        if isinstance(csv, Path):
            beside_list = csv.parent
        elif csv:
            beside_list = Path()
        return SlideFinder([base for base in (self.options.slides, beside_list) if base], self._access)

    def _settings_state(self) -> str | None:
        patterns = ("lists/*.json", "recipe.json", "*/recipe.json", "*/maps/*/map.safetensors")
        stored: list[Path] = []
        for out in self.outs.values():
            for pattern in patterns:
                stored += out.root.glob(pattern)
        user_tables = [table for table in (self.options.csv, self.options.clinical) if isinstance(table, Path)]
        return state_of([*sorted(stored), *user_tables, *exclusion_files(self.root)])


def _largest_to_smallest(sizes: dict[str, int]) -> float:
    return max(sizes.values()) / max(1, min(sizes.values()))


def _output_folder(root: Path) -> tuple[Path, str | None]:
    """Return the output folder that a user means by `root`, and the encoder if `root` is that encoder's folder."""
    if any((root / SHARD_RECORDS).glob("*/recipe.json")):  # beside the copies
        return root / SHARD_RECORDS, None
    if (root / "recipe.json").exists() and not OutputFolder(root).lists.is_dir():
        encoder_folder = root.resolve()
        if OutputFolder(encoder_folder.parent).lists.is_dir():
            return encoder_folder.parent, encoder_folder.name
    return root, None
