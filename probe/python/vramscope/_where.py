"""Where the probe's code finds itself. Neither question imports anything."""

from __future__ import annotations

import sys
import threading
from typing import Any


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def ipython() -> Any:
    """IPython's shell, or None if the program has made none."""
    module = sys.modules.get("IPython.core.interactiveshell")
    return getattr(getattr(module, "InteractiveShell", None), "_instance", None)
