"""Whether features are like those that a model or a map was fitted to."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from wsi_features.cohort.feature_sets import FeatureSet
from wsi_features.encoders.catalogue.names import is_own_code
from wsi_features.encoders.catalogue.presets import canonical_name
from wsi_features.errors import RunError
from wsi_features.store.files import read_json
from wsi_features.store.recipe import Recipe

Record = Mapping[str, Any]


def record_of(features: FeatureSet, width: int) -> dict[str, Any]:
    """Describe the features, so that others can be compared with them or made like them. It holds no path."""
    record = {"encoder": features.label, "width": width, **features.identity}
    named = (read_json(features.folder.origin_path) or {}).get("encoder", "") if features.is_ours else ""
    if named and is_public(named):
        record["named"] = named
    return record


def is_public(named: str) -> bool:
    """Whether an encoder's name means the same on every machine, and so is neither a path nor the user's code."""
    return not is_own_code(named) and not named.removeprefix("hf:").startswith(("/", ".", "~"))


def match_features(
    records: Sequence[Record], sets: Sequence[FeatureSet], warn: Callable[[str], None], whose: str = "model"
) -> dict[str, FeatureSet]:
    """Find, by the name of each recorded encoder, the features that are made as its were."""
    by_name = {record["encoder"]: record for record in records}
    matched, refusals = {}, []
    for name, record in by_name.items():
        is_one_to_one = len(sets) == len(by_name) == 1
        namesakes = [item for item in sets if is_one_to_one or last_name(item.label) == last_name(name)]
        namesakes.sort(key=lambda item: item.label != name)
        compared = {item: _compared(record, item) for item in namesakes}
        fitting = next((item for item in namesakes if not compared[item][0]), None)
        if fitting is None:
            why = "are absent"
            if namesakes:
                why = f"were made with another recipe: {'; '.join(compared[namesakes[0]][0])}"
            refusals.append(f"The {whose}'s features, {name}, {why}.")
            continue
        matched[name] = fitting
        if slight := compared[fitting][1]:
            warn(f"{fitting.label} differs from the {whose}'s features too slightly to matter: {'; '.join(slight)}.")
        if "recipe" not in record or not fitting.is_ours:
            warn(f"Another tool's files have no recipe, so nothing shows that {fitting.label} is as the {whose}'s.")
    if not matched:
        remedy = "Give predict the slides, which it extracts as the model needs."
        raise RunError(" ".join(refusals), remedy if whose == "model" else "Extract them with the same options.")
    for text in refusals:
        warn(f"{text} That {whose} is left out.")
    return matched


def last_name(label: str) -> str:
    return canonical_name(label.rpartition("/")[2].removeprefix("features_"))


def _compared(record: Record, features: FeatureSet) -> tuple[list[str], list[str]]:
    """List the differences that matter, and those that do not."""
    if "recipe" in record and features.is_ours:
        return features.recipe.compared_with(Recipe.from_json(record["recipe"], "the model"))
    now = dict(features.identity)
    if "width" not in now:
        now["width"] = max((file.width for file in features.files().values()), default=record["width"])
    names = [name for name in ("width", "extractor", "grid") if name in record and name in now]
    return [f"{name} was {record[name]} and is now {now[name]}" for name in names if now[name] != record[name]], []
