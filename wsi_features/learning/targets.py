"""What is to be predicted for each patient: a class, a number, or a time to an event."""

from dataclasses import dataclass, field, replace

import numpy as np


@dataclass(frozen=True, eq=False)
class Target:
    task: str  # classification, regression or survival
    values: np.ndarray  # indices into `classes`, numbers, or times
    classes: list[str] = field(default_factory=list)
    events: np.ndarray = field(default_factory=lambda: np.empty(0, bool))

    def of(self, rows: np.ndarray) -> "Target":
        return replace(self, values=self.values[rows], events=self.events[rows] if len(self.events) else self.events)

    def strata(self, least: int) -> np.ndarray:
        """Groups that each fold should share alike. Those of numbers have at least that many members."""
        if self.task == "regression":
            bins = max(1, min(5, len(self.values) // least))
            return self.values.argsort(kind="stable").argsort() * bins // len(self.values)
        return self.events.astype(int) if self.task == "survival" else self.values

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        """From a model's outputs (N, K): the classes' probabilities, or one column of numbers or risks."""
        outputs = outputs.astype(np.float64)
        if self.task != "classification":
            return outputs
        odds = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)
