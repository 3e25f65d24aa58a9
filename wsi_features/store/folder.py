"""The layout of an output folder."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wsi_features.base.errors import RunError
from wsi_features.store.feature_files import read_header
from wsi_features.store.files import make_folder, read_json, storing, update_json, write_json
from wsi_features.store.gone import afresh, clear_away, exists, matching, remove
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
    # A patient's name is any text.
    is_plain = not re.search(r"[/\0]", unit_id) and unit_id.strip(".") and len(unit_id.encode(errors="replace")) <= 240
    return unit_id if is_plain else digest(unit_id)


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
        return self.root / f"int8-{digest([recipe.model, recipe.preprocessing, recipe.pooling, patches])[:8]}.npz"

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

    def stored_recipe(self) -> Recipe | None:
        """Return the folder's recipe. If `recipe.json` is lost or damaged, the feature files still know it."""
        if (stored := read_json(self.recipe_path)) is not None:
            return Recipe.from_json(stored, self.recipe_path)
        headers = map(read_header, self.root.glob("h5_files/*.h5"))
        return next((header.recipe for header in headers if header), None)

    def stored_sample(self) -> int | None:
        """Return how many patches of each slide the folder is meant to hold, or None for all."""
        stored = read_json(self.recipe_path)
        if isinstance(stored, dict):
            return stored.get("sample")
        headers = map(read_header, self.root.glob("h5_files/*.h5"))
        return next((header.sample for header in headers if header and header.sample), None)

    def stored_input(self) -> str | None:
        """Return the recipe's `input`, without opening a feature file: None for slides, or if there is no recipe."""
        stored = read_json(self.recipe_path)
        return stored.get("input") if isinstance(stored, dict) else None

    def holds_work(self) -> bool:
        return any(self.root.glob(_RESULTS.get(self.stored_input(), "**/*.pt"))) or any(self.work.glob("*/*.part"))

    def reconcile(self, recipe: Recipe, in_use: bool = False) -> Recipe:
        """Return the recipe to go on with. Another than the stored one is refused, unless nothing is made with that."""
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
        has = "holds features made" if self.holds_work() else "is being filled by another run,"
        return RunError(
            f"{self.root} {has} with another recipe: {'; '.join(recipe.differences(stored))}.",
            f"Use the options recorded in {self.recipe_path}, or choose another output folder.",
        )


@dataclass(frozen=True)
class OutputFolder:
    root: Path

    @property
    def work(self) -> Path:
        return self.root / ".work"

    @property
    def claims(self) -> Path:
        """Return the folder of claims, in which a slide is claimed once for all grids."""
        is_a_grid = GRID_NAME.fullmatch(self.root.name) and exists(self.root.parent / _GRIDS)
        return (self.root.parent if is_a_grid else self.root) / ".work" / "claims"

    @property
    def grids_path(self) -> Path:
        return self.root / _GRIDS

    def grids(self) -> list[OutputFolder]:
        """Return the output folders that --grid has made in this one."""
        found = self.root.glob("*px_*mpp") if self.grids_path.exists() else ()
        named = [(match, path) for path in found if (match := GRID_NAME.fullmatch(path.name)) and path.is_dir()]
        return [OutputFolder(path) for _, path in sorted(named, key=lambda item: (float(item[0][2]), int(item[0][1])))]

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
        return WorkFolder("tiling", self.lists, self.work / "tiling")

    def encoder(self, name: str, *, flat: bool = False) -> EncoderFolder:
        """Return an encoder's folder. `flat` is CLAM's layout, with the files directly under the root."""
        return EncoderFolder(name, self.root if flat else self.root / name, self.work / "parts" / name)

    def encoders(self) -> Iterator[EncoderFolder]:
        if (flat := read_json(self.root / "recipe.json")) is not None:
            yield self.encoder(Recipe.from_json(flat, self.root / "recipe.json").encoder, flat=True)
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
                    path.rmdir() if path.is_dir() else path.unlink()
        for grid in afresh(self.grids):
            grid.sweep()
