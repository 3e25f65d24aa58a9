"""The statistics on made-up cohorts, where the truth is known. The tests run smaller versions."""

import sys
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing import get_context
from timeit import timeit

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.measure import print_table
from wsi_features.base.cores import usable_cores
from wsi_features.evaluation.statistics.intervals import Scorer
from wsi_features.evaluation.statistics.metrics import MAIN, main_ratios
from wsi_features.training.folds import Folds, stratified
from wsi_features.training.models import model_called
from wsi_features.training.models.protocol import FittingTask, ModelInputs
from wsi_features.training.targets import Target

TASKS = ("two classes", "a rare class", "three classes", "regression", "survival")
_WIDTH = 32
_POPULATION = 3000
_UNEQUAL = (0.55, 0.02, 0.3, 0.05, 0.08)  # each fold's share of the patients, as when sites are held out
_WIDE = 512


@dataclass
class MemoryBags:
    rows: list

    def __post_init__(self):
        self.counts = np.array([len(bag) for bag in self.rows])
        self.means = np.stack([bag.mean(axis=0) for bag in self.rows])

    def scaling(self, bags):
        rows = np.concatenate([self.rows[bag] for bag in bags])
        return rows.mean(axis=0), np.where(rows.std(axis=0) > 0, rows.std(axis=0), 1)

    def blocks(self, bag):
        return iter([self.rows[bag]])

    def take(self, bag, rows):
        return self.rows[bag][rows]


def made_up(kind, count, signal, random, width=_WIDTH):
    """Draw bags of four patches, and a target that their first value predicts as strongly as `signal` says."""
    hidden = random.standard_normal(count)
    if kind == "regression":
        target = Target(kind, hidden)
    elif kind == "survival":
        times = random.exponential(np.exp(-hidden))
        censored = random.exponential(2, count)
        target = Target(kind, np.minimum(times, censored), events=times < censored)
    else:
        cuts = {"two classes": [0.5], "a rare class": [0.85], "three classes": [1 / 3, 2 / 3]}[kind]
        target = Target("classification", np.quantile(hidden, cuts).searchsorted(hidden), list("abc")[: len(cuts) + 1])
    rows = random.standard_normal((count, 4, width), np.float32)
    rows[..., 0] += signal * hidden[:, None]
    return MemoryBags(list(rows)), target


def cross_validate(name, bags, target, folds, seed):
    """Return the predictions by repeat and bag, and each fold's model."""
    model = model_called(name)
    inputs = ModelInputs(bags=bags)
    patients = np.arange(len(target.values))
    predictions = np.empty((*folds.assigned.shape, target.width))
    states = []
    for repeat, numbers in enumerate(folds.numbers):
        for fold in range(len(folds.names)):
            splits = folds.inner_splits(np.flatnonzero(numbers != fold), target, patients, seed + len(states))
            states.append(model.fit(inputs, FittingTask(target=target, splits=splits, seed=seed + len(states))).state)
            predictions[repeat, numbers == fold] = _apply(
                model, states[-1], bags, np.flatnonzero(numbers == fold), target
            )
    return predictions, states


def _apply(model, state, bags, chosen, target):
    return target.predictions(np.stack([model.apply(state, ModelInputs(bags=bags), bag).outputs for bag in chosen]))


def trial(seed, kind, signal, name="linear", count=100, repeats=1, fixed=False):
    """Say whether the interval misses the truth, and whether that of the difference of two like encoders does."""
    random = np.random.default_rng(seed)
    bags, target = made_up(kind, count, signal, random)
    assigned = np.stack([stratified(target, 5, seed * repeats + number) for number in range(repeats)])
    folds = Folds(np.where(assigned < 2, "test", "train") if fixed else assigned.astype(str), fixed, np.arange(count))
    tested = np.flatnonzero(folds.numbers[0] >= 0)
    scorer = Scorer(target.of(tested), tested, seed)
    metric = MAIN[target.task]
    predictions, states = cross_validate(name, bags, target, folds, seed)
    score = scorer.main(predictions[:, tested], folds.numbers[:, tested])
    truth = 0.5
    if signal or kind == "regression":  # what these very models achieve on a large new cohort
        new_bags, new_target = made_up(kind, _POPULATION, signal, random)
        scores = [_true_score(name, state, new_bags, new_target) for state in states]
        weights = [_weight(target.of(row == fold)) for row in folds.numbers for fold in range(len(folds.names))]
        truth = np.average(scores, weights=weights)
    found = score.estimate(metric)
    if signal:
        return not found.low <= truth <= found.high, np.nan
    other = cross_validate(name, made_up(kind, count, 0, random)[0], target, folds, seed)[0]
    difference = score.minus(scorer.main(other[:, tested], folds.numbers[:, tested]), metric)
    return not found.low <= truth <= found.high, not difference.low <= 0 <= difference.high


