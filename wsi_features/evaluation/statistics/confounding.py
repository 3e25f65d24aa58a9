"""Whether a model could be learning the hospital or the scanner, and not the disease."""

import numpy as np

from wsi_features.evaluation.statistics.intervals import SEED, Estimate, Scorer
from wsi_features.evaluation.statistics.metrics import MAIN
from wsi_features.training.folds import USUAL_FOLDS, stratified
from wsi_features.training.targets import Target

_NEIGHBOURS = (1, 3, 5, 7, 9, 11, 15, 21, 31, 51)


def site_alone(target: Target, patients: np.ndarray, sites: np.ndarray, seed: int = SEED) -> Estimate | None:
    """Score predicting for each case what is usual at its site, in folds of its own. Return None for too few cases."""
    order = np.argsort(patients, kind="stable")  # so that the order of the rows decides nothing
    target = target.of(order)
    patients = np.unique(patients[order], return_inverse=True)[1]
    sites = sites[order]
    largest_stratum = np.bincount(target.strata(USUAL_FOLDS)).max()
    fold_count = min(USUAL_FOLDS, largest_stratum, len(set(patients)))
    if fold_count < 2:
        return None
    values = _outcome_columns(target)
    _, site_numbers = np.unique(sites, return_inverse=True)
    folds = stratified(target, fold_count, seed, patients)
    predictions = np.empty(values.shape)
    for fold in range(fold_count):
        is_tested = folds == fold
        means = _site_means(values[~is_tested], site_numbers[~is_tested], site_numbers.max() + 1)
        predictions[is_tested] = means[site_numbers[is_tested]]
    score = Scorer(target, patients, seed).main(predictions[None], folds[None])
    return score.estimate(MAIN[target.task]) if score else None


def _outcome_columns(target: Target) -> np.ndarray:
    """Turn each case's outcome into a row of numbers that can be averaged."""
    if target.task == "survival":
        _, gradient = target.loss(np.zeros((len(target.values), 1)))
        return -gradient  # the events beyond those that are expected in that time
    if target.classes:
        return np.eye(target.width)[target.values]
    return target.values[:, None]


def _site_means(values: np.ndarray, sites: np.ndarray, site_count: int) -> np.ndarray:
    """Estimate each site's mean, drawn to the overall mean unless the sites differ by more than chance gives.

    Plain means would be worse than chance where the sites are balanced: leaving one out tips its site the other way.
    """
    sizes = np.bincount(sites, minlength=site_count)
    overall = values.mean(axis=0)
    totals = np.stack([np.bincount(sites, column, site_count) for column in (values - overall).T], axis=1)
    offsets = totals / np.maximum(sizes, 1)[:, None]
    between = sizes @ offsets**2
    seen = np.count_nonzero(sizes)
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

    combinations = set(zip(classes, sites, strict=True))
    if len(combinations) <= max(len(set(classes)), len(set(sites))):
        return None
    sizes = [size for size in _NEIGHBOURS if size < len(vectors)]
    search = NearestNeighbors(n_neighbors=sizes[-1], metric="cosine").fit(vectors)
    nearest = search.kneighbors(return_distance=False)
    votes = np.eye(classes.max() + 1)[classes[nearest]].cumsum(axis=1)
    winners = votes.argmax(axis=2)  # by patient and number of neighbours
    best_size = max(sizes, key=lambda size: balanced_accuracy_score(classes, winners[:, size - 1]))
    nearest = nearest[:, :best_size]
    same_class = classes[nearest] == classes[:, None]
    same_site = sites[nearest] == sites[:, None]
    by_class = (same_class & ~same_site).sum()
    by_site = (~same_class & same_site).sum()
    if by_class + by_site == 0:
        return None
    return float(by_class / (by_class + by_site))
