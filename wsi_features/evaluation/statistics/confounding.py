"""Whether a model could be learning the hospital or the scanner, and not the disease."""

import numpy as np

from wsi_features.evaluation.statistics.intervals import SEED, Estimate, Scorer
from wsi_features.evaluation.statistics.metrics import MAIN
from wsi_features.training.folds import USUAL_FOLDS, stratified
from wsi_features.training.targets import Target

_NEIGHBOURS = (1, 3, 5, 7, 9, 11, 15, 21, 31, 51)


def site_alone(target: Target, patients: np.ndarray, sites: np.ndarray, seed: int = SEED) -> Estimate | None:
    """Score predicting for each bag what is usual at its site, in folds of its own. None if there are too few bags."""
    order = np.argsort(patients, kind="stable")  # so that the order of the rows decides nothing
    target = target.of(order)
    patients = np.unique(patients[order], return_inverse=True)[1]
    sites = sites[order]
    count = min(USUAL_FOLDS, np.bincount(target.strata(USUAL_FOLDS)).max(), len(set(patients)))
    if count < 2:
        return None
    if target.task == "survival":  # the events beyond those that are expected in that time
        values = -target.loss(np.zeros((len(sites), 1)))[1]
    else:
        values = np.eye(target.width)[target.values] if target.classes else target.values[:, None]
    codes, folds = np.unique(sites, return_inverse=True)[1], stratified(target, count, seed, patients)
    predictions = np.empty(values.shape)
    for fold in range(count):
        predictions[folds == fold] = _site_means(values[folds != fold], codes[folds != fold], codes.max() + 1)[
            codes[folds == fold]
        ]
    score = Scorer(target, patients, seed).main(predictions[None], folds[None])
    return score.estimate(MAIN[target.task]) if score else None


def _site_means(values: np.ndarray, sites: np.ndarray, site_count: int) -> np.ndarray:
    """Estimate each site's mean, drawn to the overall mean unless the sites differ by more than chance gives.

    Plain means would be worse than chance where the sites are balanced: leaving one out tips its site the other way.
    """
    sizes, overall = np.bincount(sites, minlength=site_count), values.mean(axis=0)
    totals = np.stack([np.bincount(sites, column, site_count) for column in (values - overall).T], axis=1)
    offsets = totals / np.maximum(sizes, 1)[:, None]
    between, seen = sizes @ offsets**2, np.count_nonzero(sizes)
    if not 1 < seen < len(values):
        return np.tile(overall, (site_count, 1))
    within = np.maximum(((values - overall) ** 2).sum(axis=0) - between, 0) / (len(values) - seen)
    true_variance = np.maximum(between - (seen - 1) * within, 0) / (len(values) - sizes @ sizes / len(values))
    signal = sizes[:, None] * true_variance
    return overall + offsets * signal / np.maximum(signal + within, 1e-12)


def robustness_index(vectors: np.ndarray, classes: np.ndarray, sites: np.ndarray) -> float | None:
    """Compute PathoROB's index: of the neighbours that share either a patient's class or site, those with the class.

    It takes the number of neighbours that predicts the class best. It is undefined unless some site has two classes,
    and some class two sites.
    """
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.neighbors import NearestNeighbors

    if len(set(zip(classes, sites, strict=True))) <= max(len(set(classes)), len(set(sites))):
        return None
    sizes = [size for size in _NEIGHBOURS if size < len(vectors)]
    nearest = NearestNeighbors(n_neighbors=sizes[-1], metric="cosine").fit(vectors).kneighbors(return_distance=False)
    votes = np.eye(classes.max() + 1)[classes[nearest]].cumsum(axis=1).argmax(axis=2)
    nearest = nearest[:, : max(sizes, key=lambda size: balanced_accuracy_score(classes, votes[:, size - 1]))]
    same_class, same_site = classes[nearest] == classes[:, None], sites[nearest] == sites[:, None]
    by_class, by_site = (same_class & ~same_site).sum(), (~same_class & same_site).sum()
    return float(by_class / (by_class + by_site)) if by_class + by_site else None
