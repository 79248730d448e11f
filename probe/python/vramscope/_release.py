"""Lets go of holders, in the ways that the search chose for them. It calls no setter of the user's.

Each way can be repeated, since a signal handler may raise in the middle of it.
"""

from __future__ import annotations

import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

from ._search_context import FIGURES, LAST_ERROR, UNDERSCORES
from ._typing import Any

_PLAIN = (str, bytes, int, float, type(None))
_UNBOUND = object()
_cancelled: list[weakref.ref[Any]] = []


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
        with suppress(KeyError):
            # A plain dictionary's method would leave an ordered one's list of keys behind.
            (OrderedDict if issubclass(type(mapping), OrderedDict) else dict).__delitem__(mapping, key)


def _set_none(table: dict[str, Any], names: list[Any]) -> None:
    for name in names:
        dict.__setitem__(table, name, None)


def _set_slots_none(owner: object, slots: list[Any]) -> None:
    for slot in slots:
        slot.__set__(owner, None)


def _remove_at(sequence: Any, places: list[Any]) -> None:
    """Each place is an index with its item. The list is used up, so that a second call takes no neighbour."""
    while places:
        at, item = places.pop()
        if at < len(sequence) and sequence[at] is item:
            del sequence[at]


def _remove_members(container: Any, keys: list[Any]) -> None:
    """Take entries from one of PyTorch's containers, and number those that stay in a list from 0 again."""
    own, going = vars(container), set(keys)
    keys.clear()
    for table in (own["_modules"], own["_parameters"], own.get("_keys", {})):
        _remove_keys(table, list(going))
        if not isinstance(container, sys.modules["torch.nn"].ModuleDict) and "_keys" not in own:
            members = list(table.items())
            if all(key.isdigit() for key, _ in members):
                table.clear()
                table.update((str(at), member) for at, (_, member) in enumerate(members))
    if "_size" in own:
        own["_size"] -= len(going)


def _drop_gradient(tensor: Any, _: object) -> None:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        torch.Tensor.__base__.grad.__set__(tensor, None)


def _cancel(task: Any, _: object) -> None:
    """Its loop does it, at its next turn."""
    loop = task.get_loop()
    if not loop.is_closed():
        loop.call_soon_threadsafe(task.cancel)
        _cancelled.append(weakref.ref(task))


def have_tasks_ended() -> bool:
    """Whether the tasks that were cancelled have ended. Their errors, which have their frames, are then taken."""
    tasks = [task for reference in _cancelled if (task := reference()) is not None]
    for task in tasks:
        if task.cancelled():
            task._make_cancelled_error()
    _cancelled[:] = [weakref.ref(task) for task in tasks if not task.done()]
    return not _cancelled


def _remove_items(collection: Any, items: list[Any]) -> None:
    """By identity: `remove` would compare tensors. Items that another thread appends meanwhile stay."""
    if isinstance(collection, set):
        set.difference_update(collection, items)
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
    "remove_at": _remove_at,
    "remove_members": _remove_members,
    "set_none": _set_none,
    "set_slots_none": _set_slots_none,
    "drop_gradient": _drop_gradient,
    "clear_cache": lambda cache, _: cache.cache_clear(),
    "cut_traceback": lambda error, _: BaseException.with_traceback(error, None),
    "detach": _detach,
    # These are the kinds of holder that let go as a whole.
    "cache": lambda cache, _: cache.cache_clear(),
    "task": _cancel,
    "output": _forget_output,
    "traceback": _forget_error,
}
