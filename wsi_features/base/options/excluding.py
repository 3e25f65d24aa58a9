"""The options of exclude."""

from dataclasses import dataclass

from wsi_features.base.options.declaring import option


@dataclass(frozen=True)
class Excluding:
    reason: str | None = option(None, "why, in words for the methods; a table may give each slide its own", "TEXT")
    undo: bool = option(False, "take the slides back")
