"""The location of teenyc's cache folder."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """A subfolder of our own, since teenygrad keeps its files in `TEENYC_CACHE_DIR` too."""
    parent = os.environ.get("TEENYC_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(parent), "teenyc")
