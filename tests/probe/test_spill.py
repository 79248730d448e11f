"""Rescue and spilling with PyTorch's real allocator, on the stand-in driver."""

import subprocess

import pytest
from harness import MIB, until
from harness.lab import rows
from harness.rescues import QUICK, finish, neighbour, wait_for_notes
from harness.skips import needs_cuda_build, skip_for_version
from harness.swaps import SETUP, both_allocators

pytestmark = needs_cuda_build()
TRY = """
def fails(mib):
    try: take(mib)
    except torch.cuda.OutOfMemoryError: return True
    return False
"""


@pytest.fixture
def start(standin):
    """Starts a PyTorch job that has 4 GiB left to itself."""
    cuda = standin.runtime = standin.use_standin_runtime()

    def start(allocator, cached=0, **settings):
        other = neighbour(standin, 11240 - cached, cached)
        return standin.script(SETUP + TRY, stderr=subprocess.PIPE, **cuda, **allocator, **settings), other

    return start


def spilled(lab, script):
    return lab.json("rescue", script.pid)["spilled_bytes"] // MIB


@both_allocators
def test_the_librarys_own_cache_goes_before_a_neighbours(standin, start, allocator):
    script, other = start(allocator, cached=4096, **QUICK)
    script.run("first, kept, last = take(1200), take(20), take(1200); del first, last")
    wait_for_notes(standin, other)
    script.run("large = take(3000)")
    assert standin.nvml(other.pid) == 11758 * MIB
    script.run("larger = take(3000)")
    assert standin.nvml(other.pid) == 7662 * MIB
    assert script.value("marks(kept, large, larger)") == [7] * 3


@both_allocators
def test_a_spike_is_spilled_and_given_up(standin, start, allocator):
    script, _ = start(allocator, VRAMSCOPE_SPILL="1GiB")
    script.run("weights = take(3800, 1); spike = [take(200, mark) for mark in range(4)]")
    assert 400 <= spilled(standin, script) <= 800
    assert script.value("marks(weights, *spike)") == [1, 0, 1, 2, 3]
    ledger = standin.ledger(script.pid)
    assert (sum(rows(ledger)), ledger["context_bytes"], ledger.get("excess")) == (
        ledger["total_bytes"],
        518 * MIB,
        None,
    )
    assert "spilled" in standin.fails("park", script.pid, "--yes")
    script.run("del spike")
    until(lambda: spilled(standin, script) == 0)
    assert script.value("[marks(weights), ctypes.CDLL('libcuda.so.1').standin_host_bytes()]") == [[1], 0]
    # New versions of PyTorch print a warning of their own for each refused page.
    (line,) = [line for line in finish(script).splitlines() if "memory mapping failed with OOM" not in line]
    assert "was spilled to host RAM" in line


@both_allocators
def test_a_spilled_tensor_that_lives_on_moves_to_the_gpu_at_its_address(standin, start, allocator):
    script, _ = start(allocator, VRAMSCOPE_SPILL="1GiB")
    script.run("spike = take(4000); state = take(600, 9); address = place(state)")
    assert spilled(standin, script) >= 500
    script.run("del spike")
    until(lambda: spilled(standin, script) == 0)
    assert script.value("[marks(state), place(state) == address]") == [[9], True]
    assert standin.ledger(script.pid)["in_use_bytes"] == 600 * MIB
    script.run("del state; torch.cuda.empty_cache()")
    assert standin.nvml(script.pid) == 518 * MIB


@both_allocators
def test_past_the_size_or_at_a_memory_fraction_the_usual_error_is_raised(standin, start, allocator):
    script, _ = start(allocator, VRAMSCOPE_SPILL="500MiB")
    assert script.value("fails(5000)")
    until(lambda: spilled(standin, script) == 0)
    script.run("vramscope.rescue(spill_bytes=2**33); torch.cuda.set_per_process_memory_fraction(0.1)")
    assert script.value("[fails(5000), ctypes.CDLL('libcuda.so.1').standin_host_bytes()]") == [True, 0]


