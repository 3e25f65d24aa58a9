"""The interval of a learning curve's last doubling, on made-up cohorts, for a ridge regression."""

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from benchmarks.measure import print_table
from benchmarks.simulations import made_up
from wsi_features.evaluation.learning_curve import gain_of
from wsi_features.evaluation.statistics.intervals import Scorer
from wsi_features.evaluation.statistics.metrics import MAIN
from wsi_features.training.folds import Folds, stratified
from wsi_features.training.learning_curve import smaller_folds

PATIENTS = 200
WIDTH = 64
TRIALS = 200
PENALTY = 1000  # a strong one leaves the most variance to cross-validation


def trial(seed, kind, signal, population):
    """Say whether the interval misses what the same models gain on new patients, and whether it lies above 0."""
    bags, target = made_up(kind, PATIENTS, signal, np.random.default_rng(seed), WIDTH)
    new_bags, new_target = population
    patients = np.arange(PATIENTS)
    whole = Folds(stratified(target, 5, seed)[None].astype(str), False, patients)
    half = next(folds for folds in smaller_folds(whole, target, patients, seed, print) if folds.percent == 50)
    scorer = Scorer(target, patients, seed)
    response = target.events - target.values if kind == "survival" else target.values
    scores = []
    truths = []
    for folds in (whole, half):
        predictions = np.zeros((1, PATIENTS, target.width))
        on_new = []
        for part in folds.parts:
            model = Ridge(PENALTY).fit(bags.means[part.known], response[part.known])
            predictions[0, part.tested, -1] = model.predict(bags.means[part.tested])
            on_new.append(roc_auc_score(new_target.values, model.predict(new_bags.means)) if signal else 0.5)
        scores.append(scorer.main(predictions, whole.numbers))
        truths.append(np.mean(on_new))
    gain = gain_of(scores[0], scores[1], MAIN[target.task])
    truth = truths[0] - truths[1]
    return truth, not gain.low <= truth <= gain.high, gain.low > 0


def learning_curve(*_):
    rows = []
    for kind, signal in (("two classes", 0), ("survival", 0), ("two classes", 0.5)):
        population = made_up(kind, 3000, signal, np.random.default_rng(TRIALS), WIDTH)
        truth, missed, helps = np.mean([trial(seed, kind, signal, population) for seed in range(TRIALS)], axis=0)
        rows.append([kind, signal, f"{truth:.3f}", f"{missed:.1%}", f"{helps:.1%}"])
    print_table(
        "A learning curve",
        ["", "Signal", "True gain", "The interval misses it", "More patients are said to help"],
        rows,
    )
