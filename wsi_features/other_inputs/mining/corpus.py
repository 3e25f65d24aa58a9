"""A dataset's distinct documents and queries: laying them out for the engine, and mining once they are embedded."""

import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from torch.nn.functional import normalize

from wsi_features.base.errors import ItemError, RunError
from wsi_features.base.options.extracting import RetrievalSide, Runtime, Side
from wsi_features.other_inputs.images.source import read_image
from wsi_features.other_inputs.mining.formats import Dataset
from wsi_features.other_inputs.mining.matrices import Matrix, of_files
from wsi_features.other_inputs.mining.negatives import Miner
from wsi_features.other_inputs.mining.results import MinedFiles
from wsi_features.other_inputs.mining.source import vector_file
from wsi_features.store.claims import Claims, is_claimed
from wsi_features.store.files import make_folder, storing, write_json
from wsi_features.store.folder import OutputFolder
from wsi_features.store.gone import clear_away
from wsi_features.store.identity import content_digest, digest


@dataclass(frozen=True)
class _Document:
    filename: str
    key: str  # a digest of its content


@dataclass(frozen=True)
class _Query:
    row: int
    key: str
    document: _Document


class Corpus:
    """A dataset's distinct documents and its queries. Close it, to remove what `stage` has laid out."""

    def __init__(self, dataset: Dataset, out: Path, lease_seconds: float = Runtime.lease_seconds) -> None:
        self._dataset = dataset
        self._out = OutputFolder(out)
        self._results = MinedFiles(out, dataset.suffix, dataset.columns_of)
        self._staging = self._out.work / f"dataset-{secrets.token_hex(8)}"
        self._claims = Claims(self._out.claims, lease_seconds)
        self._first_rows: dict[_Document, int] = {}
        self._queries: list[_Query] = []
        self.unreadable: dict[str, str] = {}  # documents that never reach the engine
        self.rows = 0
        self.left_out = 0  # queries

    def stage(self, limit: int | None) -> None:
        """Copy or link each distinct image into `OUT/.work`, where every worker can read it."""
        self._claims.take(self._staging.name)
        for folder in self._out.work.glob("dataset-*"):
            if not is_claimed(folder.name, self._claims.live()):  # a killed run's
                clear_away(folder)
        texts = {}
        with storing(self._staging):
            make_folder(self._staging)
            for row, record in enumerate(islice(self._dataset.rows(), limit)):
                self.rows += 1
                filename = record["image_filename"]
                query = record["query"]
                if filename is None or not isinstance(query, str | None):
                    raise RunError(f"Row {row} has no image_filename, or a query that is not a text.", "Correct it.")
                try:
                    document = _Document(str(filename), self._stage_image(record["image"]))
                except ItemError as error:
                    self.unreadable[str(filename)] = error.cause
                    if query:
                        self.left_out += 1
                    continue
                self._first_rows.setdefault(document, row)
                if query:
                    key = digest(query)
                    self._queries.append(_Query(row, key, document))
                    texts[key] = query
        if not self._queries:
            why = "".join(f" {name}: {reason}" for name, reason in islice(self.unreadable.items(), 1))
            raise RunError(f"No row has both a query and a readable image.{why}", "Check the dataset.")
        write_json(self._staging / "queries.json", texts)
        filenames = {document.key: document.filename for document in self._first_rows}
        write_json(self._staging / "documents.json", filenames)

    def warnings(self) -> Iterator[str]:
        without_query = self.rows - len(self._queries) - self.left_out
        if without_query:
            yield f"{without_query:,} of {self.rows:,} rows have no query; their images are documents all the same."
        by_filename = Counter(document.filename for document in self._first_rows)
        by_content = Counter(document.key for document in self._first_rows)
        for counts, what in (
            (by_filename, "file names stand for several different images"),
            (by_content, "images stand under several file names"),
        ):
            repeated = [name for name, count in counts.items() if count > 1]
            if repeated:
                yield f"{len(repeated):,} {what}; each counts as a document of its own."

    def source(self, side: Side) -> RetrievalSide:
        return RetrievalSide(side, self._staging / f"{side}.json")

    def mine(self, encoder: str, miner: Miner, *, cosines: bool) -> tuple[Path, Path]:
        """Mine a dataset's hard negatives. A document without an embedding is left out, with its queries."""

        def file(side: Side, key: str) -> Path:
            return self.cache(side) / encoder / vector_file(key)

        documents = [document for document in self._first_rows if file("documents", document.key).exists()]
        numbers = {document: number for number, document in enumerate(documents)}
        queries = [
            query for query in self._queries if query.document in numbers and file("queries", query.key).exists()
        ]
        self.left_out += len(self._queries) - len(queries)
        if not queries:
            raise RunError("No query and its document could both be embedded.", "See the reasons above.")
        mined = miner.records(
            self._matrix([file("queries", query.key) for query in queries], cosines),
            self._matrix([file("documents", document.key) for document in documents], cosines),
            [numbers[query.document] for query in queries],
        )
        results = self._results
        staged = self._staging / "results"
        new_mined = staged / results.mined.name
        new_documents = staged / results.documents.name
        with storing(self._staging):
            staged.mkdir()
        self._dataset.save_mined(new_mined, [query.row for query in queries], mined)
        self._dataset.save_documents(new_documents, [self._first_rows[document] for document in documents])
        return results.put(new_documents, results.documents), results.put(new_mined, results.mined)

    def close(self) -> None:
        clear_away(self._staging)
        self._claims.close()

    def cache(self, side: Side) -> Path:
        return self._out.root / "embeddings" / side

    def _matrix(self, files: list[Path], cosines: bool) -> Matrix:
        matrix = of_files(files[0].parents[1], files)
        if not cosines:
            return matrix
        return replace(matrix, read=lambda start, stop: normalize(matrix.rows(start, stop)))

    def _stage_image(self, image: Any) -> str:
        """Lay out a row's image under the digest of its content, and return that digest."""
        if isinstance(image, dict):
            image = image.get("bytes") or image.get("path")
        if not isinstance(image, str | bytes):
            raise ItemError("Its image is neither a path nor the bytes of a file.")
        if isinstance(image, str):
            data, origin = read_image(self._dataset.base / image)
            path = self._staging / origin["sha256"]
        else:
            data = image
            path = self._staging / content_digest(image)
        if not path.exists():
            if isinstance(image, str):
                with suppress(OSError):  # where there are no links, it is copied
                    path.symlink_to((self._dataset.base / image).absolute())
                    return path.name
            path.write_bytes(data)
        return path.name
