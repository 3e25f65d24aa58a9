"""Retrieval datasets as JSON Lines, as Parquet, or as a Hugging Face dataset on disk."""

import os
from collections.abc import Iterable, Iterator, Sequence
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from wsi_features.base.errors import RunError, brief, missing_extra
from wsi_features.other_inputs.mining.negatives import write_lines
from wsi_features.other_inputs.mining.results import first_columns
from wsi_features.store.files import publish, storing
from wsi_features.tables.records import read_records

COLUMNS = ("query", "image", "image_filename")
_DOCUMENT_COLUMNS = ("image", "image_filename")
CorpusRow = dict[str, Any]
_ROWS_AT_ONCE = 64
_ACCEPTED = "Give a .jsonl or .parquet file, a folder of Parquet files, or a folder made by save_to_disk."


class Dataset(Protocol):
    base: Path  # where paths of images start from
    suffix: str  # of the results

    def columns_of(self, path: Path) -> list[str]:
        """List the columns of another dataset in this format."""

    def rows(self) -> Iterator[CorpusRow]:
        """Yield the rows, each with at least the three COLUMNS."""

    def save_documents(self, path: Path, rows: Sequence[int]) -> None:
        """Save the image and image_filename of these rows, which ascend."""

    def save_mined(self, path: Path, rows: Sequence[int], mined: Iterable[CorpusRow]) -> None:
        """Save these rows without their images, each joined with its record."""


def open_dataset(path: Path, split: str | None) -> Dataset:
    if not path.exists():
        raise RunError(f"{path} does not exist.", _ACCEPTED)
    if (path / "dataset_dict.json").exists():
        splits = sorted(file.parent.name for file in path.glob("*/state.json"))
        if not split:
            split = splits[0] if len(splits) == 1 else "train"
        if split not in splits:
            raise RunError(f"{path} has no split {split!r}.", f"Give --split one of: {', '.join(splits)}.")
        return _OnDisk(path / split)
    if path.is_dir() and not (path / "state.json").exists():
        files = sorted(path.rglob("*.parquet"))
        splits = sorted({file.name.partition("-")[0] for file in files if "-of-" in file.name})  # as on the hub
        if split or len(splits) > 1:
            files = [file for file in files if file.name.partition("-")[0] == (split or "train")]
        if not files:
            raise RunError(f"{path} holds no dataset, or not the split {split or 'train'!r}.", _ACCEPTED)
        return _Parquet(path, files)
    if split:
        raise RunError(f"{path} has no splits.", "Leave out --split.")
    if path.is_dir():
        return _OnDisk(path)
    return _Parquet(path.parent, [path]) if path.suffix == ".parquet" else _JsonLines(path)


class _JsonLines:
    suffix = ".jsonl"
    columns_of = staticmethod(first_columns)

    def __init__(self, path: Path) -> None:
        self.base = path.parent
        self._records = []
        for where, record in read_records(path, COLUMNS):
            _require_columns(where, [*record, "query"])  # a row may lack its query
            self._records.append(record)

    def rows(self) -> Iterator[CorpusRow]:
        return ({"query": None} | record for record in self._records)

    def save_documents(self, path: Path, rows: Sequence[int]) -> None:
        records = ({name: self._records[row][name] for name in _DOCUMENT_COLUMNS} for row in rows)
        write_lines(path, (_anchored(record, self.base) for record in records))

    def save_mined(self, path: Path, rows: Sequence[int], mined: Iterable[CorpusRow]) -> None:
        kept = (_without_image(self._records[row]) for row in rows)
        write_lines(path, (old | new for old, new in zip(kept, mined, strict=True)))


