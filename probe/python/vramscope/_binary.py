"""Runs the `vramscope` command, for what concerns other processes."""

from __future__ import annotations

import os

from ._native import VramscopeError
from ._typing import Any


def _path() -> str:
    """It is in `bin`, in the nearest folder above this package that has one: an environment, or pip's `--target`."""
    import shutil
    from pathlib import Path

    places = (folder / "bin/vramscope" for folder in Path(os.path.abspath(__file__)).parents)
    if found := next((str(place) for place in places if place.is_file()), None) or shutil.which("vramscope"):
        return found
    raise VramscopeError("The `vramscope` command is not beside this package, or on PATH. Install the wheel again.")


def is_other(pid: int | None) -> bool:
    if pid is not None and (type(pid) is not int or pid < 1):
        raise VramscopeError(f"A PID must be a whole number, not {pid!r}. `vramscope.ps()` lists the PIDs.")
    return pid not in (None, os.getpid())


def run(command: str, options: dict[str, object], *operands: object) -> Any:
    """An option is left out if it is None or False, and repeated if it is a list. A report is returned even if it tells
    of a failure, as a cleanup's that did not meet its need does."""
    import json
    import subprocess

    flags = []
    for name, value in options.items():
        values = value if isinstance(value, list) else [] if value is None or value is False else [value]
        flags += [f"--{name}" if one is True else f"--{name}={one}" for one in values]
    words = [_path(), "--json", command, *flags, "--", *map(str, operands)]
    try:
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except (OSError, ValueError) as error:
        raise VramscopeError(f"`vramscope {command}` could not be run: {error}.") from None
    answer = json.loads(done.stdout) if done.stdout.strip() else {"detail": done.stderr.strip()}
    if "detail" in answer:
        raise VramscopeError(answer["detail"].removeprefix("vramscope: ").removeprefix("error: ").partition("\n\n")[0])
    return answer
