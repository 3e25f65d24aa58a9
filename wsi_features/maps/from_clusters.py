"""A map of clusters. The nearest centre is a linear function of the features, so it stays put as slides are added."""

import numpy as np

from wsi_features.base.errors import RunError
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.pictures.feature_space import fit_clusters, spaced_rows
from wsi_features.maps.layer import Layer


def cluster(features: FeatureSet, count: int) -> Layer:
    """Cluster a sample of the patches, and return the layer whose highest score is the nearest centre's."""
    fit = fit_clusters(spaced_rows(features, features.slide_ids), count)
    if len(fit.centres) < count:
        raise RunError(f"There are only {len(fit.centres)} different patches.", "Give fewer --clusters.")
    weights = fit.centres @ fit.components.axes.T
    biases = -weights @ fit.components.mean - (fit.centres**2).sum(axis=1) / 2
    about = {"method": "clusters", "classes": [str(number + 1) for number in range(count)]}
    return Layer(about, np.array([weights / fit.variance], np.float32), np.array([biases / fit.variance], np.float32))
