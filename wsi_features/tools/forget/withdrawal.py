"""The record of a withdrawal: who is withdrawn, and what has become of their files."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

NOT_OURS = "We did not write this file, so it is yours to remove."


@dataclass
class Withdrawal:
    """The withdrawn patients, and what has become of each file that held their data."""

    patients: dict[str, list[str]]  # with their slides
    root: Path
    removed: list[Path] = field(default_factory=list)
    edited: list[Path] = field(default_factory=list)
    outdated: dict[Path, str] = field(default_factory=dict)  # what no longer names them, but was made with them
    left: dict[Path, str] = field(default_factory=dict)  # what still holds their data, under the folder
    elsewhere: dict[Path, str] = field(default_factory=dict)  # and outside it
    of_others: set[Path] = field(default_factory=set)  # known to be another's, though named like one of their slides

    def remove(self, paths: Iterable[Path]) -> None:
        """Remove files, and folders that are empty."""
        for path in list(paths):
            if os.path.isfile(path):  # noqa: PTH113  False for a name too long
                path.unlink()
                self.removed.append(path)
            else:
                with suppress(OSError):
                    path.rmdir()

    def remove_work(self, folder: Path) -> None:
        if os.path.isdir(folder):  # noqa: PTH112  False for a name too long
            self.remove([*sorted(folder.rglob("*"), reverse=True), folder])
