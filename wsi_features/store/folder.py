"""The layout of an output folder."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wsi_features.base.errors import RunError
from wsi_features.store.feature_files import Header, read_header
from wsi_features.store.files import make_folder, read_json, storing, update_json, write_json
from wsi_features.store.gone import clear_away, exists, matching, remove, retry_if_stale
from wsi_features.store.identity import digest
from wsi_features.store.recipe import Recipe

RESERVED_NAMES = (
    "patches",
    "overlays",
    "contours",
    "lists",
    "logs",
    "report_files",
    "faults",
    "h5_files",
    "pt_files",
    "outcomes",
)
GRID_NAME = re.compile(r"(\d+)px_(\d+(?:\.\d+)?)mpp")
_GRIDS = "grids.json"
_RESULTS = {None: "h5_files/*.h5", "prompts": "*.pth", "shards": "shards/**/*.json"}  # by Recipe.input


@dataclass(frozen=True)
class WorkFolder:
    """Where one kind of result keeps its notes on units, and its unfinished work."""

    name: str
    root: Path
    work: Path

    def note(self, unit_id: str) -> Path:
        """Return the file that says why a unit has no result. It is not under `.work`, which users may delete."""
        return self.root / "outcomes" / f"{unit_id}.json"

    def unfinished(self, unit_id: str) -> Path:
        return self.work / unit_id

    def clear_unfinished(self, unit_id: str) -> None:
        clear_away(self.unfinished(unit_id))


@dataclass(frozen=True)
class VectorFolder(WorkFolder):
    """One method's vectors of one encoder's features."""

    @property
    def table(self) -> Path:
        return self.root.with_name(f"{self.root.name}.h5")

    @property
    def recipe_path(self) -> Path:
        return self.root / "method.json"

    def vector(self, unit_id: str) -> Path:
        return self.root / f"{_as_file_name(unit_id)}.h5"

    def note(self, unit_id: str) -> Path:
        return super().note(_as_file_name(unit_id))

    def unfinished(self, unit_id: str) -> Path:
        return super().unfinished(_as_file_name(unit_id))


def _as_file_name(unit_id: str) -> str:
    """Use the id itself where it can name a file, and else its digest. A patient's name can be any text."""
    has_forbidden_character = re.search(r"[/\0]", unit_id)
    is_only_dots = not unit_id.strip(".")
    is_too_long = len(unit_id.encode(errors="replace")) > 240
    if has_forbidden_character or is_only_dots or is_too_long:
        return digest(unit_id)
    return unit_id


@dataclass(frozen=True)
class EncoderFolder(WorkFolder):
    """One encoder's recipe, feature files and unfinished work."""

    @property
    def recipe_path(self) -> Path:
        return self.root / "recipe.json"

    @property
    def origin_path(self) -> Path:
        """Return the file that says how the encoder and its weights were last named, for `verify`.

        Paths are no part of the recipe.
        """
        return self.root / "origin.json"

    @property
    def index_path(self) -> Path:
        """Return the index of images or prompts, which has each one's file in the order of the list."""
        return self.root / "index.json"

    @property
    def status_index_path(self) -> Path:
        """Return the disposable index of the finished slides."""
        return self.root / ".index.json.gz"

    @property
    def no_pt_path(self) -> Path:
        return self.root / "no_pt.json"

    @property
    def keeps_pt(self) -> bool:
        """Say whether it keeps `.pt` files, which it does unless the last run had --no-pt."""
        return not exists(self.no_pt_path)

    def record_pt(self, *, wanted: bool) -> None:
        if wanted and not self.keeps_pt:
            with storing(self.root):
                remove(self.no_pt_path)
        elif not wanted:
            update_json(self.no_pt_path, {"no_pt": True}, self.work)

    def quantised(self, recipe: Recipe) -> Path:
        """Return the int8 model's file, which is named after what it was made from, so that no other is picked up."""
        patches = recipe.to_json()["patches"]  # without the settings that are new and unset
        made_from = digest([recipe.model, recipe.preprocessing, recipe.pooling, patches])
        return self.root / f"int8-{made_from[:8]}.npz"

    def h5(self, unit_id: str) -> Path:
        return self.root / "h5_files" / f"{unit_id}.h5"

    def pt(self, unit_id: str) -> Path:
        return self.root / "pt_files" / f"{unit_id}.pt"

    def vectors(self, name: str) -> VectorFolder:
        return VectorFolder(f"{self.name}/{name}", self.root / "vectors" / name, self.work / ".vectors" / name)

    def all_vectors(self) -> list[VectorFolder]:
        return [self.vectors(path.stem) for path in sorted(self.root.glob("vectors/*.h5"))]

    def fault(self, unit_id: str) -> Path:
        """Return the file that marks a unit's files as wrong, so that the next run replaces them."""
        return self.root / "faults" / f"{unit_id}.json"

    def mark_faulty(self, unit_id: str, reason: str, *, recomputed: bool = False) -> None:
        """Mark a unit's files as wrong.

        `recomputed` says that the files are whole, so that a look at them alone cannot clear the mark.
        """
        write_json(self.fault(unit_id), {"reason": reason, "recomputed": recomputed})

    def headers(self) -> Iterator[Header]:
        """Read the header of each feature file that is whole, one file at a time."""
        for path in self.root.glob("h5_files/*.h5"):
            header = read_header(path)
            if header:
                yield header

    def stored_recipe(self) -> Recipe | None:
        """Return the folder's recipe. If `recipe.json` is lost or damaged, the feature files still know it."""
        stored = read_json(self.recipe_path)
        if stored is not None:
            return Recipe.from_json(stored, self.recipe_path)
        for header in self.headers():
            return header.recipe
        return None

    def stored_sample(self) -> int | None:
        """Return how many patches of each slide the folder is meant to hold, or None for all."""
        stored = read_json(self.recipe_path)
        if isinstance(stored, dict):
            return stored.get("sample")
        for header in self.headers():
            if header.sample:
                return header.sample
        return None

    def stored_input(self) -> str | None:
        """Return the recipe's `input`, without opening a feature file: None for slides, or if there is no recipe."""
        stored = read_json(self.recipe_path)
        return stored.get("input") if isinstance(stored, dict) else None

    def holds_work(self) -> bool:
        """Whether there is any result, finished or not."""
        results = _RESULTS.get(self.stored_input(), "**/*.pt")
        return any(self.root.glob(results)) or any(self.work.glob("*/*.part"))

    def reconcile(self, recipe: Recipe, in_use: bool = False) -> Recipe:
        """Return the recipe to go on with. A change of recipe is refused once the folder holds work or is in use."""
        stored = self.stored_recipe()
        if stored and not recipe.differences(stored):
            return stored
        if stored and (in_use or self.holds_work()):
            raise self._refusal(recipe, stored)
        return recipe

    def record(self, recipe: Recipe, origin: dict[str, str | None], sample: int | None = None) -> None:
        if origin:
            update_json(self.origin_path, origin, self.work)
        update_json(self.recipe_path, recipe.as_stored(sample), self.work)

    def confirm(self, recipe: Recipe) -> None:
        """Stop if a run with other options has taken the folder since this one started."""
        stored = self.stored_recipe()
        if stored and recipe.differences(stored):
            raise self._refusal(recipe, stored)

    def _refusal(self, recipe: Recipe, stored: Recipe) -> RunError:
        if recipe.input != stored.input:
            return RunError(
                f"{self.root} holds features of {stored.input or 'slides'}.", "Choose another output folder."
            )
        state = "holds features made" if self.holds_work() else "is being filled by another run,"
        return RunError(
            f"{self.root} {state} with another recipe: {'; '.join(recipe.differences(stored))}.",
            f"Use the options recorded in {self.recipe_path}, or choose another output folder.",
        )


