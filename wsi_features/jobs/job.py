"""What a user asks for, as plain checked data that can be sent to a worker."""

from __future__ import annotations

import os
import secrets
from dataclasses import dataclass, field, fields
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.base.options.declaring import build, flag, options_of
from wsi_features.base.options.extracting import (
    SEGMENTERS,
    SHARD_RECORDS,
    ClamStyle,
    Images,
    Inputs,
    Models,
    Patches,
    Prompts,
    RetrievalSide,
    Runtime,
    Shards,
    Shorthands,
    Slides,
    Vectors,
    Writing,
)
from wsi_features.base.options.reading import Reading
from wsi_features.store.recipe import Recipe

_MAGNIFICATIONS = (10, 20, 40)
_SOURCES = {"images": Images, "shards": Shards, "prompts": Prompts}
_GROUPS = {"inputs": Inputs, "patches": Patches, "models": Models, "runtime": Runtime, "vectors": Vectors}


@dataclass(frozen=True)
class Job(Writing):
    """The checked options of one command, in their groups. Make one with `from_options`."""

    inputs: Inputs = field(default_factory=Inputs)
    patches: Patches = field(default_factory=Patches)
    models: Models = field(default_factory=Models)
    runtime: Runtime = field(default_factory=Runtime)
    vectors: Vectors = field(default_factory=Vectors)
    reading: Reading = field(default_factory=Reading)  # for aggregate
    only_tiles: bool = False
    only_vectors: bool = False
    command: str = ""  # as the user gave it, for the record
    clam: ClamStyle | None = None
    source: Images | Shards | Prompts | RetrievalSide | None = None  # None: slides
    recipes: tuple[Recipe, ...] = ()  # those of a trained model, which the features must follow

    @property
    def slides(self) -> Slides:
        writing = {option.name: getattr(self, option.name) for option in fields(Writing)}
        return Slides(**writing, inputs=self.inputs, patches=self.patches, clam=self.clam, runtime=self.runtime)

    @property
    def has_model(self) -> bool:
        """Whether it runs a model that a GPU could take."""
        if self.only_vectors:
            from wsi_features.encoders.slide.methods import variants_of

            return not all(variants_of(name)[0].streams for name in self.vectors.methods)
        return not self.only_tiles or self.patches.uses_segmenter

    @classmethod
    def from_options(cls, command: str = "extract", /, **options: Any) -> Job:
        """Check flat options and sort them into their groups. An option that is None takes its default."""
        given = {name: value for name, value in options.items() if value is not None}
        if command == "aggregate":
            reading = {name: given.pop(name, None) for name in options_of(Reading)}
            given |= {"only_vectors": True, "reading": build(Reading, reading)}
        for name, declared in options_of(Writing, Shorthands, *_GROUPS.values(), *_SOURCES.values()).items():
            if name in given:
                given[name] = declared.checked(given[name])
        _expand_shorthands(command, given)
        groups = {name: _take_group(group, given) for name, group in _GROUPS.items()}
        if command in _SOURCES:
            source = _take_group(_SOURCES[command], given)
            given["source"] = source
            if isinstance(source, Shards):
                given["out"] = source.dest / SHARD_RECORDS
        job = cls(**groups, **given)
        if job.runtime.compile and job.runtime.data_parallel:
            raise RunError(
                "--compile and --data-parallel do not combine.", "Drop --data-parallel: a worker per GPU is faster."
            )
        return job


def _take_group(group: Any, given: dict[str, Any]) -> Any:
    """Make the dataclass `group` from its options, and remove those from `given`."""
    names = [option.name for option in fields(group) if option.name in given]
    return group(**{name: given.pop(name) for name in names})


def _expand_shorthands(command: str, given: dict[str, Any]) -> None:
    """Replace, in `given`, the options that stand for others."""
    _refuse_magnification_as_mpp(given)
    if "mag" in given:
        if "mpp" in given:
            raise RunError("--mag and --mpp say the same.", "Give only one of them.")
        given["mpp"] = options_of(Patches)["mpp"].checked(10 / given.pop("mag"))
    if given.get("overwrite") or given.get("redo"):
        given["overwrite"] = True
        given["redo"] = given.get("redo") or secrets.token_hex(8)
    given["grid"] = tuple(dict.fromkeys(given.get("grid", ())))
    _take_segmenter_weights(given)
    if command == "aggregate":
        given["method_weights"] = given.pop("weights", ())
    elif "slide_encoder" in given:
        _take_slide_encoder(given)
    elif "max_patches" in given:
        raise RunError("--max-patches samples the bags for a --slide-encoder.", "Name one, or leave it out.")


