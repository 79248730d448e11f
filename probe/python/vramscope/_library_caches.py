"""Finds the caches of functions that a library's decorator caches. Each is emptied by its own `clear`."""

from __future__ import annotations

from ._adapters.base import imported
from ._typing import Any


def found() -> list[tuple[tuple[str, str], Any]]:
    """Those of `st.cache_resource`, each with its holder's id and name. Newer versions have one table a session."""
    registry = getattr(imported("streamlit.runtime.caching.cache_resource_api"), "_resource_caches", None)
    entries = list(getattr(registry, "_function_caches", {}).values())
    caches = [cache for entry in entries for cache in (list(entry.values()) if type(entry) is dict else [entry])]
    named = [(getattr(cache, "display_name", "").removeprefix("__main__."), cache) for cache in caches]
    return [((f"cache:{name}", f"{name}() cache"), cache) for name, cache in named if name]
