"""results.html: the page of a training or a prediction."""

import base64
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from wsi_features.evaluation.judging import Evaluation
from wsi_features.evaluation.statistics.metrics import CHANCE, TITLES
from wsi_features.evaluation.tables import flow_of, mean_threshold
from wsi_features.pages.methods import features_paragraph
from wsi_features.pages.rendering import render
from wsi_features.pages.results.answers import FOR_RESEARCH, UNLIKE, answer_in_words
from wsi_features.pages.results.cases import misses_of
from wsi_features.pages.results.methods import study_paragraphs
from wsi_features.store.files import write_text
from wsi_features.training.predictions import Arm

_LISTED = 200


def write_results(result: Evaluation, warnings: Sequence[str]) -> Path:
    study = result.study
    sets = {
        arm.bags.features: [arm.record["settings"].get("vectors") or ""] for arm in result.predictions.arms if arm.bags
    }
    figures = _figures(result)
    text = render(
        "results.html",
        result=result,
        study=study,
        warnings=warnings,
        titles=TITLES,
        chance=CHANCE[result.main],
        flow=flow_of(study),
        figures=figures,
        for_research=FOR_RESEARCH,
        arms=[{"arm": arm, **_details(result, arm)} for arm in result.arms],
        methods=[*(features_paragraph(*item) for item in sets.items()), *filter(None, study_paragraphs(result))],
    )
    write_text(path := study.folder.root / "results.html", text, study.folder.work)
    return path


def write_summary(root: Path, results: Mapping[str, Evaluation], failures: Mapping[str, str]) -> Path:
    """Write the page that lists several labels' results."""
    text = render("summary.html", results=results, failures=failures, titles=TITLES)
    write_text(path := root / "results.html", text)
    return path


def _figures(result: Evaluation) -> list[dict[str, Any]]:
    if not any(result.metrics.values()):
        return []
    from wsi_features.pages.results.figures import write_figures  # Matplotlib is slow to import

    return [
        item._asdict() | {"address": f"data:image/svg+xml;base64,{base64.b64encode(item.svg).decode()}"}
        for item in write_figures(result)
    ]


def _details(result: Evaluation, arm: Arm) -> dict[str, Any]:
    study, target = result.study, result.study.target
    listed = []
    for bag, name in enumerate([] if study.folds else study.cases.ids[:_LISTED]):
        drawn = [own for own in study.cases.slides[bag] if (study.folder.heatmaps / f"{own}.png").exists()]
        heatmaps = {own: f"heatmaps/{quote(os.fsencode(own))}.png" for own in drawn}
        doubt = UNLIKE if arm.is_unlike(bag) else ""
        listed.append({"name": name, "answer": answer_in_words(study, arm, bag), "doubt": doubt, "heatmaps": heatmaps})
    confusion = None
    if target.classes and result.metrics[arm]:
        confusion = np.zeros((target.width, target.width), int)
        np.add.at(confusion, (target.values[study.is_scored], arm.calls(target)[0, study.labelled[study.is_scored]]), 1)
    return {
        "listed": listed,
        "confusion": confusion,
        "threshold": mean_threshold(study, arm.thresholds),
        "misses": misses_of(study, arm) if result.metrics[arm] else [],
        "subgroups": {title: groups for (own, title), groups in result.subgroups.items() if own is arm},
    }
