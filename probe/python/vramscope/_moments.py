"""What an action needs when it runs at a moment that the program did not choose."""

from __future__ import annotations

import gc
import sys
from collections import ChainMap

from . import _adapters, _native
from ._typing import Any
from ._where import on_main_thread

# Their objects leak, or abort the program, when they are freed on another thread than their own.
_THREAD_BOUND = {
    "pycuda._driver": "PyCUDA",
    "_tkinter": "Tk",
    "wx": "wxPython",
    **{f"{package}.QtCore": "Qt" for package in ("PyQt5", "PyQt6", "PySide2", "PySide6")},
}
_HOOKS = "_global_optimizer_post_hooks"
# It is kept for good, since the handle of a hook that the program registers meanwhile refers to it weakly.
_hooks_with_ours: ChainMap[object, Any] | None = None


def _thread_bound() -> str | None:
    return next((name for module, name in _THREAD_BOUND.items() if module in sys.modules), None)


def conditions(devices: list[tuple[int, bool]], thorough: bool) -> _adapters.base.Conditions:
    found = _adapters.conditions(devices, thorough)
    found.thread_bound = _thread_bound()
    return found


def collect() -> None:
    if on_main_thread() or _thread_bound() is None:
        gc.collect()


def watch_optimizers(is_wanted: bool) -> bool:
    """Have PyTorch call the probe after each optimizer's step, or no longer. False if it cannot.

    The table of hooks is swapped and not changed, since a step may be going through it.
    """
    global _hooks_with_ours
    scope = getattr(sys.modules.get("torch.optim.optimizer"), "__dict__", {})
    if _HOOKS not in scope:
        return False
    if _hooks_with_ours is None:
        _hooks_with_ours = ChainMap(scope[_HOOKS], {"vramscope": _native.after_optimizer_step})
    scope[_HOOKS] = _hooks_with_ours if is_wanted else _hooks_with_ours.maps[0]
    return True
