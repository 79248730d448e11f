"""PyTorch: its caching allocator, with expandable segments and private pools, or its asynchronous back end.

Most of `torch.cuda` initialises CUDA when called, so this goes to `torch._C`, and only once the program has.
"""

from __future__ import annotations

import sys
import weakref
from contextlib import suppress
from functools import partial

from .. import _failures, _native
from .._imports import after_import
from .._typing import Any
from .._where import on_main_thread
from . import pytorch_compiled as compiled
from . import pytorch_script as script
from . import pytorch_settings as settings
from . import pytorch_swaps as swaps
from .base import (
    FREE,
    IN_USE,
    PENDING,
    PROGRAM,
    Adapter,
    Conditions,
    Description,
    Insides,
    Resource,
    Segment,
    Usage,
    instances,
    is_dead,
)
from .pytorch_counters import Counters
from .pytorch_lock import LockGuard, has_frozen_objects
from .pytorch_stacks import Stacks

# A snapshot stops the program, and takes its RAM: about a microsecond and half a KiB for each block.
_MAX_BLOCKS = 200_000
_TOO_MANY_BLOCKS = f"PyTorch has over {_MAX_BLOCKS:,} blocks, and listing them would stall the program."
_PLUGGABLE = (
    "PyTorch has a pluggable allocator, which keeps no statistics. Its tensors are among the holders, and their memory "
    'appears under the library that allocates it, or as "Outside allocators".'
)
_NO_DIRECT_READ = (
    "PyTorch's counters were not found in memory, so they are read through its API. "
    "In a busy program they can be 2 s old."
)
_STATES = {"inactive": FREE, "active_allocated": IN_USE}
_SPARSE_PARTS = ("_indices", "_values", "crow_indices", "col_indices", "ccol_indices", "row_indices")

PoolId = tuple[int, int]


