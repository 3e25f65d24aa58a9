"""Files from the Hugging Face hub. One that is already on disk is used without opening a connection."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from wsi_features.base.errors import RunError, brief, translating


class DownloadError(RunError):
    """The hub did not give a file. `advice` is the part of the remedy that holds for any model, without a full stop."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(cause, f"{advice}; or give a local checkpoint with --weights PATH, or another --encoder.")
        self.advice = advice


def fetch(repo: str, names: Sequence[str], repo_type: str = "model", revision: str | None = None) -> Path:
    """Fetch the first of these files that the repository has."""
    from huggingface_hub import hf_hub_download

    cached = _cached(repo, names, repo_type, revision)
    if cached:
        return cached
    for name in names:
        try:
            with translating(partial(_explained, repo)):
                return Path(hf_hub_download(repo, name, repo_type=repo_type, revision=revision))
        except DownloadError as error:
            if _status(error) != 404 or name == names[-1]:
                raise
    raise ValueError("no file names given")


def fetch_with(repo: str, names: Sequence[str], companions: Sequence[str]) -> Path:
    """Fetch as `fetch` does, and before that whichever of the companions the repository has."""
    cached = _cached(repo, names)
    if cached:
        return cached
    for name in companions:
        try:
            fetch(repo, [name])
        except RunError as error:
            if _status(error) != 404:
                raise
    return fetch(repo, names)


def _cached(repo: str, names: Sequence[str], repo_type: str = "model", revision: str | None = None) -> Path | None:
    """Return the first of these files that is in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        entries = [try_to_load_from_cache(repo, name, repo_type=repo_type, revision=revision) for name in names]
    except HFValidationError as error:
        raise RunError(f"{repo!r} is neither a folder nor a hub repository.", "Write it as OWNER/MODEL.") from error
    for entry in entries:
        if isinstance(entry, str):  # else it is not cached, or is known not to exist
            return Path(entry)
    return None


def fetch_code(repo: str) -> Path:
    """Return the folder with the repository's Python files and settings."""
    from huggingface_hub import snapshot_download

    with translating(partial(_explained, repo)):
        return Path(snapshot_download(repo, allow_patterns=["*.py", "*.json"]))


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error; the client reports most of them as "not found in the local cache"."""
    while error is not None:
        response = getattr(error, "response", None)
        if response is not None:
            return response.status_code
        error = error.__cause__
    return None


def _explained(repo: str, error: Exception) -> DownloadError:
    from huggingface_hub.constants import HF_HUB_OFFLINE

    page = f"https://huggingface.co/{repo}"
    status = _status(error)
    if status == 401:
        why = "the hub wants a valid token (401), so the model is gated, private or misspelt"
        remedy = f"Check {page}, then run `hf auth login` or set HF_TOKEN"
    elif status == 403:
        why = "access is refused (403)"
        remedy = f"Request access at {page} and let your token read gated repositories"
    elif status == 404:
        why = "the hub has no such model or file (404)"
        remedy = f"Check the name against {page}"
    elif status is not None:
        why = f"the hub answered {status}"
        remedy = "Try again later"
    elif isinstance(error, OSError) and error.errno:
        why = brief(error)
        remedy = "Set HF_HOME to a writable folder with room"
    else:
        why = "HF_HUB_OFFLINE is set and it is not in the cache" if HF_HUB_OFFLINE else "the hub cannot be reached"
        remedy = "Run `wsi-features fetch NAME` on a machine that has internet access and shares this HF_HOME"
    return DownloadError(f"Cannot download {repo}: {why}.", remedy)


def origin_of(file: Path) -> dict[str, str]:
    """Return the repository and revision of a file in the hub's cache, or else its path."""
    match = re.search(r"/(?:models|datasets)--([^/]+)/snapshots/(\w+)/", file.as_posix())
    if match:
        return {"repository": match[1].replace("--", "/"), "revision": match[2]}
    return {"weights": str(file.absolute())}
