"""effects.csv, recomputed from predictions.csv with lifelines and statsmodels, as the manual describes it."""

import h5py
import lifelines
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from scipy.stats import norm

import wsi_features
from benchmarks import effects as simulation
from tests.training.cohorts import judged
from wsi_features.base.errors import RunError
from wsi_features.evaluation import curves
from wsi_features.evaluation.tables import write_tables
from wsi_features.pages.results.survival_figures import time_ticks

pytestmark = pytest.mark.filterwarnings("ignore:Starting with pandas version")  # inside lifelines


def made_up(kind="survival", count=120, folds=4, repeats=1):
    """Draw a table with tied times, events at time 0, and folds that have their own offset and scale."""
    random = np.random.default_rng(0)
    hidden = random.standard_normal(count)
    cases = pd.DataFrame({"case_id": [f"P{number:03}" for number in range(count)]})
    cases["age"] = np.round(60 + 4 * hidden + 9 * random.standard_normal(count))
    cases["stage"] = random.choice(["I", "II", "III"], count)
    if kind == "survival":
        cases["label"] = np.floor(8 * random.exponential(np.exp(-hidden)))
        cases["event"] = (random.random(count) < 0.7).astype(int)
    else:
        cases["label"] = np.where(random.random(count) < expit(hidden), "mutant", "wild")
    parts = []
    for repeat in range(repeats):
        numbers = random.permutation(count) % folds
        scores = (hidden + random.standard_normal(count)) * (1 + numbers) / 3 + numbers
        answers = {"prediction": scores} if kind == "survival" else {"p_mutant": expit(scores)}
        parts.append(cases.assign(model="m", repeat=repeat, fold=numbers, **answers))
    return pd.concat(parts, ignore_index=True)


def written_effects(table, root, **options):
    write_tables(judged(table, root=root, **options), [])
    return pd.read_csv(root / "effects.csv").set_index(["term", "adjusted"])


def by_patient(table):
    scores = table["prediction"] if "event" in table else logit(table["p_mutant"])
    in_fold = scores.groupby([table[title] for title in ("repeat", "fold") if title in table])
    image = ((scores - in_fold.transform("mean")) / in_fold.transform("std")).groupby(table["case_id"]).mean()
    return table.groupby("case_id").first().assign(image=image / image.std())


def assert_as_refitted(effects, patients, terms, *, adjusted, factor=1.8):
    """Fit the terms with another library, and compare. The image's variance is widened by `factor`."""
    patients = patients.dropna(subset=terms)
    columns = pd.get_dummies(patients[terms], prefix_sep="=", drop_first=True, dtype=float)
    if "event" in patients:
        fit = lifelines.CoxPHFitter().fit(columns.join(patients[["label", "event"]]), "label", "event")
        values = fit.params_
        errors = fit.standard_errors_
    else:
        fit = sm.GLM(patients["label"] == "mutant", sm.add_constant(columns), sm.families.Binomial()).fit()
        values = fit.params
        errors = fit.bse

    for term in columns:
        error = errors[term] * np.sqrt(factor if term == "image" else 1)
        ratios = np.exp(values[term] + np.array([0, -1.96, 1.96]) * error)
        p_value = 2 * norm.sf(abs(values[term]) / error)
        row = effects.loc[term, adjusted]
        assert row[["ratio", "low", "high"]].tolist() == pytest.approx(ratios.tolist(), rel=1e-3)
        assert row["p"] == pytest.approx(p_value, rel=1e-2)


@pytest.mark.parametrize("kind", ["survival", "two classes"])
@pytest.mark.parametrize(("folds", "repeats"), [(1, 1), (4, 2)])
def test_the_ratios_follow_from_the_table(tmp_path, kind, folds, repeats):
    table = made_up(kind, folds=folds, repeats=repeats)
    table.loc[table["case_id"] < "P007", "age"] = np.nan
    table.loc[table["case_id"] > "P116", "stage"] = None

    effects = written_effects(table, tmp_path, covariate=("age", "stage"))

    patients = by_patient(table)
    factor = 1.8 if folds > 1 else 1
    for term in ("image", "age", "stage"):
        assert_as_refitted(effects, patients, [term], adjusted=False, factor=factor)
    assert_as_refitted(effects, patients, ["image", "age", "stage"], adjusted=True, factor=factor)
    assert effects.loc["image", "patients"].tolist() == [120, 110]  # seven lack an age, and three a stage
    assert set(effects.loc["stage=III", "unit"]) == {"against I"}


