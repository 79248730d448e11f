"""Looks at the program's signal handlers, and changes none."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
from types import FunctionType, MethodType, TracebackType


def handlers() -> dict[str, object]:
    """The handlers that are callable, by their signal's name."""
    names = {number: name for name, number in reversed(vars(_signal).items()) if name[:3] == "SIG" and name[3] != "_"}
    names |= {_signal.SIGABRT: "SIGABRT", _signal.SIGCHLD: "SIGCHLD"}
    # `signal.getsignal` looks the handler up in an enum, which calls its `__hash__`, `__eq__` and `__repr__`.
    found = {number: _signal.getsignal(number) for number in range(1, _signal.NSIG)}
    return {names.get(number, str(number)): handler for number, handler in found.items() if callable(handler)}


def is_interrupt(error: BaseException, traceback: TracebackType | None) -> bool:
    """Whether the error is the program's own, raised by a signal handler that ran inside the probe's code."""
    functions = [found.__func__ if type(found) is MethodType else found for found in handlers().values()]
    codes = [function.__code__ for function in functions if type(function) is FunctionType]
    while traceback is not None and traceback.tb_frame.f_code not in codes:
        traceback = traceback.tb_next
    return traceback is not None or not isinstance(error, Exception)
