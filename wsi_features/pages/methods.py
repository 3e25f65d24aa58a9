"""How the features were made: as a table of facts, and in words that can be pasted into a paper."""

import tomllib
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from wsi_features.encoders.catalogue.presets import Preset, canonical_name, presets
from wsi_features.encoders.slide.methods import Method, methods
from wsi_features.extraction.grid_choice import stored_tiling
from wsi_features.extraction.status import tiling_of
from wsi_features.features.feature_sets import FeatureSet, NativeFeatures, PatchSet
from wsi_features.features.samples import describe_samples
from wsi_features.pages.rendering import asset
from wsi_features.slides.tissue.tiling import Tiling
from wsi_features.store.files import read_json
from wsi_features.store.folder import EncoderFolder
from wsi_features.store.runs import runs_in
from wsi_features.version import __version__

_UNKNOWN = "not recorded"


def facts_of(patch_set: PatchSet) -> dict[str, str]:
    """List how the features were made. The commands are left out, since they name private folders."""
    patch_set = _whole(patch_set)
    if isinstance(patch_set, FeatureSet) and not patch_set.is_ours:
        return {
            "Patches": "another tool's",
            "Encoder": patch_set.recipe.encoder,
            "Notes": " ".join(patch_set.notes),
            "wsi-features version": f"this page is by {__version__}",
        }
    tiling = _tiling(patch_set)
    runs = _runs(patch_set)
    facts = {"Patches": _grid(tiling) if tiling else "from the given bags"}
    if _is_of_tiles(patch_set):
        facts["Patches"] = "pre-cut tiles"
    if tiling:
        facts["Tissue"] = _tissue(tiling)
    if isinstance(patch_set, NativeFeatures):
        facts |= _encoder_facts(patch_set, runs)
    libraries = []
    for run in runs:
        libraries += [f"{name} {number}" for name, number in run["libraries"].items()]
    dates = [run["date"][:10] for run in runs]
    first_and_last = dict.fromkeys(dates[:1] + dates[-1:])
    return facts | {
        "wsi-features version": f"{_distinct(run['wsi_features'] for run in runs)}; this page is by {__version__}",
        "Dates": " to ".join(first_and_last) or _UNKNOWN,
        "Devices": _distinct(run["device"] for run in runs),
        "Libraries": _distinct(libraries),
    }


def _encoder_facts(features: NativeFeatures, runs: list[dict[str, Any]]) -> dict[str, str]:
    folder = features.folder
    recipe = features.recipe
    facts = {}
    sample = describe_samples(features.files().values())
    if sample:
        facts["Sample"] = sample
    facts["Encoder"] = (
        f"{folder.name}, with {recipe.pooling} pooling, in {recipe.precision}, stored as {recipe.stored_dtype}"
    )
    function = _users_function(folder)
    if function:
        facts["Function"] = Path(function).name
    weights = _weights(runs) or "the encoder function"
    facts["Weights"] = f"{weights}; SHA-256 {recipe.model.get('weights_sha256', _UNKNOWN)}"
    facts["Preprocessing"] = _preprocessing(recipe.preprocessing, recipe.patches)
    return facts


def features_paragraph(patch_set: PatchSet, vectors: Collection[str] | None = None) -> str:
    """Describe how the features were made. `vectors` names the methods to mention, if not all that the folder has."""
    patch_set = _whole(patch_set)
    if isinstance(patch_set, FeatureSet) and not patch_set.is_ours:
        return _foreign_paragraph(patch_set, vectors)
    tiling = _tiling(patch_set)
    runs = _runs(patch_set)
    versions = _distinct(run["wsi_features"] for run in runs) if runs else "(its version was not recorded)"
    sentences = [f"Slides were processed with wsi-features {versions}."]
    if tiling:
        sentences.append(f"Tissue was {_tissue(tiling)}. It was cut into patches of {_grid(tiling)}.")
        entries = [patch_set.entry(slide_id) for slide_id in patch_set.slide_ids]
        cores = len([entry for entry in entries if entry.core])
        if cores:
            sentences.append(f"{cores:,} of the slides were cores of tissue microarrays, each with the tissue in it.")
        masks = len([entry for entry in entries if entry.mask and not entry.core])
        if masks:
            sentences.append(f"On {masks:,} slide(s), a given mask took the place of the tissue search.")
    elif _is_of_tiles(patch_set):
        sentences[0] = f"Pre-cut tiles were processed with wsi-features {versions}."
    else:
        sentences.append("The patches were those of existing coordinate files.")
    if isinstance(patch_set, NativeFeatures):
        recipe = patch_set.recipe
        encoder = _encoder_in_words(patch_set, runs)
        sentences += _sample_sentences(patch_set)
        sentences.append(f"Each patch was {_preprocessing(recipe.preprocessing, recipe.patches)}.")
        sentences.append(f"It was embedded with {encoder}, in {recipe.precision}, with {recipe.pooling} pooling.")
        sentences += _vector_sentences(patch_set.folder, vectors)
    return " ".join(sentences)


def _encoder_in_words(features: NativeFeatures, runs: list[dict[str, Any]]) -> str:
    """Name the encoder, and credit it if it is a preset."""
    name = canonical_name(features.name)
    preset = presets().get(name)
    if not preset or _users_function(features.folder):  # a user's own function may have a preset's name
        return name
    is_from_hub = bool(runs) and "repository" in runs[-1]
    return _credited(_title(preset), name, preset.licence if is_from_hub else "", _weights(runs))


def _whole(patch_set: PatchSet) -> PatchSet:
    return patch_set.whole if isinstance(patch_set, FeatureSet) else patch_set


