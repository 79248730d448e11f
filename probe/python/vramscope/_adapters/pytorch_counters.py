"""Finds where PyTorch keeps its counters, so that the probe's `counters.rs` can read them without the GIL."""

from __future__ import annotations

from .. import _native
from .._typing import Any

# In the order of PyTorch's `DeviceStats`.
_STATISTICS = (
    *("allocation", "segment", "active", "inactive_split"),
    *("allocated_bytes", "reserved_bytes", "active_bytes", "inactive_split_bytes"),
)
_RESERVED = _STATISTICS.index("reserved_bytes")
_POOLS = ("all", "small_pool", "large_pool")
_PARTS = ("current", "peak", "allocated", "freed")
# A search fails if a backward pass allocates meanwhile, and always in a version that keeps them in another way.
_MAX_SEARCHES = 100

# Of the first six statistics, and of the rest.
Address = tuple[int, int]


class Counters:
    def __init__(self) -> None:
        # By ordinal: the address, and how many searches were made.
        self.known: dict[int, tuple[Address | None, int]] = {}

    def address(self, ordinal: int, stats: dict[str, Any]) -> Address | None:
        """`stats` is what PyTorch has reported just now."""
        address, searches = self.known.get(ordinal, (None, 0))
        if address is None and searches < _MAX_SEARCHES and stats["reserved_bytes"]["all"]["current"]:
            address = _search(ordinal, stats)
            self.known[ordinal] = address, searches + 1
        return address

    def watch_resets(self, native: Any) -> None:
        """A recording's peak is the allocator's high-water mark, which many programs reset after each step."""
        reset = native._cuda_resetPeakMemoryStats

        def keep_and_reset(ordinal: int) -> object:
            if found := self.read(ordinal):
                _native.keep_peak(ordinal, found[1]["allocated_bytes"]["all"]["peak"])
            return reset(ordinal)

        native._cuda_resetPeakMemoryStats = keep_and_reset

    def are_missing(self) -> bool:
        return any(address is None and searches for address, searches in self.known.values())

    def read(self, ordinal: int) -> tuple[Address, dict[str, Any]] | None:
        """The address and the statistics, without PyTorch's help."""
        address, searches = self.known.get(ordinal, (None, 0))
        address = address or _native.find_counters(ordinal, None)
        self.known[ordinal] = address, searches
        if address is None or (values := _native.read_counters(address)) is None:
            return None
        totals = {name: pools[0] for name, pools in zip(_STATISTICS, values, strict=True)}
        return address, {name: {"all": dict(zip(_PARTS, parts, strict=True))} for name, parts in totals.items()}


def _search(ordinal: int, stats: dict[str, Any]) -> Address | None:
    try:
        values = [[[stats[name][pool][part] for part in _PARTS] for pool in _POOLS] for name in _STATISTICS]
        # The program runs on during the search, so the figures may have moved. What is reserved seldom does.
        address = _native.find_counters(ordinal, values) or _native.find_counters(ordinal, None)
        found = address and _native.read_counters(address)
        return address if found and found[_RESERVED][0][:3] == values[_RESERVED][0][:3] else None
    except (KeyError, OverflowError):
        return None  # The adapter can still be asked.
