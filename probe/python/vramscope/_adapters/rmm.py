"""RMM, from the resource that the program has set for a device, and the statistics that it may have turned on."""

from __future__ import annotations

from .._typing import Any
from .base import ASK_DRIVER, Adapter, Buffer, Description, Usage

_ARENA = (
    "RMM's pool never shrinks. Give it a maximum_pool_size, or use rmm.mr.CudaAsyncMemoryResource, which can be "
    "trimmed. Without rmm.statistics.enable_statistics(), all of the pool counts as in use."
)


class Rmm(Adapter):
    name = "rmm"
    needs = "rmm"

    def usage(self, ordinal: int) -> Usage | None:
        kinds, chain = self.module.mr, [self.module.mr.get_per_device_resource(ordinal)]
        while (upstream := getattr(chain[-1], "upstream_mr", None)) is not None:
            chain.append(upstream)
        pooled = isinstance(chain[-1], (kinds.CudaAsyncMemoryResource, kinds.CudaAsyncViewMemoryResource))
        in_use = None
        for resource in chain:
            if isinstance(resource, kinds.StatisticsResourceAdaptor) and in_use is None:
                in_use = resource.allocation_counts.current_bytes
            if isinstance(resource, kinds.PoolMemoryResource):
                arena = resource.pool_size()
                in_use = arena if in_use is None else min(in_use, arena)
                return Usage(self.name, arena, in_use, arena - in_use, pooled=pooled, arena=_ARENA)
        return Usage(self.name, in_use, in_use, pooled=pooled) if in_use else None

    def array_types(self) -> list[type]:
        return [self.module.DeviceBuffer]

    def describe(self, array: Any) -> Description:
        size = array.size
        return Buffer(self.name, ASK_DRIVER, array.ptr, size, size, (size,), "uint8") if size else None, []
