"""RMM, from the resource that the program has set for a device, and the statistics that it may have turned on."""

from __future__ import annotations

import sys

from .._typing import Any
from . import rmm_pool
from .base import ASK_DRIVER, Adapter, Buffer, Conditions, Description, Usage

_ARENA = (
    "RMM's pool cannot shrink until it is empty. Give it a maximum_pool_size, or use "
    "rmm.mr.CudaAsyncMemoryResource, which can be trimmed."
)
_RELEASABLE = " An empty pool can be released."
_KEPT = (
    " A variable or another resource refers to the pool, so only rmm.reinitialize() and deleting those can release it."
)
_UNREAD = (
    " The pool's free lists cannot be read, so all of it counts as in use. Call rmm.statistics.enable_statistics()."
)


class Rmm(Adapter):
    name = "rmm"
    needs = "rmm"

    def usage(self, ordinal: int) -> Usage | None:
        is_releasable = self.is_releasable(ordinal)
        kinds, chain = self.module.mr, [self.module.mr.get_per_device_resource(ordinal)]
        while (upstream := getattr(chain[-1], "upstream_mr", None)) is not None:
            chain.append(upstream)
        pooled = isinstance(chain[-1], (kinds.CudaAsyncMemoryResource, kinds.CudaAsyncViewMemoryResource))
        in_use = None
        for resource in chain:
            if isinstance(resource, kinds.StatisticsResourceAdaptor) and in_use is None:
                in_use = resource.allocation_counts.current_bytes
            if isinstance(resource, kinds.PoolMemoryResource):
                arena, contents = resource.pool_size(), rmm_pool.contents(resource)
                in_use = max(0, arena - contents.free) if contents else in_use
                note = _ARENA + (_UNREAD if in_use is None else _RELEASABLE if is_releasable else _KEPT)
                in_use = arena if in_use is None else min(in_use, arena)
                return Usage(self.name, arena, in_use, arena - in_use, pooled=pooled, arena=note)
        return Usage(self.name, in_use, in_use, pooled=pooled) if in_use else None

    def is_releasable(self, ordinal: int) -> bool:
        """Whether the device's resource is a plain pool, and no variable has it."""
        pool = self.module.mr.get_per_device_resource(ordinal)
        return type(pool) is self.module.mr.PoolMemoryResource and all(
            value is not pool for value in list(vars(sys.modules["__main__"]).values())
        )

    def inspect(self, ordinal: int, thorough: bool, conditions: Conditions) -> None:
        if self.is_releasable(ordinal) and self.name not in conditions.releasable_pools:
            conditions.releasable_pools.append(self.name)

    def release_pools(self, ordinal: int) -> None:
        """An empty pool gives way to one that is like it, and starts with nothing."""
        kinds = self.module.mr
        pool = kinds.get_per_device_resource(ordinal)
        contents = rmm_pool.contents(pool) if self.is_releasable(ordinal) else None
        # The table, this name and the call's argument. Any other owner would keep the old pool, and go on using it.
        if contents and contents.free == pool.pool_size() and sys.getrefcount(pool) <= 3:
            kinds.set_per_device_resource(ordinal, kinds.PoolMemoryResource(pool.upstream_mr, 0, contents.maximum))

    def array_types(self) -> list[type]:
        return [self.module.DeviceBuffer]

    def describe(self, array: Any) -> Description:
        size = array.size
        return Buffer(self.name, ASK_DRIVER, array.ptr, size, size, (size,), "uint8") if size else None, []
