"""Where the probe's code finds itself. No question imports anything."""

from __future__ import annotations

import sys
from _thread import get_ident
from typing import Any

# For a program that has not imported `threading`, and so most likely has one thread.
_first_thread_id = get_ident()


def main_thread_id() -> int:
    main = getattr(sys.modules.get("threading"), "_main_thread", None)
    return _first_thread_id if main is None else int(main.ident)


def on_main_thread() -> bool:
    return get_ident() == main_thread_id()


def ipython() -> Any:
    """IPython's shell, or None if the program has made none."""
    module = sys.modules.get("IPython.core.interactiveshell")
    return getattr(getattr(module, "InteractiveShell", None), "_instance", None)
