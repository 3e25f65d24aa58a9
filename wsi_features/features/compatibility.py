"""Whether features are like those that a model or a map was fitted to."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.encoders.catalogue.names import is_user_code
from wsi_features.encoders.catalogue.presets import canonical_name
from wsi_features.features.feature_file import FeatureFile
from wsi_features.features.feature_sets import FeatureSet
from wsi_features.features.foreign.feature_set import UNKNOWN
from wsi_features.features.foreign.names import preset_called
from wsi_features.features.samples import sample_of
from wsi_features.store.files import read_json
from wsi_features.store.recipe import Recipe

FeatureRecord = Mapping[str, Any]
_SCALE_TOLERANCE = 1.25  # scanners of one magnification differ by less, and the next magnification by 2


def record_of(features: FeatureSet, width: int, bags: Sequence[FeatureFile] = ()) -> dict[str, Any]:
    """Describe the features, so that others can be compared with them or made like them. It holds no path.

    `bags` are the files that a model of whole bags is fitted to, for which it matters whether they are samples.
    """
    record = {"encoder": features.label, "width": width, **features.identity}
    sample = sample_of(bags)
    if sample:
        record["sample"] = sample
        if features.is_ours:
            record["recipe"] = features.recipe.as_stored(sample)
    if features.is_ours:
        origin = read_json(features.folder.origin_path) or {}
        named = origin.get("encoder", "")
        if named and is_public(named):
            record["named"] = named
    elif features.recipe.encoder != UNKNOWN:
        record["stated"] = [features.recipe.encoder, features.recipe.pooling]
    if not _has_our_grid(record):
        sides = _sides(features).values()
        if sides:
            record["patch_microns"] = [round(min(sides), 1), round(max(sides), 1)]
    return record


def is_public(named: str) -> bool:
    """Whether an encoder's name means the same on every machine, and so is neither a path nor the user's code."""
    return not is_user_code(named) and not named.removeprefix("hf:").startswith(("/", ".", "~"))


def match_features(
    records: Sequence[FeatureRecord], sets: Sequence[FeatureSet], warn: Callable[[str], None], whose: str = "model"
) -> dict[str, FeatureSet]:
    """For each recorded encoder, find the set of features that was made in the same way."""
    by_name = {record["encoder"]: record for record in records}
    matched = {}
    refusals = []
    is_one_to_one = len(sets) == len(by_name) == 1
    for name, record in by_name.items():
        candidates = [features for features in sets if is_one_to_one or last_name(features.label) == last_name(name)]
        candidates.sort(key=lambda features: features.label != name)
        changes: dict[FeatureSet, list[str]] = {}
        slight_changes: dict[FeatureSet, list[str]] = {}
        for features in candidates:
            changes[features], slight_changes[features] = differences(record, features)
        compatible = [features for features in candidates if not changes[features]]
        if not compatible:
            why = "are absent"
            if candidates:
                why = f"were made with another recipe: {'; '.join(changes[candidates[0]])}"
            refusals.append(f"The {whose}'s features, {name}, {why}.")
            continue
        fitting = compatible[0]
        matched[name] = fitting
        slight = slight_changes[fitting]
        if slight:
            warn(f"{fitting.label} differs from the {whose}'s features too slightly to matter: {'; '.join(slight)}.")
        unknown = unstated(record, fitting)
        if unknown:
            warn(f"Nothing shows that {fitting.label} has the {unknown} of the {whose}'s features.")
    if not matched:
        remedy = "Make them as in training, or give predict the slides, which it extracts as the model needs."
        raise RunError(" ".join(refusals), remedy if whose == "model" else "Extract them with the same options.")
    for text in refusals:
        warn(f"{text} That {whose} is left out.")
    return matched


def last_name(label: str) -> str:
    """Return the encoder's usual name from a label, which may have folders and TRIDENT's prefix before it."""
    return canonical_name(label.rpartition("/")[2].removeprefix("features_"))


def differences(record: FeatureRecord, features: FeatureSet) -> tuple[list[str], list[str]]:
    """List the differences that matter, and those that do not. All that both sides state is compared."""
    if "recipe" in record and features.is_ours:
        changes, slight = features.recipe.compared_with(Recipe.from_json(record["recipe"], "the model"))
        if changes or _has_our_grid(record):
            return changes, slight
        return list(_scale_changes(record, features)), slight
    width = max((file.width for file in features.files().values()), default=record["width"])
    before = {"width": record["width"], **_stated(record)}
    now = {"width": width, **_stated_by(features, width)}
    changes = [
        f"{name} was {before[name]} and is now {now[name]}"
        for name in before
        if name in now and now[name] != before[name]
    ]
    return [*changes, *_scale_changes(record, features)], []


def unstated(record: FeatureRecord, features: FeatureSet) -> str:
    """Name what cannot be compared, since one side does not state it. The text is empty if nothing is lacking."""
    lacking = []
    if "encoder" not in _stated(record) or "encoder" not in _stated_by(features, record["width"]):
        lacking.append("encoder")
    is_tiled_alike = _has_our_grid(record) and features.is_ours
    if not is_tiled_alike and not (_recorded_sides(record) and _sides(features)):
        lacking.append("scale")
    return " and ".join(lacking)


def _has_our_grid(record: FeatureRecord) -> bool:
    return "recipe" in record and bool(record["recipe"]["patches"].get("grid"))


def _stated_by(features: FeatureSet, width: int) -> dict[str, str]:
    stated = [features.recipe.encoder, features.recipe.pooling]
    return _stated({"encoder": features.label, "width": width, "stated": stated})


def _stated(record: FeatureRecord) -> dict[str, str]:
    """Read the encoder and the pooling, as far as the recipe, the files or TRIDENT's name of the folder tell them."""
    folder = record["encoder"].rpartition("/")[2]
    encoder, pooling = record.get("stated") or (UNKNOWN, UNKNOWN)
    if "recipe" in record:
        encoder = record["recipe"]["encoder"]
        pooling = record["recipe"]["pooling"]
    elif encoder == UNKNOWN:
        extractor = record.get("extractor")
        names = [extractor] if extractor else record["encoder"].split("/")[::-1]
        preset, preset_pooling = preset_called("stamp" if extractor else "trident", names, record["width"])
        if preset:
            encoder = preset.name
            pooling = preset_pooling or UNKNOWN
        elif extractor:
            encoder = extractor
        elif re.search(r"px_\d+px_overlap/features_", record["encoder"]):
            encoder = folder
    # STAMP adds a digest of its code to the name, and our export may add our own name.
    encoder = last_name(re.sub(r"(-[0-9a-f]{8}|_wsi_features)$", "", encoder)).lower()
    return {name: value for name, value in (("encoder", encoder), ("pooling", pooling)) if value != UNKNOWN}


def _sides(features: FeatureSet) -> dict[str, float]:
    """Give each slide's patch side in µm, where that is known."""
    return {name: file.field_of_view for name, file in features.whole.files().items() if file.field_of_view}


def _recorded_sides(record: FeatureRecord) -> Sequence[float]:
    if "patch_microns" in record:
        return record["patch_microns"]
    grid = record["recipe"]["patches"].get("grid") if "recipe" in record else record.get("grid")
    if grid and grid.get("mpp"):
        return [grid["patch_size"] * grid["mpp"]]
    return []


def _scale_changes(record: FeatureRecord, features: FeatureSet) -> Iterator[str]:
    trained = _recorded_sides(record)
    if not trained:
        return
    low = min(trained) / _SCALE_TOLERANCE
    high = max(trained) * _SCALE_TOLERANCE
    odd = {name: side for name, side in _sides(features).items() if not low <= side <= high}
    if odd:
        was = " to ".join(dict.fromkeys(f"{side:.0f}" for side in trained))
        name = min(odd)
        yield f"a patch was {was} µm wide and is now {odd[name]:.0f} µm in {len(odd):,} slide(s), such as {name}"
