"""Where the cache is."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """`LUMORA_CACHE`, or the user's cache folder."""
    chosen = os.environ.get("LUMORA_CACHE") or platformdirs.user_cache_dir("lumora")
    return Path(chosen).expanduser().absolute()
