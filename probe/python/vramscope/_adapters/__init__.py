"""Passes each of the probe's questions to the adapters of the libraries that the program has imported."""

from __future__ import annotations

import sys
from collections.abc import Callable

from .. import _native
from .._signals import is_interrupt
from .._typing import Any, TypeVar
from . import base
from .base import Adapter, Conditions, Description, Insides, Segment, Usage
from .cupy import CuPy
from .jax import Jax
from .nccl import Nccl
from .numba import Numba
from .pycuda import PyCuda
from .pytorch import PyTorch
from .rmm import Rmm
from .tensorflow import TensorFlow

__all__ = ["base"]

_T = TypeVar("_T")
_TORCH = PyTorch()
ADAPTERS: list[Adapter] = [_TORCH, CuPy(), Numba(), PyCuda(), Jax(), TensorFlow(), Rmm(), Nccl()]

# The parts of an adapter's work. A method that raises costs its adapter only that part.
_LEDGER, _MAP, _HOLDERS, _ACTIONS, _RESOURCES = range(5)
_LOSSES = {
    _MAP: "The map of {} shows only amounts.",
    _HOLDERS: "The arrays of {} are missing from the holders.",
    _ACTIONS: "The caches of {} are left alone, and nothing is compacted.",
    _RESOURCES: "What {} keeps, such as compiled code or process groups, cannot be released.",
}
# Why each part was given up, by the adapter's name and the part.
_failures: dict[tuple[str, int], str] = {}


def prepare() -> None:
    for adapter in ADAPTERS:
        _ask(adapter, _LEDGER, adapter.prepare)


def _loss(adapter: Adapter, part: int) -> str | None:
    why = _failures.get((adapter.name, part))
    return why and f"{_LOSSES[part].format(adapter.name)} {why}."


def publish() -> None:
    def status(adapter: Adapter) -> tuple[str, str | None, str | None]:
        limitations = filter(None, [adapter.limitation, *(_loss(adapter, part) for part in _LOSSES)])
        return adapter.name, _failures.get((adapter.name, _LEDGER)), " ".join(limitations) or None

    _native.adapters_changed([status(adapter) for adapter in ADAPTERS if adapter.module is not None])


def _active(has_context: bool = True) -> list[Adapter]:
    active = []
    for adapter in ADAPTERS:
        if adapter.module is None and adapter.needs in sys.modules:
            adapter.module = base.imported(adapter.needs)
            if adapter.module is not None:
                publish()
        if adapter.module is not None and (has_context or not adapter.needs_context):
            active.append(adapter)
    return active


def _ask(adapter: Adapter, part: int, method: Callable[..., _T], *arguments: object) -> _T | None:
    """An adapter that meets something it does not understand gives that part of its work up."""
    if (adapter.name, part) in _failures:
        return None
    limitation = adapter.limitation
    try:
        return method(*arguments)
    except Exception as error:
        if is_interrupt(error, error.__traceback__):
            raise
        version = getattr(base.imported(adapter.needs.partition(".")[0]), "__version__", "unknown")
        _failures[adapter.name, part] = f"The adapter does not understand version {version} ({error!a})"[:300]
        return None
    finally:
        if (adapter.name, part) in _failures or adapter.limitation != limitation:
            publish()


def usage(ordinal: int, has_context: bool) -> list[Usage]:
    return [found for adapter in _active(has_context) if (found := _ask(adapter, _LEDGER, adapter.usage, ordinal))]


def segments(ordinal: int, has_context: bool, library: str, insist: bool) -> list[Segment] | None:
    adapter = next((adapter for adapter in _active(has_context) if adapter.name == library), None)
    return _ask(adapter, _MAP, adapter.segments, ordinal, insist) if adapter else None


def conditions(devices: list[tuple[int, bool]], thorough: bool) -> Conditions:
    found = Conditions()
    for ordinal, has_context in devices:
        for adapter in _active(has_context):
            _ask(adapter, _ACTIONS, adapter.inspect, ordinal, thorough, found)
            found.lock_hazard = found.lock_hazard or _loss(adapter, _ACTIONS)
            found.no_segments = found.no_segments or _loss(adapter, _MAP)
    for adapter in _active() if thorough else ():
        ordinals = [ordinal for ordinal, has_context in devices if has_context]
        found.resources += _ask(adapter, _RESOURCES, adapter.resources, ordinals) or []
    found.orphans.sort()
    return found


def insides() -> list[Insides]:
    return [one for adapter in _active() for one in _ask(adapter, _RESOURCES, adapter.insides) or []]


def release_resources(ids: list[str]) -> None:
    for resource_id in ids:
        for adapter in _active():
            adapter.release(resource_id)


def record_stacks(enabled: bool) -> None:
    if _TORCH not in _active():
        raise _native.VramscopeError("Only PyTorch records stacks, and this process has not imported it.")
    _TORCH.stacks.switch(enabled)


def pickled_snapshot() -> bytes | None:
    return _TORCH.pickled_snapshot() if _TORCH in _active() else None


def searchable_torch() -> Any:
    return _TORCH.module if _TORCH in _active() and _ask(_TORCH, _HOLDERS, _TORCH.check_searchable) else None


def torch_block_bytes() -> int:
    """What the search rounds the size of a tensor on a GPU up to, where no list of blocks will tell it."""
    return 512 if _TORCH.has_too_many_blocks else 1


def search_gaps() -> list[str]:
    """What a search leaves out, and why."""
    return [loss for adapter in _active() if (loss := _loss(adapter, _HOLDERS))]


def _array_types(adapter: Adapter) -> list[type]:
    return _ask(adapter, _HOLDERS, adapter.array_types) or []


def array_types() -> list[type]:
    return [kind for adapter in _active() for kind in _array_types(adapter)]


def describe(array: object) -> Description:
    """The search knows PyTorch's tensors by itself, and asks only about those that have no storage."""
    owners = (adapter for adapter in _active() if issubclass(type(array), tuple(_array_types(adapter))))
    adapter = next(owners, _TORCH)
    return _ask(adapter, _HOLDERS, adapter.describe, array) or (None, [])


def perform_on(ordinal: int, has_context: bool, step: str) -> None:
    for adapter in _active(has_context):
        if step == "empty_cache" or not _loss(adapter, _ACTIONS):
            getattr(adapter, step)(ordinal)


def empty_other_pools(ordinal: int, library: str) -> int:
    """Return the bytes that all libraries but one give back."""
    others = [adapter for adapter in _active() if adapter.name != library]

    def reserved() -> int:
        return sum(found.reserved for adapter in others if (found := _ask(adapter, _LEDGER, adapter.usage, ordinal)))

    before = reserved()
    for adapter in others:
        adapter.empty_cache(ordinal)
    return max(0, before - reserved())


def free_orphans(addresses: list[int]) -> None:
    for adapter in _active():
        adapter.free_orphans(addresses)
