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
_Rows = dict[str, tuple[np.ndarray, Stamp]]  # by id, each vector with what it was made from


@dataclass(frozen=True, eq=False, kw_only=True)
class VectorOutput(Output):
    """The vectors that one method makes of one grid's features."""

    folder: VectorFolder
    inputs: list[FeatureSet]
    method: Method
    recipe: dict[str, Any]
    published: dict[str, str]  # where the weights are from
    groups: dict[str, list[str]]
    has_user_table: bool  # a list or a clinical table chose the slides or their groups
    is_narrowed: bool  # the folder may have other slides, whose vectors must stay
    excluded: Collection[str]
    model: Callable[[int], Summarise]  # for the width of the features
    _vectors: dict[str, tuple[str, np.ndarray]] = field(default_factory=dict)  # those read or made, with their seals

    def files(self, unit_id: str) -> Files:
        """Return the files of the unit's slides that have tissue. Raises UnitError if any is unfinished."""
        if unit_id not in self.groups:
            raise Empty("It was not run on this grid.")
        files, left_out = files_of(self.inputs, self.groups[unit_id])
        for slide in left_out:
            if slide.is_fault:
                raise UnitError(
                    f"It is left out, since the {self.inputs[-1].name} features of {slide.slide_id} are not usable. "
                    + slide.reason,
                    "Finish those slides with extract, or leave them out with exclude, or of a list given with --csv.",
                )
        if not files:
            raise Empty(left_out[0].reason)
        return files

    def stored(self, unit_id: str, files: Files) -> np.ndarray | None:
        """Return the unit's vector, if one is stored that was made from these files."""
        seal = seal_of(self.recipe, stamp_of(files))
        if unit_id in self._vectors:
            known_seal, vector = self._vectors[unit_id]
            if known_seal == seal:
                return vector
        arrays = read_vector(self.folder.vector(unit_id), seal)
        if arrays is None:
            return None
        self._vectors[unit_id] = (seal, arrays["features"])
        return arrays["features"]

    def store(self, unit_id: str, files: Files, arrays: dict[str, np.ndarray]) -> None:
        seal = seal_of(self.recipe, stamp_of(files))
        path = self.folder.vector(unit_id)
        publish(path, lambda file: write_vector(file, seal, arrays), self.folder.unfinished(unit_id))
        self._vectors[unit_id] = (seal, arrays["features"])

    def gather(self) -> None:
        """Write the table of all the vectors that are current. The caller holds the lock on the folder's settings."""
        refresh(self.folder.root)
        old = None
        with suppress(UnitError):
            old = read_table(self.folder.table)
        has_own_list = self.has_user_table
        if old and self.is_narrowed:
            rows = self._rows_of_others(old) | self._chosen_rows()
            in_old_order = {name: rows[name] for name in old.ids if name in rows}
            rows = in_old_order | rows
            has_own_list = has_own_list or bool(old.recipe.get("own_list"))
        else:
            rows = self._chosen_rows()
        table = self._table(rows, has_own_list)
        if old is None or old.checksum != table.checksum:
            publish(self.folder.table, lambda file: write_table(file, table), self.folder.work)
        for features in self.inputs:
            features.save_index()

    def _chosen_rows(self) -> _Rows:
        """Collect the current vectors of the slides that this run chose."""
        rows: _Rows = {}
        for unit_id in self.groups:
            with suppress(UnitError, Empty, OSError):  # its outcome has said why
                files = self.files(unit_id)
                vector = self.stored(unit_id, files)
                if vector is not None:
                    rows[unit_id] = (vector, stamp_of(files))
        return rows

    def _rows_of_others(self, old: VectorTable) -> _Rows:
        """Keep the current vectors of the slides that this run did not choose."""
        if seal_of(old.recipe, {}) != seal_of(self.recipe, {}):
            return {}
        chosen_or_excluded = set(self.excluded)
        for slide_ids in self.groups.values():
            chosen_or_excluded.update(slide_ids)
        rows: _Rows = {}
        for name, vector, stamp in zip(old.ids, old.features, old.sources, strict=True):
            is_of_others = name not in self.groups and chosen_or_excluded.isdisjoint(stamp)
            if is_of_others and not why_outdated(stamp, self.inputs):
                rows[name] = (vector, stamp)
        return rows

    def _table(self, rows: _Rows, has_own_list: bool) -> VectorTable:
        recipe = dict(self.recipe)
        if has_own_list:
            recipe["own_list"] = True
        vectors = [vector for vector, _ in rows.values()]
        stamps = [stamp for _, stamp in rows.values()]
        features = np.stack(vectors) if vectors else np.empty((0, 0), np.float32)
        return VectorTable(recipe, list(rows), features, stamps)