@pytest.mark.parametrize("kind", ["survival", "two classes"])
def test_a_class_without_events_has_no_ratio_and_spoils_no_other(tmp_path, kind):
    table = made_up(kind)
    has_no_event = table["event"] == 0 if kind == "survival" else table["label"] == "wild"
    rare = table.index[has_no_event][:4]
    table.loc[rare, "stage"] = "Benign"  # the first in the alphabet, but no fit reference

    effects = written_effects(table, tmp_path, covariate=("stage",))

    assert effects.loc["stage=Benign", "ratio"].isna().all()
    assert effects.loc["stage=Benign", "note"].str.contains("no finite ratio").all()
    assert_as_refitted(effects, by_patient(table).query("stage != 'Benign'"), ["image", "stage"], adjusted=True)


@pytest.mark.parametrize("kind", ["survival", "two classes"])
def test_a_perfect_score_has_no_ratio(tmp_path, kind):
    table = made_up(kind, folds=1)
    if kind == "survival":
        table = table.assign(label=np.arange(120), prediction=-np.arange(120))
    else:
        table["p_mutant"] = table["p_mutant"] / 10 + 0.8 * (table["label"] == "mutant")

    assert written_effects(table, tmp_path, covariate=("age",)).loc["image", "ratio"].isna().all()


def test_covariates_that_repeat_each_other_or_do_not_vary(tmp_path):
    table = made_up().assign(months=lambda table: 12 * table["age"], sex="female")

    effects = written_effects(table, tmp_path, covariate=("age", "months", "sex"))

    notes = effects.xs(True, level="adjusted")["note"].dropna().to_dict()
    assert notes == {
        "age": "other terms repeat it",
        "months": "other terms repeat it",
        "sex=female": "it does not vary",
    }
    patients = by_patient(table)
    expected = lifelines.CoxPHFitter().fit(patients[["image", "age", "label", "event"]], "label", "event")
    assert effects.loc["image", True]["ratio"] == pytest.approx(expected.hazard_ratios_["image"], rel=1e-3)


def test_a_skewed_covariate_in_a_small_unit(tmp_path):
    table = made_up()
    table["psa"] = np.round(1e3 * np.exp(table["age"] / 5 - 12))
    effects = written_effects(table, tmp_path, covariate=("psa",))
    assert_as_refitted(effects, by_patient(table), ["image", "psa"], adjusted=True)


def test_too_few_events_give_no_ratio(tmp_path):
    table = made_up().assign(event=(np.arange(120) < 8).astype(int))
    effects = written_effects(table, tmp_path, covariate=("age", "stage"))
    assert effects.loc["image", "note"].fillna("").tolist() == ["", "too few events for 4 terms"]


def test_a_patient_counts_once_however_many_slides(tmp_path):
    table = made_up()
    slides = pd.concat([table.assign(slide_id=table["case_id"] + letter) for letter in "abc"])

    once = written_effects(table, tmp_path, covariate=("age", "stage"))
    thrice = written_effects(slides, tmp_path, covariate=("age", "stage"))
    pd.testing.assert_frame_equal(thrice, once, rtol=1e-4)

    result = judged(slides)
    assert sum(len(group.times) for group in curves.risk_curves(result.scored, result.models[0]).values()) == 120


def test_a_model_with_covariates_is_no_image_and_new_sites_have_their_own_term(tmp_path):
    table = made_up()
    table = table.assign(new_sites_fold=table["fold"], new_sites_prediction=-table["prediction"])
    models = pd.concat([table.assign(model=name) for name in ("m", "clinical", "m+clinical")])

    effects = written_effects(models, tmp_path)

    assert set(effects["model"]) == {"m"}
    assert effects["ratio"].tolist() == pytest.approx(effects["ratio"].iloc[0] ** np.array([1, -1]))
    assert [term for term, _ in effects.index] == ["image", "image_new_sites"]


