"""What is to be predicted for each case: a class, a number, or a time to an event."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np


class _EventOrder(NamedTuple):
    """What Cox's loss needs of the times. Fitting computes that loss thousands of times."""

    latest_first: np.ndarray  # all cases
    died: np.ndarray  # the cases with an event, the earliest first
    first: np.ndarray  # for each distinct time of an event, where it begins in `died`
    last_at_risk: np.ndarray  # and where those who are at risk then end in `latest_first`
    tie: np.ndarray  # for each of `died`, the number of its time
    gone: np.ndarray  # and the share of those with an event at that time who no longer count as at risk
    events_passed: np.ndarray  # for each case, the number of events up to its time


@dataclass(frozen=True, eq=False)
class Target:
    task: str  # classification, regression or survival
    values: np.ndarray  # indices into `classes`, numbers, or times
    classes: list[str] = field(default_factory=list)
    events: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    positive: int = 1  # of two classes, the one that is looked for
    is_ordered: bool = False  # the classes are grades

    @property
    def is_binary(self) -> bool:
        return len(self.classes) == 2

    @property
    def width(self) -> int:
        """Return how many outputs a model has."""
        return len(self.classes) or 1

    def of(self, cases: np.ndarray) -> "Target":
        """Select some cases, by their numbers or by a mask."""
        events = self.events[cases] if len(self.events) else self.events
        return replace(self, values=self.values[cases], events=events)

    def strata(self, least: int) -> np.ndarray:
        """Number the groups that each fold should share alike. Those of numbers have at least that many members."""
        if self.task == "regression":
            bins = max(1, min(5, len(self.values) // least))
            ranks = self.values.argsort(kind="stable").argsort()
            return ranks * bins // len(self.values)
        return self.events.astype(int) if self.task == "survival" else self.values

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Turn a model's outputs (N, K) into the classes' probabilities. Numbers and risks stay as they are."""
        outputs = outputs.astype(np.float64)
        if self.task != "classification":
            return outputs
        odds = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def mean_predictions(self, by_fold: Iterable[np.ndarray]) -> np.ndarray:
        """Turn the outputs of folds that answer together into their one prediction."""
        return np.mean([self.predictions(outputs) for outputs in by_fold], axis=0)

    def calls(self, predictions: np.ndarray, thresholds: np.ndarray | float) -> np.ndarray:
        """Call each case's class. Of two, the positive one is called from the threshold on; of more, the largest."""
        if self.is_binary:
            return np.where(predictions[:, self.positive] >= thresholds, self.positive, 1 - self.positive)
        return predictions.argmax(axis=1)

    def loss(self, outputs: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, np.ndarray]:
        """Return the summed loss of the outputs (N, K), and its gradient. Numbers are taken to be standardised."""
        if self.task == "survival":
            return self._cox_loss(outputs[:, 0].astype(np.float64))
        if weights is None:
            weights = np.ones(len(outputs))
        if self.task == "regression":
            errors = outputs - self.values[:, None]
            return float(weights @ errors[:, 0] ** 2 / 2), errors * weights[:, None]
        shares = self.predictions(outputs)
        rows = np.arange(len(outputs))
        loss = -weights @ np.log(np.maximum(shares[rows, self.values], 1e-300))
        shares[rows, self.values] -= 1
        return float(loss), shares * weights[:, None]

    def _cox_loss(self, risks: np.ndarray) -> tuple[float, np.ndarray]:
        """Compute the negative log of Cox's partial likelihood, with Efron's handling of ties."""
        if not self.events.any():
            return 0, np.zeros((len(risks), 1))
        latest_first, died, first, last_at_risk, tie, gone, events_passed = self._event_order
        log_at_risk = np.logaddexp.accumulate(risks[latest_first])[last_at_risk]
        tied_share = np.exp(np.logaddexp.reduceat(risks[died], first) - log_at_risk)
        log_remaining = log_at_risk[tie] + np.log1p(-gone * tied_share[tie])
        log_hazards = np.append(-np.inf, np.logaddexp.accumulate(-log_remaining))
        expected = np.exp(risks + log_hazards[events_passed])
        spared = np.bincount(tie, gone / (1 - gone * tied_share[tie]))
        expected[died] -= np.exp(risks[died] - log_at_risk[tie]) * spared[tie]
        return float((log_remaining - risks[died]).sum()), (expected - self.events)[:, None]

    @cached_property
    def _event_order(self) -> _EventOrder:
        order = np.argsort(self.values, kind="stable")
        died = order[self.events[order]]
        times, first, tie, counts = np.unique(
            self.values[died], return_index=True, return_inverse=True, return_counts=True
        )
        return _EventOrder(
            latest_first=order[::-1],
            died=died,
            first=first,
            last_at_risk=len(order) - 1 - self.values[order].searchsorted(times),
            tie=tie,
            gone=(np.arange(len(died)) - first[tie]) / counts[tie],
            events_passed=self.values[died].searchsorted(self.values, "right"),
        )

    def counts_in_words(self) -> str:
        counts = zip(self.classes, np.bincount(self.values, minlength=self.width), strict=True)
        positive = f"; {self.classes[self.positive]} is positive" if self.is_binary else ""
        return ", ".join(f"{name} {count:,}" for name, count in counts) + positive
