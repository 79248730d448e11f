"""JAX: an arena that it takes at its first array, and never gives back."""

from __future__ import annotations

import os
from contextlib import suppress

from .._typing import Any
from .base import ASK_DRIVER, RECLAIM, Adapter, Buffer, Conditions, Description, Insides, Resource, Usage, imported

_ARENA = (
    "JAX keeps its arena until the process ends. Set XLA_PYTHON_CLIENT_PREALLOCATE=false before it starts to take "
    "only what it needs, or XLA_PYTHON_CLIENT_ALLOCATOR=platform to give memory back."
)

_CACHES = "resource:jax-caches", "JAX's compilation caches"
# Each takes some microseconds to ask, with the GIL held.
_MAX_ARRAYS = 5000
_TOO_MANY = (
    f"With no arena, JAX's arrays are counted one by one. There are over {_MAX_ARRAYS:,}, "
    'so they appear as "Outside allocators".'
)


class Jax(Adapter):
    name = "jax"
    needs = "jax"

    def usage(self, ordinal: int) -> Usage | None:
        # `jax.devices()` would start the back ends, and take the arena.
        backend = imported("jax._src.xla_bridge")._backends.get("cuda")
        devices = (
            [device for device in backend.local_devices() if device.local_hardware_id == ordinal] if backend else []
        )
        stats = (devices[0].memory_stats() if devices else None) or {}
        arena, in_use = stats.get("pool_bytes", 0), stats.get("bytes_in_use", 0)
        peak, limit = stats.get("peak_bytes_in_use"), stats.get("bytes_limit")
        if os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "").lower() == "cuda_async":
            return Usage(self.name, in_use, in_use, pooled=True) if in_use else None
        if arena:
            return Usage(self.name, arena, in_use, max(0, arena - in_use), arena=_ARENA, peak=peak, limit=limit)
        in_use = self.array_bytes(backend, devices[0]) if devices and not stats else 0
        return Usage(self.name, in_use, in_use) if in_use else None

    def array_bytes(self, backend: Any, device: Any) -> int:
        """The platform allocator has no counters."""
        arrays = backend.live_arrays()
        self.limitation = _TOO_MANY if len(arrays) > _MAX_ARRAYS else None
        sizes = {}
        for array in () if self.limitation else arrays:
            # The program may delete an array meanwhile, by donating it.
            with suppress(RuntimeError):
                is_own = array.sharding.memory_kind in (None, "device") and device in array.sharding.device_set
                for part in (self.describe(array)[1] or [array]) if is_own else ():
                    if device in part.sharding.device_set and (buffer := self.describe(part)[0]):
                        sizes[buffer.address] = buffer.size
        return sum(sizes.values())

    def inspect(self, ordinal: int, thorough: bool, conditions: Conditions) -> None:
        conditions.hidden_caches = True
        conditions.cache_notes.append("JAX compiles each function again when it is next called.")

    def insides(self) -> list[Insides]:
        return [Insides(*_CACHES, [], ["global:jax._src.", "cache:jax._src."])]

    def resources(self, ordinals: list[int]) -> list[Resource]:
        why = (
            "JAX keeps each function that it has traced, with the arrays that the function closed over. "
            "Pass large arrays as arguments."
        )
        loss = "JAX's compilation caches: each jitted function is recompiled when it is next called"
        return [Resource(*_CACHES, why, None, loss, RECLAIM)]

    def release(self, resource_id: str) -> None:
        if resource_id == _CACHES[0]:
            self.module.clear_caches()

    def clear_caches(self, ordinal: int) -> None:
        self.module.clear_caches()

    def array_types(self) -> list[type]:
        return [imported("jax._src.array").ArrayImpl]

    def describe(self, array: Any) -> Description:
        # Asking for the address of an array that is still being computed would wait for it.
        if array.is_deleted() or not array.is_ready():
            return None, []
        if len(array.sharding.device_set) > 1:
            return None, list(array._arrays)
        address, size = array.unsafe_buffer_pointer(), array.on_device_size_in_bytes()
        return Buffer(self.name, ASK_DRIVER, address, size, size, array.shape, array.dtype.name) if size else None, []
