"""The named methods, and the patch features that each was trained on."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.encoders.catalogue.names import is_user_code
from wsi_features.encoders.catalogue.presets import presets
from wsi_features.encoders.catalogue.user_function import UserFunction
from wsi_features.store.recipe import Recipe

_SAME_SCALE = 1.1  # resolutions within this factor count as the same


@dataclass(frozen=True)
class Needs:
    """The patch features that a method was trained on."""

    encoders: list[str]  # presets, with their own preprocessing; the vectors are stored with the last
    patch_size: int
    mpp: float
    poolings: list[str] = field(default_factory=list)  # that serve as well as the preset's own
    lattice: bool = False  # it places the patches on a grid, so they must not overlap

    def departures(self, name: str, recipe: Recipe) -> Iterator[str]:
        """Say in words how that encoder's features depart from what is needed."""
        preset = presets()[name]
        grid = recipe.patches.get("grid")
        steps = ("resize", "interpolation", "mean", "std")
        needed = [_as_json(getattr(preset.preprocessing, step)) for step in steps]
        recorded = [_as_json(recipe.preprocessing.get(step)) for step in steps]
        if needed != recorded:
            yield "another preprocessing"
        if recipe.pooling not in (preset.pooling, *self.poolings):
            yield f"the pooling {recipe.pooling}"
        if recipe.patches.get("stain"):
            yield "a normalised stain"
        if grid and not self.is_grid(grid["patch_size"], grid["mpp"]):
            yield f"{grid['patch_size']} px at {grid['mpp']:g} µm/px"
        if grid and grid["overlap"] and self.lattice:
            yield "overlapping patches"

    def is_grid(self, patch_size: int, mpp: float) -> bool:
        return patch_size == self.patch_size and 1 / _SAME_SCALE <= mpp / self.mpp <= _SAME_SCALE

    def __str__(self) -> str:
        return f"{' and '.join(self.encoders)} at {self.patch_size} px and {self.mpp:g} µm/px"


@dataclass(frozen=True, kw_only=True)
class Method:
    """One way to make a vector of a bag, as methods.toml describes it."""

    name: str
    kind: str  # which of our implementations runs it
    about: str = ""
    licence: str = ""
    needs: Needs | None = None
    repo: str | None = None
    revision: str | None = None
    files: list[str] = field(default_factory=list)
    layout: dict[str, str] = field(default_factory=dict)  # of gated attention: its keys, and what it sums
    dimensions: int = 0  # 0: as the features or the checkpoint have it
    note: str = ""

    @property
    def is_pooling(self) -> bool:
        return self.kind in ("mean", "max")

    @property
    def streams(self) -> bool:
        """Whether it takes a bag block by block, on the CPU."""
        return self.kind not in ("own", "titan", "prism", "gigapath")


def require_width(method: Method, model_width: int, feature_width: int) -> None:
    if model_width != feature_width:
        raise RunError(
            f"This {method.name} takes {model_width:,} values a patch, and the features have {feature_width:,}.",
            "Check --weights and --encoder.",
        )


@cache
def methods() -> dict[str, list[Method]]:
    """Return each method's variants, of which the first is the usual one."""
    tables_by_name = tomllib.loads(files(__package__).joinpath("methods.toml").read_text("utf-8"))
    variants: dict[str, list[Method]] = {}
    for name, tables in tables_by_name.items():
        for changes in tables:
            table = tables[0] | changes  # a later variant lists only where it differs from the first
            needs = Needs(**table.pop("needs")) if "needs" in table else None
            variants.setdefault(name, []).append(Method(name=name, needs=needs, **table))
    return variants


def variants_of(spec: str) -> list[Method]:
    """Look up what the user typed: a method's name, or FILE.py:FUNCTION."""
    if is_user_code(spec):
        return [Method(name=UserFunction.parse(spec).name, kind="own")]
    if spec.lower() not in methods():
        raise RunError(f"There is no slide encoder {spec!r}.", f"Give {', '.join(methods())}, or FILE.py:FUNCTION.")
    return methods()[spec.lower()]


def _as_json(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
