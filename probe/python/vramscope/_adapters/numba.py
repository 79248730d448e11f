"""Numba: one driver allocation for each array, and a queue of frees that it puts off."""

from __future__ import annotations

from .._typing import Any
from .base import ASK_DRIVER, FREE, IN_USE, Adapter, Buffer, Description, Segment, Usage, imported


def _address(handle: Any) -> int:
    """A pointer is a ctypes value in older versions."""
    return int(getattr(handle, "value", handle) or 0)


class Numba(Adapter):
    name = "numba"
    needs = "numba.cuda"

    def manager(self, ordinal: int) -> Any:
        """The memory manager of the device's context, if Numba has one. Its public calls would make it."""
        driver = imported("numba.cuda.cudadrv.driver")
        device = driver and vars(driver.driver).get("devices", {}).get(ordinal)
        manager = getattr(getattr(device, "primary_context", None), "memory_manager", None)
        # Another manager, such as RMM's, belongs to another library.
        return manager if driver and type(manager) is driver.NumbaCUDAMemoryManager else None

    def usage(self, ordinal: int) -> Usage | None:
        if (manager := self.manager(ordinal)) is None:
            return None
        in_use = sum(memory.size for memory in list(manager.allocations.values()) if self.is_on_device(memory))
        waiting = sum(size for _, size in self.waiting(manager))
        return Usage(self.name, in_use + waiting, in_use, activity=len(manager.allocations))

    def is_on_device(self, memory: object) -> bool:
        """Mapped and managed memory are subclasses."""
        return type(memory).__name__ == "AutoFreePointer"

    def waiting(self, manager: Any) -> list[tuple[int, int]]:
        queued = list(manager.deallocations._cons)
        return [
            (_address(handle), size)
            for free, handle, size in queued
            if free.__name__.startswith("cuMemFree") and size and "Host" not in free.__name__
        ]

    def segments(self, ordinal: int, insist: bool) -> list[Segment] | None:
        manager = self.manager(ordinal)
        live = [memory for memory in list(manager.allocations.values()) if self.is_on_device(memory)]
        segments = [Segment.whole(_address(memory.device_pointer), memory.size, IN_USE) for memory in live]
        return segments + [Segment.whole(address, size, FREE) for address, size in self.waiting(manager)]

    def array_types(self) -> list[type]:
        arrays = imported("numba.cuda.cudadrv.devicearray")
        return [arrays.DeviceNDArrayBase] if arrays else []

    def describe(self, array: Any) -> Description:
        fields = object.__getattribute__(array, "__dict__")
        pointer = fields["gpu_data"]
        # A slice points into its owner's allocation.
        memory = getattr(pointer, "_mem", pointer)
        address = _address(getattr(memory, "device_pointer", 0))
        if not address or not memory.size:
            return None, []
        own = int(fields["size"]) * fields["dtype"].itemsize
        return Buffer(self.name, ASK_DRIVER, address, memory.size, own, fields["shape"], fields["dtype"].name), []

    def empty_cache(self, ordinal: int) -> None:
        if (manager := self.manager(ordinal)) is not None:
            manager.deallocations.clear()
