"""CuPy: the pool that its allocator draws on. Pool calls apply to the current device."""

from __future__ import annotations

from .._typing import Any
from .base import ASK_DRIVER, Adapter, Buffer, Conditions, Description, Usage, imported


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
        if self.doubtful.get(ordinal):
            conditions.cache_doubts.append("CuPy's part cannot be sized exactly: blocks that it has split will stay.")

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
        # The plan cache is per thread, and this is the main one.
        if (fft := imported("cupy.fft._cache")) is not None:
            fft.clear_plan_cache()
