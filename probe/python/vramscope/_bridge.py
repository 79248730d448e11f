"""What the native probe calls in Python, and the probe's life cycle.

Most of this runs on the probe's worker thread. It imports nothing there, and calls none of the user's code.
"""

from __future__ import annotations

import atexit
import gc
import os
import sys

from . import _adapters, _native, _shell
from ._adapters import (
    describe,
    empty_other_pools,
    free_orphans,
    perform_on,
    pickled_snapshot,
    record_stacks,
    release_resources,
    search_gaps,
    segments,
    usage,
)
from ._adapters.pytorch_moves import compact, offload
from ._adapters.pytorch_swaps import allocate, capture_streams, record_streams
from ._compiled_steps import compiled_functions
from ._failures import cell_files, explain_at_exit
from ._imports import after_import
from ._install_folders import install_folders
from ._moments import collect, conditions, watch_optimizers
from ._release import have_tasks_ended, narrow, release
from ._search_context import SearchContext
from ._shell import notice_shell, wake
from ._signals import is_interrupt
from ._steps import allocator_limit, knows_allocator_limit, may_make_steps
from ._steps import classes as step_classes
from ._steps import setup as step_setup

__all__ = [
    "allocate",
    "allocator_limit",
    "capture_streams",
    "cell_files",
    "collect",
    "compact",
    "compiled_functions",
    "conditions",
    "describe",
    "empty_other_pools",
    "free_orphans",
    "have_tasks_ended",
    "is_interrupt",
    "knows_allocator_limit",
    "may_make_steps",
    "narrow",
    "notice_shell",
    "offload",
    "perform_on",
    "pickled_snapshot",
    "record_stacks",
    "record_streams",
    "release",
    "release_resources",
    "search_context",
    "search_gaps",
    "segments",
    "source_files",
    "step_classes",
    "step_setup",
    "usage",
    "wake",
    "watch_optimizers",
]

_has_started = _has_explained = False


def start() -> None:
    global _has_started
    from . import _bridge

    if _native.start(_bridge, gc):
        # A forked child inherits these hooks.
        if not _has_started:
            _has_started = True
            atexit.register(_stop)
            os.register_at_fork(after_in_child=_after_fork)
            _native.watch_driver(sys._getframe(), _native.__file__)
            _adapters.prepare()
            # JAX's own exit function discards its allocator's figures, so the verdict must come before that.
            after_import("jax", lambda _: atexit.register(_explain_once))
        _adapters.publish()
    notice_shell()


def search_context() -> SearchContext:
    return SearchContext(_stop)


def source_files() -> tuple[list[tuple[str, int]], list[str]]:
    """See `SourceFiles` in the analysis's `owners/origin.rs`."""
    return list(cell_files().items()), install_folders()


def _explain_once() -> None:
    global _has_explained
    if not _has_explained and not _shell.current():
        _has_explained = True
        explain_at_exit()


def _stop() -> None:
    try:
        _explain_once()
    finally:
        _native.stop()


def _after_fork() -> None:
    _native.after_fork()
    _shell.forget()


def follow_forks() -> None:
    """Give forked children their own probes, as ``vramscope run`` promises."""
    can_use_gpu = False

    def before() -> None:
        nonlocal can_use_gpu
        caller = sys._getframe().f_back
        is_about_to_exec = caller is not None and caller.f_code.co_name == "_execute_child"
        # CUDA does not work in the child of a process that has used it.
        can_use_gpu = not is_about_to_exec and not _native.driver_in_use()

    def in_child() -> None:
        try:
            if can_use_gpu:
                start()
        except _native.VramscopeError:
            return

    os.register_at_fork(before=before, after_in_child=in_child)
