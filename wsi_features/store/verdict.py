"""What `verify` finds of one slide or other input."""

from dataclasses import dataclass, field


@dataclass
class Verdict:
    slide_id: str
    encoder: str
    fault: str = ""  # empty if nothing is wrong
    remedy: str = ""
    unchecked: str = ""  # what could not be checked, and why
    recomputed: float | None = None  # the worst relative distance from the patches that were embedded again
    against: float | None = None  # and that from the features of --against
    warnings: list[str] = field(default_factory=list)
