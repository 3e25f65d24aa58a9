"""How many patients were listed, left out and scored."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Flow:
    """Counts of patients. The keys of `left_out` and `unscored` are the reasons, in words."""

    listed: int
    left_out: Mapping[str, int]
    training: int = 0  # only a fixed split has these two
    validation: int = 0
    answered_earlier: int = 0  # only a prediction has these two
    predicted: int | None = None
    unscored: Mapping[str, int] = field(default_factory=dict)
    scored: int

    def steps(self) -> list[tuple[str, int]]:
        """List each count with its description, from the listed patients to the scored ones."""
        steps = [("listed", self.listed)]
        steps += [(f"left out, {step}", count) for step, count in self.left_out.items()]
        if self.training:
            steps.append(("used for training", self.training))
        if self.validation:
            steps.append(("used for stopping and calibration", self.validation))
        if self.answered_earlier:
            steps.append(("answered earlier", self.answered_earlier))
        if self.predicted is not None:
            steps.append(("predicted", self.predicted))
        steps += [(f"not scored, {step}", count) for step, count in self.unscored.items()]
        return [*steps, ("scored", self.scored)]
