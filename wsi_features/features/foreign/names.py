"""What other tools call a folder's features. A name of theirs is used only for the very features that it means."""

import re
from collections.abc import Iterable

from wsi_features.encoders.catalogue.presets import Preset, canonical_name, presets
from wsi_features.store.recipe import Recipe

_SAME_IN_TRIDENT = (
    *("uni_v1", "uni_v2", "conch_v1", "conch_v15", "virchow", "virchow2", "gigapath", "hoptimus0", "hoptimus1"),
    *("h0-mini", "phikon", "phikon_v2", "hibou_l", "openmidnight", "gpfm", "keep"),
    *("kaiko-vits8", "kaiko-vits16", "kaiko-vitb8", "kaiko-vitb16", "kaiko-vitl14"),
)
# By preset and pooling, where None is the preset's own.
_NAMES: dict[str, dict[tuple[str, str | None], str]] = {
    "stamp": {
        ("uni_v1", None): "uni",
        ("uni_v2", None): "uni2",
        ("conch_v1", None): "conch",
        ("conch_v15", None): "conch1_5",
        ("hoptimus0", None): "h-optimus-0",
        ("hoptimus1", None): "h-optimus-1",
        ("virchow", None): "virchow-full",
        ("virchow", "cls"): "virchow",
        ("virchow2", "cls"): "virchow2",
        ("chief_ctranspath", None): "chief-ctranspath",
        **{(name, None): name for name in ("ctranspath", "gigapath", "plip")},
    },
    "other": {},
    "trident": {
        ("resnet50_trunc", None): "resnet50",
        ("chief_ctranspath", None): "ctranspath",
        ("virchow2", "cls"): "virchow2-cls",
        ("midnight12k", "cls"): "midnight12k",
        **{(name, None): name for name in _SAME_IN_TRIDENT},
    },
}
# Names of theirs for features that no preset of ours gives. TRIDENT feeds Lunit other statistics than its authors.
_THEIRS_ONLY = {"stamp": {"musk", "mstar", "dino-bloom", "ticon"}, "trident": {"lunit-vits8", "musk"}}


def name_in(tool: str, folder_name: str, recipe: Recipe) -> str:
    """Return the tool's name for these features, or else one that it does not use for others."""
    names = _NAMES.get(tool, {})
    known = names.get(_preset_and_pooling(recipe))
    if known:
        return known
    is_taken = folder_name in {*names.values(), *_THEIRS_ONLY.get(tool, ())}
    return f"{folder_name}_wsi_features" if is_taken else folder_name


def _preset_and_pooling(recipe: Recipe) -> tuple[str, str | None]:
    """Return the recipe's key in `_NAMES`. A user's own function is no preset, whatever it is called."""
    matching = [preset for preset in presets().values() if recipe.encoder in (preset.name, *preset.aliases)]
    if not matching or recipe.probe is not None:
        return "", None
    preset = matching[0]
    side = recipe.preprocessing.get("crop") or recipe.preprocessing.get("resize")  # CLAM's flags can change it
    if side != (preset.preprocessing.crop or preset.preprocessing.resize):
        return "", None
    pooling = None if recipe.pooling == preset.pooling else recipe.pooling
    return preset.name, pooling


def preset_called(tool: str, names: Iterable[str], width: int) -> tuple[Preset | None, str | None]:
    """Find the preset and the pooling that a tool means by one of these names, for features of this width."""
    by_name = {name: meaning for meaning, name in _NAMES[tool].items()}
    for text in names:
        # TRIDENT's folders have a prefix, and STAMP adds a digest of its code.
        name = re.sub(r"^features_|-[0-9a-f]{8}$", "", text.lower())
        if name in _THEIRS_ONLY.get(tool, ()):
            continue
        our_name, pooling = by_name.get(name, (canonical_name(name), None))
        preset = presets().get(our_name)
        if preset and (pooling or preset.dimensions == width):
            return preset, pooling or preset.pooling
    return None, None
