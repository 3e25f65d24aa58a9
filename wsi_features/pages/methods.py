"""What was done: as a table of facts, and in words that can be pasted into a paper."""

import tomllib
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from wsi_features.encoders.catalogue.presets import Preset, canonical_name, presets
from wsi_features.encoders.slide.methods import methods
from wsi_features.extraction.grid_choice import stored_tiling
from wsi_features.extraction.status import tiling_of
from wsi_features.features.feature_sets import FeatureSet, OwnFeatures, PatchSet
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
        known = {"Patches": "another tool's", "Encoder": patch_set.recipe.encoder, "Notes": " ".join(patch_set.notes)}
        return known | {"wsi-features version": f"this page is by {__version__}"}
    tiling, runs = _tiling(patch_set), _runs(patch_set)
    facts = {"Patches": _grid(tiling) if tiling else "from the given bags"}
    if _is_of_tiles(patch_set):
        facts["Patches"] = "pre-cut tiles"
    if tiling:
        facts["Tissue"] = _tissue(tiling)
    if isinstance(patch_set, OwnFeatures):
        folder, recipe = patch_set.folder, patch_set.recipe
        if sample := describe_samples(patch_set.files().values()):
            facts["Sample"] = sample
        facts["Encoder"] = (
            f"{folder.name}, with {recipe.pooling} pooling, in {recipe.precision}, stored as {recipe.stored_dtype}"
        )
        if ".py:" in (origin := str((read_json(folder.origin_path) or {}).get("encoder"))):
            facts["Function"] = Path(origin).name
        facts["Weights"] = (
            f"{_weights(runs) or 'the encoder function'}; SHA-256 {recipe.model.get('weights_sha256', _UNKNOWN)}"
        )
        facts["Preprocessing"] = _preprocessing(recipe.preprocessing, recipe.patches)
    libraries = (f"{name} {number}" for run in runs for name, number in run["libraries"].items())
    dates = [run["date"][:10] for run in runs]
    return facts | {
        "wsi-features version": f"{_each(run['wsi_features'] for run in runs)}; this page is by {__version__}",
        "Dates": " to ".join(dict.fromkeys(dates[:1] + dates[-1:])) or _UNKNOWN,
        "Devices": _each(run["device"] for run in runs),
        "Libraries": _each(libraries),
    }


def features_paragraph(patch_set: PatchSet, vectors: Collection[str] | None = None) -> str:
    """Describe how the features were made. `vectors` names the methods to mention, if not all that the folder has."""
    patch_set = _whole(patch_set)
    if isinstance(patch_set, FeatureSet) and not patch_set.is_ours:
        return _foreign_paragraph(patch_set, vectors)
    tiling, runs = _tiling(patch_set), _runs(patch_set)
    versions = _each(run["wsi_features"] for run in runs) if runs else "(its version was not recorded)"
    sentences = [f"Slides were processed with wsi-features {versions}."]
    if tiling:
        sentences.append(f"Tissue was {_tissue(tiling)}. It was cut into patches of {_grid(tiling)}.")
        entries = [patch_set.entry(slide_id) for slide_id in patch_set.slide_ids]
        if cores := sum(bool(entry.core) for entry in entries):
            sentences.append(f"{cores:,} of the slides were cores of tissue microarrays, each with the tissue in it.")
        if masks := sum(bool(entry.mask and not entry.core) for entry in entries):
            sentences.append(f"On {masks:,} slide(s), a given mask took the place of the tissue search.")
    elif _is_of_tiles(patch_set):
        sentences[0] = f"Pre-cut tiles were processed with wsi-features {versions}."
    else:
        sentences.append("The patches were those of existing coordinate files.")
    if isinstance(patch_set, OwnFeatures):
        folder, recipe, name = patch_set.folder, patch_set.recipe, canonical_name(patch_set.name)
        preset = _preset_used(name, folder)
        about = (
            _credited(
                _title(preset), name, preset.licence if "repository" in (runs or [{}])[-1] else "", _weights(runs)
            )
            if preset
            else name
        )
        sentences += _sample_sentences(patch_set)
        sentences.append(f"Each patch was {_preprocessing(recipe.preprocessing, recipe.patches)}.")
        sentences.append(f"It was embedded with {about}, in {recipe.precision}, with {recipe.pooling} pooling.")
        sentences += _vector_sentences(folder, vectors)
    return " ".join(sentences)


