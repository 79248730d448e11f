"""Figures that are cheap enough to take around every test. Only when they have moved is a search made."""

from __future__ import annotations

import _io
import ctypes
import os
import re
import sys
from contextlib import suppress

import vramscope

from .._typing import Any

_OTHER_LIBRARIES = ("cupy", "jax", "numba.cuda", "pycuda", "rmm", "tensorflow")
_MALLINFO = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _MALLINFO)


class CpuMeter:
    """What `malloc` has given out, and the kernel's high-water mark of resident memory."""

    device: str | None = "cpu"

    def __init__(self) -> None:
        self.libc = ctypes.CDLL(None)
        self.start: int | None = None
        # glibc has it from 2.33 on, and only on x86-64 does PyTorch allocate with `malloc`.
        self.mallinfo = getattr(self.libc, "mallinfo2", None) if os.uname().machine == "x86_64" else None
        if self.mallinfo:
            self.mallinfo.restype = _Mallinfo

    def level(self) -> int | None:
        info = self.mallinfo and self.mallinfo()
        return info.uordblks + info.hblkhd if info else None

    def _resident(self) -> dict[bytes, int]:
        # Not `open` or `Path`, which a test's fixtures may have replaced, as pyfakefs's do.
        with _io.FileIO("/proc/self/status") as file:
            status = file.readall()
        return {name: 1024 * int(kib) for name, kib in re.findall(rb"Vm(HWM|RSS):\s*(\d+)", status)}

    def begin_peak(self, is_checked: bool) -> None:
        # Pages that an earlier test freed would be used again without a trace. Giving them back first takes time.
        if is_checked:
            self.libc.malloc_trim(0)
        self.start = None
        with suppress(OSError), _io.FileIO("/proc/self/clear_refs", "w") as file:
            file.write(b"5")
            self.start = self._resident().get(b"HWM")

    def peak(self) -> int | None:
        return None if self.start is None else max(0, self._resident()[b"HWM"] - self.start)

    def blind_spot(self) -> str | None:
        return "this system does not let a process reset its peak of resident memory" if self.start is None else None


class GpuMeter:
    """PyTorch's own counters or, beside another library or for one GPU, the ledger."""

    def __init__(self, device: str | None) -> None:
        self.device = device
        self.start: dict[int, int] = {}

    def _cuda(self) -> Any:
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        return cuda if cuda and cuda.is_initialized() else None

    def _is_pluggable(self) -> bool:
        """Such an allocator has no counters, and PyTorch raises when it is asked for them."""
        cuda = self._cuda()
        return cuda is not None and cuda.get_allocator_backend() not in ("native", "cudaMallocAsync")

    def _ledgers(self) -> list[dict[str, Any]]:
        wanted = (self.device or "").lower()
        return [
            one for one in vramscope.ledger() if wanted == str(one["device"]) or one["uuid"].lower().startswith(wanted)
        ]

    def _counters(self, name: str) -> dict[int, int]:
        if (cuda := self._cuda()) is None or self._is_pluggable():
            return {}
        ordinals = list(range(cuda.device_count()))
        if self.device is not None and len(ordinals) > 1:
            uuids = [one["uuid"] for one in self._ledgers()]
            own = {at: str(getattr(cuda.get_device_properties(at), "uuid", "")) for at in ordinals}
            ordinals = [at for at in ordinals if any(uuid.endswith(own[at]) for uuid in uuids)]
        return {
            at: cuda.memory_stats_as_nested_dict(at).get("allocated_bytes", {}).get("all", {}).get(name, 0)
            for at in ordinals
        }

    def level(self) -> int | None:
        if self._is_pluggable():
            return None
        if any(name in sys.modules for name in _OTHER_LIBRARIES):
            return sum(one["in_use_bytes"] or 0 for one in self._ledgers())
        return sum(self._counters("current").values())

    def begin_peak(self, is_checked: bool) -> None:
        self.start = self._counters("current")
        for ordinal in [at for at, peak in self._counters("peak").items() if peak]:
            self._cuda().reset_peak_memory_stats(ordinal)

    def peak(self) -> int | None:
        return max((peak - self.start.get(at, 0) for at, peak in self._counters("peak").items()), default=None)

    def blind_spot(self) -> str | None:
        """Why the peak may have been higher than `peak` says."""
        if self._is_pluggable():
            return "PyTorch has a pluggable allocator, which keeps no peak"
        ledgers = self._ledgers() if any(name in sys.modules for name in _OTHER_LIBRARIES) else []
        others = {share["library"] for one in ledgers for share in one["libraries"]} - {"pytorch", "nccl", "cuda pool"}
        return f"only PyTorch's peak can be read, and {min(others)} has memory too" if others else None


def meter_for(device: str | None) -> CpuMeter | GpuMeter:
    has_gpu = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))
    return CpuMeter() if device == "cpu" or (device is None and not has_gpu) else GpuMeter(device)
