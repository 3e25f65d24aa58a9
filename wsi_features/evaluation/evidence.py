"""Whose patches show best what a model has learned, and how its evidence is spread over the classes of a map."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd


class EvidenceShares(NamedTuple):
    """The share of the patches, and of the evidence for each answer, that lies in each class of a map."""

    patients: int
    patches: np.ndarray  # by the map's class
    evidence: np.ndarray  # by the map's class and by answer; NaN for an answer that no patch speaks for


def highest_first(scores: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Order the cases by their rank within their fold, since each fold's model has a scale of its own."""
    by_fold = pd.Series(scores).groupby(folds)
    ranks = by_fold.rank(ascending=False, method="first")
    quantiles = (ranks - 0.5) / by_fold.transform("size")
    return np.argsort(quantiles.to_numpy(), kind="stable")


def sums_by_class(labels: np.ndarray, evidence: np.ndarray, classes: int) -> np.ndarray:
    """Count a slide's patches of each class, and in the further columns add up their evidence for each answer.

    Evidence against an answer counts as none, so that it cannot cancel what other patches of the class say for it.
    """
    weights = [np.ones(len(labels)), *np.maximum(evidence, 0).T]
    return np.column_stack([np.bincount(labels, column, classes) for column in weights])


def evidence_shares(sums: Mapping[str, Sequence[np.ndarray]]) -> EvidenceShares:
    """Combine the `sums_by_class` of each patient's slides. A patient with more tissue does not count for more."""
    by_patient = np.array([np.sum(slides, axis=0) for slides in sums.values()])
    patch_counts = by_patient[..., 0].sum(axis=1)
    totals = (by_patient / patch_counts[:, None, None]).sum(axis=0)
    with np.errstate(invalid="ignore"):
        shares = totals / totals.sum(axis=0)
    return EvidenceShares(len(sums), shares[:, 0], shares[:, 1:])
