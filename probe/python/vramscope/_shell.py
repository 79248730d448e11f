"""Follows an IPython shell: when cells run, and how to reach its main thread between them."""

from __future__ import annotations

import os
import time
from _thread import RLock, allocate_lock, get_ident

from . import _failures, _magic, _native, _waking
from ._cell_output import display
from ._typing import Any
from ._where import ipython, on_main_thread


def _text(value: object) -> str | None:
    """A string that Rust can take, which one with a lone surrogate is not."""
    return value.encode(errors="replace").decode() if type(value) is str else None


class _Follower:
    """Counts cells by `pre_run_cell`. `pre_execute` also fires for widgets' messages, and then may have no sequel."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        # Each thread's running cells, with their start. They nest, as under %%capture.
        self.cells: dict[int, list[tuple[object, float]]] = {}
        # The probe may arrive in the middle of a cell.
        self.is_joined_late = self.has_cell()
        # Held while an action runs between cells, so that no subshell starts a cell beside it.
        self.acting = RLock()
        self.waker = _waking.Waker(shell)
        # Silent requests and widgets run code too.
        shell.events.register("pre_execute", self.waker.wake)
        for event in ("post_execute", "pre_run_cell", "post_run_cell"):
            shell.events.register(event, getattr(self, event))
        self.publish()

    def has_cell(self) -> bool:
        return self.shell.displayhook.exec_result is not None

    def is_running(self) -> bool:
        return self.is_joined_late or bool(self.cells)

    def publish(self) -> None:
        path = _text(self.shell.user_ns.get("__vsc_ipynb_file__"))
        _native.shell_state(self.is_running(), path and os.path.basename(path))
        if not self.is_running() and _native.wants_safe_point():
            self.wake()

    def pre_run_cell(self, info: object) -> None:
        with self.acting:
            if not self.is_running():
                # Under "Run All" the event loop may never get a turn between two cells.
                self.between_cells()
                _native.cell_started()
            self.cells.setdefault(get_ident(), []).append((info, time.time()))
        self.publish()
        # Whoever parks writes the note, and then asks whether a cell runs. So one of the two sees the other.
        self.waker.admit(_text(getattr(info, "raw_cell", None)) or "")
        _waking.announce()

    def post_execute(self) -> None:
        self.waker.end_request()
        self.is_joined_late &= bool(self.cells) or self.has_cell()
        self.publish()

    def post_run_cell(self, result: Any) -> None:
        stack = self.cells.get(get_ident(), [])
        # An empty cell ends without having begun. One that IPython itself failed to run ends under another `info`.
        if not stack or (result is not None and not result.info.raw_cell.strip()):
            return
        depth = next((at for at, (info, _) in enumerate(stack) if result and info is result.info), len(stack) - 1)
        start = stack[depth][1]
        del stack[depth:]
        if not stack:
            del self.cells[get_ident()]
            if result is not None:
                self.end(result, start)
        self.publish()

    def end(self, result: Any, start: float) -> None:
        _waking.tell_of_rescues()
        kind = type(result.error_in_exec if result.error_before_exec is None else result.error_before_exec)
        if issubclass(type(result.error_in_exec), Exception):
            output = _failures.explain(_failures.describe(result.error_in_exec), True)
            if output:
                display(self.shell, output)
        name = None if kind is type(None) else kind.__name__
        _native.cell_ended(result.execution_count, start, _text(getattr(result.info, "cell_id", None)), name)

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
        with self.acting:
            if on_main_thread() and not self.is_running() and not self.has_cell():
                _native.safe_point(False)


_follower: _Follower | None = None
_is_forked = False
_noticing = allocate_lock()


def current() -> Any:
    """The shell that is followed, or None."""
    return _follower and _follower.shell


def notice_shell() -> None:
    global _follower
    if (shell := ipython()) is None or _is_forked:
        return
    # A script that only imports IPython's shell runs no cells, so actions must not wait for one.
    is_interactive = hasattr(shell, "kernel") or hasattr(shell, "pt_app")
    with _noticing:
        if _follower is None and is_interactive:
            _follower = _Follower(shell)
            _magic.register(shell)


def wake() -> None:
    if _follower is not None:
        _follower.wake()


def forget() -> None:
    """A forked child has a copy of the shell, which runs no cells there."""
    global _follower, _is_forked, _noticing
    _is_forked, _follower, _noticing = _is_forked or _follower is not None, None, allocate_lock()
