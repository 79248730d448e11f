"""Passes each of the probe's questions to the adapters of the libraries that the program has imported."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _native
from .._signals import is_interrupt
from . import base
from .base import Adapter, Conditions, Description, Segment, Usage
from .cupy import CuPy
from .jax import Jax
from .numba import Numba
from .pycuda import PyCuda
from .pytorch import PyTorch
from .rmm import Rmm
from .tensorflow import TensorFlow

__all__ = ["base"]

_T = TypeVar("_T")
_TORCH = PyTorch()
ADAPTERS: list[Adapter] = [_TORCH, CuPy(), Numba(), PyCuda(), Jax(), TensorFlow(), Rmm()]


def prepare() -> None:
    for adapter in ADAPTERS:
        _ask(adapter, adapter.prepare)


def publish() -> None:
    found = [adapter for adapter in ADAPTERS if adapter.module is not None]
    _native.adapters_changed([(adapter.name, adapter.failure, adapter.limitation) for adapter in found])


def _active(has_context: bool = True) -> list[Adapter]:
    active = []
    for adapter in ADAPTERS:
        if adapter.module is None and adapter.needs in sys.modules:
            adapter.module = base.imported(adapter.needs)
            if adapter.module is not None:
                publish()
        if adapter.module is not None and adapter.failure is None and (has_context or not adapter.needs_context):
            active.append(adapter)
    return active


def _ask(adapter: Adapter, method: Callable[..., _T], *arguments: object) -> _T | None:
    """An adapter that meets something it does not understand turns itself off. Its bytes become unclaimed."""
    limitation = adapter.limitation
    try:
        return method(*arguments)
    except Exception as error:
        if is_interrupt(error, error.__traceback__):
            raise
        version = getattr(base.imported(adapter.needs.partition(".")[0]), "__version__", "unknown")
        adapter.failure = f"It does not understand version {version} ({error!a})"[:300]
        return None
    finally:
        if adapter.failure or adapter.limitation != limitation:
            publish()


def usage(ordinal: int, has_context: bool) -> list[Usage]:
    return [found for adapter in _active(has_context) if (found := _ask(adapter, adapter.usage, ordinal))]


def segments(ordinal: int, has_context: bool, library: str, insist: bool) -> list[Segment] | None:
    adapter = next((adapter for adapter in _active(has_context) if adapter.name == library), None)
    return _ask(adapter, adapter.segments, ordinal, insist) if adapter else None


def conditions(devices: list[tuple[int, bool]], thorough: bool) -> Conditions:
    found = Conditions()
    for ordinal, has_context in devices:
        for adapter in _active(has_context):
            _ask(adapter, adapter.inspect, ordinal, thorough, found)
    found.orphans.sort()
    return found


def record_stacks(enabled: bool) -> None:
    if _TORCH not in _active():
        raise _native.VramscopeError("Only PyTorch records stacks, and this process has not imported it.")
    _TORCH.stacks.switch(enabled)


def pickled_snapshot() -> bytes | None:
    return _TORCH.pickled_snapshot() if _TORCH in _active() else None


def searchable_torch() -> Any:
    return _TORCH.module if _TORCH in _active() and _ask(_TORCH, _TORCH.check_searchable) else None


def array_types() -> list[type]:
    return [kind for adapter in _active() for kind in _ask(adapter, adapter.array_types) or ()]


def describe(array: object) -> Description:
    """The search knows PyTorch's tensors by itself, and asks only about those that have no storage."""
    owners = (adapter for adapter in _active() if issubclass(type(array), tuple(adapter.array_types())))
    adapter = next(owners, _TORCH)
    return _ask(adapter, adapter.describe, array) or (None, [])


def perform_on(ordinal: int, has_context: bool, step: str) -> None:
    for adapter in _active(has_context):
        getattr(adapter, step)(ordinal)


def free_orphans(addresses: list[int]) -> None:
    for adapter in _active():
        adapter.free_orphans(addresses)
