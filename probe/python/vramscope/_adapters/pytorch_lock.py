"""Keeps the probe from waiting for the lock of PyTorch's allocator while it holds the GIL.

PyTorch's bindings for statistics and snapshots wait so. That is harmless until a memory pool has an allocator of its
own, as in vLLM's sleep mode. PyTorch calls that with the lock held, and it may call Python, which takes the GIL.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable

from .. import _native
from .._typing import Any
from .base import instances, is_dead

# CPython 3.12 freezes a few hundred of its own objects.
_FROZEN_AT_START = 1000

_DEADLOCK = "asking PyTorch about its memory could deadlock the program."
_CUSTOM_POOL = f"A MemPool has a custom allocator, so {_DEADLOCK}"
_FROZEN = f"gc.freeze() may hide a MemPool with a custom allocator, so {_DEADLOCK} Start it with `vramscope run`."
_SANITIZER = f"The CUDA sanitizer is loaded, so {_DEADLOCK}"


def has_frozen_objects() -> bool:
    return gc.get_freeze_count() > _FROZEN_AT_START


class LockGuard:
    def __init__(self) -> None:
        # A pool's segments outlive it, so a hazard is never taken back.
        self.hazards: list[str] = []
        self.custom_pools: list[weakref.ref[Any]] = []

    def watch(self, memory: Any, is_late: bool) -> None:
        """`memory` is `torch.cuda.memory`. With `is_late`, the program may have made pools already."""
        if not hasattr(memory, "MemPool"):
            return
        initialise = memory.MemPool.__init__

        def __init__(pool: Any, allocator: object = None, *arguments: object, **keywords: object) -> None:
            if allocator is not None:
                self.add_pool(pool)
            initialise(pool, allocator, *arguments, **keywords)

        __init__.__wrapped__ = initialise  # type: ignore[attr-defined]
        memory.MemPool.__init__ = __init__
        if is_late and sys.modules["torch.cuda"].is_initialized():
            # Newer versions do not tell which allocator a pool has.
            for pool in instances(memory, "MemPool"):
                if getattr(pool, "allocator", pool) is not None:
                    self.add_pool(pool)
            if has_frozen_objects():
                self.hazards.append(_FROZEN)

    def add_pool(self, pool: object) -> None:
        self.hazards[:1] = [_CUSTOM_POOL]
        self.custom_pools.append(weakref.ref(pool))

    def hazard(self) -> str | None:
        # PyTorch calls the sanitizer's Python functions with the lock held too.
        if not self.hazards and "torch.cuda._sanitizer" in sys.modules:
            self.hazards.append(_SANITIZER)
        return self.hazards[0] if self.hazards else None

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call a binding that takes the lock, or return None if that is not safe."""
        self.hazard()
        return _native.call_unless(self.hazards, function, *arguments)

    def would_free_custom_blocks(self) -> bool:
        """Whether `empty_cache` would itself call a custom allocator, and so wait for the GIL with the lock held."""
        return any(map(is_dead, self.custom_pools))