class VectorUnit(OneStepUnit):
    def __init__(self, unit_id: str) -> None:
        self.id = unit_id

    def finished(self, output: Output) -> Outcome | None:
        assert isinstance(output, VectorOutput)
        files = output.files(self.id)
        for slide_id, slide_files in files.items():
            _require_grid(output.method, slide_id, slide_files[0], is_ours=output.inputs[0].is_ours)
        if output.stored(self.id, files) is None:
            return None
        patches = sum(slide_files[0].count for slide_files in files.values())
        return Outcome(self.id, output.name, "done", patches, skipped=True)

    def make(self, output: Output) -> Outcome:
        assert isinstance(output, VectorOutput)
        files = output.files(self.id)
        by_encoder = list(zip(*files.values(), strict=True))
        inputs = [JoinedRows(encoder_files, output.recipe.get("max_patches")) for encoder_files in by_encoder]
        rows = inputs[0]
        for other in inputs[1:]:
            pairs = zip(rows.slide_coords, other.slide_coords, strict=True)
            if not all(np.array_equal(coords, other_coords) for coords, other_coords in pairs):
                raise UnitError(f"The encoders' rows of {self.id} do not line up.", "Run extract again with both.")
        summarise = output.model(by_encoder[0][0].width)
        summary = summarise(inputs)
        vector = summary.vector.astype(np.float32)
        if not np.isfinite(vector).all():
            raise ModelError(
                f"{output.method.name} gave values that are not finite.", "Check its weights, and run verify."
            )
        arrays = {"features": vector}
        if summary.attention is not None:
            patch_counts = [len(coords) for coords in rows.slide_coords]
            arrays["attention"] = rows.for_every_patch(summary.attention)
            arrays["coords"] = np.concatenate(rows.slide_coords)
            arrays["slides"] = np.array([name.encode(errors="surrogateescape") for name in files])
            arrays["slide"] = np.repeat(np.arange(len(files), dtype=np.int32), patch_counts)
        if summary.scores is not None:
            arrays["scores"] = rows.for_every_patch(summary.scores)
        output.store(self.id, files, arrays)
        return Outcome(self.id, output.name, "done", rows.count)


def _require_grid(method: Method, slide_id: str, file: FeatureFile, *, is_ours: bool) -> None:
    """Refuse a slide whose patches are not on the method's grid. With another tool's bags, each may have its own."""
    size = file.attributes["patch_size"]
    mpp = file.attributes.get("mpp")
    needs = method.needs
    if needs is None:
        return
    if needs.lattice and not file.has_coords:
        raise UnitError(
            f"{method.name} needs to know where the patches of {slide_id} lie.", "Keep the coordinates too."
        )
    if not mpp and not is_ours:  # another tool need not record the scale
        return
    if mpp and needs.is_grid(needs.patch_size, mpp * size / needs.patch_size):
        return
    scale = f"{mpp:.3g} µm/px" if mpp else "an unknown scale"
    raise UnitError(
        f"{method.name} was trained on {needs}, and the patches of {slide_id} are {size} px at {scale}.",
        f"Make the right ones with `wsi-features extract --slide-encoder {method.name}`, without --bags.",
    )