def _foreign_paragraph(features: FeatureSet, vectors: Collection[str] | None) -> str:
    stated = features.identity
    encoder = f" with {stated['extractor']}" if "extractor" in stated else ""
    grid = ""
    if "grid" in stated:
        grid = f", of patches of {stated['grid']['patch_size']} px at {stated['grid']['mpp']:g} µm/px"
    subject = f'The features "{features.name}" ({stated["width"]:,} values a patch)'
    first = f"{subject} were made by another tool{encoder}{grid}."
    return " ".join([first, *_sample_sentences(features), *_vector_sentences(features.folder, vectors)])


def _sample_sentences(features: FeatureSet) -> list[str]:
    sample = describe_samples(features.files().values())
    return [sample, "Any areas are estimated from that sample."] if sample else []


def _is_of_tiles(patch_set: PatchSet) -> bool:
    return any(patch_set.entry(slide_id).tiles for slide_id in patch_set.slide_ids)


def _tiling(patch_set: PatchSet) -> Tiling | None:
    return tiling_of(patch_set.recipe) if isinstance(patch_set, FeatureSet) else stored_tiling(patch_set.out)


def _runs(patch_set: PatchSet) -> list[dict[str, Any]]:
    return runs_in(patch_set.folder.root if isinstance(patch_set, FeatureSet) else patch_set.out.tiles.root)


def _grid(tiling: Tiling) -> str:
    overlap = f"an overlap of {tiling.overlap} px" if tiling.overlap else "no overlap"
    return f"{tiling.patch_size} px at {tiling.mpp:g} µm/px, with {overlap}"


def _tissue(tiling: Tiling) -> str:
    if tiling.tissue:
        steps = [f"found by the model {tiling.tissue.rpartition(':')[0]}"]
    else:
        steps = ["found by its colour and texture, leaving out pen marks"]
    if tiling.artefacts:
        steps.append(f"cleared of artefacts by the model {tiling.artefacts.rpartition(':')[0]}")
    for side, names in (("inside", tiling.inside), ("outside", tiling.outside)):
        if names:
            steps.append(f"kept {side} the annotations of {' and '.join(names)}")
    sharp = f" and a sharpness of {tiling.min_sharpness:g}" if tiling.min_sharpness else ""
    return f"{', and '.join(steps)}; a patch needed {tiling.min_tissue:.0%} tissue{sharp}"


def _preprocessing(steps: dict[str, Any], patches: dict[str, Any]) -> str:
    words = {
        "icc": "converted to sRGB",
        "half_size": "decoded at half size",
        "stain": f"stain-normalised ({patches.get('stain', '').title()})",
    }
    done = [text for name, text in words.items() if patches.get(name)]
    if steps.get("resize"):
        done.append(f"resized to {steps['resize']} px ({steps['interpolation']})")
    if steps.get("crop") not in (None, steps.get("resize")):
        done.append(f"cropped to {steps['crop']} px")
    mean = ", ".join(f"{value:.3g}" for value in steps["mean"])
    std = ", ".join(f"{value:.3g}" for value in steps["std"])
    normalised = f"normalised with the mean ({mean}) and the deviation ({std})"
    return f"{', '.join(done)}, and {normalised}" if done else normalised


def _users_function(folder: EncoderFolder) -> str | None:
    """Return the FILE.py:FUNCTION that made a folder's features, if one did."""
    origin = read_json(folder.origin_path) or {}
    encoder = str(origin.get("encoder"))
    return encoder if ".py:" in encoder else None


def _title(preset: Preset) -> str:
    return preset.name if preset.about.startswith("The same") else preset.about.partition(",")[0]


def _weights(runs: list[dict[str, Any]]) -> str:
    """Say where the last run's weights came from. It is blank if a user's function brought them."""
    if not runs:
        return _UNKNOWN
    last = runs[-1]
    if "repository" in last:
        return f"{last['repository']} at revision {last['revision'][:12]}"
    return "a local checkpoint" if "weights" in last else ""


def _vector_sentences(folder: EncoderFolder, wanted: Collection[str] | None) -> Iterator[str]:
    for vectors in folder.all_vectors():
        if wanted is not None and vectors.root.name not in wanted:
            continue
        recipe = read_json(vectors.recipe_path)
        if not isinstance(recipe, dict):
            continue
        how = _method_in_words(recipe, vectors.root)
        if "max_patches" in recipe:
            how += f", from at most {recipe['max_patches']:,} randomly chosen patches"
        yield f"One vector for each {recipe.get('by', 'slide')} was made {how}."


def _method_in_words(recipe: dict[str, Any], root: Path) -> str:
    """Say how the vectors in `root` were made, as in "as the mean over its patches"."""
    name = recipe["method"]
    method = _known_method(recipe)
    if not method:
        return f"with {name}"
    if method.is_pooling:
        return f"as the {'mean' if name == 'mean' else 'maximum'} over its patches"
    about = _credited(method.about, f"slide.{name}", method.licence, _weights(runs_in(root)))
    return f"with {about}"


def _known_method(recipe: dict[str, Any]) -> Method | None:
    name = recipe["method"]
    is_users_code = "code" in recipe and name not in ("titan", "prism")
    if is_users_code or name not in methods():
        return None
    return methods()[name][0]


def _credited(about: str, name: str, licence: str, weights: str) -> str:
    """Add a model's citation, weights and licence in brackets, as far as they are known."""
    citations = [text for text, names in _citations().items() if name in names]
    remarks = citations[:1]
    if weights:
        remarks.append(f"weights: {weights}")
    if licence:
        remarks.append(f"licence: {licence}")
    return f"{about} ({'; '.join(remarks)})" if remarks else about


def _distinct(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values)) or _UNKNOWN


@cache
def _citations() -> dict[str, list[str]]:
    return tomllib.loads(asset("citations.toml"))
