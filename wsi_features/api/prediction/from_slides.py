"""Making the jobs that extract new slides by a model's recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from wsi_features.api.prediction.inputs import Options
from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import flag
from wsi_features.base.options.extracting import SEGMENTERS, location
from wsi_features.base.remote.address import Access, Location
from wsi_features.encoders.catalogue.names import folder_name, is_user_code
from wsi_features.encoders.catalogue.presets import presets
from wsi_features.encoders.slide.methods import methods
from wsi_features.features.compatibility import is_public, last_name
from wsi_features.jobs.from_recipes import WantedFeatures, jobs_for
from wsi_features.jobs.job import Job
from wsi_features.slides.lists.finding import SlideFinder
from wsi_features.slides.readers.storage.names import PICTURE_SUFFIXES, suffix_of
from wsi_features.store.recipe import Recipe
from wsi_features.training.answering import in_answering_order
from wsi_features.training.models.ensemble import MEAN_OF
from wsi_features.training.trained import NO_ENCODER, Trained

FEATURES = "features"  # the folder for them, inside that of the prediction
_PASSED_ON = (
    "csv",
    "slides",
    "id_column",
    "anonymous",
    "bags",
    "annotations",
    "trust_remote_code",
    "precision",
    "device",
    "threads",
    "workers",
    "backend",
    "batch_size",
    "redo_changed",
    "tile_pattern",
)
_LARGEST_TILE_BYTES = 16 << 20


def with_image_model(trained: Trained, all_trained: Trained) -> Trained:
    """Add the file's first model of the image if none is chosen, since slides become a cohort by being extracted."""
    if trained.feature_records:
        return trained
    return replace(trained, models=[*trained.models, in_answering_order(all_trained.models)[0]])


def with_encoders(trained: Trained, named: Sequence[str]) -> Trained:
    """Keep the models of the encoders that --encoder names, by a folder's name or as the user's own function."""
    known = {record["encoder"] for record in trained.feature_records}
    of_models = [model.record["encoder"] for model in trained.models]
    encoders = [name for name in dict.fromkeys(of_models) if name in known]
    for text in named:
        if not any(names_encoder(text, name) for name in known):
            raise RunError(f"It holds no model of {text}.", f"Its encoders are {', '.join(encoders)}.")
    wanted = [name for name in encoders if any(names_encoder(text, name) for text in named)]
    available = {NO_ENCODER, *(wanted or encoders)}
    models = []
    for model in trained.models:
        needed = model.record.get(MEAN_OF, [model.record["encoder"]])
        if available.issuperset(needed):
            models.append(model)
    return replace(trained, models=models)


def extraction_jobs(trained: Trained, to: Path, inputs: Options, options: Mapping[str, Any], command: str) -> list[Job]:
    """Hand the models' recipes to the extractor, with the code and the weights that the user names."""
    records: dict[str, Options] = {}
    for record in trained.feature_records:
        records.setdefault(record["encoder"], {}).update(record)
    recipes = {name: _recipe(record) for name, record in records.items()}
    if not any(recipe.patches["grid"] for recipe in recipes.values()) and not options.get("bags"):
        inputs = _as_tiles(inputs)
    has_patches = options.get("bags") or inputs.get("tiles")
    wanted = []
    for name, recipe in recipes.items():
        if not recipe.patches["grid"] and not has_patches:
            raise RunError(
                "The model was trained on patches that another tool placed, so it does not know how to tile a slide.",
                "Tile the slides with that tool. Give its bags with --bags, or its folder of tiles as the input.",
            )
        beside_recipe = _segmenters(recipe, options) | _vector_options(trained, name, options)
        beside_recipe["sample"] = records[name].get("sample", "all")
        encoder = _encoder(records[name], recipe, options.get("encoder") or ())
        wanted.append(WantedFeatures(recipe, encoder, beside_recipe))
    passed_on = {name: options.get(name) for name in _PASSED_ON} | inputs
    return jobs_for(wanted, options.get("weights") or (), **passed_on, out=to / FEATURES, command=command, no_pt=True)


