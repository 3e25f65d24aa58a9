"""What `verify` finds of one slide or other input."""

from dataclasses import dataclass, field


@dataclass
class Verdict:
    slide_id: str
    encoder: str
    fault: str = ""
    remedy: str = ""
    unchecked: str = ""
    recomputed: float | None = None  # the worst relative distance
    against: float | None = None
    warnings: list[str] = field(default_factory=list)
