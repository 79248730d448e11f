"""What an adapter is. Each library has one, in its own file, and lists it in this package's `ADAPTERS`."""

from __future__ import annotations

import gc
import sys
import weakref
from types import ModuleType

from .._typing import Any, NamedTuple

FREE, IN_USE, PENDING = range(3)
# Who records stacks.
NOBODY, VRAMSCOPE, PROGRAM = range(3)
# The mildest action that releases a resource.
RECLAIM, RESET, DROP, NOTHING = range(4)

# In place of a buffer's ordinal: the driver is to be asked which device has its address.
ASK_DRIVER = -1


class Usage(NamedTuple):
    """A library's counters for one device. See `Usage` in the probe's `program.rs`."""

    library: str
    reserved: int
    in_use: int
    stranded: int = 0
    activity: int = 0
    pooled: bool = False
    arena: str | None = None
    peak: int | None = None
    taken: int | None = None
    limit: int | None = None
    stacks: int | None = None
    counters_address: tuple[int, int] | None = None
    # Why the segments cannot be read or, without that address, any figure.
    unknown: str | None = None
    is_fixed: bool = False


class Segment(NamedTuple):
    pool: str
    stream: int
    address: int
    size: int
    page: int | None
    pinned: bool
    # (size, state, PyTorch's frames) from end to end.
    blocks: list[tuple[int, int, list[Any] | None]]

    @classmethod
    def whole(cls, address: int, size: int, state: int) -> Segment:
        """An allocation that is one block."""
        return cls("", 0, address, size, None, False, [(size, state, None)])


class Buffer(NamedTuple):
    """An array's memory."""

    library: str
    # None is the CPU.
    ordinal: int | None
    address: int
    size: int
    own_size: int
    shape: tuple[int, ...]
    dtype: str


# An array's memory, and the arrays that it is made of.
Description = tuple[Buffer | None, list[Any]]


class Resource(NamedTuple):
    """What a library keeps, and lets go of by a call. See `Resource` in the analysis's `heap/resources.rs`."""

    id: str
    name: str
    why: str
    # A line that can be run as it stands, and loses nothing.
    prevention: str | None
    loss: str
    released_by: int
    in_use: int = 0
    outside: int = 0
    gain: int | None = 0
    is_in_use: bool = False


class Insides(NamedTuple):
    """Tells the search what belongs to a resource."""

    id: str
    name: str
    # Objects of exactly these classes, whoever refers to them.
    classes: list[type]
    # Holders that have one of these in their ids.
    names: list[str]
    # Objects that only its native code refers to.
    objects: tuple[Any, ...] = ()


class Conditions:
    """See `Conditions` in the analysis's `plans/mod.rs`."""

    def __init__(self) -> None:
        self.graphs = False
        self.process_group = False
        self.hidden_caches = False
        self.workspace_sizes: list[int] = []
        self.orphans: list[int] = []
        self.cache_doubts: list[str] = []
        self.cache_notes: list[str] = []
        self.lock_hazard: str | None = None
        self.thread_bound: str | None = None
        self.no_segments: str | None = None
        self.large_segment_bytes: int | None = None
        self.resources: list[Resource] = []
        self.releasable_pools: list[str] = []
        self.binds_addresses: str | None = None
        self.no_swap: str | None = None


def imported(name: str) -> Any:
    """The module, if the program has finished importing it. A lazy module is left asleep."""
    module = sys.modules.get(name)
    if not issubclass(type(module), ModuleType) or type(module).__name__ == "_LazyModule":
        return None
    return None if getattr(vars(module).get("__spec__"), "_initializing", False) else module


def instances(module: Any, *names: str) -> list[Any]:
    """The living objects of the module's classes with these names, unless they are frozen."""
    classes = [getattr(module, name) for name in names if hasattr(module, name)]
    for known in classes:
        classes += type.__subclasses__(known)
    return [found for found in gc.get_referrers(*classes) if issubclass(type(found), tuple(classes))]


def is_dead(reference: weakref.ref[Any]) -> bool:
    return reference() is None


class Adapter:
    """Methods that take an ordinal are called with that device current.

    None may import the library, initialise CUDA or reset a statistic. One that raises is not called again.
    """

    name: str
    # The module whose import makes the adapter active. It is then `self.module`.
    needs: str
    # Whether the library would create the device's primary context if it were called without one.
    needs_context = True

    module: Any = None
    # What it has given up, and why.
    limitation: str | None = None

    def prepare(self) -> None:
        """Called once as the probe starts, whether or not the library is imported."""

    def usage(self, ordinal: int) -> Usage | None:
        raise NotImplementedError

    def segments(self, ordinal: int, insist: bool) -> list[Segment] | None:
        return None

    def inspect(self, ordinal: int, thorough: bool, conditions: Conditions) -> None:
        """Add what an action must know."""

    def resources(self, ordinals: list[int]) -> list[Resource]:
        """Those on these devices or, with none, on the CPU. No device is current."""
        return []

    def insides(self) -> list[Insides]:
        return []

    def release(self, resource_id: str) -> None:
        """Let go of a resource, if it is this library's. Called on the main thread, where the program expects it."""

    def array_types(self) -> list[type]:
        return []

    def describe(self, array: Any) -> Description:
        return None, []

    def empty_cache(self, ordinal: int) -> None:
        """Return free memory to the driver. This must be safe from any thread."""

    def clear_workspaces(self, ordinal: int) -> None:
        """Called on the main thread, when no CUDA graph exists."""

    def clear_caches(self, ordinal: int) -> None:
        """Called on the main thread."""

    def release_pools(self, ordinal: int) -> None:
        """Called on the main thread, when no other thread is at work."""

    def free_orphans(self, addresses: list[int]) -> None:
        """Called on the main thread."""
