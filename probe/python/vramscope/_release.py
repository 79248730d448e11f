"""Lets go of holders, in the ways that the search chose for them. It calls no setter of the user's.

Each way can be repeated, since a signal handler may raise in the middle of it. The program may have run since the
search, so a way returns False, and takes nothing, where it finds another object than the search saw.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

from ._search_context import LAST_ERROR, UNDERSCORES
from ._typing import Any

_UNBOUND = object()
# The tasks that were cancelled, each with its event loop, and the loops that have yet to collect garbage after them.
_cancelled: list[tuple[weakref.ref[Any], Any]] = []
_collecting: list[Any] = []

# A way, an object, the keys or items to take from that, and what each key stood for.
Call = tuple[str, Any, list[Any], list[Any]]


def release(calls: dict[str, list[Call]], holders: list[str]) -> list[str]:
    """Make the calls of these holders, and let go of their objects. Return the holders that had changed."""
    changed = []
    for holder in holders:
        outcomes = [_WAYS[way](*arguments) for way, *arguments in calls.get(holder, ())]
        if outcomes and all(outcome is False for outcome in outcomes):
            changed.append(holder)
        calls.pop(holder, None)
    return changed


def narrow(calls: dict[str, list[Call]], holders: list[str]) -> None:
    """Forget the calls of all other holders."""
    for holder in calls.keys() - set(holders):
        del calls[holder]


def _unbind(container: Any, names: list[Any], values: list[Any]) -> bool:
    is_class = isinstance(container, type)
    present = (vars(container) if is_class else container).get(names[0], _UNBOUND)
    if present is values[0]:
        if is_class:
            type.__delattr__(container, names[0])
        else:
            container.pop(names[0], None)
    return present is values[0] or present is _UNBOUND


def _close_figures(_: object, numbers: list[Any], __: object) -> None:
    for number in numbers:
        sys.modules["matplotlib._pylab_helpers"].Gcf.destroy(number)


def _unchanged(table: Any, keys: list[Any], values: list[Any]) -> list[Any]:
    return [key for key, value in zip(keys, values, strict=True) if dict.get(table, key, value) is value]


def _delete(mapping: Any, keys: list[Any]) -> None:
    # A plain dictionary's method would leave an ordered one's list of keys behind.
    delete = (OrderedDict if issubclass(type(mapping), OrderedDict) else dict).__delitem__
    for key in keys:
        with suppress(KeyError):
            delete(mapping, key)


def _remove_keys(mapping: Any, keys: list[Any], values: list[Any]) -> bool:
    _delete(mapping, going := _unchanged(mapping, keys, values))
    return bool(going)


def _set_none(table: dict[str, Any], names: list[Any], values: list[Any]) -> bool:
    is_same = dict.get(table, names[0]) is values[0]
    if is_same:
        dict.__setitem__(table, names[0], None)
    return dict.get(table, names[0]) is None


def _set_slots_none(owner: object, slots: list[Any], values: list[Any]) -> bool:
    with suppress(AttributeError):
        if slots[0].__get__(owner) is values[0]:
            slots[0].__set__(owner, None)
        return slots[0].__get__(owner) is None
    return True


def _remove_at(sequence: Any, places: list[Any], items: list[Any]) -> bool:
    """The places are used up, so that a second call takes no neighbour."""
    has_removed = not places
    while places:
        item, at = items[len(places) - 1], places.pop()
        # An item moves towards the start when another name of the same request has removed one before it.
        for place in range(min(at, len(sequence) - 1), -1, -1):
            if sequence[place] is item:
                del sequence[place]
                has_removed = True
                break
    return has_removed


def _remove_members(container: Any, keys: list[Any], _: object) -> None:
    """Take entries from one of PyTorch's containers, and number those that stay in a list from 0 again."""
    own, going = vars(container), set(keys)
    keys.clear()
    for table in (own["_modules"], own["_parameters"], own.get("_keys", {})):
        _delete(table, list(going))
        if not isinstance(container, sys.modules["torch.nn"].ModuleDict) and "_keys" not in own:
            members = list(table.items())
            if all(key.isdigit() for key, _ in members):
                table.clear()
                table.update((str(at), member) for at, (_, member) in enumerate(members))
    if "_size" in own:
        own["_size"] -= len(going)


def _drop_gradient(tensor: Any, *_: object) -> None:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        torch.Tensor.__base__.grad.__set__(tensor, None)


def _cancel(task: Any, *_: object) -> None:
    """Its loop does it, at its next turn."""
    loop = task.get_loop()
    if not loop.is_closed():
        loop.call_soon_threadsafe(task.cancel)
        _cancelled.append((weakref.ref(task), loop))


def _collect_on(loop: object) -> None:
    gc.collect()
    _collecting.remove(loop)


def have_tasks_ended() -> bool:
    """Whether the tasks that were cancelled have ended. Their errors, which have their frames, are then taken.

    Garbage is collected on each task's own loop, since this thread is no place for finalizers.
    """
    for entry in list(_cancelled):
        task, loop = entry[0](), entry[1]
        if task is None or task.done():
            if task is not None and task.cancelled():
                task._make_cancelled_error()
            _cancelled.remove(entry)
            if loop.is_running() and loop not in _collecting:
                _collecting.append(loop)
                loop.call_soon_threadsafe(_collect_on, loop)
    return not _cancelled and not any(loop.is_running() for loop in _collecting)


def _remove_items(collection: Any, items: list[Any], _: object) -> None:
    """By identity: `remove` would compare tensors. Items that another thread appends meanwhile stay."""
    if isinstance(collection, set):
        set.difference_update(collection, items)
        return
    going = {id(item) for item in items}
    for at, item in reversed(list(enumerate(list(collection)))):
        with suppress(IndexError):
            if id(item) in going and collection[at] is item:
                del collection[at]


def _forget_output(container: dict[Any, Any], keys: list[Any], _: object) -> None:
    (key,) = keys
    if key in UNDERSCORES:
        # IPython's own blank. It stops updating `_` unless the display hook and the namespace have the same object.
        container[key] = ""
    elif key == "result":
        container[key] = None
    else:
        container.pop(key, None)


def _forget_error(container: dict[Any, Any], keys: list[Any], _: object) -> None:
    if container is not vars(sys):
        container[keys[0]] = None
    for name in LAST_ERROR:
        vars(sys).pop(name, None)


def _call_clear(cache: Any, *_: object) -> bool:
    """Streamlit's takes a lock, which the very thread that was interrupted for this may hold."""
    lock = getattr(cache, "_mem_cache_lock", None)
    is_free = lock is None or not lock.locked()
    if is_free:
        cache.clear()
    return is_free


def _detach(tensor: Any, *_: object) -> None:
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        torch.Tensor.detach_(tensor)


_WAYS: dict[str, Callable[[Any, list[Any], list[Any]], object]] = {
    "unbind": _unbind,
    "forget_output": _forget_output,
    "forget_error": _forget_error,
    "cancel": _cancel,
    "remove_keys": _remove_keys,
    "remove_items": _remove_items,
    "remove_at": _remove_at,
    "remove_members": _remove_members,
    "clear_cache": lambda cache, *_: cache.cache_clear(),
    "call_clear": _call_clear,
    "close_figures": _close_figures,
    "set_none": _set_none,
    "set_slots_none": _set_slots_none,
    "drop_gradient": _drop_gradient,
    "detach": _detach,
    "cut_traceback": lambda error, *_: BaseException.with_traceback(error, None),
    "clear_frame": lambda frame, *_: frame.clear(),
}
