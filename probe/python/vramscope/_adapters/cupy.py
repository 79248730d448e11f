"""CuPy: the pool that its allocator draws on. Pool calls apply to the current device."""

from __future__ import annotations

from contextlib import suppress

from .. import _native
from .._typing import Any
from .base import ASK_DRIVER, RECLAIM, Adapter, Buffer, Conditions, Description, Insides, Resource, Usage, imported

_PLANS = "resource:cupy-fft-plans", "CuPy's FFT plans"


class CuPy(Adapter):
    name = "cupy"
    needs = "cupy"

    def __init__(self) -> None:
        # For each device, the bytes that were reserved and in use after the last `free_all_blocks`.
        self.kept: dict[int, tuple[int, int]] = {}
        # The devices whose free blocks may share a segment with live ones.
        self.doubtful: dict[int, bool] = {}

    def pools(self) -> list[Any]:
        """The default pool and the current one. An asynchronous pool is the driver's, which the probe reads itself."""
        cupy = self.module
        default, current = cupy.get_default_memory_pool(), getattr(cupy.cuda.get_allocator(), "__self__", None)
        return [default, current] if current is not default and isinstance(current, cupy.cuda.MemoryPool) else [default]

    def usage(self, ordinal: int) -> Usage | None:
        pools = self.pools()
        reserved, in_use = sum(pool.total_bytes() for pool in pools), sum(pool.used_bytes() for pool in pools)
        # CuPy does not tell which free blocks are split, and so cannot be returned. The last attempt does.
        kept, in_use_then = self.kept.get(ordinal, (0, 0))
        stranded = max(0, kept - in_use) if in_use >= in_use_then else 0
        self.doubtful[ordinal] = 0 < in_use < reserved - stranded
        return Usage(self.name, reserved, in_use, stranded) if reserved else None

    def inspect(self, ordinal: int, thorough: bool, conditions: Conditions) -> None:
        conditions.hidden_caches = True
        conditions.graphs |= self.module.cuda.get_current_stream().is_capturing()
        if self.doubtful.get(ordinal):
            conditions.cache_doubts.append("The exact size is unknown: blocks that CuPy has split will stay.")

    def insides(self) -> list[Insides]:
        fft = imported("cupy.fft._cache")
        return [Insides(*_PLANS, [fft._Node], [])] if fft else []

    def resources(self, ordinals: list[int]) -> list[Resource]:
        why = "Each thread keeps the plans of its last 16 transforms, with their work areas."
        cure = "import cupy; cupy.fft.config.get_plan_cache().set_size(1)  # on each thread"
        loss = "CuPy's cached FFT plans, which are created again when they are needed"
        tables = sum(_native.buffer_bytes(ordinal, "cuFFT", "/cupy/") or 0 for ordinal in ordinals)
        return [Resource(*_PLANS, why, cure, loss, RECLAIM, gain=tables)] if self.insides() else []

    def release(self, resource_id: str) -> None:
        if resource_id == _PLANS[0]:
            _clear_plans()

    def array_types(self) -> list[type]:
        return [self.module.ndarray.__base__, self.module.cuda.MemoryPointer]

    def describe(self, array: Any) -> Description:
        base = self.module.ndarray.__base__
        if issubclass(type(array), base):
            memory, own, shape, dtype = (
                getattr(base, name).__get__(array) for name in ("data", "nbytes", "shape", "dtype")
            )
            memory, dtype = memory.mem, dtype.name
        else:
            memory, own, shape, dtype = array.mem, array.mem.size, (array.mem.size,), "uint8"
        return Buffer(self.name, ASK_DRIVER, memory.ptr, memory.size, own, shape, dtype) if memory.size else None, []

    def empty_cache(self, ordinal: int) -> None:
        pools = self.pools()
        for pool in pools:
            pool.free_all_blocks()
        self.kept[ordinal] = (sum(pool.total_bytes() for pool in pools), sum(pool.used_bytes() for pool in pools))

    def clear_caches(self, ordinal: int) -> None:
        _clear_plans()


def _clear_plans() -> None:
    """In every thread's cache. `clear` leaves a cache broken for a moment, in which its thread could run."""
    if (fft := imported("cupy.fft._cache")) is None:
        return
    for cache in _native.objects_of(fft.PlanCache):
        # The list keeps each plan alive, so that nothing lets go of the GIL in the middle of a change.
        for key, node in list(cache):
            with suppress(KeyError):
                # A plan for several GPUs can be removed only by its own thread.
                if node.gpus is None:
                    del cache[key]
    # `clear_plan_cache` gives the program a FutureWarning, which its filters may make an error.
    fft.get_plan_cache().clear()
