"""From queries, documents and each query's positive to the lines of the result."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch

from wsi_features.base.cores import usable_cores
from wsi_features.base.errors import RunError
from wsi_features.base.options.extracting import Runtime
from wsi_features.encoders.backends.devices import choose_devices
from wsi_features.engine.events import Emit, warner
from wsi_features.other_inputs.mining.matrices import Matrix, mapped
from wsi_features.other_inputs.mining.search import nearest
from wsi_features.store.files import make_folder, publish, storing
from wsi_features.tables.reading import read_table
from wsi_features.tables.records import read_values


@dataclass
class Miner:
    """Find hard negatives, and count how often the positive is among the best documents."""

    top_k: int
    runtime: Runtime
    emit: Emit
    queries: int = 0
    hits: int = 0  # queries with their positive in the top k

    def __post_init__(self) -> None:
        self._device = choose_devices(self.runtime.device, warner(self.emit))[0]
        torch.set_num_threads(self.runtime.threads or usable_cores())

    def records(self, queries: Matrix, documents: Matrix, positives: Sequence[int]) -> Iterator[dict[str, Any]]:
        tops = nearest(queries, documents, self.top_k, self._device, self.emit)
        for top, positive in zip(tops, positives, strict=True):
            negatives = top[top != positive].tolist()
            has_positive = len(negatives) < len(top)
            self.queries += 1
            if has_positive:
                self.hits += 1
            yield {
                "positive_passages": [positive],
                "negative_passages": negatives,
                f"gold_in_top_{self.top_k}": has_positive,
            }


def write_lines(path: Path, records: Iterable[dict[str, Any]]) -> None:
    # By way of a nameless file, so that a kill during the search leaves nothing behind.
    with storing(path):
        make_folder(path.parent)
        with tempfile.TemporaryFile(dir=path.parent) as lines:
            lines.writelines(json.dumps(record).encode() + b"\n" for record in records)

            def write(file: BinaryIO) -> None:
                lines.seek(0)
                shutil.copyfileobj(lines, file)

            publish(path, write)


def read_positives(path: Path, queries: Matrix, documents: Matrix) -> list[int]:
    """Read the index of each query's positive document. The file may give a document's name in its place."""
    numbers = {name: number for number, name in enumerate(documents.names)}
    values = _values(path)
    if len(values) == queries.count + 1 and _index(values[0], numbers) is None:  # a title
        values = values[1:]
    if len(values) != queries.count:
        raise RunError(
            f"{path} has {len(values):,} positives for {queries.count:,} queries.", "Give one for each, in their order."
        )
    positives = []
    for query, value in enumerate(values):
        index = _index(value, numbers)
        if index is None or not 0 <= index < documents.count:
            raise RunError(
                f"{path} gives query {query} the positive {str(value)[:60]}, which is no document.",
                f"Give one index from 0 to {documents.count - 1} for each query.",
            )
        positives.append(index)
    return positives


def _values(path: Path) -> list[Any]:
    if path.suffix in (".npy", ".pt", ".pth"):
        return mapped(path).reshape(-1).tolist()
    if path.suffix in (".json", ".jsonl"):
        values = [value for _, value in read_values(path)]
        return values[0] if len(values) == 1 and isinstance(values[0], list) else values
    return [row.cells[0] if len(row.cells) == 1 else row.cells for row in read_table(path, lambda _: 0)]


def _index(value: Any, numbers: dict[str, int]) -> int | None:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        if value in numbers:
            return numbers[value]
        try:
            value = float(value)  # numpy.savetxt writes 3 as 3.0e+00
        except ValueError:
            return None
    if type(value) in (int, float) and float(value).is_integer():
        return int(value)
    return None
