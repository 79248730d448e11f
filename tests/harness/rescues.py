"""What the tests of rescue share. The stand-in's GPU has 16 GiB."""

import contextlib
import json
import subprocess
import time

from . import until

RAW = """
import ctypes, os, signal, threading, time, raw_cuda as cuda
def take(mib):
    '''The driver's status.'''
    return cuda._cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_uint64(mib * 2**20))
"""
OUT_OF_MEMORY = 2
QUICK = {"VRAMSCOPE_IDLE": "1s"}


def neighbour(lab, live=0, cached=0, **options):
    """A script that has so many MiB in use and in a pool's cache."""
    code = f"{RAW}cuda.start()\n" + f"kept = cuda.allocate({live})\n" * bool(live)
    return lab.script(code + f"cuda.churn(cuda.pool(), -{cached})" * bool(cached), **options)


def job(lab, start=True, **options):
    return lab.script(RAW + "cuda.start()" * start, **{"stderr": subprocess.PIPE} | options)


def idle_notes(lab):
    """By PID."""
    notes = {}
    for path in lab.folder.glob("run/*.idle"):
        with contextlib.suppress(OSError, ValueError):
            notes[int(path.name.partition("-")[0])] = json.loads(path.read_text())
    return notes


def wait_for_notes(lab, *processes, seconds=1.0, has_cache=False):
    """Until each process has told others that it has been idle for so long."""

    def has_told(pid):
        note = idle_notes(lab).get(pid)
        return note and time.time() - note["since"] > seconds and (any(note["cached_bytes"].values()) or not has_cache)

    for process in processes:
        until(lambda pid=process.pid: has_told(pid), 30 + seconds)


def held_call(lab, process):
    return until(lambda: lab.json("rescue", process.pid)["held"])


def finish(script):
    """What it has written to standard error."""
    return script.process.communicate(timeout=60)[1]