def test_a_job_that_spills_in_every_step_is_told_so(standin, start):
    script, _ = start({}, VRAMSCOPE_SPILL="1GiB")
    script.run("""
weights = take(3800)
for step in range(4):
    take(600)
    while vramscope.rescue()["spilled_bytes"]: time.sleep(0.01)
time.sleep(1.5)""")
    errors = finish(script)
    assert errors.count("spills in every step") == 1 and f"`vramscope peak {script.pid}`" in errors


@both_allocators
def test_spilled_memory_is_not_counted_as_the_gpus_by_holders_or_predictions(standin, start, allocator):
    script, _ = start(allocator, VRAMSCOPE_SPILL="8GiB")
    script.run("fits, large = take(2000), take(3000)")
    holders = {it["path"]: it for it in standin.holders(script.pid, 0)}
    sizes = [(holders[name]["retained_bytes"], holders[name]["swapped_bytes"]) for name in ("fits", "large")]
    assert [sum(pair) for pair in sizes] == [2000 * MIB, 3000 * MIB]
    assert (sizes[0][1], sizes[1][1] >= 900 * MIB) == (0, True)
    assert standin.json("reset", script.pid, "--dry-run")["predicted_bytes"] < standin.nvml(script.pid)


def test_a_process_is_rescued_while_an_action_runs_in_it(standin, start):
    script, other = start({}, cached=4096, **QUICK)
    script.run("""from vramscope._adapters import ADAPTERS
failed, ADAPTERS[0].empty_cache = [], lambda _: failed.append(bool(fails(6000)))
take(100)""")
    wait_for_notes(standin, other)
    standin.cli("empty-cache", script.pid)
    assert script.value("failed") == [False]


def test_the_verdict_names_the_setting_that_saves_the_job(standin, start):
    script, other = start(QUICK)
    wait_for_notes(standin, other)
    script.run("fails(6000)")
    flags = finish(script).partition("rescue setting `")[2].partition("`")[0].split()
    assert flags == ["--rescue", "park"]
    again = standin.script(SETUP + TRY, **standin.runtime, **QUICK)
    standin.cli("rescue", again.pid, *flags)
    assert not again.value("fails(6000)")


def test_the_verdict_does_not_advise_parking_a_neighbour_that_has_only_paused(standin, start):
    script, other = start({})
    wait_for_notes(standin, other)
    script.run("fails(6000)")
    assert "rescue setting `--wait 1h`" in finish(script)


def test_the_verdict_advises_spilling_only_where_that_saves_the_job(standin):
    cuda, fill = standin.use_standin_runtime(), "kept = take(14000); _result = fails(2000)"
    start = lambda code="": standin.script(SETUP + TRY + code, stderr=subprocess.PIPE, **cuda)  # noqa: E731
    limited = start("torch.cuda.set_per_process_memory_fraction(0.9)")
    assert limited.run(fill)
    told = finish(limited)
    assert ("full of live data" in told, "rescue setting" in told) == (True, False)

    failing, advised = start(), start()
    assert failing.run(fill)
    standin.cli("rescue", advised.pid, *finish(failing).partition("rescue setting `")[2].partition("`")[0].split())
    assert not advised.run(fill)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("with torch.cuda.use_mem_pool(torch.cuda.MemPool()): fails(6000)", "other processes hold"),
        ("torch.cuda.set_per_process_memory_fraction(0.35); kept = take(1000); fails(5000)", "GiB allowed"),
    ],
    ids=["in a MemPool", "at a memory fraction"],
)
def test_the_verdict_names_no_setting_that_cannot_help_beside_a_neighbour(standin, start, code, cause):
    script, other = start({}, cached=8192)
    if "use_mem_pool" in code and not script.value("hasattr(torch.cuda, 'use_mem_pool')"):
        skip_for_version("this PyTorch has no MemPool")
    wait_for_notes(standin, other)
    script.run(code)
    told = finish(script)
    assert (cause in told, "rescue setting" in told) == (True, False), told


def test_the_verdict_advises_spilling_once_waiting_has_failed(start):
    script, _ = start({}, VRAMSCOPE_WAIT="1s")
    script.run("fails(6000)")
    assert "rescue setting `--spill" in finish(script)
