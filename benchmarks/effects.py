"""How often the interval of the image's ratio misses the truth, on made-up cohorts. The tests run a smaller version."""

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.measure import print_table
from wsi_features.evaluation.effects import IMAGE, effects_of
from wsi_features.evaluation.scored import scored_cases
from wsi_features.evaluation.statistics.ratios import coefficients, has_event
from wsi_features.training.targets import Target

_WIDTH = 32
_FOLDS = 5
_POPULATION = 3000


def made_up(kind, count, signal, random):
    """Draw features, an age, and an outcome that follows the age, and the first feature as strongly as `signal`."""
    features = random.standard_normal((count, _WIDTH))
    age = random.standard_normal(count)
    risk = signal * features[:, 0] + 0.5 * age
    if kind == "two classes":
        return features, age, Target("classification", (random.random(count) < expit(risk)).astype(int), ["a", "b"])
    times = random.exponential(np.exp(-risk))
    censored = random.exponential(1, count)
    return features, age, Target("survival", np.ceil(20 * np.minimum(times, censored)), events=times < censored)


def _slopes(features, target):
    outcome = has_event(target)
    if target.task == "survival":
        outcome = outcome - target.values / target.values.mean() / 2
    return np.linalg.solve(features.T @ features + 100 * np.eye(_WIDTH), features.T @ (outcome - outcome.mean()))


def _rows(target, scores):
    if target.task == "survival":
        return {"label": target.values, "event": target.events, "prediction": scores, "risk_group": "low"}
    labels = np.array(target.classes)[target.values]
    return {"label": labels, "prediction": "a", "p_a": expit(-scores), "p_b": expit(scores)}


def trial(seed, kind, signal, repeats=1, count=200):
    """Cross-validate a ridge regression. Say whether the adjusted interval misses, as it is and without widening."""
    random = np.random.default_rng(seed)
    features, age, target = made_up(kind, count, signal, random)
    parts = []
    models = []
    for repeat in range(repeats):
        folds = random.permutation(count) % _FOLDS
        slopes = np.array([_slopes(features[folds != fold], target.of(folds != fold)) for fold in range(_FOLDS)])
        models.append(slopes / np.linalg.norm(slopes, axis=1, keepdims=True))
        scores = (features * slopes[folds]).sum(axis=1) + folds  # each fold has its own offset
        about = {"encoder": "e", "model": "m", "case_id": np.arange(count).astype(str), "covariate:age": age}
        parts.append(pd.DataFrame(about | {"fold": folds.astype(str), "repeat": repeat} | _rows(target, scores)))
    table = pd.concat(parts, ignore_index=True)
    (estimates,) = effects_of(scored_cases(table), table, print).values()
    image = next(effect for effect in estimates if effect.term == IMAGE and effect.adjusted)
    truth = _true_coefficient(kind, signal, models, random) if signal else 0
    distance = abs(np.log(image.ratio.value) - truth) / np.log(image.ratio.high / image.ratio.value)
    return distance > 1, distance * np.sqrt(image.variance_factor) > 1


def _true_coefficient(kind, signal, models, random):
    """Find what these very models achieve on a large new cohort."""
    features, age, target = made_up(kind, _POPULATION, signal, random)
    scores = sum((features * slopes[random.integers(_FOLDS, size=_POPULATION)]).sum(axis=1) for slopes in models)
    return coefficients(target, np.column_stack([scores / scores.std(), age]))[0].value


def effects(root, arguments):
    trials = arguments.trials or 200
    rows = []
    for kind in ("survival", "two classes"):
        for signal, repeats in ((0, 1), (0, 3), (0.7, 1)):
            missed = np.mean([trial(seed, kind, signal, repeats) for seed in range(trials)], axis=0)
            rows.append([kind, signal, repeats, *(f"{1 - share:.1%}" for share in missed)])
    print_table("The image's ratio", ["Outcome", "Signal", "Repeats", "Covered", "Without widening"], rows)
