"""Follows which notebook or console each kernel belongs to, since a kernel is not told when its notebook is renamed."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any


def follow_names(sessions: Any, tell: Callable[[dict[str, str]], None]) -> None:
    """Call `tell` with each kernel's name, by its id, whenever a session is made or changed."""

    async def call_and_tell(method: Callable[..., Awaitable[Any]], *arguments: Any, **keywords: Any) -> Any:
        result = await method(*arguments, **keywords)
        tell(_names(await sessions.list_sessions()))
        return result

    for name in ("save_session", "update_session"):
        setattr(sessions, name, partial(call_and_tell, getattr(sessions, name)))


def _names(sessions: list[dict[str, Any]]) -> dict[str, str]:
    """A kernel goes by its notebook, by all of them if it is shared, and with none by its console."""
    names: dict[str, str] = {}
    notebooks: dict[str, list[str]] = {}
    for session in filter(lambda session: session["kernel"], sessions):
        kernel, path = session["kernel"]["id"], session["path"]
        if session["type"] == "console":
            names[kernel] = session["name"]
        # VS Code's paths are made up, and its kernels know their files themselves.
        elif path and "-jvsc-" not in path:
            notebooks.setdefault(kernel, []).append(path)
    for kernel, paths in notebooks.items():
        names[kernel] = paths[0] if len(paths) == 1 else " and ".join(path.rpartition("/")[2] for path in paths)
    return {kernel: name for kernel, name in names.items() if name}
