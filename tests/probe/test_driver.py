"""Conformance: these run against the stand-in driver in CI, and against a real one in `make gpu-test`."""

import signal

import pytest
from harness import MIB, until
from harness.lab import rows
from harness.parts import records

START = "import raw_cuda as cuda; cuda.start()\n"


def test_a_process_with_no_probe_has_a_total_and_unknown_rows(gpu):
    script = gpu.script(START + "cuda.allocate(64)", probe=False)
    process = gpu.listed(script.pid)
    assert (process["name"], process["attached"]) == ("puppet.py", False)
    assert process["memory"][0]["total_bytes"] == gpu.nvml(script.pid) > 64 * MIB
    assert rows(process["memory"][0]) == [None] * 5
    assert "vramscope run" in gpu.fails("empty-cache", script.pid)


def test_allocations_of_no_known_library_are_unclaimed_and_never_freed(gpu):
    script = gpu.script(START + "kept = cuda.allocate(100); cuda.free(cuda.allocate(50)); cuda.allocate(6)")
    ledger = gpu.ledger(script.pid)
    assert rows(ledger)[:4] == [0, 0, 0, 106 * MIB]
    assert sum(rows(ledger)) == ledger["total_bytes"] == gpu.nvml(script.pid)
    assert script.value("__import__('vramscope').reset()")["freed_bytes"] == 0
    assert script.value("__import__('vramscope').ledger()") == [ledger]


@pytest.mark.parametrize("own", [False, True])
def test_cached_is_what_trimming_a_pool_returns(gpu, own):
    script = gpu.script(START + f"cuda.churn(cuda.pool({own}), 10, -1000, 20, -100)")
    before = gpu.ledger(script.pid)
    assert before["in_use_bytes"] == 30 * MIB
    assert before["cached_bytes"] >= 1000 * MIB
    assert gpu.json("empty-cache", script.pid, "--dry-run")["predicted_bytes"] == before["cached_bytes"]
    assert gpu.nvml(script.pid) == before["total_bytes"]

    report = gpu.json("empty-cache", script.pid)
    assert report["freed_bytes"] == before["cached_bytes"] == before["total_bytes"] - gpu.nvml(script.pid)
    assert report["measured_by"] == "nvml"
    assert rows(gpu.ledger(script.pid)) == [30 * MIB, 0, *rows(before)[2:]]


@pytest.mark.parametrize("setup", ["import raw_cuda", "import raw_cuda; raw_cuda.call('cuInit', 0)"])
def test_the_probe_creates_no_context(gpu, setup):
    script = gpu.script(setup)
    assert gpu.listed(script.pid)["memory"] == []
    gpu.cli("empty-cache", script.pid)
    gpu.cli("holders", script.pid)
    script.run("import vramscope; vramscope.ledger(); vramscope.reset()")
    assert gpu.nvml(script.pid) == 0


def test_reading_does_not_abort_a_graph_capture(gpu):
    script = gpu.script(START + "cuda.churn(cuda.pool(), -64); stream = cuda.made('cuStreamCreate', 1)")
    script.run("cuda.call('cuStreamBeginCapture_v2', stream, 0)")
    assert gpu.ledger(script.pid)["cached_bytes"] == 64 * MIB
    gpu.cli("empty-cache", script.pid)
    script.run("import ctypes; cuda.call('cuStreamEndCapture', stream, ctypes.byref(ctypes.c_void_p()))")


def test_the_stream_sends_a_state_and_then_changes(gpu):
    script, server = gpu.script(START), gpu.serve()
    process = server.process_of(script.pid, lambda one: one["memory"] and one["memory"][0]["unclaimed_bytes"] == 0)
    with server.stream() as stream:
        feed = records(stream)
        hello, state = next(feed), next(feed)
        assert (hello["type"], hello["format_version"], state["type"]) == ("hello", 1, "state")
        assert process["id"] in [listed["id"] for listed in state["processes"]]
        script.run("cuda.allocate(128)")
        changed = (one for record in feed for one in record.get("memory", []) + record.get("processes", []))
        ledgers = (one["memory"][0] for one in changed if one["id"] == process["id"])
        ledger = next(ledger for ledger in ledgers if ledger["unclaimed_bytes"] == 128 * MIB)
        assert sum(rows(ledger)) == ledger["total_bytes"] == gpu.nvml(script.pid)
        script.process.kill()
        assert any(process["id"] in record.get("gone", []) for record in feed)
    assert gpu.nvml(server.process.pid) == 0


def test_kill_ends_the_process_and_its_workers_and_counts_what_came_back(gpu):
    script = gpu.script(START + "import subprocess; worker = subprocess.Popen(['sleep', '600'])", probe=False)
    worker, held = script.value("worker.pid"), gpu.nvml(script.pid)
    assert "--yes" in gpu.fails("kill", script.pid)
    plan = gpu.json("kill", script.pid, "--dry-run")
    assert [loss["what"] for loss in plan["losses"]] == [f"puppet.py (PID {script.pid})", f"sleep (PID {worker})"]
    assert script.process.poll() is None

    report = gpu.json("kill", script.pid, "--yes")
    assert report["predicted_bytes"] == report["freed_bytes"] == held
    assert script.process.wait() == -signal.SIGTERM
    until(lambda: "no process" in gpu.fails("holders", worker))


def test_small_allocations_behind_freed_ones_still_pin_their_chunks(gpu):
    script = gpu.script(START + "cuda.churn(cuda.pool(), 4, -61, 1, -63, 1, -62, 3, -100)")
    cached = gpu.ledger(script.pid)["cached_bytes"]
    assert gpu.json("empty-cache", script.pid)["freed_bytes"] == cached > 0


def test_a_worker_that_keeps_a_dead_processs_memory_is_named(gpu):
    parent = gpu.script(
        "import raw_cuda as cuda; cuda.start(); cuda.allocate(1000)\nimport os, time\nif not (child := os.fork()): time.sleep(90); os._exit(0)",
        probe=False,
    )
    worker = parent.value("child")
    try:
        assert gpu.listed(worker) is None
        parent.process.kill()
        parent.process.wait()
        assert [one["kind"] for one in until(lambda: gpu.listed(worker))["findings"]] == ["leftover"]
        assert "when the last such worker has ended" in gpu.cli("ps")
    finally:
        gpu.cli("kill", worker, "--yes")
