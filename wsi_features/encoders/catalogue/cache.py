"""The per-user cache of things that are slow to compute and safe to lose."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("WSI_FEATURES_CACHE") or user_cache_path("wsi-features"))
