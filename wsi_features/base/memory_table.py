"""A table that a Python program gives as a DataFrame, in place of a file."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class MemoryTable:
    """The table as CSV, so that it is read as a file is, and later changes to the DataFrame do not reach it."""

    text: str = field(repr=False)

    @classmethod
    def of(cls, frame: Any) -> "MemoryTable":
        """Copy a DataFrame. An index that has a name counts as a column."""
        index_is_a_column = any(frame.index.names) and set(frame.index.names).isdisjoint(frame.columns)
        return cls(frame.to_csv(index=index_is_a_column))

    def __str__(self) -> str:
        return "the DataFrame"