def _refuse_magnification_as_mpp(given: dict[str, Any]) -> None:
    """Refuse --mpp 20, unless that is the scale of a trained model, or the folder is already tiled at it."""
    mpp = given.get("mpp", 0)
    if mpp not in _MAGNIFICATIONS or "mag" in given or given.get("recipes"):
        return
    from wsi_features.extraction.grid_choice import stored_tiling
    from wsi_features.store.folder import OutputFolder

    stored = stored_tiling(OutputFolder(given.get("out", Writing.out)))
    if not stored or stored.mpp != mpp:
        raise RunError(
            f"--mpp {mpp:g} is very coarse, and looks like a magnification.",
            f"For {mpp:g}x, write --mag {mpp:g}. If you do mean {mpp:g} µm per pixel, write --mag {10 / mpp:g}.",
        )


def _take_segmenter_weights(given: dict[str, Any]) -> None:
    """Move the segmenters' weights out of --weights. They are named after the option or the model, as in hest=PATH."""
    used_roles = [role for role in SEGMENTERS if role in given]
    role_by_name: dict[str, str] = {}
    for role in used_roles:
        role_by_name.setdefault(given[role], role)
    for role in used_roles:
        role_by_name[role] = role
    segmenter_weights = []
    other_weights = []
    for text in dict.fromkeys(given.get("weights", ())):
        name, _, path = text.partition("=")
        if name in role_by_name and path:
            segmenter_weights.append(f"{role_by_name[name]}={path}")
        else:
            other_weights.append(text)
    if segmenter_weights:
        given["segmenter_weights"] = tuple(segmenter_weights)
        given["weights"] = tuple(other_weights)


def _take_slide_encoder(given: dict[str, Any]) -> None:
    """Choose the patch encoder and the grid that it was trained on."""
    from wsi_features.encoders.catalogue.presets import canonical_name
    from wsi_features.encoders.slide.methods import variants_of

    name = os.fspath(given.pop("slide_encoder"))
    variants = variants_of(name)
    patch_encoders = {canonical_name(encoder) for encoder in given.get("encoders", ())}
    fitting = [variant for variant in variants if variant.needs and patch_encoders.issuperset(variant.needs.encoders)]
    method = fitting[0] if fitting else variants[0]
    needs = method.needs
    given["methods"] = (name,)
    titles = {"slide", name, method.name}
    if needs:
        titles -= set(needs.encoders)  # GigaPath's patch encoder has the same name as its slide encoder
    _take_method_weights(given, name, titles)
    if not needs:
        return
    missing_encoders = [encoder for encoder in needs.encoders if encoder not in patch_encoders]
    given["encoders"] = (*given.get("encoders", ()), *missing_encoders)
    if given.get("grid"):
        given["grid"] = tuple(dict.fromkeys([*given["grid"], f"{needs.patch_size}@{needs.mpp:g}"]))
    elif "bags" not in given:
        given.setdefault("patch_size", needs.patch_size)
        given.setdefault("mpp", needs.mpp)
    forbidden = ("stain", "overlap", "pooling") if needs.lattice else ("stain", "pooling")
    unfit = [option for option in forbidden if given.get(option)]
    unfit += [option for option in ("patch_size", "mpp") if given.get(option) not in (None, getattr(needs, option))]
    if unfit:
        raise RunError(f"{method.name} was trained on {needs}.", f"Leave out {flag(unfit[0])}.")


def _take_method_weights(given: dict[str, Any], method: str, titles: set[str]) -> None:
    """Move the slide encoder's weights, which are named by one of the titles, out of --weights."""
    weights = given.get("weights", ())
    paths = {}
    for text in weights:
        title, _, path = text.partition("=")
        if title in titles:
            paths[text] = path
    given["method_weights"] = tuple(f"{method}={path}" for path in paths.values())
    given["weights"] = tuple(text for text in weights if text not in paths)