class _Arrow:
    """What Parquet and Hugging Face's files share."""

    base: Path

    def __init__(self, origin: Path, schema: Any) -> None:
        _require_columns(str(origin), schema.names)
        self._arrow = _library("pyarrow")
        self._schema = schema

    def _batches(self, columns: Sequence[str]) -> Iterator[Any]:
        raise NotImplementedError

    def _write(self, path: Path, schema: Any, records: Iterator[CorpusRow]) -> None:
        raise NotImplementedError

    def rows(self) -> Iterator[CorpusRow]:
        return self._records(COLUMNS)

    def save_documents(self, path: Path, rows: Sequence[int]) -> None:
        records = (_anchored(record, self.base) for record in self._chosen(_DOCUMENT_COLUMNS, rows))
        self._write(path, self._schema_of(_DOCUMENT_COLUMNS, []), records)

    def save_mined(self, path: Path, rows: Sequence[int], mined: Iterable[CorpusRow]) -> None:
        arrow = self._arrow
        records = iter(mined)
        first = next(records)
        added = []
        for name, value in first.items():
            kind = arrow.list_(arrow.int64()) if isinstance(value, list) else arrow.bool_()
            added.append((name, kind))
        columns = [name for name in self._schema.names if name != "image" and name not in first]
        joined = (old | new for old, new in zip(self._chosen(columns, rows), chain([first], records), strict=True))
        self._write(path, self._schema_of(columns, added), joined)

    def _records(self, columns: Sequence[str]) -> Iterator[CorpusRow]:
        for batch in self._batches(columns):
            yield from batch.to_pylist()

    def _chosen(self, columns: Sequence[str], rows: Sequence[int]) -> Iterator[CorpusRow]:
        wanted = set(rows)
        return (record for number, record in enumerate(self._records(columns)) if number in wanted)

    def _schema_of(self, columns: Sequence[str], added: list[tuple[str, Any]]) -> Any:
        """Return the schema with the old metadata, from which `datasets` learns that a column holds images."""
        metadata = {key: value for key, value in (self._schema.metadata or {}).items() if key == b"huggingface"}
        fields = [self._schema.field(name) for name in columns]
        return self._arrow.schema([*fields, *added], metadata)

    def _fill(self, writer: Any, schema: Any, records: Iterator[CorpusRow]) -> None:
        batch_size = _ROWS_AT_ONCE if "image" in schema.names else _ROWS_AT_ONCE**2
        with writer:
            while batch := list(islice(records, batch_size)):
                writer.write_table(self._arrow.Table.from_pylist(batch, schema))


class _Parquet(_Arrow):
    suffix = ".parquet"

    def __init__(self, base: Path, files: list[Path]) -> None:
        self.base = base
        self._files = files
        self._parquet = _library("pyarrow.parquet")
        for path in files:
            try:
                super().__init__(path, self._parquet.read_schema(path))
            except (OSError, ValueError) as error:
                raise RunError(f"Cannot read {path}: {brief(error)}.", "Copy it again.") from error

    def _batches(self, columns: Sequence[str]) -> Iterator[Any]:
        for path in self._files:
            with self._parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield from file.iter_batches(_ROWS_AT_ONCE, columns=list(columns))

    def columns_of(self, path: Path) -> list[str]:
        return self._parquet.read_schema(path).names

    def _write(self, path: Path, schema: Any, records: Iterator[CorpusRow]) -> None:
        def write(file: BinaryIO) -> None:
            self._fill(self._parquet.ParquetWriter(file, schema), schema, records)

        publish(path, write)


class _OnDisk(_Arrow):
    suffix = ""

    def __init__(self, path: Path) -> None:
        self.base = path
        self._datasets = _library("datasets")
        self._datasets.disable_progress_bars()
        try:
            self._table = self._datasets.load_from_disk(str(path.absolute())).data.table
        except (OSError, ValueError) as error:
            raise RunError(f"Cannot read {path}: {brief(error)}.", _ACCEPTED) from error
        super().__init__(path, self._table.schema)

    def _batches(self, columns: Sequence[str]) -> Iterator[Any]:
        return iter(self._table.select(list(columns)).to_batches(_ROWS_AT_ONCE))

    def columns_of(self, path: Path) -> list[str]:
        return self._datasets.load_from_disk(str(path.absolute())).column_names

    def _write(self, path: Path, schema: Any, records: Iterator[CorpusRow]) -> None:
        stream = str(path.absolute().with_suffix(".arrow"))
        with storing(path):
            self._fill(self._arrow.ipc.new_stream(stream, schema), schema, records)
            self._datasets.Dataset.from_file(stream).save_to_disk(str(path.absolute()))


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise missing_extra("datasets", "A Parquet or Hugging Face dataset") from error


def _require_columns(where: str, names: Sequence[str]) -> None:
    missing = [name for name in COLUMNS if name not in names]
    if missing:
        raise RunError(f"{where} has no {missing[0]}.", "Each row needs query, image and image_filename.")


def _without_image(record: CorpusRow) -> CorpusRow:
    return {name: value for name, value in record.items() if name != "image"}


def _anchored(record: CorpusRow, base: Path) -> CorpusRow:
    """Give a record a path to its image that holds from the output folder too."""
    image = record["image"]
    if isinstance(image, str):
        return record | {"image": os.fspath((base / image).absolute())}
    if isinstance(image, dict) and not image.get("bytes"):
        return record | {"image": image | {"path": os.fspath((base / image["path"]).absolute())}}
    return record
