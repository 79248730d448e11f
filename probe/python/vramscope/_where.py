"""Where the probe's code finds itself. No question imports anything."""

from __future__ import annotations

import os
import sys
from _thread import get_ident, get_native_id

from ._typing import Any


def _threadings_main() -> Any:
    return getattr(sys.modules.get("threading"), "_main_thread", None)


def main_thread_id() -> int:
    """The interpreter lists its threads newest first."""
    main = _threadings_main()
    return int(main.ident if main else get_ident() if on_main_thread() else list(sys._current_frames())[-1])


def on_main_thread() -> bool:
    main = _threadings_main()
    return bool(get_ident() == main.ident if main else get_native_id() == os.getpid())


def ipython() -> Any:
    """IPython's shell, or None if the program has made none."""
    module = sys.modules.get("IPython.core.interactiveshell")
    return getattr(getattr(module, "InteractiveShell", None), "_instance", None)
