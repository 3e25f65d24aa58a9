"""What a user asks for, as plain checked data that can be sent to a worker."""

from __future__ import annotations

import numbers
import os
import re
import secrets
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from wsi_features.errors import RunError
from wsi_features.options import (
    CHOICES,
    DEFAULT_MAX_BAD_PATCHES,
    DEFAULT_OUT,
    MAX_PATCH_SIZE,
    SEGMENTERS,
    SHARD_RECORDS,
    SOURCES,
    ClamStyle,
    Images,
    Inputs,
    Models,
    Patches,
    Prompts,
    RetrievalSide,
    Runtime,
    Shards,
    Slides,
    Vectors,
    flag,
    home_expanded,
)
from wsi_features.remote.address import Address, require_local

_RANGES = {
    "limit": (0, 10**9),
    "shard_id": (0, 10**9),
    "max_patches": (1, 10**9),
    "max_length": (2, 32_768),
    "mpp": (0.05, 100),
    "mag": (0.1, 200),
    "patch_size": (8, MAX_PATCH_SIZE),
    "overlap": (0, MAX_PATCH_SIZE),
    "min_tissue": (0, 1),
    "min_sharpness": (0, 1),
    "max_bad_patches": (0, 1),
    "checkpoint_seconds": (0, 86_400),
    "batch_size": (1, 65_536),
    "threads": (1, 1024),
    "workers": (1, 10_000),
    "scratch_gb": (0, 10**6),
    "lease_seconds": (1, 86_400),
    "hang_seconds": (1, 86_400),
}
_WHOLE = ("limit", "max_patches", "shard_id", "max_length", "patch_size", "overlap", "batch_size", "threads", "workers")
_PATHS = ("csv", "slides", "bags", "annotations", "out", "scratch", "manifest", "root", "src", "dest", "jsonl")


@dataclass(frozen=True)
class Job:
    inputs: Inputs = field(default_factory=Inputs)
    patches: Patches = field(default_factory=Patches)
    models: Models = field(default_factory=Models)
    runtime: Runtime = field(default_factory=Runtime)
    vectors: Vectors = field(default_factory=Vectors)
    out: Path = DEFAULT_OUT
    redo: str | None = None  # with --overwrite, a mark on the files of this run: its workers redo all others
    redo_changed: bool = False
    only_tiles: bool = False
    only_vectors: bool = False
    no_pt: bool = False
    command: str = ""  # as the user gave it, for the record
    max_bad_patches: float = DEFAULT_MAX_BAD_PATCHES
    clam: ClamStyle | None = None
    source: Images | Shards | Prompts | RetrievalSide | None = None  # None: slides

    @property
    def slides(self) -> Slides:
        overwrite = self.redo is not None
        return Slides(
            self.out,
            self.inputs,
            self.patches,
            self.clam,
            overwrite,
            self.redo_changed,
            self.max_bad_patches,
            self.runtime,
            self.no_pt,
        )

    @property
    def has_model(self) -> bool:
        """One that a GPU could run."""
        if self.only_vectors:
            from wsi_features.encoders.slide.methods import variants_of

            return not all(variants_of(name)[0].streams for name in self.vectors.methods)
        return not self.only_tiles or self.patches.uses_segmenter

    @classmethod
    def from_options(cls, command: str = "extract", /, **options: Any) -> Job:
        """Check flat options and sort them into their groups. An option that is None takes its default."""
        given = {name: _checked(name, value) for name, value in options.items() if value is not None}
        if "mag" in given:
            if "mpp" in given:
                raise RunError("--mag and --mpp say the same.", "Give only one of them.")
            given["mpp"] = _checked("mpp", 10 / given.pop("mag"))
        if given.pop("overwrite", False):
            given.setdefault("redo", secrets.token_hex(8))
        _take_segmenter_weights(given)
        if command == "aggregate":
            given |= {"only_vectors": True, "method_weights": given.pop("weights", ())}
        elif "slide_encoder" in given:
            _take_slide_encoder(given)
        elif "max_patches" in given:
            raise RunError("--max-patches samples the bags for a --slide-encoder.", "Name one, or leave it out.")

        def take(group: Any) -> Any:
            return group(**{item.name: given.pop(item.name) for item in fields(group) if item.name in given})

        groups = [take(group) for group in (Inputs, Patches, Models, Runtime, Vectors)]
        if command in SOURCES:
            given["source"] = source = take(SOURCES[command])
            if isinstance(source, Shards):
                given["out"] = source.dest / SHARD_RECORDS
        job = cls(*groups, **given)
        if job.runtime.compile and job.runtime.data_parallel:
            raise RunError(
                "--compile and --data-parallel do not combine.", "Drop --data-parallel: a worker per GPU is faster."
            )
        return job