class PyTorch(Adapter):
    name = "pytorch"
    needs = "torch"

    def __init__(self) -> None:
        # The graphs and MemPools that own each private pool. None where that could not be told.
        self.pool_owners: dict[PoolId, list[weakref.ref[Any]] | None] = {}
        # By device, what each private pool has reserved and has in use.
        self.pool_bytes: dict[int, dict[PoolId, tuple[int, int]]] = {}
        self.counters = Counters()
        self.guard = LockGuard()
        self.stacks = Stacks(self.guard)
        self.has_programs_stacks = False
        self.has_too_many_blocks = False
        self.large_segment_bytes = settings.large_segment_bytes({})

    def prepare(self) -> None:
        after_import("torch.cuda", partial(self.cuda_imported, is_late="torch.cuda" in sys.modules))

    def cuda_imported(self, cuda: Any, is_late: bool) -> None:
        # An error here, or in the call, would be the program's: its import or its first use of CUDA would fail.
        with suppress(Exception):
            self.guard.watch(cuda.memory, is_late)
        with suppress(Exception):
            cuda._lazy_call(self.cuda_started)

    def cuda_started(self) -> None:
        torch = sys.modules["torch"]
        with suppress(Exception):
            self.stacks.cuda_started(torch)
        with suppress(Exception):
            self.counters.watch_resets(torch._C)
        # The asynchronous back end has no observers. Its errors are seen when they end a cell or the program.
        # Before 2.1, an observer is called with the allocator's lock held, and could not read anything.
        with suppress(Exception):
            if settings.version(torch) >= (2, 1):
                self.guard.call(torch._C._cuda_attach_out_of_memory_observer, _failures.observe)

    def is_started(self) -> bool:
        return bool(self.module.cuda.is_initialized())

    def backend(self) -> str:
        return str(self.module._C._cuda_getAllocatorBackend())

    def is_async(self) -> bool:
        return self.backend() == "cudaMallocAsync"

    def is_pluggable(self) -> bool:
        return self.backend() not in ("native", "cudaMallocAsync")

    def usage(self, ordinal: int) -> Usage | None:
        if not self.is_started():
            return None
        if self.is_pluggable():
            self.limitation = _PLUGGABLE
            return None
        stats, address = self.guard.call(self.module._C._cuda_memoryStats, ordinal), None
        hazard = self.guard.hazard() if stats is None else None
        self.limitation = hazard and f"The adapter reads only counters. {hazard}"
        if stats is None:
            address, stats = self.counters.read(ordinal) or (None, None)
        if stats is None:
            return Usage(self.name, 0, 0, unknown=hazard)
        reserved, in_use, split = (
            stats[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes", "inactive_split_bytes")
        )
        if self.is_async():
            return Usage(self.name, in_use, in_use, pooled=True)
        counts = stats["allocation"]["all"]
        # Deleting a graph frees its pool without moving any of PyTorch's counters.
        dead = sum(is_dead(owner) for owners in self.pool_owners.values() for owner in owners or ())
        activity, sizes = counts["allocated"] + counts["freed"] + dead, stats["allocated_bytes"]["all"]
        more = {"peak": sizes["peak"], "taken": sizes["allocated"], "stacks": self.stacks.recorder()}
        address = address or (None if dead else self.counters.address(ordinal, stats))
        if self.has_too_many_blocks:
            self.limitation = self.limitation or f"The map shows only amounts. {_TOO_MANY_BLOCKS}"
        elif self.counters.are_missing():
            self.limitation = self.limitation or _NO_DIRECT_READ
        return Usage(self.name, reserved, in_use, split, activity, counters_address=address, unknown=hazard, **more)

    def snapshot(self, with_traces: bool = False) -> Any:
        """With stacks, a snapshot would import `torch._inductor`. From this thread, that breaks the program's own."""
        torch = self.module
        takes = torch.cuda.memory_snapshot.__code__.co_varnames
        arguments = ((0, 0, with_traces),) if "include_traces" in takes else (None,) if "mempool_id" in takes else ()
        take = partial(_native.call_masking, vars(torch), "_inductor", torch._C._cuda_memorySnapshot, arguments)
        return self.guard.call(take)

    def pickled_snapshot(self) -> bytes | None:
        if not self.is_started() or self.backend() != "native":
            return None
        if (snapshot := self.snapshot(with_traces=True)) is None:
            raise _native.VramscopeError(self.guard.hazard())
        return bytes(sys.modules["pickle"].dumps(snapshot, 4))

    def segments(self, ordinal: int, insist: bool) -> list[Segment] | None:
        # With the program's own history, naming every stack can take seconds. Its stacks outlast its recording.
        self.has_programs_stacks |= self.stacks.recorder() == PROGRAM
        self.has_too_many_blocks = self.count_blocks() > _MAX_BLOCKS
        if self.has_too_many_blocks or (self.has_programs_stacks and not insist):
            return None
        if (snapshot := self.snapshot()) is None:
            return None
        self.large_segment_bytes = settings.large_segment_bytes(snapshot)
        found = snapshot["segments"]
        pools = {tuple(segment.get("segment_pool_id", (0, 0))) for segment in found} - {(0, 0)}
        self.pool_owners = {pool: owners for pool, owners in self.pool_owners.items() if pool in pools}
        self.find_owners([pool for pool in pools if self.needs_owners(pool)])
        own = [segment for segment in found if segment["device"] == ordinal]
        self.pool_bytes[ordinal] = {pool: _bytes_in(pool, own) for pool in pools}
        return [self.segment(segment) for segment in own]

    def count_blocks(self) -> int:
        """On every device, since a snapshot has them all."""
        stats = (self.guard.call(self.module._C._cuda_memoryStats, ordinal) for ordinal in list(self.counters.known))
        return sum(one["active"]["all"]["current"] for one in stats if one)

    def segment(self, segment: dict[str, Any]) -> Segment:
        pool, kind = tuple(segment.get("segment_pool_id", (0, 0))), segment["segment_type"]
        usual_page = settings.SMALL_SEGMENT_BYTES if kind == "small" else self.large_segment_bytes
        return Segment(
            kind if pool == (0, 0) else f"private {max(pool)}, {kind}",
            segment["stream"],
            segment["address"],
            segment["total_size"],
            segment.get("expandable_segment_size", usual_page) if segment.get("is_expandable") else None,
            self.pool_owners.get(pool, []) != [],
            [
                (block["size"], _STATES.get(block["state"], PENDING), block.get("frames") or None)
                for block in segment["blocks"]
            ],
        )

    def needs_owners(self, pool: PoolId) -> bool:
        """Whether the pool is new, or its known owners have gone. Others may have joined it since."""
        owners = self.pool_owners.get(pool)
        return owners is None or (bool(owners) and all(map(is_dead, owners)))

    def find_owners(self, pools: list[PoolId]) -> None:
        """A private pool is returned only once its owners have gone, and a snapshot does not say whether they have."""
        if not pools:
            return
        owners = instances(self.module.cuda, "CUDAGraph", "MemPool")
        pool_ids = [_pools_of(owner) for owner in owners]
        # A graph that is being captured has no pool to tell yet, and frozen objects cannot be found.
        is_unsure = None in pool_ids or has_frozen_objects()
        for pool in pools:
            found = [weakref.ref(owner) for owner, its in zip(owners, pool_ids, strict=True) if pool in (its or ())]
            self.pool_owners[pool] = found or (None if is_unsure else [])

    def has_graphs(self) -> bool:
        return any(owners != [] for owners in self.pool_owners.values()) or bool(
            instances(self.module.cuda, "CUDAGraph")
        )

    def inspect(self, ordinal: int, thorough: bool, conditions: Conditions) -> None:
        if not self.is_started():
            return
        torch = self.module
        conditions.lock_hazard = self.guard.hazard()
        conditions.graphs |= (thorough or self.is_async()) and self.has_graphs()
        if conditions.graphs and self.is_async():
            conditions.cache_doubts.append(
                "While a CUDA graph exists, only memory freed before a synchronize is returned."
            )
        conditions.process_group |= torch.distributed.is_available() and torch.distributed.is_initialized()
        conditions.hidden_caches |= torch._cufft_get_plan_cache_size(ordinal) > 0 if thorough else False
        conditions.workspace_sizes += settings.workspace_sizes(torch)
        conditions.binds_addresses = swaps.binding_library()
        conditions.no_swap = swaps.obstacle(torch, self.backend())
        conditions.large_segment_bytes = self.large_segment_bytes
        if self.is_pluggable():
            conditions.no_segments = "PyTorch has a pluggable allocator, which does not list its segments."
        elif self.has_too_many_blocks:
            conditions.no_segments = _TOO_MANY_BLOCKS

    def resources(self, ordinals: list[int]) -> list[Resource]:
        by_device = [self.pool_bytes.get(ordinal, {}) for ordinal in ordinals]
        pool_bytes = {pool: sizes for pools in by_device for pool, sizes in pools.items() if sizes[0]}
        return compiled.resources(pool_bytes) + script.resources()

    def insides(self) -> list[Insides]:
        return compiled.insides() + script.insides()

    def release(self, resource_id: str) -> None:
        if resource_id == compiled.ID:
            compiled.release()

    def check_searchable(self) -> bool:
        """Raise unless the search's Rust side will find what it reads."""
        torch = self.module
        needed = (torch.Tensor.__base__.untyped_storage, torch._C.StorageBase.device, torch._C.DisableTorchFunction)
        return all(needed) and bool(hasattr(torch._C._autograd.SavedTensor, "data") or torch._C._wrap_tensor_impl)

    def array_types(self) -> list[type]:
        return [self.module._C.ScriptModule] if hasattr(self.module._C, "ScriptModule") else []

    def describe(self, array: Any) -> Description:
        """A TorchScript module is its parameters and buffers, and a sparse tensor its indices and values."""
        torch = self.module
        if type(array) in self.array_types():
            tables = (torch._C.ParameterDict(array), torch._C.BufferDict(array))
            return None, [value for table in tables for _, value in table.items() if value is not None]
        if type(array) not in (torch.Tensor, torch.nn.Parameter):
            return None, []
        parts = []
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for name in _SPARSE_PARTS if array.is_sparse else ("values", *_SPARSE_PARTS[2:]):
                try:
                    parts.append(getattr(array, name)().detach())
                except RuntimeError:
                    continue  # A part that only other layouts have.
        return None, parts

    def empty_cache(self, ordinal: int) -> None:
        if self.guard.would_free_custom_blocks() and not on_main_thread():
            raise _native.VramscopeError(
                "Emptying the cache would call a MemPool's custom allocator, which could deadlock on this thread. "
                "Run `reclaim`, which waits for the main thread."
            )
        # The asynchronous back end synchronizes the device, which would abort the capture of a graph.
        if self.is_started() and not self.is_pluggable() and not (self.is_async() and self.has_graphs()):
            self.module._C._cuda_emptyCache()

    def clear_workspaces(self, ordinal: int) -> None:
        if self.is_started():
            self.guard.call(self.module._C._cuda_clearCublasWorkspaces)

    def clear_caches(self, ordinal: int) -> None:
        if self.is_started() and not self.guard.hazard():
            # A graph may replay a plan or a cast weight.
            if not self.has_graphs():
                self.module._cufft_clear_plan_cache(ordinal)
                self.module.clear_autocast_cache()
            self.module._C._cuda_ipc_collect()


def _bytes_in(pool: PoolId, segments: list[dict[str, Any]]) -> tuple[int, int]:
    own = [segment for segment in segments if tuple(segment.get("segment_pool_id", ())) == pool]
    return sum(segment["total_size"] for segment in own), sum(segment["allocated_size"] for segment in own)


def _pools_of(owner: Any) -> list[PoolId] | None:
    """A graph also keeps each pool that was allocated from while it was captured."""
    try:
        if not hasattr(owner, "replay"):
            return [tuple(owner.id)]
        return [tuple(pool) for pool in (owner.pools() if hasattr(owner, "pools") else [owner.pool()])] or None
    except RuntimeError:
        return None
