"""Leaks, bare contexts and the evidence of out-of-memory errors, on the stand-in driver."""

import subprocess
import sys

import pytest
from harness import MIB, until
from harness.parts import PROGRAMS

START = "import time, raw_cuda as cuda; cuda.start()\n"
REFUSED = "Out of memory allocating 4,294,967,296 bytes (allocated so far: 0 bytes)."
LEAKING = (
    START
    + """
import threading
def leak():
    cuda.start()
    start = time.monotonic()
    for step in range(600):
        cuda.allocate(4)
        time.sleep(max(0, start + step / 10 - time.monotonic()))
threading.Thread(target=leak, daemon=True).start()
"""
)


def test_a_leak_is_found_with_and_without_a_probe_and_a_steady_process_is_not(standin):
    server = standin.serve()
    probed, bare, steady = standin.script(LEAKING), standin.script(LEAKING, probe=False), standin.script(START)
    # So much address space makes each scan slow, and so the probe's budget makes scans rare.
    seldom_scanned = standin.script("import mmap; kept = mmap.mmap(-1, 150 << 30, mmap.MAP_PRIVATE, 0)\n" + LEAKING)
    steady.run("cuda.allocate(2000)")
    found = lambda script: server.process_of(script.pid, bool)["findings"]  # noqa: E731
    until(lambda: any(leak["row"] for leak in found(probed)), 55)
    for script, rows in ((probed, ["unclaimed"]), (bare, [None]), (seldom_scanned, ["unclaimed", None])):
        (leak,) = until(lambda script=script: found(script), 55)
        assert leak["kind"] == "leak"
        assert leak["row"] in rows
        assert leak["growth_per_minute_bytes"] == pytest.approx(2400 * MIB, rel=0.1)
        assert "GiB a minute; the GPU will be full in" in leak["summary"]
    assert found(steady) == []
    # The probe hears of it with the server's next sample.
    until(lambda: "Memory outside allocators grows" in standin.cli("ps"))
    assert {event["finding"]["kind"] for event in server.get("events")["events"]} == {"leak"}


@pytest.mark.parametrize(
    ("row", "step"), [("unclaimed", "cuda.allocate(4)"), ("context", "cuda.call('cuModuleLoadData')")]
)
def test_a_leak_is_given_no_wrong_row_when_scans_are_rare(standin, row, step):
    server = standin.serve()
    # So much address space makes each scan slow, and so the probe's budget makes scans rare.
    reserving = "import mmap; kept = mmap.mmap(-1, 1500 << 30, mmap.MAP_PRIVATE, 0)\n"
    script = standin.script(reserving + LEAKING.replace("cuda.allocate(4)", step).replace("600", "1800"))
    rows = lambda: [leak["row"] for leak in server.process_of(script.pid, bool)["findings"]]  # noqa: E731
    assert until(rows, 100) in ([None], [row])
    # On a busy machine, a slow scan leaves the rows unknown for so long that the trend starts again.
    script.run("kept.close()")
    # The budget does not apply to a first reading.
    standin.cli("ps")
    assert until(lambda: [named for named in rows() if named], 60) == [row]


def test_growth_names_the_holder(lab):
    script = lab.script("""
import threading, time, numpy
large, kept = numpy.ones(2**24), []
threading.Thread(target=lambda: [kept.append(numpy.ones(2**16)) or time.sleep(0.05) for _ in range(999)], daemon=True).start()
""")
    first = lab.json("holders", script.pid, "--device", "cpu", "--growth", "1s")["holders"][0]
    assert first["path"].endswith("kept")


def test_a_ranks_bare_context_on_a_fellows_gpu_is_flagged(standin):
    working = "import raw_cuda as cuda; cuda.start({}); cuda.allocate(2000)"
    first = standin.script(working.format(0), RANK="0", LOCAL_RANK="0")
    second = standin.script("import raw_cuda as cuda; cuda.start(0);" + working.format(1), RANK="1", LOCAL_RANK="1")
    (finding,) = standin.listed(second.pid)["findings"]
    assert (finding["kind"], finding["device"]) == ("bare_context", 0)
    assert finding["summary"].startswith("Rank 1 holds 518 MiB on GPU 0, which rank 0 uses")
    assert standin.listed(first.pid)["findings"] == []


def test_a_verdict_says_which_neighbour_is_idle(standin):
    idle, busy = (standin.script(START + f"cuda.allocate({mib})") for mib in (7000, 5000))
    busy.send("while True: pass")
    until(lambda: standin.listed(idle.pid)["idle_since"] and not standin.listed(busy.pid)["idle_since"])
    command = ["vramscope", "run", "--", sys.executable, "-c", f"{START}raise MemoryError({REFUSED!r})"]
    errors = standin.start(command, stderr=subprocess.PIPE, PYTHONPATH=str(PROGRAMS)).communicate()[1]
    assert f"(PID {idle.pid}) holds 7.3 GiB, and has no cache. It has been idle for " in errors
    assert f"(PID {busy.pid}) holds 5.4 GiB, and has no cache. It may be working." in errors
    assert "`vramscope cleanup`" not in errors


