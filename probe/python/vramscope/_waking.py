"""Wakes a parked kernel before it runs any code, and tells its user what was done while they were away.

A process that made the driver's calls on itself would hang, so they come from a child.
"""

from __future__ import annotations

import os
import sys
import time

from . import _native
from ._typing import Any
from ._where import on_main_thread


def announce() -> None:
    for moment, text in _native.announcements():
        print(f"vramscope, {time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(moment))}: {text}", file=sys.stderr)


def _command() -> list[str]:
    from pathlib import Path

    places = (folder / "bin/vramscope" for folder in Path(__file__).parents)
    return [str(next(filter(Path.is_file, places), "vramscope")), "wake", str(os.getpid()), "--wait", "1year"]


def _wait_for_child() -> None:
    import signal
    import subprocess

    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(_command(), start_new_session=True, text=True, errors="replace", **pipes) as child:
        # In a cell that has a top-level await, the kernel's handler would only cancel a task that has not begun.
        before = signal.signal(signal.SIGINT, signal.default_int_handler) if on_main_thread() else None
        try:
            for line in child.stdout or ():
                print("vramscope:", line.removeprefix("vramscope: "), end="", file=sys.stderr, flush=True)
        finally:
            if before is not None:
                signal.signal(signal.SIGINT, before)
            # A wake that has begun goes on without it.
            child.kill()


class Waker:
    """IPython runs a cell whatever its hooks raise. So a cell that must not run is rejected as a syntax tree."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        inspect = shell.object_inspect_mime

        def object_inspect_mime(name: str, *arguments: object, **keywords: object) -> object:
            """Shift-Tab prints a tensor with no hook before it, and would block the kernel for good."""
            if _native.is_parked():
                raise KeyError(name)
            return inspect(name, *arguments, **keywords)

        shell.object_inspect_mime = object_inspect_mime

    def wake(self) -> None:
        if not _native.is_parked() or _native.is_lost() or self in self.shell.ast_transformers:
            return
        try:
            announce()
            print("vramscope: This kernel is parked. Waking it…", file=sys.stderr, flush=True)
            _wait_for_child()
        except KeyboardInterrupt:
            pass  # The cell's error says what became of it.
        except OSError as error:
            print(f"vramscope: `vramscope wake` cannot be started: {error}.", file=sys.stderr)
        if _native.is_lost():
            print(
                "vramscope: Cells still run, so save the data that is in host RAM. A CUDA call may block.",
                file=sys.stderr,
            )
        elif _native.is_parked():
            self.shell.ast_transformers.append(self)

    def visit(self, tree: object) -> None:
        text = "The cell did not run, because the kernel is still parked. Nothing is lost. Run the cell again to retry."
        rejected = sys.modules["IPython.core.error"].InputRejected
        raise type("Parked", (rejected,), {"_render_traceback_": lambda _: [text]})(text)

    def stop_rejecting_cells(self) -> None:
        if self in self.shell.ast_transformers:
            self.shell.ast_transformers.remove(self)
