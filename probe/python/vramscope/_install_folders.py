"""Tells installed packages from the user's own code, where their path does not."""

from __future__ import annotations

import functools
import os
import sys
from contextlib import suppress


def install_folders() -> list[str]:
    """Where packages are installed under another name than `site-packages`, as by `pip install --target`."""
    script = getattr(sys.modules["__main__"], "__dict__", {}).get("__file__")
    own = {os.path.dirname(script)} if type(script) is str else set()
    with suppress(OSError):
        own.add(os.getcwd())
    folders = [folder.rstrip("/") for folder in list(sys.path) if type(folder) is str and os.path.isabs(folder)]
    found = [folder for folder in folders if folder not in own and _has_distributions(folder)]
    return [os.fsencode(folder).decode(errors="replace") + "/" for folder in found]


@functools.cache
def _has_distributions(folder: str) -> bool:
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(folder))
    except (OSError, ValueError):
        return False