@dataclass(frozen=True)
class OutputFolder:
    """The folder that --out names, or one grid's folder inside it."""

    root: Path

    @property
    def work(self) -> Path:
        return self.root / ".work"

    @property
    def claims(self) -> Path:
        """Return the folder of claims, in which a slide is claimed once for all grids."""
        is_a_grid = GRID_NAME.fullmatch(self.root.name) and exists(self.root.parent / _GRIDS)
        top = self.root.parent if is_a_grid else self.root
        return top / ".work" / "claims"

    @property
    def grids_path(self) -> Path:
        return self.root / _GRIDS

    def grids(self) -> list[OutputFolder]:
        """Return the output folders that --grid has made in this one, by their scale and then their patch size."""
        if not self.grids_path.exists():
            return []
        order = {}
        for path in self.root.glob("*px_*mpp"):
            match = GRID_NAME.fullmatch(path.name)
            if match and path.is_dir():
                size, mpp = match.groups()
                order[path] = (float(mpp), int(size))
        return [OutputFolder(path) for path in sorted(order, key=lambda path: order[path])]

    @property
    def tiling_path(self) -> Path:
        return self.root / "tiling.json"

    @property
    def uses(self) -> Path:
        """Return the folder that notes where the features were trained, predicted or exported."""
        return self.root / ".uses"

    @property
    def lists(self) -> Path:
        return self.root / "lists"

    def bag(self, unit_id: str) -> Path:
        return self.root / "patches" / f"{unit_id}.h5"

    def overlay(self, unit_id: str) -> Path:
        return self.root / "overlays" / f"{unit_id}.jpg"

    def contours(self, unit_id: str) -> Path:
        return self.root / "contours" / f"{unit_id}.geojson"

    @property
    def tiles(self) -> WorkFolder:
        """Return where tiling keeps its notes and its unfinished work."""
        return WorkFolder("tiling", self.lists, self.work / "tiling")

    def encoder(self, name: str, *, flat: bool = False) -> EncoderFolder:
        """Return an encoder's folder. `flat` is CLAM's layout, with the files directly under the root."""
        root = self.root if flat else self.root / name
        return EncoderFolder(name, root, self.work / "parts" / name)

    def encoders(self) -> Iterator[EncoderFolder]:
        """Yield the folder of each encoder that has recorded a recipe."""
        flat_path = self.root / "recipe.json"
        flat_recipe = read_json(flat_path)
        if flat_recipe is not None:
            yield self.encoder(Recipe.from_json(flat_recipe, flat_path).encoder, flat=True)
        for path in sorted(self.root.glob("*/recipe.json")):
            yield self.encoder(path.parent.name)

    def create(self) -> None:
        with storing(self.root):
            make_folder(self.work)

    def sweep(self) -> None:
        """Remove the small temporary files that kills left behind. A worker that loses one writes it again."""
        for pattern in (".*.tmp", "parts/*/.*.tmp", "tiling/*"):
            for path in matching(self.work, pattern):
                with suppress(OSError):
                    if path.is_dir():
                        path.rmdir()
                    else:
                        path.unlink()
        for grid in retry_if_stale(self.grids):
            grid.sweep()
