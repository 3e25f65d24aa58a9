"""results.html: the page of a training, a prediction or an evaluation."""

import base64
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from wsi_features.evaluation.curves import confusion
from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.scored import ModelResult
from wsi_features.evaluation.statistics.metrics import CHANCE, TITLES
from wsi_features.pages.rendering import render
from wsi_features.pages.results import answers, verdicts
from wsi_features.pages.results.figure_files import remove_other_figures
from wsi_features.pages.results.gallery import gallery_methods, gallery_of
from wsi_features.pages.results.heatmaps import heatmap_path
from wsi_features.pages.results.methods import method_paragraphs
from wsi_features.pages.results.misses import misses_of
from wsi_features.pages.results.paths import without_paths
from wsi_features.store.files import write_text

_LISTED = 200


def write_results(result: Evaluation, warnings: Sequence[str]) -> Path:
    """Write the page and its figures into the result's folder, and return the page's path."""
    models = answers.shown_order(result)
    all_answers = answers.answers_of(result) if answers.is_prediction(result) else []
    figures = _figures(result)
    remove_other_figures(result.folder, {figure["name"] for figure in figures})
    gallery = gallery_of(result, models)
    text = render(
        "results.html",
        result=result,
        is_prediction=answers.is_prediction(result),
        warnings=[without_paths(text) for text in warnings],
        titles=TITLES,
        chance=CHANCE[result.main],
        figures=figures,
        for_research=answers.FOR_RESEARCH,
        expectation=verdicts.expectation(result, models[0]),
        site_verdicts=verdicts.site_verdicts(result),
        untested_sites=verdicts.untested_sites(result),
        chosen=_listing(result, models[0], [answer for answer in all_answers if answer.is_chosen]),
        items=[_details(result, model, all_answers) for model in models],
        gallery=gallery,
        methods=method_paragraphs(result) + gallery_methods(gallery),
    )
    path = result.folder.root / "results.html"
    write_text(path, text, result.folder.work)
    return path


def write_summary(root: Path, results: Mapping[str, Evaluation], failures: Mapping[str, str]) -> Path:
    """Write the page that lists several labels' results."""
    text = render(
        "summary.html",
        results=results,
        failures={label: without_paths(reason) for label, reason in failures.items()},
        titles=TITLES,
        has_new_sites=any(result.new_site_metrics for result in results.values()),
        expectations={label: verdicts.expectation(result, result.models[0]) for label, result in results.items()},
    )
    path = root / "results.html"
    write_text(path, text)
    return path


def _figures(result: Evaluation) -> list[dict[str, Any]]:
    if not any(result.metrics.values()):
        return []
    from wsi_features.pages.results.figures import write_figures  # Matplotlib is slow to import

    return [
        figure._asdict() | {"address": f"data:image/svg+xml;base64,{base64.b64encode(figure.svg).decode()}"}
        for figure in write_figures(result)
    ]


def _details(result: Evaluation, model: ModelResult, all_answers: list[answers.ShownAnswer]) -> dict[str, Any]:
    """Give what the page shows in one model's section."""
    is_scored = bool(result.metrics[model])
    other_answers = [answer for answer in all_answers if answer.model is model and not answer.is_chosen]
    return {
        "model": model,
        "calls": _calls(result, model) if is_scored and result.target.classes else [],
        "misses": misses_of(result, model) if is_scored else [],
        "subgroups": {title: groups for (owner, title), groups in result.subgroups.items() if owner is model},
        "listing": _listing(result, model, other_answers),
    }


def _listing(result: Evaluation, model: ModelResult, listed: list[answers.ShownAnswer]) -> dict[str, Any] | None:
    if not listed:
        return None
    return {
        "model": model,
        "answers": [(answer, _heatmap_links(result.folder.root, answer)) for answer in listed[:_LISTED]],
        "has_more": len(listed) > _LISTED,
        "testing": answers.testing_in_words(result, model),
    }


def _heatmap_links(root: Path, answer: answers.ShownAnswer) -> dict[str, str]:
    model = answer.model
    paths = {name: heatmap_path(root, model.encoder, model.model, name, answer.is_chosen) for name in answer.slides}
    return {name: quote(os.fsencode(path.relative_to(root))) for name, path in paths.items() if path.exists()}


def _calls(result: Evaluation, model: ModelResult) -> list[dict[str, Any]]:
    designs = {"Calls": model}
    if model.new_sites:
        designs = {"Calls at the same sites": model, "Calls with the sites held out": model.new_sites}
    target = result.target
    return [
        {"title": title, "table": confusion(target, tested), "rule": verdicts.rule_for_calls(target, tested)}
        for title, tested in designs.items()
    ]