def _take_segmenter_weights(given: dict[str, Any]) -> None:
    """They are named after the option or after its model, as in tissue=PATH or hest=PATH."""
    roles = {given[role]: role for role in reversed(SEGMENTERS) if role in given}
    roles |= {role: role for role in SEGMENTERS if role in given}
    named = {text: text.partition("=") for text in given.get("weights", ())}
    if taken := {text: f"{roles[name]}={path}" for text, (name, _, path) in named.items() if name in roles and path}:
        given["segmenter_weights"] = tuple(taken.values())
        given["weights"] = tuple(text for text in named if text not in taken)


def _take_slide_encoder(given: dict[str, Any]) -> None:
    """Choose the patch encoder and the grid that it was trained on."""
    from wsi_features.encoders.catalogue.presets import canonical_name
    from wsi_features.encoders.slide.methods import variants_of

    name = os.fspath(given.pop("slide_encoder"))
    variants, named = variants_of(name), {canonical_name(item) for item in given.get("encoders", ())}
    method = next((item for item in variants if item.needs and named >= {*item.needs.encoders}), variants[0])
    # GigaPath's patch encoder has the same name as its slide encoder.
    titles = {"slide", name, method.name} - {*(method.needs.encoders if method.needs else ())}
    own = {text: text.partition("=")[2] for text in given.get("weights", ()) if text.partition("=")[0] in titles}
    given |= {"methods": (name,), "method_weights": tuple(f"{name}={path}" for path in own.values())}
    given["weights"] = tuple(text for text in given.get("weights", ()) if text not in own)
    if not (needs := method.needs):
        return
    given["encoders"] = (*given.get("encoders", ()), *(item for item in needs.encoders if item not in named))
    if given.get("grid"):
        given["grid"] = tuple(dict.fromkeys([*given["grid"], f"{needs.patch_size}@{needs.mpp:g}"]))
    elif "bags" not in given:
        given.setdefault("patch_size", needs.patch_size)
        given.setdefault("mpp", needs.mpp)
    unfit = [option for option in ("stain", *["overlap"] * needs.lattice) if given.get(option)]
    unfit += [option for option in ("patch_size", "mpp") if given.get(option) not in (None, getattr(needs, option))]
    if unfit or given.get("pooling"):
        raise RunError(f"{method.name} was trained on {needs}.", f"Leave out {flag([*unfit, 'pooling'][0])}.")


def _checked(name: str, value: Any) -> Any:
    if name in CHOICES and value not in CHOICES[name]:
        raise RunError(f"{flag(name)} cannot be {value!r}.", f"Choose from {', '.join(CHOICES[name])}.")
    if name in _RANGES:
        if not isinstance(value, numbers.Real) or (name in _WHOLE and value % 1):
            raise RunError(f"{flag(name)} cannot be {value!r}.", f"Give a {'whole ' * (name in _WHOLE)}number.")
        number: Any = value
        value = int(number) if name in _WHOLE or isinstance(number, numbers.Integral) else float(number)
        low, high = _RANGES[name]
        if not low <= value <= high:
            raise RunError(f"{flag(name)} {value} is out of range.", f"Give a value from {low:,} to {high:,}.")
    if name == "shard":
        match = re.fullmatch(r"(\d+)/([1-9]\d*)", str(value))
        if not match or int(match[1]) > int(match[2]):
            raise RunError(f"--shard cannot be {value!r}.", "Write I/N, with I from 0 to N-1, or from 1 to N.")
        return int(match[1]) % int(match[2]), int(match[2])
    if name == "grid":
        return tuple(dict.fromkeys(map(_checked_grid, [value] if isinstance(value, str) else value)))
    if name in SEGMENTERS:
        return os.fspath(value)
    if name in ("inside", "outside"):
        return tuple(map(str, value)) if isinstance(value, list | tuple | set) else (str(value),)
    if name == "slides" and (address := Address.parse(str(value))):
        return address
    if name in _PATHS:
        require_local(value, flag(name))
        return home_expanded(value)
    return tuple(value) if isinstance(value, list) else value


def _checked_grid(text: object) -> str:
    if (plain := str(text).lower().replace(" ", "")) == "own":
        return plain
    if not (match := re.fullmatch(r"(\d+)(?:px)?@(\d*[.,]?\d+)(mpp|x)?", plain)) or not (
        scale := float(match[2].replace(",", "."))
    ):
        raise RunError(f"--grid cannot be {text!r}.", "Write SIZE@MPP, as in 256@0.5, or own for each encoder's own.")
    return f"{_checked('patch_size', int(match[1]))}@{_checked('mpp', 10 / scale if match[3] == 'x' else scale):g}"
