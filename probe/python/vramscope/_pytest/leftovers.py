"""Tells what a test has left behind, from the holders before and after it."""

from __future__ import annotations

import gc
import sys

import vramscope

from .._typing import Any
from .meters import CpuMeter, GpuMeter

# Python's own objects move the CPU's level by less.
LEAST_BYTES = 2**20
# These are no variable's, and are made once.
_KEPT_BY_LIBRARIES = ("workspace", "resource", "no_object", "libraries")


class Leftovers:
    def __init__(self, meter: CpuMeter | GpuMeter) -> None:
        self.meter = meter
        # As of the last search.
        self.level: int | None = None
        self.holders: dict[str, int] | None = None
        self.used_caches: set[str] = set()
        self.is_first_move = True
        # Each library's holder that has grown for the first time in the last test.
        self.excused: list[tuple[str, int]] = []
        # They would otherwise fail the next test, so they wait for the session's end.
        self.finalizer_errors: list[Any] = []

    def _collect(self) -> None:
        def keep(error: Any) -> None:
            """Without the object and the frames, which would stay alive."""
            value = error.exc_value and error.exc_value.with_traceback(None)
            self.finalizer_errors.append(type(error)((error.exc_type, value, None, error.err_msg, None)))

        hook, sys.unraisablehook = sys.unraisablehook, keep
        try:
            gc.collect()
        finally:
            sys.unraisablehook = hook

    def _has_moved(self, least_bytes: int) -> bool:
        level = self.meter.level()
        return self.level is None or level is None or abs(level - self.level) >= least_bytes

    def _search(self) -> list[dict[str, Any]]:
        # A GPU suite usually starts with nothing in use. A named device is searched anyway, as its name may be wrong.
        is_empty = self.meter.device is None and self.meter.level() == 0
        return [] if is_empty else vramscope.holders(self.meter.device)

    def _growth(self, found: list[dict[str, Any]]) -> int:
        """Of garbage, and of every holder but cuBLAS's workspaces."""
        before, others = self.holders or {}, [one for one in found if one["kind"] != "workspace"]
        return sum(max(0, one["retained_bytes"] - before.get(one["id"], 0)) for one in others)

    def _update(
        self, found: list[dict[str, Any]], freed_bytes: int = 0, *, is_charged: bool = True
    ) -> list[tuple[str, int]]:
        """Each holder that has grown since the last search, and by how much. A library's may do so once."""
        before, self.holders = (
            self.holders,
            {one["id"]: one["retained_bytes"] for one in found if one["kind"] != "garbage"},
        )
        self.level = self.meter.level()
        if before is None or not is_charged:
            return []
        # Memory that has only changed hands was there before.
        rest = sum(self.holders.values()) - sum(before.values()) + freed_bytes
        grown = []
        for one in sorted(found, key=lambda one: before.get(one["id"], 0) - one["retained_bytes"]):
            size = min(rest, one["retained_bytes"] - before.get(one["id"], 0))
            if size <= 0 or one["kind"] == "garbage":
                continue
            rest -= size
            is_cache = one["in_library"] or one["kind"] in _KEPT_BY_LIBRARIES or "cached_result" in one["path"]
            if not is_cache or (one["id"] in self.used_caches and one["kind"] not in ("workspace", "resource")):
                grown.append((one["path"], size))
            elif one["in_library"] and one["kind"] not in ("workspace", "resource"):
                self.excused.append((one["path"], size))
            self.used_caches.add(one["id"])
        return grown

    def settle(self) -> int:
        """Takes what is there now as nobody's fault, and returns by how much that has grown."""
        before = sum((self.holders or {}).values())
        if self.holders is None or self._has_moved(LEAST_BYTES):
            self._update(self._search(), is_charged=False)
        return sum((self.holders or {}).values()) - before

    def judge(self, least_bytes: int, freed_bytes: int) -> list[tuple[str, int]]:
        """`freed_bytes` is what wider fixtures had that have ended with this test, which could hide as much."""
        self.excused = []
        if not freed_bytes and not self._has_moved(least_bytes):
            return []
        # The first move is usually from imports and workspaces. A collection takes half as long as a search, and would
        # not undo that. Later it goes first, since it often spares the search.
        is_first, self.is_first_move = self.is_first_move, False
        if is_first and self._growth(found := self._search()) < least_bytes:
            return self._update(found, freed_bytes)
        self._collect()
        return self._update(self._search(), freed_bytes) if freed_bytes or self._has_moved(least_bytes) else []
