"""Telling samples from whole slides, and refusing to mix them without being told to.

A slide that has no more patches than a sample asks for is whole, and is that sample too.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from wsi_features.base.errors import RunError
from wsi_features.features.feature_file import FeatureFile

SAMPLE = "sample"  # as --pool names it
SAMPLE_ATTRIBUTES = ("sample", "bag_patches")


def sample_attributes(attributes: Mapping[str, Any]) -> dict[str, int]:
    """Pick what marks a file as a sample. In another tool's file, `sample` alone may mean anything."""
    if all(isinstance(attributes.get(name), int) for name in SAMPLE_ATTRIBUTES):
        return {name: attributes[name] for name in SAMPLE_ATTRIBUTES}
    return {}


def pools_samples(pooled: Iterable[str]) -> bool:
    return any(name.casefold() == SAMPLE for name in pooled)


def sample_of(files: Collection[FeatureFile]) -> int | None:
    """Return the size of the sample that all these files hold, or None if they are whole or mixed."""
    sample = _largest(files)
    return None if _unlike(files, sample) else sample


def require_one_sample(files: Collection[FeatureFile], pooled: Sequence[str], what: str) -> None:
    """Refuse files that are not all whole or all the same sample. `what` would join them."""
    sample = _largest(files)
    others = _unlike(files, sample)
    if others and not pools_samples(pooled):
        example = next(file for file in files if file.sample == sample)
        raise RunError(
            f"{what} would mix unlike samples of patches: {_about(example)}, and {_about(others[0])}.",
            "Fill them up with extract --sample all, or choose alike ones with --encoder or --csv. "
            "If they are meant to be used together, add --pool sample.",
        )


def require_trained_sample(files: Collection[FeatureFile], trained: int | None, pooled: Sequence[str]) -> None:
    """Refuse files that hold another share of their slides than those that a model was trained on."""
    others = _unlike(files, trained)
    if others and not pools_samples(pooled):
        kind = f"samples of {trained:,} patches" if trained else "whole slides"
        remedy = "Give predict the slides" if trained else "Fill them up with extract --sample all"
        raise RunError(
            f"The model was trained on {kind}, but {_about(others[0])}.",
            f"{remedy}, or train again on features like these. To apply it all the same, add --pool sample.",
        )


def describe_samples(files: Collection[FeatureFile]) -> str:
    """Say in a sentence how much of the slides the files hold. It is empty if they are all whole."""
    sampled = [file for file in files if file.sample]
    if not sampled:
        return ""
    sizes = " or ".join(f"{size:,}" for size in sorted({file.sample or 0 for file in sampled}))
    which = "each slide" if len(sampled) == len(files) else f"{len(sampled):,} of the {len(files):,} slides"
    embedded = sum(file.source.count for file in files)
    total = sum(file.sampled_from or file.source.count for file in files)
    share = embedded / total
    return f"Of {which}, only a sample of {sizes} evenly spread patches was embedded ({share:.1%} of all patches)."


def _largest(files: Iterable[FeatureFile]) -> int | None:
    return max((file.sample for file in files if file.sample), default=None)


def _unlike(files: Iterable[FeatureFile], sample: int | None) -> list[FeatureFile]:
    """List the files that are not what extract would have made with that sample."""
    if sample is None:
        return [file for file in files if file.sample]
    return [file for file in files if file.sample != sample and (file.sample or file.source.count > sample)]


def _about(file: FeatureFile) -> str:
    if file.sample:
        return f"{file.path} holds a sample of {file.sample:,} patches"
    return f"{file.path} holds all {file.source.count:,} patches"
