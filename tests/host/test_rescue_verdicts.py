"""An error whose message has no size still gets a cause, and the rescue setting that prevents it."""

import re
import sys

import pytest
from harness import MIB
from harness.parts import PROGRAMS
from harness.rescues import RAW, neighbour, wait_for_notes
from harness.shortages import Ballast

ALLOCATE = "cuda.start()\nif take({}): raise RuntimeError({!r})"
NUMBA = ALLOCATE.format(4096, "[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY")
# The MiB that are left free, a program that fails with a library's message, and how its verdict goes on.
SHORTAGES = {
    "an array": (3000, NUMBA, "A request for 4.0 GiB was refused."),
    "a handle": (530, ALLOCATE.format(32, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "Other processes hold 15.5 GiB"),
    "a context": (
        100,
        "try: cuda.start()\nexcept Exception: raise RuntimeError('CUDA error: out of memory') from None",
        "this process holds 0 B",
    ),
}


def run(lab, code, *flags, **environment):
    job = lab.command("run", *flags, "--", sys.executable, "-c", RAW + code, PYTHONPATH=str(PROGRAMS), **environment)
    return job.communicate()[1], job.returncode


@pytest.mark.parametrize("name", SHORTAGES)
def test_the_setting_that_is_named_saves_the_job(standin, name):
    left, code, words = SHORTAGES[name]
    idle = neighbour(standin, 1000, 8192)
    Ballast(standin).leave(left)
    wait_for_notes(standin, idle, has_cache=True)
    told, status = run(standin, code)
    assert (status, "other processes hold the memory" in told, words in told) == (1, True, True), told
    told, status = run(standin, code, *re.search("rescue setting `(.*?)`", told)[1].split())
    assert (status, "Rescued" in told, standin.nvml(idle.pid)) == (0, True, 1518 * MIB)


def test_with_no_refusal_the_cause_stays_unknown_and_run_is_not_advised_again(standin):
    told, _ = run(standin, "cuda.start(); raise RuntimeError('CUDA error: out of memory')")
    assert ("cause unknown" in told, "vramscope run" in told, "rescue setting" in told) == (True, False, False)


def test_no_setting_is_named_where_no_call_can_be_held(standin):
    Ballast(standin).leave(1500)
    code = ALLOCATE.format(4096, "Out of memory allocating 4,294,967,296 bytes (allocated so far: 0 bytes).")
    watched, unwatched = (run(standin, code, VRAMSCOPE_OWNERS=value)[0] for value in "10")
    assert ("rescue setting" in watched, "rescue setting" in unwatched) == (True, False)
    assert "other processes hold the memory" in unwatched