def _as_tiles(inputs: Options) -> Options:
    """Take a folder that holds pictures, and no other slides, for pre-cut tiles."""
    root = location(inputs["slides"]) if "slides" in inputs else None
    if not isinstance(root, Path):
        return inputs
    files = (path for _, path in SlideFinder([root], Access()).everything())
    if all(suffix_of(path.name, (*PICTURE_SUFFIXES, ".tif", ".tiff")) and _is_small(path) for path in files):
        return {"slides": None, "tiles": root}
    return inputs


def _is_small(path: Location) -> bool:
    return path.stat().st_size < _LARGEST_TILE_BYTES


def names_encoder(text: str, label: str) -> bool:
    """Whether an --encoder means the model's features of that name."""
    if "+" in text and is_user_code(text) and not Path(text.rpartition(":")[0]).expanduser().exists():
        return False  # it joins several encoders, of which this may be the last
    plain = text.rpartition(":")[2] if is_user_code(text) else text
    if text.startswith("hf:") and Path(text[3:]).expanduser().is_dir():
        plain = f"hf_{Path(text[3:]).resolve().name}"
    return text == label or last_name(folder_name(plain)) == last_name(label)


def _recipe(record: Mapping[str, Any]) -> Recipe:
    """Read a model's recipe, and refuse one that cannot be followed for new slides."""
    if "recipe" not in record:
        raise RunError(
            f"The model was trained on {record['encoder']}, which another tool made, so it cannot start from slides.",
            "Extract the slides with that tool, and give predict its folder of features.",
        )
    recipe = Recipe.from_json(record["recipe"], "The model's recipe")
    if recipe.precision == "int8":
        raise RunError(
            "The model was trained on int8 features, whose calibration belongs to their own output folder.",
            "Extract the slides into that folder, and give it to predict.",
        )
    return recipe


def _encoder(record: Mapping[str, Any], recipe: Recipe, named: Sequence[str]) -> str:
    """Choose what to load. A model's file may name a published encoder, but only the user can name code."""
    for text in named:
        if ":" in text and names_encoder(text, record["encoder"]):
            return text
    public = record.get("named", "")
    if last_name(recipe.encoder) in presets() and recipe.probe is None:
        return last_name(recipe.encoder)
    if public.startswith(("timm:", "hf:")) and is_public(public):
        return public
    how = f"FILE.py:{recipe.encoder}" if recipe.probe else "hf:REPO, hf:FOLDER or timm:NAME"
    raise RunError(
        f"The model was trained on the encoder {recipe.encoder}, which its file does not hold.",
        f"Name it, with --encoder {how}.",
    )


def _segmenters(recipe: Recipe, options: Mapping[str, Any]) -> Options:
    """Choose the tissue models to load. As with an encoder, only the user can name a file."""
    grid = recipe.patches["grid"] or {}
    chosen: Options = {}
    for role, published in SEGMENTERS.items():
        if not grid.get(role):
            continue
        name = grid[role].rpartition(":")[0]
        if name not in published and not options.get(role):
            raise RunError(f"The model's slides were tiled with {name}.", f"Name that file, with {flag(role)}.")
        chosen[role] = options.get(role) or name
    return chosen


def _vector_options(trained: Trained, encoder: str, options: Mapping[str, Any]) -> Options:
    """Choose the slide encoder, if a model of this encoder takes vectors."""
    for model in trained.models:
        if model.record["encoder"] != encoder:
            continue
        vectors_name = model.record["settings"].get("vectors")
        if not vectors_name:
            continue
        recipe = model.record.get("vectors", {})
        method = recipe.get("method", vectors_name.partition("-by-")[0])
        is_users_code = method not in methods() or "code" in recipe
        if is_users_code and not options.get("slide_encoder"):
            raise RunError(
                f"The model takes the vectors of {method}, which its file does not hold.",
                f"Name it, with --slide-encoder FILE.py:{method}.",
            )
        return {"slide_encoder": options.get("slide_encoder") or method, "max_patches": recipe.get("max_patches")}
    return {}
