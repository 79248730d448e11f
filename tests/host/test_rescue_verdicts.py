"""A verdict takes from the driver's refusal what the message leaves out, and names a rescue setting that works."""

import re
import sys

import pytest
from harness import MIB
from harness.parts import PROGRAMS
from harness.rescues import RAW, neighbour, wait_for_notes
from harness.shortages import BALLAST, Ballast

# Each fails with a library's message, which has no size.
CALLS = """
def array(mib):
    if take(mib): raise RuntimeError("[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY")
def handle():
    if take(32): raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
def context(ordinal=0):
    try: cuda.start(ordinal)
    except Exception: raise RuntimeError("CUDA error: out of memory") from None
"""
UNRELATED = "raise RuntimeError('CUDA error: out of memory')"
# The full GPU, its free MiB, the MiB of an idle neighbour's cache, the program, and words of its verdict.
SHORTAGES = {
    "an array": (0, 3000, 8192, "context(); array(4096)", "A request for 4.0 GiB was refused."),
    "a cache that is enough with what is free": (0, 3500, 2048, "context(); array(4096)", "for 4.0 GiB"),
    "a handle": (0, 530, 8192, "context(); handle()", "Other processes hold 15.5 GiB"),
    "a context": (0, 100, 8192, "context()", "this process holds 0 B"),
    "a second context": (1, 100, 8192, "context(0); context(1)", "this process holds 0 B"),
    "the emptier of two GPUs": (1, 3000, 8192, "context(0); array(15000); context(1); array(4096)", "holds 518 MiB"),
}


def run(lab, code, *flags, **environment):
    command = ["run", *flags, "--", sys.executable, "-c", RAW + CALLS + code]
    job = lab.command(*command, PYTHONPATH=str(PROGRAMS), **environment)
    return job.communicate()[1], job.returncode


@pytest.mark.parametrize("name", SHORTAGES)
def test_the_setting_that_is_named_saves_the_job(standin, name):
    device, left, cached, code, words = SHORTAGES[name]
    idle = neighbour(standin, 1000, cached, CUDA_VISIBLE_DEVICES=str(device))
    standin.script(f"{RAW}{BALLAST}fill({left})", probe=False, CUDA_VISIBLE_DEVICES=str(device))
    wait_for_notes(standin, idle, has_cache=True)
    told, status = run(standin, code)
    assert (status, "other processes hold the memory" in told, words in told) == (1, True, True), told
    told, status = run(standin, code, *re.search("rescue setting `(--idle .*?)`", told)[1].split())
    assert (status, "Rescued" in told, standin.nvml(idle.pid, device)) == (0, True, 1518 * MIB)


@pytest.mark.parametrize(
    "code",
    [
        UNRELATED,
        f"take(2**20); array(100); {UNRELATED}",
        "try: array(20000)\nfinally: (other := threading.Thread(target=lambda: [context(), take(2**20)])).start(); other.join()",
    ],
    ids=["no refusal", "an earlier one", "another thread's"],
)
def test_a_refusal_that_may_be_anothers_settles_nothing(standin, code):
    told, _ = run(standin, "context()\n" + code)
    assert ("cause unknown" in told, "vramscope run" in told, "rescue setting" in told) == (True, False, False), told


def test_an_earlier_cells_refusal_is_forgotten(standin):
    kernel = standin.kernel(PYTHONPATH=str(PROGRAMS))
    kernel.run(RAW + CALLS + "context()")
    assert "A request for 1.0 TiB" in kernel.show("array(2**20)")["text/plain"]
    assert "cause unknown" in kernel.show(UNRELATED)["text/plain"]


def test_a_request_that_cannot_fit_beside_the_context_is_too_large(standin):
    Ballast(standin).leave(3000)
    told, _ = run(standin, "context(); array(16000)")
    assert ("the request is too large" in told, "rescue setting" in told) == (True, False), told


def test_no_setting_is_named_where_no_call_can_be_held(standin):
    Ballast(standin).leave(1500)
    code = "context(); take(4096); raise MemoryError('Out of memory allocating 4,294,967,296 bytes (allocated so far: 0 bytes).')"
    watched, unwatched = (run(standin, code, VRAMSCOPE_OWNERS=value)[0] for value in "10")
    assert ("rescue setting" in watched, "rescue setting" in unwatched) == (True, False)
    assert "other processes hold the memory" in unwatched
