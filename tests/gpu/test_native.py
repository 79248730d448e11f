"""Programs with no Python, compiled here and started under `vramscope run`."""

import importlib.util
import os
import shutil
import time
from pathlib import Path

import pytest
from harness import MIB, until
from harness.cases import FOLDER
from harness.lab import rows
from harness.owners import assert_all_is_named

pytestmark = pytest.mark.skipif(shutil.which("nvcc") is None, reason="it takes the CUDA toolkit")


def build(lab, compiler, source, *flags):
    cuda = Path(shutil.which("nvcc")).resolve().parent.parent
    command = [compiler, "-O1", FOLDER / source, "-o", "program", f"-I{cuda}/include", f"-L{cuda}/lib64/stubs", *flags]
    assert lab.start(command).wait() == 0


def test_a_stream_pool_shows_as_cached_and_is_returned(gpu):
    build(gpu, "cc", "stream-pool.c", "-lcuda")
    program = gpu.start(["vramscope", "run", "--", "./program"])
    cached = lambda process: process["memory"] and (process["memory"][0]["cached_bytes"] or 0) >= 950 * MIB  # noqa: E731
    (ledger,) = gpu.serve().process_of(program.pid, cached)["memory"]
    assert assert_all_is_named(gpu, program.pid)["program's stream-ordered pool"]["size_bytes"] >= 1000 * MIB
    before = gpu.nvml(program.pid)
    freed = gpu.json("empty-cache", program.pid)["freed_bytes"]
    print(f"\nstream-pool: rows {[row / MIB for row in rows(ledger)]}, freed {freed / MIB} MiB")
    assert ledger["in_use_bytes"] == 32 * MIB
    assert before - gpu.nvml(program.pid) == freed >= 950 * MIB
    assert program.poll() is None


@pytest.mark.parametrize("flags", [[], ["--stacks"]], ids=["plain", "stacks"])
def test_a_libtorch_leak_is_reported_with_its_rate(gpu, flags):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    libraries = ["-Wl,--no-as-needed", "-ltorch_cuda", "-ltorch_cpu", "-lc10", "-lc10_cuda"]
    build(
        gpu, "c++", "libtorch-leak.cpp", f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", *libraries
    )
    server, started = gpu.serve(), time.monotonic()
    program = gpu.start(["vramscope", "run", *flags, "--", "./program"])
    samples = []

    def look():
        found = server.process_of(program.pid)
        samples.append((time.monotonic(), gpu.nvml(program.pid)))
        return found["findings"] and found

    process = until(look, 55)
    (leak,), (ledger,) = process["findings"], process["memory"]
    print(f"\nlibtorch-leak {flags}: after {time.monotonic() - started:.1f} s, {leak}")
    assert leak["row"] == "in_use"
    # It means to leak 3,000 MiB a minute, and manages less on a busy machine. The rate is that of the last 14 s.
    (then, before), (now, after) = next(one for one in samples if one[0] >= samples[-1][0] - 14), samples[-1]
    rate = 60 * (after - before) / (now - then)
    print(f"libtorch-leak rate: {leak['growth_per_minute_bytes'] / MIB:.0f} MiB a minute, and {rate / MIB:.0f} by NVML")
    assert leak["growth_per_minute_bytes"] == pytest.approx(rate, rel=0.15)
    assert ("tensor_from_array" in (leak["line"] or "")) == bool(flags)
    assert "`delete`" in leak["advice"]
    assert server.get(f"processes/{process['id']}/owners")["devices"][0]["unnamed_bytes"] == 0
    assert sum(rows(ledger)) == ledger["total_bytes"]
    (part,) = server.get(f"processes/{process['id']}/map")["devices"]
    assert sum(block["size_bytes"] == MIB for segment in part["segments"] for block in segment["blocks"]) > 500
    assert program.wait(90) == 0


@pytest.mark.skipif("FTORCH_OBJECTS" not in os.environ, reason="it takes FTorch, as CONTRIBUTING.md says")
def test_an_ftorch_leak_has_the_users_fortran_line_and_advice(gpu):
    torch, folder = Path(importlib.util.find_spec("torch").origin).parent, Path(os.environ["FTORCH_OBJECTS"]).resolve()
    objects = [*folder.glob("*.o"), *sorted(folder.glob("*.a"))]
    libraries = [f"-Wl,-rpath,{torch}/lib,--no-as-needed", "-ltorch_cuda", "-ltorch_cpu", "-ltorch", "-lc10"]
    assert gpu.start(["c++", *objects, "-o", "program", f"-L{torch}/lib", *libraries]).wait() == 0
    server, program = gpu.serve(), gpu.start(["vramscope", "run", "--stacks", "--", "./program"])
    (leak,) = until(lambda: server.process_of(program.pid)["findings"], 55)
    print(gpu.cli("ps"), gpu.cli("owners", program.pid))
    assert "ftorch-leak.f90:20 in drag" in leak["line"]
    assert "torch_delete" in leak["advice"]
    (part,) = gpu.json("owners", program.pid)["devices"]
    assert part["unnamed_bytes"] == 0
    assert all("ftorch-leak.f90:20" in owner["origins"][0]["line"] for owner in part["owners"])
