"""Lets go of holders, in the ways that the search chose for them. It runs on the main thread.

Each way can be repeated, since a signal handler may raise in the middle of it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ._search_context import FIGURES, LAST_ERROR, UNDERSCORES

_PLAIN = (str, bytes, int, float, type(None))
_UNBOUND = object()


def release(calls: list[tuple[str, str, Any, list[Any]]], keeps_errors: bool) -> list[str]:
    """Make the calls, each a way, a holder's id, an object and its parts. Return the holders that were rebound.

    With ``keeps_errors``, a name that has an exception stays bound, and the exception loses its frames.
    """
    rebound: set[str] = set()
    released: set[str] = set()
    for way, holder, target, parts in calls:
        if way in ("variable", "global"):
            (released if _unbind(target, parts[0], parts[1], keeps_errors) else rebound).add(holder)
        elif holder == FIGURES:
            _close_figures(parts)
        else:
            _WAYS[way](target, parts)
    return sorted(rebound - released)


def _unbind(container: Any, name: Any, value: object, keeps_errors: bool) -> bool:
    """False if another thread has bound the name anew since the search."""
    is_class = isinstance(container, type)
    present = (vars(container) if is_class else container).get(name, _UNBOUND)
    if present is value and not (keeps_errors and _cut_plain_error(value)):
        if is_class:
            type.__delattr__(container, name)
        else:
            container.pop(name, None)
    return present is value or present is _UNBOUND


def _close_figures(numbers: list[Any]) -> None:
    for number in numbers:
        sys.modules["matplotlib._pylab_helpers"].Gcf.destroy(number)


def _remove_keys(mapping: Any, keys: list[Any]) -> None:
    for key in keys:
        mapping.pop(key, None)


def _remove_items(collection: Any, items: list[Any]) -> None:
    """By identity: `remove` would compare tensors. Items that another thread appends meanwhile stay."""
    if type(collection) is set:
        collection.difference_update(items)
        return
    going = {id(item) for item in items}
    for at, item in reversed(list(enumerate(list(collection)))):
        with suppress(IndexError):
            if id(item) in going and collection[at] is item:
                del collection[at]


def _forget_output(container: dict[Any, Any], parts: list[Any]) -> None:
    key = parts[0]
    if key in UNDERSCORES:
        # IPython's own blank. It stops updating `_` unless the display hook and the namespace have the same object.
        container[key] = ""
    elif key == "result":
        container[key] = None
    else:
        container.pop(key, None)


def _forget_error(container: dict[Any, Any], parts: list[Any]) -> None:
    """The references go, and the frames stay as they are: clearing them would close the user's generators."""
    if container is not vars(sys):
        container[parts[0]] = None
    for name in LAST_ERROR:
        vars(sys).pop(name, None)


def _cut_plain_error(value: object) -> bool:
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


def _detach(tensor: Any, _: object) -> None:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        torch.Tensor.detach_(tensor)


_WAYS: dict[str, Callable[[Any, list[Any]], object]] = {
    "remove_keys": _remove_keys,
    "remove_items": _remove_items,
    "clear_cache": lambda cache, _: cache.cache_clear(),
    "cut_traceback": lambda error, _: BaseException.with_traceback(error, None),
    "detach": _detach,
    # These are the kinds of holder that let go as a whole.
    "cache": lambda cache, _: cache.cache_clear(),
    "output": _forget_output,
    "traceback": _forget_error,
}
