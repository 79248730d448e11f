"""Wakes a parked kernel before it runs any code, and tells its user what was done while they were away.

A process that made the driver's calls on itself would hang, so they come from a child.
"""

from __future__ import annotations

import sys
import time

from . import _native
from ._typing import Any
from ._where import on_main_thread


def announce() -> None:
    for moment, text in _native.announcements():
        print(f"vramscope, {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(moment))}: {text}", file=sys.stderr)


def tell_of_rescues() -> None:
    if line := _native.rescue_line():
        print(f"vramscope: {line}", file=sys.stderr)


def _wait_for_child(needs_gpu: bool) -> None:
    import signal
    import subprocess

    if (command := _native.wake_command(needs_gpu)) is None:
        raise OSError("the `vramscope` command is not beside this package, or on PATH")
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, start_new_session=True, text=True, errors="replace", **pipes) as child:
        # In a cell that has a top-level await, the kernel's handler would only cancel a task that has not begun.
        before = signal.signal(signal.SIGINT, signal.default_int_handler) if on_main_thread() else None
        try:
            _native.set_cell_waiting(needs_gpu)
            for line in child.stdout or ():
                print("vramscope:", line.removeprefix("vramscope: "), end="", file=sys.stderr, flush=True)
        finally:
            _native.set_cell_waiting(False)
            if before is not None:
                signal.signal(signal.SIGINT, before)
            # A wake that has begun goes on without it.
            child.kill()


class Waker:
    """IPython runs a cell whatever its hooks raise. So a cell that must not run is rejected as a syntax tree."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.is_interrupted = False
        inspect = shell.object_inspect_mime

        def object_inspect_mime(name: str, *arguments: object, **keywords: object) -> object:
            """Shift-Tab prints a tensor with no hook before it, and would block the kernel for good."""
            if _native.is_parked():
                raise KeyError(name)
            return inspect(name, *arguments, **keywords)

        shell.object_inspect_mime = object_inspect_mime

    def wake(self, needs_gpu: bool = False) -> None:
        """Unless the code ``needs_gpu``, there is one try, which does not wait for free memory."""
        if not _native.is_parked() or _native.is_lost() or (self.is_rejecting() and not needs_gpu):
            return
        try:
            if not self.is_rejecting():
                announce()
                print("vramscope: This kernel is parked. Waking it…", file=sys.stderr, flush=True)
            _wait_for_child(needs_gpu)
        except KeyboardInterrupt:
            self.is_interrupted = True
        except OSError as error:
            print(f"vramscope: The kernel cannot be woken: {error}.", file=sys.stderr)
        self.stop_rejecting_cells()
        if _native.is_lost():
            print(
                "vramscope: Cells still run, so save the data that is in host RAM. A CUDA call may block.",
                file=sys.stderr,
            )
        elif _native.is_parked():
            self.shell.ast_transformers.append(self)

    def admit(self, cell: str) -> None:
        """Let a cell run once the kernel is awake or, if it seems to need no GPU, at once."""
        self.wake()
        if not self.is_rejecting() or self.is_interrupted:
            return
        from ._gpu_cells import may_need_gpu

        if may_need_gpu(cell, self.shell.user_ns):
            self.wake(needs_gpu=True)
        else:
            self.stop_rejecting_cells()
            print(
                "vramscope: The GPU has no room for this kernel, so it stays parked. This cell seems to need no GPU, "
                "and runs now. A CUDA call in the cell would wait for free memory.",
                file=sys.stderr,
                flush=True,
            )

    def is_rejecting(self) -> bool:
        return self in self.shell.ast_transformers

    def end_request(self) -> None:
        self.is_interrupted = False
        self.stop_rejecting_cells()

    def visit(self, tree: object) -> None:
        text = "The cell did not run, because the kernel is still parked. Nothing is lost. Run the cell again to retry."
        rejected = sys.modules["IPython.core.error"].InputRejected
        raise type("Parked", (rejected,), {"_render_traceback_": lambda _: [text]})(text)

    def stop_rejecting_cells(self) -> None:
        if self.is_rejecting():
            self.shell.ast_transformers.remove(self)
