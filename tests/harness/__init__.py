"""Starts the real parts that the tests use: the installed command, kernels, scripts and servers."""

import inspect
import socket
import time

MIB = 2**20


def until(condition, seconds=30, what=None):
    """Wait for `condition()` to be true, and return its value. A timeout names `what`, or quotes the condition."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"after {seconds} s it is still {value!r}: {what or _source(condition)}"
        time.sleep(0.02)
    return value


def _source(condition):
    if not inspect.isfunction(condition):
        return repr(condition)
    return f"{inspect.getsource(condition).strip()} (with {condition.__defaults__ or ()})"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
