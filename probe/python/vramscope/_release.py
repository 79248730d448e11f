"""Lets go of holders, by removing each reference that the search found for them. It runs on the main thread."""

from __future__ import annotations

import sys
from typing import Any

from ._scene import LAST_ERROR, UNDERSCORES

_PLAIN = (str, bytes, int, float, type(None))


def release(slots: list[tuple[str, Any, Any]], keep_errors: bool) -> None:
    """Empty the slots, each a holder's kind, a container and a key. With ``keep_errors``, an exception stays bound."""
    for kind, container, key in slots:
        if kind == "cache":
            container.cache_clear()
        elif kind == "output":
            _forget_output(container, key)
        elif kind == "traceback":
            _forget_error(container, key)
        elif keep_errors and _cut_traceback((vars(container) if isinstance(container, type) else container).get(key)):
            continue
        elif isinstance(container, type):
            type.__delattr__(container, key)
        else:
            container.pop(key, None)


def _forget_output(container: dict[Any, Any], key: Any) -> None:
    if key in UNDERSCORES:
        # IPython's own blank. It stops updating `_` unless the display hook and the namespace have the same object.
        container[key] = ""
    elif key == "result":
        container[key] = None
    else:
        container.pop(key, None)


def _forget_error(container: dict[Any, Any], key: Any) -> None:
    """The references go, and the frames stay as they are: clearing them would close the user's generators."""
    if container is not vars(sys):
        container[key] = None
    for name in LAST_ERROR:
        vars(sys).pop(name, None)


def _cut_traceback(value: object) -> bool:
    """Take the frames from a stored exception. False if it is none, or holds something in another way too."""
    if not issubclass(type(value), BaseException):
        return False
    chain: list[Any] = [value]
    for error in chain:
        linked = (error.__cause__, error.__context__)
        chain += [other for other in linked if other is not None and all(other is not known for known in chain)]
    extras = [(*error.args, *vars(error).values(), getattr(error, "obj", None)) for error in chain]
    is_plain = all(isinstance(item, _PLAIN) for extra in extras for item in extra)
    for error in chain if is_plain else ():
        error.__traceback__ = None
    return is_plain
