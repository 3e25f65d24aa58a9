"""Whether the page, the figures, the methods and the terminal say what the result's tables say."""

import html
import json
import re
import shutil
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest

from tests.support import forge_features
from wsi_features import evaluate, predict, train
from wsi_features.cli.main import main
from wsi_features.evaluation.judging import Evaluation
from wsi_features.pages.results import write_summary

pytestmark = pytest.mark.xdist_group("results")
NUMBER = re.compile(r"(?<![\w.-])[-+]?\d+(?:\.\d+)?(?:e-\d+)?(?![\w%])")


def cohort(out, count=96, prefix="s", seed=0):
    """The features hold only the hospital, and the hospital nearly gives the label."""
    random = np.random.default_rng(seed)
    sites = np.arange(count) % 6
    rows = random.standard_normal((count, 4, 8)).astype(np.float32)
    rows[np.arange(count), :, sites] += 4
    is_ill = (sites % 2 == 1) ^ (np.arange(count) // 6 % 6 == 0)
    columns = {
        "case_id": [f"{prefix}_{number}" for number in range(count)],
        "state": np.where(is_ill, "tumour", "normal"),
        "site": np.array(list("ABCDEF"))[sites],
        "age": random.integers(30, 80, count),
        "sex": random.choice(["female", "male"], count),
        "days": (1 + random.exponential(np.where(sites % 2, 100, 900))).round(),
        "dead": (random.random(count) < 0.8).astype(int),
    }
    features = {f"{prefix}{number:03}": of_slide for number, of_slide in enumerate(rows)}
    forge_features(out, "resnet18", features, columns)
    return out


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    cohort(folder / "out")
    options = {"model": "linear", "folds": 3, "repeats": 2, "where": "age>20", "subgroup": "sex"}
    train(folder / "out", "state", folder / "model", **options)
    return folder


def part(folder, start="<header>", end='<section id="methods">'):
    """Cut the markup between two marks out of the results page."""
    page = (folder / "results.html").read_text()
    begin = page.index(start)
    return page[begin : page.index(end, begin + 1)]


def words(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def methods(folder):
    return words(part(folder, '<section id="methods">', "</section>"))


def interval(folder, metric):
    (row,) = (row for row in json.loads((folder / "metrics.json").read_text()) if row["metric"] == metric)
    return "{value:.3f} ({low:.3f} to {high:.3f})".format(**row)


def unexplained_numbers(folder):
    """List the page's numbers that its tables do not hold. The calls and the misses have their own test."""
    stored = []
    for name in ("metrics.json", "checks.json"):
        json.loads((folder / name).read_text(), parse_float=stored.append, parse_int=stored.append)
    effects = pd.read_csv(folder / "effects.csv")[["ratio", "low", "high", "p", "patients"]]
    stored += [*effects.stack().dropna(), 0.001]  # a smaller p is shown as <0.001
    known = set()
    for form in ("{:.3f}", "{:.2f}", "{:.3g}", "{:.2g}"):
        known |= {form.format(float(value)) for value in stored}
    known |= set(NUMBER.findall((folder / "table1.csv").read_text().replace(",", " ")))

    markup = re.sub(r'<td class="number" style.*?</td>|<div class="miss">\s*<p>.*?</p>', "", part(folder))
    text = re.sub(r"\d+ repeats|is 0.5\.|0 is chance and 1 is perfect", "", words(markup))
    shown = NUMBER.findall(text)
    assert len(shown) > 30
    return [number for number in shown if number not in known]


def test_every_number_is_one_of_the_tables(folder):
    assert unexplained_numbers(folder / "model") == []


def test_calls_thresholds_and_misses_are_those_of_all_repeats(folder):
    table = pd.read_csv(folder / "model/predictions.csv")
    page = part(folder / "model")

    shown = [int(count) for count in re.findall(r'<td class="number" style.*?>(\d+)<', page)]
    crossed = [pd.crosstab(table.label, table[title]) for title in ("prediction", "new_sites_prediction")]
    wanted = [counts.reindex(columns=counts.index, fill_value=0) for counts in crossed]
    assert shown == np.ravel(wanted).tolist()
    assert sum(shown) == 2 * 2 * 96  # two tables, each of two repeats

    named = re.findall(r"0\.\d+", re.search(r"tumour is positive, and is called .*", page)[0])
    assert set(named) == {f"{table.threshold.min():.3g}", f"{table.threshold.max():.3g}"}

    misses = re.findall(r"(s_\d+) : It is (\w+), .*? in (\d) of 2 repeats .*? is ([\d.e-]+)\)", words(page))
    assert len(misses) == 6
    for name, truth, wrong, chance in misses:
        rows = table[table.case_id == name]
        assert int(wrong) == (rows.prediction != truth).sum()
        assert chance == f"{rows[f'p_{truth}'].mean():.3g}"


def test_both_figures_stand_side_by_side(folder):
    model = folder / "model"
    usual = interval(model, "auroc")
    held_out = interval(model, "auroc_new_sites")
    assert float(usual[:5]) > float(held_out[:5]) + 0.1

    headline = words(part(model, '<div id="headline">', "<section"))
    assert headline.startswith(held_out[:5])
    assert f"At a new hospital, expect AUROC {held_out}" in headline
    for text in (headline, methods(model), (model / "figures/resnet18-linear-roc.svg").read_text()):
        assert usual in text
        assert held_out in text
    assert "Sites held out" in (model / "figures/comparison.svg").read_text()
    assert "did not help" not in part(model)
    for text in ('column "state"', 'condition "age>20"', "comparable pairs"):
        assert text in methods(model)


def test_a_widened_p_value_says_so_and_older_figures_go(folder, tmp_path, capsys):
    to = shutil.copytree(folder / "model", tmp_path / "model")
    shutil.copy(to / "figures/resnet18-linear-roc.svg", to / "figures/figure_2.svg")
    options = ["--time=days", "--event=dead", "--model=linear", "--folds=3", "--repeats=2", "--overwrite"]
    assert main(["train", str(folder / "out"), f"--to={to}", *options]) == 0

    printed = " ".join(capsys.readouterr().out.split())
    figure = (to / "figures/resnet18-linear-kaplan-meier.svg").read_text()
    for text in (printed, part(to), figure):
        assert re.search(r"og-rank p = \S+ \(widened", text)
        assert interval(to, "c_index_new_sites") in text
    assert "At the same sites" in figure
    assert "The worst misses, at the same sites" in part(to)
    assert "Efron" in methods(to)
    assert unexplained_numbers(to) == []

    names = {path.stem for path in (to / "figures").iterdir()}
    assert names == {"comparison", "figure_2", "flow", "resnet18-linear-effects", "resnet18-linear-kaplan-meier"}


def test_a_prediction_says_how_the_model_did_and_marks_its_own_patients(folder, tmp_path):
    predict(folder / "model", folder / "out", tmp_path / "p", where="age>77")
    answer = words(part(tmp_path / "p", '<section id="answer">', "</section>"))
    count = len(pd.read_csv(tmp_path / "p/predictions.csv"))

    assert count > 0
    assert answer.count("The model was fitted to this patient") == count
    for metric in ("auroc", "auroc_new_sites"):
        assert interval(folder / "model", metric) in answer
    assert "among the training patients, and so not scored" in methods(tmp_path / "p")
    assert 'id="headline"' not in part(tmp_path / "p")


def test_a_prediction_gives_one_answer_and_the_other_models_apart(tmp_path, capsys):
    out = cohort(tmp_path / "out", 144)
    train(out, "age", tmp_path / "model", model="linear", folds=2, covariate="sex", where="site=A")
    for prefix in "mn":
        new = cohort(tmp_path / prefix, 1, prefix, seed=ord(prefix))
        capsys.readouterr()
        assert main(["predict", str(tmp_path / "model"), str(new), f"--to={tmp_path / 'p'}"]) == 0

    printed = capsys.readouterr().out
    assert printed.count("n_0:") == 1
    assert "m_0" not in printed
    assert "In cross-validation on 24 patients" in printed

    answer = part(tmp_path / "p", '<section id="answer">', "</section>")
    assert re.findall(r"<tr><td>(\w+)", answer) == ["n_0", "m_0"]
    page = part(tmp_path / "p")
    assert page.count("Another model: ") == 2
    links = re.findall(r'href="(heatmaps/.*?)"', page)
    assert len(set(links)) == 4
    assert all((tmp_path / "p" / unquote(link)).exists() for link in links)


def test_a_table_alone_gives_the_same_headline(folder, tmp_path):
    evaluate(folder / "model/predictions.csv", to=tmp_path / "e")
    marks = ('<div id="headline">', '<div class="totals">')
    assert part(tmp_path / "e", *marks) == part(folder / "model", *marks)
    assert interval(folder / "model", "auroc_new_sites") in methods(tmp_path / "e")


def test_the_summary_of_several_labels_has_both_figures(folder, tmp_path):
    table = pd.read_csv(folder / "model/predictions.csv")
    mixed = table.drop(columns=[title for title in table if title.startswith("new_sites_")])
    results = {name: Evaluation(rows, tmp_path / name, print) for name, rows in (("a", table), ("b", mixed))}

    text = words(write_summary(tmp_path, results, {}).read_text())
    assert f"{interval(folder / 'model', 'auroc')} {interval(folder / 'model', 'auroc_new_sites')}" in text
    assert "a, by resnet18, linear: At a new hospital, expect" in text
    assert "b, by resnet18, linear: The site alone predicts the outcome, so do not expect this AUROC" in text


def test_the_methods_name_the_chosen_patches(tmp_path):
    out = cohort(tmp_path / "out", 36)
    assert main(["map", str(out), "--name=kinds", "--clusters=3"]) == 0
    name = pd.read_csv(out / "resnet18/maps/kinds/areas.csv").groupby("class").patches.sum().idxmin()
    train(out, "age", tmp_path / "model", model="linear", folds=2, outside=f"kinds:{name}")
    assert f'The patches inside regions of the class "kinds:{name}" were left out.' in methods(tmp_path / "model")
