"""A slide's or a patient's vector as a unit for the engine."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wsi_features.cohort.stored import Cohort
from wsi_features.cohort.vectors.groups import Headers, JoinedRows, finished_headers, sources_of
from wsi_features.encoders.slide.methods import Method
from wsi_features.encoders.slide.rows import Summarise
from wsi_features.engine.events import Outcome
from wsi_features.engine.pool import OneStepUnit
from wsi_features.engine.units import Empty, Output
from wsi_features.errors import ModelError, UnitError
from wsi_features.store.files import publish, refresh
from wsi_features.store.folder import EncoderFolder, VectorFolder
from wsi_features.store.identity import digest, last_seen
from wsi_features.store.vector_files import VectorTable, read_table, read_vector, write_table, write_vector


@dataclass(frozen=True, eq=False, kw_only=True)
class VectorOutput(Output):
    """One method, on one grid's features."""

    folder: VectorFolder
    cohort: Cohort
    inputs: list[EncoderFolder]
    method: Method
    recipe: dict[str, Any]
    published: dict[str, str]  # where the weights are from
    groups: dict[str, list[str]]
    model: Callable[[int], Summarise]  # for the width of the features
    _looked: dict[str, tuple[list[str], Headers]] = field(default_factory=dict)
    _vectors: dict[str, tuple[str, np.ndarray]] = field(default_factory=dict)

    def headers(self, unit_id: str) -> Headers:
        """Kept while the files stay the same, since opening them takes as long as pooling a small bag."""
        if unit_id not in self.groups:
            raise Empty("It was not run on this grid.")
        slides = self.groups[unit_id]
        paths = [path for folder in self.inputs for name in slides for path in (folder.h5(name), folder.fault(name))]
        seen = [last_seen(path.stat()) for path in paths if path.exists()]
        if unit_id not in self._looked or self._looked[unit_id][0] != seen:
            self._looked[unit_id] = seen, finished_headers(self.cohort, self.inputs, slides)
        if not (headers := self._looked[unit_id][1]):
            raise Empty("It has no patches.")
        return headers

    def stamp(self, headers: Headers) -> str:
        return stamp_of(self.recipe, sources_of(headers))

    def stored(self, unit_id: str, headers: Headers) -> np.ndarray | None:
        stamp = self.stamp(headers)
        if self._vectors.get(unit_id, ("",))[0] != stamp:
            if (arrays := read_vector(self.folder.vector(unit_id), stamp)) is None:
                return None
            self._vectors[unit_id] = stamp, arrays["features"]
        return self._vectors[unit_id][1]

    def store(self, unit_id: str, headers: Headers, arrays: dict[str, np.ndarray]) -> None:
        stamp = self.stamp(headers)
        publish(
            self.folder.vector(unit_id), lambda file: write_vector(file, stamp, arrays), self.folder.unfinished(unit_id)
        )
        self._vectors[unit_id] = stamp, arrays["features"]

    def gather(self) -> None:
        """Write the table of all the vectors that are current. Call it during a turn."""
        rows = {}
        refresh(self.folder.root)
        for unit_id in self.groups:
            with suppress(UnitError, Empty, OSError):  # its outcome has said why
                if (vector := self.stored(unit_id, headers := self.headers(unit_id))) is not None:
                    rows[unit_id] = vector, sources_of(headers)
        features = np.stack([vector for vector, _ in rows.values()]) if rows else np.empty((0, 0), np.float32)
        recipe = self.recipe | ({} if self.cohort.chosen is None else {"own_list": True})
        table = VectorTable(recipe, list(rows), features, [sources for _, sources in rows.values()])
        with suppress(UnitError):
            if read_table(self.folder.table).checksum == table.checksum:
                return
        publish(self.folder.table, lambda file: write_table(file, table), self.folder.work)


def stamp_of(recipe: dict[str, Any], sources: dict[str, str]) -> str:
    return digest([{name: value for name, value in recipe.items() if name != "own_list"}, sources])


class VectorUnit(OneStepUnit):
    weight = 0

    def __init__(self, unit_id: str) -> None:
        self.id = unit_id

    def finished(self, output: Output) -> Outcome | None:
        assert isinstance(output, VectorOutput)
        headers = output.headers(self.id)
        _require_grid(output.method, headers)
        if output.stored(self.id, headers) is None:
            return None
        return Outcome(self.id, output.name, "done", sum(own[0].patches for own in headers.values()), skipped=True)

    def make(self, output: Output) -> Outcome:
        assert isinstance(output, VectorOutput)
        headers = output.headers(self.id)
        inputs = [
            JoinedRows(folder, {name: own[number] for name, own in headers.items()}, output.recipe.get("max_patches"))
            for number, folder in enumerate(output.inputs)
        ]
        rows, summary = inputs[0], output.model(next(iter(headers.values()))[0].width)(inputs)
        if not np.isfinite(vector := summary.vector.astype(np.float32)).all():
            raise ModelError(
                f"{output.method.name} gave values that are not finite.", "Check its weights, and run verify."
            )
        arrays = {"features": vector}
        if summary.attention is not None:
            arrays |= {"attention": rows.for_every_patch(summary.attention), "coords": np.concatenate(rows.own_coords)}
            arrays["slides"] = np.array([name.encode(errors="surrogateescape") for name in headers])
            arrays["slide"] = np.repeat(np.arange(len(headers), dtype=np.int32), list(map(len, rows.own_coords)))
        if summary.scores is not None:
            arrays["scores"] = rows.for_every_patch(summary.scores)
        output.store(self.id, headers, arrays)
        return Outcome(self.id, output.name, "done", rows.count)


def _require_grid(method: Method, headers: Headers) -> None:
    """With another tool's bags, each slide may have a grid of its own."""
    for slide_id, (header, *_) in headers.items():
        size, mpp = header.attributes["patch_size"], header.attributes.get("mpp")
        if (needs := method.needs) and not (mpp and needs.is_grid(needs.patch_size, mpp * size / needs.patch_size)):
            scale = f"{mpp:.3g} µm/px" if mpp else "an unknown scale"
            raise UnitError(
                f"{method.name} was trained on {needs}, and the patches of {slide_id} are {size} px at {scale}.",
                f"Make the right ones with `wsi-features extract --slide-encoder {method.name}`, without --bags.",
            )