def ridge_trial(seed, kind, signal, count=100):
    """Like `trial`, with unequal folds and wide features, for a ridge regression that is solved in one step."""
    random = np.random.default_rng(seed)
    bags, target = made_up(kind, count, signal, random, _WIDE)
    folds = np.searchsorted(np.cumsum(_UNEQUAL), (np.arange(count) + 0.5) / count)
    scorer = Scorer(target, np.arange(count), seed)
    metric = MAIN[target.task]
    predictions, models = _ridge_folds(bags.means, target, folds)
    score = scorer.main(predictions[None], folds[None])
    found = score.estimate(metric)
    truth = 0.5
    if signal or kind == "regression":
        new_means, new_target = _population(kind, signal)
        scores = [_score_of(new_target, new_means @ slopes + offset) for slopes, offset in models]
        truth = np.average(scores, weights=[_weight(target.of(folds == fold)) for fold in np.unique(folds)])
    other = _ridge_folds(made_up(kind, count, 0, random, _WIDE)[0].means, target, folds)[0]
    difference = score.minus(scorer.main(other[None], folds[None]), metric)
    return not found.low <= truth <= found.high, np.nan if signal else not difference.low <= 0 <= difference.high


@cache
def _population(kind, signal):
    bags, target = made_up(kind, _POPULATION // 2, signal, np.random.default_rng(10**6), _WIDE)
    return bags.means, target


def _ridge_folds(means, target, folds):
    predictions = np.empty((len(folds), target.width))
    models = []
    for fold in np.unique(folds):
        known = target.of(folds != fold)
        if target.task == "survival":  # the events beyond those that are expected in that time
            wanted = -known.loss(np.zeros((len(known.values), 1)))[1]
        else:
            wanted = np.eye(target.width)[known.values] if target.classes else known.values[:, None]
        centre = means[folds != fold].mean(axis=0)
        rows = means[folds != fold] - centre
        kernel = rows @ rows.T
        slopes = rows.T @ np.linalg.solve(
            kernel + kernel.diagonal().mean() * np.eye(len(rows)), wanted - wanted.mean(0)
        )
        models.append((slopes, wanted.mean(0) - centre @ slopes))
        predictions[folds == fold] = means[folds == fold] @ slopes + models[-1][1]
    return predictions, models


def _weight(target):
    """Count a fold's comparable pairs, or for numbers its patients."""
    count = len(target.values)
    if target.task == "regression":
        return count
    ratios = main_ratios(target, np.zeros((count, target.width)), np.ones((1, count), np.float32))
    return sum(ratio.denominator[0] for ratio in ratios)


def _true_score(name, state, bags, target):
    predictions = _apply(model_called(name), state, bags, range(len(bags.rows)), target)
    return _score_of(target, predictions)


def _score_of(target, predictions):
    if target.task == "regression":
        return 1 - ((predictions[:, 0] - target.values) ** 2).mean() / target.values.var()
    ratios = main_ratios(target, predictions, np.ones((1, len(predictions)), np.float32))
    return np.mean([ratio.numerator / ratio.denominator for ratio in ratios])


def _one_thread():
    import torch
    from scipy import optimize  # noqa: F401  so that its BLAS is limited too

    torch.set_num_threads(1)
    threadpool_limits(1)


def intervals(root, arguments):
    trials = arguments.trials or 400
    cases = [(kind, signal, {}) for kind in TASKS for signal in (0, 0.5)]
    cases += [("two classes", 1.5, {}), ("two classes", 0, {"repeats": 3}), ("two classes", 0, {"fixed": True})]
    cases += [("two classes", signal, {"name": "attention"}) for signal in (0, 0.5) if arguments.with_attention]
    rows = []
    with get_context("spawn").Pool(usable_cores(), _one_thread) as pool:
        for kind, signal, options in cases:
            misses = np.mean(pool.map(partial(trial, kind=kind, signal=signal, **options), range(trials)), 0)
            design = ", ".join(f"{name}={value}" for name, value in options.items())
            rows.append(
                [kind, signal or "none", design, *("" if np.isnan(share) else f"{share:.1%}" for share in misses)]
            )
            print(rows[-1], file=sys.stderr, flush=True)
        for kind in TASKS:
            for signal in (0, 2):
                misses = np.mean(pool.map(partial(ridge_trial, kind=kind, signal=signal), range(trials)), 0)
                shares = ("" if np.isnan(share) else f"{share:.1%}" for share in misses)
                rows.append([kind, signal or "none", "ridge, wide features, unequal folds", *shares])
    header = ["Task", "Signal", "Design", "The interval misses the truth", "That of a difference misses 0"]
    print_table(f"100 patients, {trials} trials", header, rows)
    _time_intervals()


def _time_intervals():
    from sklearn.metrics import average_precision_score, roc_auc_score

    random = np.random.default_rng(0)
    target = Target("classification", np.arange(1000) % 2, ["a", "b"])
    shares = target.predictions(random.standard_normal((1000, 2)))

    def ours():
        scorer = Scorer(target, np.arange(1000))
        scorer.scores(shares[None], shares.argmax(axis=1)[None], np.arange(1000)[None] // 200)

    def with_scikit_learn():
        for weights in random.poisson(1, (1000, 1000)):
            for metric in (roc_auc_score, average_precision_score):
                metric(target.values, shares[:, 1], sample_weight=weights)

    our_seconds = min(timeit(ours, number=1) for _ in range(3))
    their_seconds = timeit(with_scikit_learn, number=1)
    header = ["All metrics, ms", "Two metrics by scikit-learn, ms", "Ratio"]
    print_table(
        "1,000 resamples of 1,000 patients",
        header,
        [[f"{1000 * our_seconds:.0f}", f"{1000 * their_seconds:,.0f}", f"{their_seconds / our_seconds:.0f}"]],
    )
