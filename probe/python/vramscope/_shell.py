"""Follows an IPython shell: when cells run, and how to reach its main thread between them."""

from __future__ import annotations

import os
import sys
import threading
import time
from typing import Any

from . import _native


class _Follower:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        # Cells nest, as under %%capture. The probe may arrive in the middle of one.
        self.depth = int(self.has_cell())
        self.starts: list[float] = []
        for event in ("pre_execute", "post_execute", "pre_run_cell", "post_run_cell"):
            shell.events.register(event, getattr(self, event))
        self.publish()

    def has_cell(self) -> bool:
        return self.shell.displayhook.exec_result is not None

    def publish(self) -> None:
        path = self.shell.user_ns.get("__vsc_ipynb_file__")
        name = os.path.basename(path).encode(errors="replace").decode() if type(path) is str else None
        _native.shell_state(self.depth > 0, name)

    def pre_execute(self) -> None:
        # Under "Run All" the event loop may never get a turn between two cells.
        if self.depth == 0:
            self.run_waiting()
        self.depth += 1
        self.publish()

    def post_execute(self) -> None:
        # An empty cell ends without having begun.
        self.depth = max(self.depth - 1, int(self.has_cell()))
        self.publish()
        if self.depth == 0 and _native.wants_safe_point():
            self.wake()

    def pre_run_cell(self, info: object = None) -> None:
        if self.depth <= 1:
            self.starts = [time.time()]
            _native.cell_started()

    def post_run_cell(self, result: Any = None) -> None:
        if self.depth == 0 and self.starts and result is not None:
            error = result.error_in_exec if result.error_before_exec is None else result.error_before_exec
            _native.cell_ended(
                result.execution_count, self.starts.pop(), None if error is None else type(error).__name__
            )

    def wake(self) -> None:
        """Have the main thread's event loop call back. A pending call would not wake an idle kernel."""
        kernel_loop = getattr(getattr(self.shell, "kernel", None), "io_loop", None)
        prompt_loop = getattr(getattr(getattr(self.shell, "pt_app", None), "app", None), "loop", None)
        if kernel_loop is not None:
            kernel_loop.add_callback(self.between_cells)
        elif prompt_loop is not None:
            prompt_loop.call_soon_threadsafe(self.between_cells)

    def between_cells(self) -> None:
        # The loop also runs in the middle of a cell, during a top-level await. That cell's end wakes it again.
        if self.depth == 0 and not self.has_cell():
            self.run_waiting()

    def run_waiting(self) -> None:
        if threading.get_ident() == threading.main_thread().ident:
            _native.safe_point(False)


_follower: _Follower | None = None
_is_forked = False
_noticing = threading.Lock()


def current() -> Any:
    """The shell that is followed, or None."""
    return _follower and _follower.shell


def notice_shell() -> None:
    global _follower
    module = sys.modules.get("IPython.core.interactiveshell")
    if module is None or _is_forked:
        return
    shell = getattr(getattr(module, "InteractiveShell", None), "_instance", None)
    # A script that only imports IPython's shell runs no cells, so actions must not wait for one.
    is_interactive = hasattr(shell, "kernel") or hasattr(shell, "pt_app")
    with _noticing:
        if _follower is None and is_interactive:
            _follower = _Follower(shell)


def wake() -> None:
    if _follower is not None:
        _follower.wake()


def forget() -> None:
    """A forked child has a copy of the shell, which runs no cells there."""
    global _follower, _is_forked, _noticing
    _is_forked, _follower, _noticing = _is_forked or _follower is not None, None, threading.Lock()
