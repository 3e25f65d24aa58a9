"""A slide's or a patient's vector as a unit for the engine."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wsi_features.base.errors import ModelError, UnitError
from wsi_features.encoders.slide.methods import Method
from wsi_features.encoders.slide.rows import Summarise
from wsi_features.engine.events import Outcome
from wsi_features.engine.pool import OneStepUnit
from wsi_features.engine.units import Empty, Output
from wsi_features.features.derived import Stamp, stamp_of, why_outdated
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet, files_of
from wsi_features.store.files import publish, refresh
from wsi_features.store.folder import VectorFolder
from wsi_features.store.vector_files import VectorTable, read_table, read_vector, seal_of, write_table, write_vector
from wsi_features.vectors.joined_rows import JoinedRows

Files = dict[str, list[FeatureFile]]  # by slide, one for each encoder that the method needs


@dataclass(frozen=True, eq=False, kw_only=True)
class VectorOutput(Output):
    """One method, on one grid's features."""

    folder: VectorFolder
    inputs: list[FeatureSet]
    method: Method
    recipe: dict[str, Any]
    published: dict[str, str]  # where the weights are from
    groups: dict[str, list[str]]
    has_own_table: bool  # a list or a clinical table chose the slides or their groups
    is_narrowed: bool  # the folder may have other slides, whose vectors must stay
    excluded: Collection[str]
    model: Callable[[int], Summarise]  # for the width of the features
    _vectors: dict[str, tuple[str, np.ndarray]] = field(default_factory=dict)

    def files(self, unit_id: str) -> Files:
        """Return the files of the unit's slides that have tissue. Raises UnitError if any is unfinished."""
        if unit_id not in self.groups:
            raise Empty("It was not run on this grid.")
        files, left_out = files_of(self.inputs, self.groups[unit_id])
        for item in left_out:
            if item.is_fault:
                raise UnitError(
                    f"It is left out, since the {self.inputs[-1].name} features of {item.slide_id} are not usable. "
                    + item.reason,
                    "Finish those slides with extract, or leave them out with exclude, or of a list given with --csv.",
                )
        if not files:
            raise Empty(left_out[0].reason)
        return files

    def stored(self, unit_id: str, files: Files) -> np.ndarray | None:
        seal = seal_of(self.recipe, stamp_of(files))
        if self._vectors.get(unit_id, ("",))[0] != seal:
            if (arrays := read_vector(self.folder.vector(unit_id), seal)) is None:
                return None
            self._vectors[unit_id] = seal, arrays["features"]
        return self._vectors[unit_id][1]

    def store(self, unit_id: str, files: Files, arrays: dict[str, np.ndarray]) -> None:
        seal = seal_of(self.recipe, stamp_of(files))
        publish(
            self.folder.vector(unit_id), lambda file: write_vector(file, seal, arrays), self.folder.unfinished(unit_id)
        )
        self._vectors[unit_id] = seal, arrays["features"]

    def gather(self) -> None:
        """Write the table of all the vectors that are current. Call it during a turn."""
        refresh(self.folder.root)
        old = None
        with suppress(UnitError):
            old = read_table(self.folder.table)
        rows = self._rows_of_others(old) if old and self.is_narrowed else {}
        for unit_id in self.groups:
            with suppress(UnitError, Empty, OSError):  # its outcome has said why
                files = self.files(unit_id)
                if (vector := self.stored(unit_id, files)) is not None:
                    rows[unit_id] = vector, stamp_of(files)
        if old and self.is_narrowed:
            rows = {name: rows[name] for name in old.ids if name in rows} | rows
        features = np.stack([vector for vector, _ in rows.values()]) if rows else np.empty((0, 0), np.float32)
        keeps_listed = old is not None and self.is_narrowed and old.recipe.get("own_list")
        recipe = self.recipe | ({"own_list": True} if self.has_own_table or keeps_listed else {})
        table = VectorTable(recipe, list(rows), features, [stamp for _, stamp in rows.values()])
        if old is None or old.checksum != table.checksum:
            publish(self.folder.table, lambda file: write_table(file, table), self.folder.work)
        for own in self.inputs:
            own.save_index()

    def _rows_of_others(self, old: VectorTable) -> dict[str, tuple[np.ndarray, Stamp]]:
        """Keep the current vectors of the slides that this run did not choose."""
        if seal_of(old.recipe, {}) != seal_of(self.recipe, {}):
            return {}
        chosen = {slide_id for slides in self.groups.values() for slide_id in slides} | set(self.excluded)
        return {
            name: (vector, stamp)
            for name, vector, stamp in zip(old.ids, old.features, old.sources, strict=True)
            if name not in self.groups and chosen.isdisjoint(stamp) and not why_outdated(stamp, self.inputs)
        }


class VectorUnit(OneStepUnit):
    def __init__(self, unit_id: str) -> None:
        self.id = unit_id

    def finished(self, output: Output) -> Outcome | None:
        assert isinstance(output, VectorOutput)
        files = output.files(self.id)
        for slide_id, (file, *_) in files.items():
            _require_grid(output.method, slide_id, file, is_ours=output.inputs[0].is_ours)
        if output.stored(self.id, files) is None:
            return None
        return Outcome(self.id, output.name, "done", sum(own[0].count for own in files.values()), skipped=True)

    def make(self, output: Output) -> Outcome:
        assert isinstance(output, VectorOutput)
        files = output.files(self.id)
        by_encoder = list(zip(*files.values(), strict=True))
        inputs = [JoinedRows(own, output.recipe.get("max_patches")) for own in by_encoder]
        rows = inputs[0]
        for other in inputs[1:]:
            if not all(map(np.array_equal, rows.own_coords, other.own_coords)):
                raise UnitError(f"The encoders' rows of {self.id} do not line up.", "Run extract again with both.")
        summary = output.model(by_encoder[0][0].width)(inputs)
        if not np.isfinite(vector := summary.vector.astype(np.float32)).all():
            raise ModelError(
                f"{output.method.name} gave values that are not finite.", "Check its weights, and run verify."
            )
        arrays = {"features": vector}
        if summary.attention is not None:
            arrays |= {"attention": rows.for_every_patch(summary.attention), "coords": np.concatenate(rows.own_coords)}
            arrays["slides"] = np.array([name.encode(errors="surrogateescape") for name in files])
            arrays["slide"] = np.repeat(np.arange(len(files), dtype=np.int32), list(map(len, rows.own_coords)))
        if summary.scores is not None:
            arrays["scores"] = rows.for_every_patch(summary.scores)
        output.store(self.id, files, arrays)
        return Outcome(self.id, output.name, "done", rows.count)


def _require_grid(method: Method, slide_id: str, file: FeatureFile, *, is_ours: bool) -> None:
    # With another tool's bags, each slide may have a grid of its own.
    size, mpp, needs = file.attributes["patch_size"], file.attributes.get("mpp"), method.needs
    if needs and needs.lattice and not file.has_coords:
        raise UnitError(
            f"{method.name} needs to know where the patches of {slide_id} lie.", "Keep the coordinates too."
        )
    if needs and (mpp or is_ours) and not (mpp and needs.is_grid(needs.patch_size, mpp * size / needs.patch_size)):
        scale = f"{mpp:.3g} µm/px" if mpp else "an unknown scale"
        raise UnitError(
            f"{method.name} was trained on {needs}, and the patches of {slide_id} are {size} px at {scale}.",
            f"Make the right ones with `wsi-features extract --slide-encoder {method.name}`, without --bags.",
        )
