"""Whether features are like those that a model was trained on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from wsi_features.cohort.feature_sets import FeatureSet
from wsi_features.encoders.catalogue.presets import canonical_name
from wsi_features.errors import RunError
from wsi_features.learning.evaluation import NO_ENCODER
from wsi_features.learning.trained import TrainedArm
from wsi_features.store.recipe import Recipe


def match_features(
    arms: Sequence[TrainedArm], sets: Sequence[FeatureSet], warn: Callable[[str], None]
) -> dict[str, FeatureSet]:
    """Find, by the name of each encoder that was trained on, the features that are made as its were."""
    records = {arm.record["encoder"]: arm.record for arm in arms if arm.record["encoder"] != NO_ENCODER}
    matched, refusals = {}, []
    for name, record in records.items():
        is_one_to_one = len(sets) == len(records) == 1
        namesakes = [item for item in sets if is_one_to_one or _last_name(item.label) == _last_name(name)]
        namesakes.sort(key=lambda item: item.label != name)
        changes = {item: _differences(record, item) for item in namesakes}
        fitting = next((item for item in namesakes if not changes[item]), None)
        if fitting is None:
            why = f"were made with another recipe: {'; '.join(changes[namesakes[0]])}" if namesakes else "are absent"
            refusals.append(f"The model's features, {name}, {why}.")
            continue
        matched[name] = fitting
        if "recipe" not in record or not fitting.is_ours:
            warn(f"Another tool's files have no recipe, so nothing shows that {fitting.label} is as in training.")
    if not matched:
        raise RunError(" ".join(refusals), "Extract them with the options that the model's training.json records.")
    for text in refusals:
        warn(f"{text} That model is left out.")
    return matched


def _last_name(name: str) -> str:
    return canonical_name(name.rpartition("/")[2].removeprefix("features_"))


def _differences(record: Mapping[str, Any], features: FeatureSet) -> list[str]:
    if "recipe" in record and features.is_ours:
        return _comparable(features.recipe).differences(_comparable(Recipe.from_json(record["recipe"], "the model")))
    now = dict(features.identity)
    if "width" not in now:
        now["width"] = max((file.width for file in features.files().values()), default=record["width"])
    return [
        f"{name} was {record[name]} and is now {now[name]}"
        for name in ("width", "extractor", "grid")
        if name in record and now.get(name, record[name]) != record[name]
    ]


def _comparable(recipe: Recipe) -> Recipe:
    """Drop what may differ between two folders that one command made: an alias, and the edition of the tissue rules."""
    grid = {name: value for name, value in (recipe.patches.get("grid") or {}).items() if name not in ("rules", "nest")}
    return replace(recipe, encoder=canonical_name(recipe.encoder), patches=recipe.patches | {"grid": grid or None})
