"""The recipe: everything that decides the values of the features."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.store.identity import digest

FORMAT_VERSION = 1
_SAMPLE_VERSION = 2  # only a sample has it, so that no earlier release takes one for whole slides
_PROBE_TOLERANCE = 2e-3
# Version 1 wrote these even when unset. Never add to them.
_ALWAYS_WRITTEN = {
    "int8_sha256",
    "probe",
    "preprocessing.resize",
    "preprocessing.crop",
    "patches.grid",
    "patches.icc",
    "patches.fast_pixels",
    "patches.custom_downsample",
}


@dataclass(frozen=True)
class Recipe:
    """All that decides the values of one encoder's features.

    A setting that is off is None, which compares equal to absent, so that a new setting leaves old folders valid.
    """

    encoder: str
    model: dict[str, Any]  # digests of the weights and the configuration
    preprocessing: dict[str, Any]
    pooling: str
    precision: str
    patches: dict[str, Any] = field(default_factory=dict)  # for slides: grid and colour policy
    stored_dtype: str = "float32"
    int8_sha256: str | None = None  # of the quantised model
    # A user's own code has no version, so it is known by what it answers for a fixed picture.
    probe: list[float] | None = None
    input: str | None = None  # what is embedded, if not slides

    def to_json(self) -> dict[str, Any]:
        return json.loads(self._text)

    def as_stored(self, sample: int | None) -> dict[str, Any]:
        """Add the size of a sample. That decides which rows there are, and not their values, so it is no field."""
        stored = self.to_json()
        if sample:
            stored["format_version"] = _SAMPLE_VERSION
            stored["sample"] = sample
        return stored

    @cached_property
    def _text(self) -> str:
        # Saved parts are found by a digest of this, so a new setting stays out of it while it is unset.
        return json.dumps({"format_version": FORMAT_VERSION, **_without_unset(asdict(self))})

    @cached_property
    def _read_back(self) -> Recipe:
        return Recipe.from_json(self.to_json(), "The recipe")

    @cached_property
    def digest(self) -> str:
        return digest({name: value for name, value in _flattened(self.to_json()) if value is not None})

    @classmethod
    def from_json(cls, stored: Any, where: object) -> Recipe:
        """Read a stored recipe. `where` names its file, for messages."""
        try:
            if stored["format_version"] > _SAMPLE_VERSION:
                raise RunError(f"{where} was written by a newer wsi-features.", "Upgrade wsi-features.")
            recipe = cls(**{member.name: stored[member.name] for member in fields(cls) if member.name in stored})
            if not all(isinstance(part, dict) for part in (recipe.model, recipe.preprocessing, recipe.patches)):
                raise TypeError
            return recipe
        except (KeyError, TypeError) as error:
            raise RunError(
                f"{where} is not a recipe that wsi-features wrote.", "Remove that file, or choose another --out."
            ) from error

    def differences(self, stored: Recipe) -> list[str]:
        """Return each field in which this recipe departs from the stored one, in words."""
        if stored == self._read_back:  # it is asked for every slide
            return []
        new = _exact_settings(self)
        old = _exact_settings(stored)
        changes = [
            f"{name} was {_shown(old.get(name))} and is now {_shown(new.get(name))}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]
        if not changes and not _same_probe(self.probe or [], stored.probe or []):
            changes.append("probe differs, which means that the encoder's code now computes other values")
        return changes

    def compared_with(self, trained: Recipe) -> tuple[list[str], list[str]]:
        """List how this departs from a model's recipe: in what changes its answers, and in what hardly does.

        The latter are the floating-point precision, and the edition of the tissue rules.
        """
        grid = dict(self.patches.get("grid") or {})
        if grid:
            trained_grid = trained.patches.get("grid") or {}
            grid["rules"] = trained_grid.get("rules")
            grid["nest"] = trained_grid.get("nest")
        involves_int8 = "int8" in (self.precision, trained.precision)
        # This recipe, with the trained one's settings wherever a difference is slight.
        aligned = replace(
            self,
            encoder=trained.encoder,  # only a name, where the weights' digest says what it is
            precision=self.precision if involves_int8 else trained.precision,
            stored_dtype=trained.stored_dtype,
            patches=self.patches | {"grid": grid or None},
        )
        serious = aligned.differences(trained)
        slight = replace(self, encoder=trained.encoder).differences(aligned)
        return serious, slight


def _exact_settings(recipe: Recipe) -> dict[str, Any]:
    """Flatten a recipe without its probe, which is compared within a tolerance."""
    return dict(_flattened(recipe.to_json() | {"probe": None}))


def _without_unset(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            kept[name] = _without_unset(value, f"{prefix}{name}.")
        elif value is not None or prefix + name in _ALWAYS_WRITTEN:
            kept[name] = value
    return kept


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _shown(value: Any) -> str:
    if isinstance(value, str) and len(value) == 64:  # a SHA-256 digest
        return value[:12] + "..."
    return "not set" if value is None else str(value)


def _same_probe(new: list[float], old: list[float]) -> bool:
    return len(new) == len(old) and math.dist(new, old) <= _PROBE_TOLERANCE * math.hypot(*old)
