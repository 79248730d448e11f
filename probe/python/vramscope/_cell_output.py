"""Shows results and errors under a notebook's cell, without keeping anything in the shell."""

from __future__ import annotations

import sys

from ._typing import Any


def display(shell: Any, output: tuple[str, str]) -> None:
    """Published and not returned, so that it does not enter `Out`."""
    shell.display_pub.publish({"text/plain": output[0], "text/html": output[1]}, metadata={})


def usage_error(error: Exception) -> Exception:
    """IPython prints such an error and stores no traceback, so the user's own last error stays."""
    usage: Exception = sys.modules["IPython.core.error"].UsageError(str(error))
    return usage
