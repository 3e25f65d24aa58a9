"""Whether a model could be learning the hospital or the scanner, and not the disease."""

import numpy as np
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import NearestNeighbors

from wsi_features.learning.folds import USUAL_FOLDS, stratified
from wsi_features.learning.metrics import MAIN, Estimate, Resampled
from wsi_features.learning.targets import Target

_NEIGHBOURS = (1, 3, 5, 7, 9, 11, 15, 21, 31, 51)


def site_alone(target: Target, sites: np.ndarray, resampled: Resampled, seed: int) -> Estimate | None:
    """The main metric of predicting for each patient what is usual for the site's other patients."""
    if target.task == "survival":  # events for each unit of time
        values, weights = target.events[:, None].astype(float), target.values + 1e-9
    else:
        values = np.eye(len(target.classes))[target.values] if target.classes else target.values[:, None]
        weights = np.ones(len(values))
    if (count := min(USUAL_FOLDS, np.bincount(target.strata(USUAL_FOLDS)).max())) < 2:
        return None
    folds, predictions = stratified(target, count, seed), np.empty_like(values)
    for fold, site in set(zip(folds.tolist(), sites.tolist(), strict=True)):
        known = own if (own := (folds != fold) & (sites == site)).any() else folds != fold
        predictions[(folds == fold) & (sites == site)] = values[known].sum(axis=0) / weights[known].sum()
    scores = resampled.scores(predictions, only_main=True)
    return Estimate.of(scores[MAIN[target.task]]) if scores else None


def robustness_index(vectors: np.ndarray, classes: np.ndarray, sites: np.ndarray, k: int | None = None) -> float | None:
    """PathoROB's. Of the neighbours that share either a patient's class or site, the share that have the class.

    Without `k`, it takes the number of neighbours that predicts the class best.
    """
    sizes = [k] if k else [size for size in _NEIGHBOURS if size < len(vectors)]
    nearest = NearestNeighbors(n_neighbors=sizes[-1], metric="cosine").fit(vectors).kneighbors(return_distance=False)
    votes = np.eye(classes.max() + 1)[classes[nearest]].cumsum(axis=1).argmax(axis=2)
    nearest = nearest[:, : max(sizes, key=lambda size: balanced_accuracy_score(classes, votes[:, size - 1]))]
    same_class, same_site = classes[nearest] == classes[:, None], sites[nearest] == sites[:, None]
    by_class, by_site = (same_class & ~same_site).sum(), (~same_class & same_site).sum()
    return float(by_class / (by_class + by_site)) if by_class + by_site else None
