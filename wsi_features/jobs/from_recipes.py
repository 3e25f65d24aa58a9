"""The jobs that make features by a trained model's recipes, and the check that they do."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from wsi_features.base.errors import RunError, parsing
from wsi_features.base.options.extracting import POOLINGS, SEGMENTERS
from wsi_features.encoders.catalogue.presets import canonical_name, presets
from wsi_features.extraction.status import tiling_of
from wsi_features.features.compatibility import last_name
from wsi_features.jobs.job import Job
from wsi_features.store.recipe import Recipe

_PIXEL_SETTINGS = ("transparent", "icc", "fast_pixels", "half_size", "stain")


@dataclass(frozen=True)
class WantedFeatures:
    """The recipe of features that a model needs, and the options for making them that a recipe does not record."""

    recipe: Recipe
    encoder: str  # what to load, as --encoder names it
    options: Mapping[str, Any]  # the sample, the slide encoder, and the tissue models to load


def jobs_for(wanted: Sequence[WantedFeatures], weights: Sequence[str], **options: Any) -> list[Job]:
    """Plan one job for each set of encoders that can share their patches.

    `options` are extract's: they say which slides, where to, and on what. The recipes decide the rest.
    """
    first_grid = wanted[0].recipe.patches["grid"]
    has_several_grids = any(features.recipe.patches["grid"] != first_grid for features in wanted)
    groups: dict[str, list[WantedFeatures]] = {}
    for features in wanted:
        settings = _settings_of(features, has_several_grids)
        groups.setdefault(json.dumps(settings, sort_keys=True), []).append(features)
    jobs = []
    for group in groups.values():
        settings = _settings_of(group[0], has_several_grids)
        encoders = [features.encoder for features in group]
        other_encoders = {features.encoder for features in wanted} - set(encoders)
        job = Job.from_options(
            **options,
            **settings,
            recipes=tuple(features.recipe for features in group),
            encoders=encoders,
            weights=[text for text in weights if not _is_for_another_job(text, other_encoders, settings)],
        )
        jobs.append(job)
    return jobs


def require_as_trained(recipe: Recipe, trained_recipes: Sequence[Recipe]) -> None:
    """Refuse a recipe that departs from the one that a model has for the same encoder."""
    by_encoder = {last_name(trained.encoder): trained for trained in trained_recipes}
    trained = by_encoder.get(canonical_name(recipe.encoder))
    if trained is None:
        return
    changes, _ = recipe.compared_with(trained)
    if changes:
        raise RunError(
            f"{recipe.encoder} would not give the features that the model was trained on: {'; '.join(changes)}.",
            "Give the weights and the code of the training, with --weights and --encoder.",
        )


def _settings_of(wanted: WantedFeatures, has_several_grids: bool) -> dict[str, Any]:
    """Return what these features fix of a job. A model's file comes from outside, so the job checks each value."""
    recipe = wanted.recipe
    settings = dict(wanted.options)
    settings |= {name: recipe.patches.get(name) for name in _PIXEL_SETTINGS}
    settings["store_dtype"] = recipe.stored_dtype
    preset = presets().get(last_name(recipe.encoder))
    if recipe.pooling in POOLINGS and not (preset and preset.pooling == recipe.pooling):
        settings["pooling"] = recipe.pooling
    with parsing(RunError, "The model's recipe has a grid that this release cannot make", "Upgrade wsi-features."):
        tiling = tiling_of(recipe)
    if tiling is None:
        return settings
    # A recipe knows a tissue model by its digest, which does not say what to load.
    settings |= {name: value for name, value in asdict(tiling).items() if name not in SEGMENTERS}
    if has_several_grids:
        settings["grid"] = f"{settings.pop('patch_size')}@{settings.pop('mpp')}"
    return settings


def _is_for_another_job(weights: str, other_encoders: Collection[str], settings: Mapping[str, Any]) -> bool:
    name = weights.partition("=")[0]
    is_of_encoder = any(name in (other, other.rpartition(":")[2]) for other in other_encoders)
    return is_of_encoder or (name == "slide" and "slide_encoder" not in settings)
