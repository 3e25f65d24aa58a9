"""The numbers at a horizon on made-up cohorts, where the truth is known and most patients are censored."""

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.measure import print_table
from wsi_features.evaluation.horizon import AUC, BRIER, Horizon
from wsi_features.evaluation.scored import ModelResult
from wsi_features.training.baseline import BASELINE, event_chance, fit_baseline, hazard_by
from wsi_features.training.targets import Target

HORIZON = 60


def true_chances(risks, time=HORIZON):
    return 1 - np.exp(-((time / 110) ** 1.3) * np.exp(risks))


def made_up(count, random):
    """Draw risks, true times, and what is seen of them. The outcome at the horizon is unknown for six in ten."""
    risks = random.standard_normal(count)
    times = 110 * (random.exponential(size=count) / np.exp(risks)) ** (1 / 1.3)
    last_visits = random.exponential(50, count)
    return risks, times, Target("survival", np.minimum(times, last_visits), events=times <= last_visits)


def model_of(risks, chances):
    zeros = np.zeros((1, len(risks)), int)
    return ModelResult(
        encoder="none",
        model="true",
        folds=zeros,
        predictions=risks[None, :, None],
        calls=zeros,
        thresholds=zeros,
        event_chances=chances[None],
    )


def trials(count, patients=300, seed=0):
    """Return the truth of each number, and its estimate with the interval in each trial."""
    random = np.random.default_rng(seed)
    risks, times, _ = made_up(400_000, random)
    has_event = times <= HORIZON
    truths = {
        AUC: roc_auc_score(has_event, risks),
        BRIER: np.mean((true_chances(risks) - has_event) ** 2),
        "observed share": has_event.mean(),
        "observed share at the highest risks": has_event[risks > np.quantile(risks, 0.8)].mean(),
    }
    found = {name: [] for name in truths}
    for _ in range(count):
        risks, _, target = made_up(patients, random)
        horizon = Horizon(target, np.arange(patients), HORIZON)
        model = model_of(risks, true_chances(risks))
        for name, score in horizon.scores(model).items():
            found[name].append(score.estimate(name))
        found["observed share"].append(horizon.observed)
        groups = horizon.calibration[model].groups
        if len(groups) == 5 and groups[-1].observed:
            found["observed share at the highest risks"].append(groups[-1].observed)
    return {name: (truth, np.array(found[name])) for name, truth in truths.items()}


def baseline_errors(count, patients=300, seed=0):
    """Return by how much the probability of a patient with a risk of 0 is off in each trial."""
    random = np.random.default_rng(seed)
    errors = []
    for _ in range(count):
        risks, _, target = made_up(patients, random)
        state = {BASELINE: fit_baseline(target, risks, np.arange(patients))}
        errors.append(event_chance(0, hazard_by([state], HORIZON)) - true_chances(0))
    return np.array(errors)


def horizon(root, arguments):
    rows = []
    for name, (truth, estimates) in trials(1000).items():
        values, low, high = estimates.T
        covered = np.mean((low <= truth) & (truth <= high))
        rows.append([name, f"{truth:.3f}", f"{values.mean():.3f}", f"{covered:.1%} of {len(values)}"])
    errors = baseline_errors(1000)
    rows.append(["p_event at a risk of 0", f"{true_chances(0):.3f}", f"{true_chances(0) + errors.mean():.3f}", ""])
    print_table("At a horizon", ["Number", "Truth", "Mean estimate", "Intervals that hold the truth"], rows)