def test_only_our_own_file_is_replaced_or_removed(tmp_path):
    written_effects(made_up(), tmp_path)
    write_tables(judged(made_up().drop(columns="event"), root=tmp_path), [])
    assert not (tmp_path / "effects.csv").exists()

    (tmp_path / "evaluation.json").write_text('{"format_version": 1}')
    (tmp_path / "effects.csv").write_text("covariate,HR\n")
    with pytest.raises(RunError, match=r"effects\.csv is not as wsi-features wrote it"):
        wsi_features.evaluate(made_up(), to=tmp_path)
    assert (tmp_path / "effects.csv").read_text() == "covariate,HR\n"


@pytest.mark.parametrize(("name", "words"), [("time", "cannot be a covariate"), ("grade", "No table has a column")])
def test_evaluate_refuses_a_covariate(name, words):
    with pytest.raises(RunError, match=words):
        judged(made_up(), covariate=(name,))


def test_the_bands_are_those_of_lifelines():
    result = judged(made_up())
    model = result.models[0]
    for name, group in curves.risk_curves(result.scored, model).items():
        target = result.target.of(model.is_high_risk == (name == "High risk"))
        fit = lifelines.KaplanMeierFitter().fit(target.values, target.events)
        expected = fit.survival_function_.join(fit.confidence_interval_).loc[group.curve.x[1:]].to_numpy()
        assert np.column_stack([group.curve.y, group.low, group.high])[1:] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("title", "longest", "horizon", "expected"),
    [
        ("OS_months", 150, None, [0, 24, 48, 72, 96, 120, 144]),
        ("OS_months", 110, 60, [0, 20, 40, 60, 80, 100]),
        ("days", 1500, None, [0, 365, 730, 1095, 1460]),
        ("Time", 9.5, None, [0, 2, 4, 6, 8]),
        ("Time", 100, 7, [7, 20, 40, 60, 80, 100]),
    ],
)
def test_the_times_on_the_axis(title, longest, horizon, expected):
    assert time_ticks(title, longest, horizon) == expected


@pytest.mark.slow
def test_the_interval_holds_on_noise():
    missed, missed_unwidened = np.mean([simulation.trial(seed, "two classes", 0) for seed in range(80)], axis=0)
    assert missed < 0.09 < missed_unwidened


def test_train_evaluate_and_predict_give_the_effects(tmp_path):
    cases = made_up(count=90)
    cases.loc[:2, "age"] = np.nan
    (tmp_path / "features").mkdir()
    for case in cases.itertuples():
        with h5py.File(tmp_path / "features" / f"{case.case_id}.h5", "w") as file:
            file["features"] = np.random.default_rng(case.Index).normal(case.prediction, 1, (4, 8)).astype("f4")
    cases["cohort"] = np.where(cases.index < 50, "old", "new")
    clinical = cases.rename(columns={"label": "months"})[["case_id", "months", "event", "age", "stage", "cohort"]]
    clinical.to_csv(tmp_path / "clinical.csv", index=False)
    outcome = {"clinical": tmp_path / "clinical.csv", "time": "months", "event": "event"}
    model = tmp_path / "model"

    wsi_features.train(
        tmp_path / "features", to=model, covariate=["age", "stage"], model="linear", where="cohort=old", **outcome
    )
    wsi_features.predict(
        model, tmp_path / "features", tmp_path / "new", where="cohort=new", clinical=outcome["clinical"]
    )

    for root, factor in ((model, 1.8), (tmp_path / "new", 1)):
        table = pd.read_csv(root / "predictions.csv").query("model == 'linear'").fillna({"fold": 0})
        table.columns = table.columns.str.removeprefix("covariate:")
        effects = pd.read_csv(root / "effects.csv").set_index(["term", "adjusted"])
        assert_as_refitted(effects, by_patient(table), ["image", "age", "stage"], adjusted=True, factor=factor)
        expected = clinical.set_index("case_id").loc[table["case_id"]]
        np.testing.assert_array_equal(table["age"], expected["age"])
        assert table["stage"].tolist() == expected["stage"].tolist()
        assert list(root.glob("figures/*-linear-effects.svg"))

    written_effects(pd.read_csv(model / "predictions.csv", dtype=str), tmp_path)
    assert (tmp_path / "effects.csv").read_text() == (model / "effects.csv").read_text()
