"""The tables inside a .zip, .gz or .tar.gz file, as archives publish them."""

import gzip
import io
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")


def is_archive(path: Path) -> bool:
    return path.suffix.lower() in (".zip", ".gz", ".tgz", ".tar")


def packed_tables(path: Path) -> Iterator[tuple[str, IO[bytes] | io.BufferedIOBase]]:
    """Yield each table's name, and the table as a file that is open until the next is drawn."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for name in _tables_among(archive.namelist()):
                yield name, archive.open(name)
    elif tarfile.is_tarfile(path):
        with tarfile.open(path) as tar:
            for name in _tables_among([member.name for member in tar if member.isfile()]):
                file = tar.extractfile(name)
                if file:
                    yield name, file
    else:
        with gzip.open(path) as unpacked:
            yield path.stem, unpacked


def _tables_among(names: list[str]) -> list[str]:
    # GDC's and cBioPortal's archives also hold large tables of other things, beside those called clinical.
    paths = [PurePosixPath(name) for name in names]
    tables = [path for path in paths if path.suffix.lower() in _TABLE_SUFFIXES and not path.name.startswith(".")]
    clinical = [path for path in tables if path.name.lower().removeprefix("data_").startswith("clinical")]
    wanted = clinical or tables
    return [name for name in names if PurePosixPath(name) in wanted]