def _whole(patch_set: PatchSet) -> PatchSet:
    return patch_set.whole if isinstance(patch_set, FeatureSet) else patch_set


def _foreign_paragraph(features: FeatureSet, vectors: Collection[str] | None) -> str:
    stated = features.identity
    encoder = f" with {stated['extractor']}" if "extractor" in stated else ""
    grid = ", of patches of {patch_size} px at {mpp:g} µm/px".format(**stated["grid"]) if "grid" in stated else ""
    first = (
        f'The features "{features.name}" ({stated["width"]:,} values a patch) were made by another tool{encoder}{grid}.'
    )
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
    how = (
        f"the model {tiling.tissue.rpartition(':')[0]}"
        if tiling.tissue
        else "its colour and texture, leaving out pen marks"
    )
    steps = [f"found by {how}"]
    steps += [f"cleared of artefacts by the model {tiling.artefacts.rpartition(':')[0]}"] if tiling.artefacts else []
    steps += [
        f"kept {side} the annotations of {' and '.join(names)}"
        for side in ("inside", "outside")
        if (names := getattr(tiling, side))
    ]
    sharp = f" and a sharpness of {tiling.min_sharpness:g}" if tiling.min_sharpness else ""
    return f"{', and '.join(steps)}; a patch needed {tiling.min_tissue:.0%} tissue{sharp}"


def _preprocessing(steps: dict[str, Any], patches: dict[str, Any]) -> str:
    words = {
        "icc": "converted to sRGB",
        "half_size": "decoded at half size",
        "stain": f"stain-normalised ({patches.get('stain', '').title()})",
    }
    done = [text for name, text in words.items() if patches.get(name)]
    done += [f"resized to {steps['resize']} px ({steps['interpolation']})"] if steps.get("resize") else []
    done += [f"cropped to {steps['crop']} px"] if steps.get("crop") not in (None, steps.get("resize")) else []
    mean, std = (", ".join(f"{value:.3g}" for value in steps[name]) for name in ("mean", "std"))
    return ", ".join([*done, f"{'and ' if done else ''}normalised with the mean ({mean}) and the deviation ({std})"])


def _preset_used(name: str, folder: EncoderFolder) -> Preset | None:
    # A user's own function may have a preset's name.
    origin = read_json(folder.origin_path) or {}
    return None if ".py:" in str(origin.get("encoder")) else presets().get(name)


def _title(preset: Preset) -> str:
    return preset.name if preset.about.startswith("The same") else preset.about.partition(",")[0]


def _weights(runs: list[dict[str, Any]]) -> str:
    last = runs[-1] if runs else {}
    if "repository" in last:
        return f"{last['repository']} at revision {last['revision'][:12]}"
    return "a local checkpoint" if "weights" in last else "" if runs else _UNKNOWN


def _vector_sentences(folder: EncoderFolder, wanted: Collection[str] | None) -> Iterator[str]:
    for vectors in (item for item in folder.all_vectors() if wanted is None or item.root.name in wanted):
        if isinstance(recipe := read_json(vectors.recipe_path), dict):
            name, each = recipe["method"], recipe.get("by", "slide")
            method = None if "code" in recipe and name not in ("titan", "prism") else methods().get(name, [None])[0]
            about = (
                _credited(method.about, f"slide.{name}", method.licence, _weights(runs_in(vectors.root)))
                if method
                else name
            )
            how = (
                f"as the {'mean' if name == 'mean' else 'maximum'} over its patches"
                if method and method.is_pooling
                else f"with {about}"
            )
            sample = (
                f", from at most {recipe['max_patches']:,} randomly chosen patches" if "max_patches" in recipe else ""
            )
            yield f"One vector for each {each} was made {how}{sample}."


def _credited(about: str, name: str, licence: str = "", weights: str = "") -> str:
    citation = next((text for text, names in _citations().items() if name in names), "")
    remarks = [citation, f"weights: {weights}" if weights else "", f"licence: {licence}" if licence else ""]
    return f"{about} ({'; '.join(filter(None, remarks))})" if any(remarks) else about


def _each(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values)) or _UNKNOWN


@cache
def _citations() -> dict[str, list[str]]:
    return tomllib.loads(asset("citations.toml"))
