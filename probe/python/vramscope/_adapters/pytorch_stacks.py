"""The opt-in recording of allocation stacks. PyTorch has one recorder, and the program's use of it comes first."""

from __future__ import annotations

import os
from collections.abc import Callable

from .._native import VramscopeError
from .._typing import Any
from .base import NOBODY, PROGRAM, VRAMSCOPE
from .pytorch_lock import LockGuard

_RECORDERS = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")


class Stacks:
    def __init__(self, guard: LockGuard) -> None:
        self.guard = guard
        self.is_wanted = os.environ.get("VRAMSCOPE_STACKS") == "1"
        # Set once CUDA is initialised.
        self.torch: Any = None
        # While the recording is ours, the functions that were wrapped to learn when the program starts its own.
        self.wrapped: dict[str, Any] = {}

    def cuda_started(self, torch: Any) -> None:
        self.torch = torch
        if self.is_wanted and self.recorder() == NOBODY and not self.guard.hazard():
            self.start()

    def recorder(self) -> int | None:
        """None where it cannot be told, and so nothing may be started."""
        is_on = getattr(self.torch and self.torch._C, "_cuda_isHistoryEnabled", None)
        if is_on is None or self.torch._C._cuda_getAllocatorBackend() != "native":
            return None
        return VRAMSCOPE if self.wrapped else PROGRAM if is_on() else NOBODY

    def switch(self, enabled: bool) -> None:
        if hazard := self.guard.hazard():
            raise VramscopeError(hazard)
        recorder = self.recorder()
        if recorder == PROGRAM:
            raise VramscopeError(
                "The program records its own memory history, which is left alone. That history's lines are shown."
            )
        if recorder is None and self.torch is not None:
            raise VramscopeError("Recording stacks needs PyTorch 2.1 or newer, with its native allocator.")
        self.is_wanted = enabled
        if enabled and recorder == NOBODY:
            self.start()
        elif not enabled:
            self.stop()

    def start(self) -> None:
        native = self.torch._C
        # Stacks of live blocks, and no trace of events.
        self.torch.cuda.memory._record_memory_history("state", context="state", stacks="python")
        self.wrapped = {name: getattr(native, name) for name in _RECORDERS if hasattr(native, name)}
        for name, record in self.wrapped.items():
            setattr(native, name, self.giving_way(record))

    def giving_way(self, record: Callable[..., Any]) -> Callable[..., Any]:
        def record_memory_history(*arguments: object, **keywords: object) -> Any:
            self.stop()
            return record(*arguments, **keywords)

        return record_memory_history

    def stop(self) -> None:
        wrapped, self.wrapped = self.wrapped, {}
        for name, record in wrapped.items():
            setattr(self.torch._C, name, record)
        if wrapped:
            self.torch.cuda.memory._record_memory_history(None)
