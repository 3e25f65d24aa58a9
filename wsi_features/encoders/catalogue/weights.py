"""Checkpoints: finding, identifying and reading them, and loading them strictly."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from wsi_features.base.errors import RunError, brief, if_readable, translating
from wsi_features.encoders.catalogue import hub
from wsi_features.encoders.catalogue.cache import cache_folder
from wsi_features.store.files import read_json, write_json
from wsi_features.store.identity import digest

if TYPE_CHECKING:
    from torch import Tensor, nn

T = TypeVar("T")
_STANDARD_NAMES = (
    "model.safetensors",
    "pytorch_model.bin",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
)
_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt")
_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "teacher")
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # left by DataParallel and torch.compile


def hub_files(repo: str, names: Sequence[str] = (), repo_type: str = "model", prefix: str = "") -> list[Path]:
    """Return the checkpoint's file, or its shards. `prefix` is a subfolder, with its slash."""
    path = hub.fetch(repo, [prefix + name for name in names or _STANDARD_NAMES], repo_type)
    shards = [hub.fetch(repo, [prefix + name], repo_type) for name in _shards(path)]
    return shards or [path]


def local_files(location: Path, names: Sequence[str] = ()) -> list[Path]:
    """Return the checkpoint's file, or its shards. In a folder, `names` are tried before the usual ones."""
    path = _local_file(location, names)
    shards = [_local_file(path.parent / name) for name in _shards(path)]
    return shards or [path]


def _shards(path: Path) -> list[str]:
    """Name the files that an index of shards lists. Any other file lists none."""
    if not path.name.endswith(".index.json"):
        return []
    index = read_json(path) or {}
    return sorted(set(index.get("weight_map", {}).values()))


def _local_file(location: Path, names: Sequence[str] = ()) -> Path:
    if location.is_file():
        return location
    if not location.is_dir():
        raise RunError(f"The weights {location} do not exist.", "Give --weights a checkpoint file or its folder.")
    for name in (*names, *_STANDARD_NAMES):
        if (location / name).is_file():
            return location / name
    checkpoints = sorted(path for path in location.iterdir() if path.suffix in _SUFFIXES)
    if len(checkpoints) != 1:
        raise RunError(f"{location} holds {len(checkpoints)} checkpoint files.", "Give --weights the file itself.")
    return checkpoints[0]


def sha256(paths: list[Path]) -> str:
    """Return the digest of a file, or one digest for several."""
    digests = [_remembered_sha256(path.resolve()) for path in paths]
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _remembered_sha256(path: Path) -> str:
    status = path.stat()
    # The change time cannot be set back, so other weights copied over these with their dates are noticed.
    memo = cache_folder() / "digests" / digest([str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    with suppress(OSError):
        known = read_json(memo)
        if known:
            return known
    try:
        with path.open("rb") as file:
            result = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise RunError(f"Cannot read the weights {path}: {brief(error)}.", "Check their permissions.") from error
    with suppress(RunError, OSError):
        write_json(memo, result)
    return result


def load(
    paths: list[Path],
    fill: Callable[[dict[str, Any]], T],
    take: Mapping[str, str] | None = None,
    *,
    as_arrays: bool = False,
) -> T:
    """Give `fill` the checkpoint's tensors. If they do not fit, try them without a prefix that all of them share.

    With `take`, it gets only the tensors under those prefixes, which are replaced by its values.
    """
    read = _read_arrays if as_arrays else _read_file
    state: dict[str, Any] = {}
    for path in paths:
        state.update(read(path))
    for prefix in _WRAPPER_PREFIXES:
        if all(name.startswith(prefix) for name in state):
            state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    try:
        return fill(_taken(state, take))
    except Exception:
        while _has_common_prefix(state):
            state = {name.partition(".")[2]: tensor for name, tensor in state.items()}
            with suppress(Exception):  # the first complaint is the one to report
                return fill(_taken(state, take))
        raise


def _has_common_prefix(state: Mapping[str, Any]) -> bool:
    """Whether all the tensors lie under one submodule."""
    prefixes = {name.partition(".")[0] for name in state}
    return len(prefixes) == 1 and all("." in name for name in state)


def _taken(state: dict[str, Tensor], take: Mapping[str, str] | None) -> dict[str, Tensor]:
    if not take:
        return dict(state)
    taken = {}
    for name, tensor in state.items():
        for old_prefix, new_prefix in take.items():
            if name.startswith(old_prefix):
                taken[new_prefix + name.removeprefix(old_prefix)] = tensor
    return taken


def _read_arrays(path: Path) -> Mapping[str, Any]:
    """Read a checkpoint as NumPy arrays, if possible without PyTorch, whose import takes seconds and 500 MB."""
    from safetensors.numpy import load_file

    with if_readable():  # another format, or bf16
        return load_file(path)
    return {name: tensor.float().numpy() for name, tensor in _read_file(path).items()}


def _read_file(path: Path) -> Mapping[str, Tensor]:
    import torch
    from safetensors.torch import load_file

    remedy = "Download it again, or save the model's state_dict() alone; pickled code is never run."

    def explain(error: Exception) -> RunError:
        return RunError(f"{path} is damaged, or is not a plain checkpoint ({type(error).__name__}).", remedy)

    with translating(explain):
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # by content: the hub's cache keeps files without suffixes
        content: Any = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    for key in _NESTING_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise RunError(f"{path} does not hold a state dict.", remedy)
    return content


def load_strictly(module: nn.Module, state: Mapping[str, Tensor], name: str, unused: Collection[str] = ()) -> None:
    """Fill every tensor of the module. The checkpoint may hold others only under the `unused` submodules."""
    expected = module.state_dict()
    prefixes = tuple(f"{submodule}." for submodule in unused)
    state = {key: value for key, value in state.items() if key in expected or not f"{key}.".startswith(prefixes)}
    require_fit(
        name,
        missing=[key for key in expected if key not in state and not key.endswith("num_batches_tracked")],
        unexpected=[key for key in state if key not in expected],
        misshapen=[key for key in state if key in expected and state[key].shape != expected[key].shape],
    )
    converted = {key: value.to(expected[key].dtype).contiguous() for key, value in state.items()}
    is_on_meta_device = any(tensor.is_meta for tensor in expected.values())
    module.load_state_dict(converted, assign=is_on_meta_device)


def require_fit(name: str, **faults: Collection[str]) -> None:
    """Refuse the checkpoint if any kind of fault, such as `missing`, lists a tensor."""
    complaints = [f"{len(keys)} {kind} (such as {min(keys)})" for kind, keys in faults.items() if keys]
    if complaints:
        raise RunError(
            f"The checkpoint does not fit {name}: of its tensors, {', '.join(complaints)}.",
            "Check that --weights and --encoder name the same model.",
        )
