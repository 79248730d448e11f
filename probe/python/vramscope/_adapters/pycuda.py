"""PyCUDA: it keeps no count, so its allocation calls are wrapped, once the program imports it.

A buffer that dies on another thread than its context's is never freed. Such a buffer is a proven orphan: its owner
was seen to be made and to die, and the driver still lists the same buffer id.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import ModuleType

from .. import _native
from .._imports import after_import
from .._typing import Any, NamedTuple
from .base import IN_USE, Adapter, Buffer, Conditions, Description, Segment, Usage, imported, is_dead

_EXTENSION = "pycuda._driver"


class _Made(NamedTuple):
    ordinal: int
    size: int
    buffer_id: int
    owner: weakref.ref[Any]


class PyCuda(Adapter):
    name = "pycuda"
    needs = "pycuda.driver"
    needs_context = False

    def __init__(self) -> None:
        self.made: dict[int, _Made] = {}
        self.count = 0

    def prepare(self) -> None:
        # The extension is wrapped before any name is copied out of it, if the probe is there in time.
        if self.needs in sys.modules:
            self.wrap(sys.modules[self.needs])
        after_import(_EXTENSION, self.wrap)

    def wrap(self, module: ModuleType) -> None:
        for name in ("mem_alloc", "mem_alloc_pitch"):
            if hasattr(module, name):
                setattr(module, name, self.watching(getattr(module, name)))

    def watching(self, allocate: Callable[..., Any]) -> Callable[..., Any]:
        def mem_alloc(*arguments: object, **keywords: object) -> Any:
            result = allocate(*arguments, **keywords)
            owner = result[0] if type(result) is tuple else result
            if found := _native.allocations([int(owner)])[0]:
                self.made[int(owner)] = _Made(*found, weakref.ref(owner))
                self.count += 1
                # With nobody watching, nothing else would drop the entries of freed buffers.
                if self.count % max(1024, len(self.made)) == 0:
                    self.standing(found[0])
            return result

        mem_alloc.__doc__ = allocate.__doc__
        return mem_alloc

    def standing(self, ordinal: int) -> dict[int, _Made]:
        """The device's buffers that the driver still lists. The others are forgotten."""
        known = self.made.copy()
        for (address, made), listed in zip(known.items(), _native.allocations(list(known)), strict=True):
            if listed != made[:3] and self.made.get(address) is made:
                self.made.pop(address, None)
        return {address: made for address, made in list(self.made.items()) if made.ordinal == ordinal}

    def usage(self, ordinal: int) -> Usage | None:
        in_use = sum(made.size for made in self.standing(ordinal).values())
        return Usage(self.name, in_use, in_use, activity=self.count) if in_use else None

    def segments(self, ordinal: int, insist: bool) -> list[Segment] | None:
        return [Segment.whole(address, made.size, IN_USE) for address, made in self.standing(ordinal).items()]

    def inspect(self, ordinal: int, thorough: bool, conditions: Conditions) -> None:
        conditions.orphans += [address for address, made in self.standing(ordinal).items() if is_dead(made.owner)]

    def array_types(self) -> list[type]:
        arrays = imported("pycuda.gpuarray")
        return [self.module.DeviceAllocation, *([arrays.GPUArray] if arrays else [])]

    def describe(self, array: Any) -> Description:
        fields: Any = {} if type(array) is self.module.DeviceAllocation else object.__getattribute__(array, "__dict__")
        owner: Any = fields.get("gpudata", array)
        viewed: Any = fields.get("base")
        # A slice has only a number for a pointer.
        while type(viewed) is type(array):
            owner, viewed = viewed.gpudata, viewed.base
        address = int(owner) if type(owner) is self.module.DeviceAllocation else 0
        made = self.made.get(address)
        # After `free()` an owner still tells its old address, where another's buffer may be by now.
        if made is None or made.owner() is not owner:
            return None, []
        own, shape, dtype = (
            (fields["nbytes"], fields["shape"], fields["dtype"].name) if fields else (made.size, (made.size,), "uint8")
        )
        return Buffer(self.name, made.ordinal, address, made.size, own, shape, dtype), []

    def free_orphans(self, addresses: list[int]) -> None:
        for address in addresses:
            if (made := self.made.get(address)) and is_dead(made.owner):
                _native.free_orphan(address, made.buffer_id)
