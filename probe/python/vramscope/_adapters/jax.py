"""JAX: an arena that it takes at its first array, and never gives back."""

from __future__ import annotations

import os

from .._typing import Any
from .base import ASK_DRIVER, Adapter, Buffer, Description, Usage, imported

_ARENA = (
    "JAX keeps its arena until the process ends. Set XLA_PYTHON_CLIENT_PREALLOCATE=false before it starts to take "
    "only what it needs, or XLA_PYTHON_CLIENT_ALLOCATOR=platform to give memory back."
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
        return (
            Usage(self.name, arena, in_use, max(0, arena - in_use), arena=_ARENA, peak=peak, limit=limit)
            if arena
            else None
        )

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