def test_a_verdict_suggests_cleanup_for_a_neighbours_cache(standin):
    neighbour = standin.script(START + "cuda.churn(cuda.pool(), -12000)")
    command = ["vramscope", "run", "--", sys.executable, "-c", f"{START}raise MemoryError({REFUSED!r})"]
    errors = standin.start(command, stderr=subprocess.PIPE, PYTHONPATH=str(PROGRAMS)).communicate()[1]
    assert "of which 11.7 GiB is cache" in errors and "`vramscope cleanup`" in errors
    standin.cli("cleanup", "--yes", "--pid", neighbour.pid)
    assert standin.listed(neighbour.pid)["memory"][0]["cached_bytes"] == 0


def test_the_evidence_outlives_a_program_that_dies_of_the_error(standin):
    neighbour = standin.script(START + "cuda.allocate(13000)", probe=False)
    (standin.folder / "job.py").write_text(f"{START}cuda.allocate(100)\nraise MemoryError({REFUSED!r})\n")
    command = ["vramscope", "run", "--", sys.executable, "job.py"]
    job = standin.start(command, stderr=subprocess.PIPE, PYTHONPATH=str(PROGRAMS))
    errors = job.communicate()[1]
    assert job.returncode == 1
    assert "vramscope: Out of memory: other processes hold the memory. A request for 4.0 GiB was refused." in errors
    assert f"puppet.py (PID {neighbour.pid}) holds 13.2 GiB. It has no probe" in errors

    opened = standin.serve("--no-browser", command="open")
    (finding,) = [event["finding"] for event in opened.get("events")["events"] if event["kind"] == "finding"]
    assert (finding["cause"], finding["requested_bytes"]) == ("neighbour", 4096 * MIB)
    assert finding["line"].endswith("job.py:3")
    process = opened.process_of(job.pid)
    assert process["memory"][0]["unclaimed_bytes"] == 100 * MIB
    assert opened.get(f"processes/{process['id']}/map")["devices"][0]["segments"]
    assert "holders" in opened.get(f"processes/{process['id']}/holders")
    assert opened.process_of(neighbour.pid, bool)["memory"][0]["total_bytes"] == 13518 * MIB


def test_a_failing_cell_gets_its_verdict_and_other_errors_get_nothing(standin):
    standin.script(START + "cuda.allocate(13000)", probe=False)
    kernel = standin.kernel(PYTHONPATH=str(PROGRAMS))
    kernel.run(START)
    shown = kernel.show(f"raise MemoryError({REFUSED!r})")
    assert "other processes hold the memory" in shown["text/html"]
    assert "`In [2]:1`" in shown["text/plain"]
    assert "text/html" not in kernel.show("raise ValueError('out of order')")


def test_open_with_no_evidence_says_so(lab):
    assert "No out-of-memory error has been saved" in lab.fails("open")


C_PROGRAM = """
#include <stdio.h>
int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *), cuMemPoolCreate(void **, int *);
int cuMemAllocFromPoolAsync(void **, long, void *, void *), cuMemFreeAsync(void *, void *);
int main(void) {
  void *context, *pool, *live, *dead;
  int properties[22] = {1, 0, 1, 0};
  cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxPushCurrent_v2(context), cuMemPoolCreate(&pool, properties);
  cuMemAllocFromPoolAsync(&live, 32 << 20, pool, 0), cuMemAllocFromPoolAsync(&dead, 992 << 20, pool, 0);
  cuMemFreeAsync(dead, 0);
  puts("ready"), fflush(stdout), getchar();
  return 7;
}
"""


def test_a_program_with_no_python_gets_a_probe_and_keeps_its_exit_status(standin):
    (standin.folder / "solver.c").write_text(C_PROGRAM)
    assert standin.start(["cc", "solver.c", "-o", "solver", "-Ldriver", "-l:libcuda.so.1"]).wait() == 0
    solver = standin.start(["vramscope", "run", "--", "./solver"], subprocess.PIPE, subprocess.PIPE)
    solver.stdout.readline()
    ledger = standin.ledger(solver.pid)
    assert (ledger["in_use_bytes"], ledger["cached_bytes"]) == (32 * MIB, 992 * MIB)
    assert standin.json("empty-cache", solver.pid)["freed_bytes"] == 992 * MIB
    solver.communicate("\n")
    assert solver.returncode == 7
    assert list((standin.folder / "run").glob("*.sock")) == []
