"""Notices out-of-memory errors: PyTorch's as they happen, and any library's when they end a cell or the program."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType, TracebackType

from . import _binary, _native
from ._torch_classes import classes_of
from ._typing import Any
from ._where import ipython

# Of a message. JAX's go on for pages.
_MAX_CHARACTERS = 20_000
_MAX_CHAIN = 8

_is_expected = False

TYPE_CHECKING = False
if TYPE_CHECKING:
    # An error's text, its frames, and the shape, type and element size of the model's input.
    Description = tuple[str, list[dict[str, Any]], tuple[list[int], str, int] | None]


def cell_files() -> dict[str, int]:
    """The files under which IPython compiled cells, each with its cell's number."""
    return getattr(getattr(ipython(), "compile", None), "_filename_map", None) or {}


def _as_pytorch_has_them(frames: Iterable[tuple[FrameType, int]]) -> list[dict[str, Any]]:
    return [
        {"filename": frame.f_code.co_filename, "line": line, "name": frame.f_code.co_name} for frame, line in frames
    ]


def _input_of(frames: Iterable[tuple[FrameType, int]]) -> tuple[list[int], str, int] | None:
    torch = sys.modules.get("torch")
    is_imported = "optim" in getattr(torch, "__dict__", ())
    return _native.input_of([frame for frame, _ in frames], classes_of(torch)) if is_imported else None


def _list_processes() -> str:
    import json

    try:
        return json.dumps(_binary.run("ps", {}))
    except _native.VramscopeError:
        return '{"processes": []}'


@contextmanager
def expected() -> Iterator[None]:
    """For the probe's own allocations, which it makes while the program stands still."""
    global _is_expected
    _is_expected = True
    try:
        yield
    finally:
        _is_expected = False


def observe(device: int, requested: int, limit: int, free: int) -> None:
    """PyTorch calls this just before it raises, on the thread that failed."""
    if not _is_expected and _native.oom_is_due():
        frames, frame = [], sys._getframe().f_back
        while frame is not None:
            frames.append((frame, frame.f_lineno))
            frame = frame.f_back
        told = (device, requested, limit, free)
        _native.failed(told, _as_pytorch_has_them(frames), _input_of(reversed(frames)), cell_files())


def describe(error: BaseException | None) -> Description:
    """The messages of an error and of those that it was raised from, its frames, innermost first, and its input.

    None refers to the error, so the search that follows finds it held by the last traceback alone.
    """
    frames: list[tuple[FrameType, int]] = []
    traceback: TracebackType | None = None if error is None else error.__traceback__
    while traceback is not None:
        frames.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    messages: list[str] = []
    while error is not None and len(messages) < _MAX_CHAIN:
        try:
            messages.append(f"{type(error).__module__}.{type(error).__name__}: {error}"[:_MAX_CHARACTERS])
        except Exception:
            messages.append("")
        error = error.__cause__
    text = "\n".join(messages).encode(errors="replace").decode()
    return text, _as_pytorch_has_them(reversed(frames)), _input_of(frames) if "memory" in text.lower() else None


def explain(description: Description, is_in_notebook: bool) -> tuple[str, str] | None:
    return _native.explain(*description, cell_files(), is_in_notebook, _list_processes)


def explain_at_exit() -> None:
    """The interpreter has stored the error that ended the program, and with it all that its frames held."""
    if "ps1" in vars(sys):
        return
    error_is_stored = isinstance(vars(sys).get("last_value"), Exception)
    output = explain(describe(sys.last_value), False) if error_is_stored else None
    if (text := output[0] if output else _native.explain_caught(_list_processes)) and sys.stderr:
        print(f"vramscope: {text}", file=sys.stderr)
