"""A refused allocation is held while room is made, on the stand-in driver."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from harness import MIB, until
from harness.lab import SITE
from harness.parts import PROGRAMS
from harness.rescues import OUT_OF_MEMORY, QUICK, RAW, finish, held_call, job, neighbour, wait_for_notes

SPIN = "threading.Thread(target=exec, args=['while True: pass'], daemon=True).start()"


def test_an_idle_neighbours_cache_saves_the_job_and_both_are_told(standin):
    server, idle = standin.serve(), neighbour(standin, 2000, 10240, stderr=subprocess.PIPE)
    script = job(standin, **QUICK)
    wait_for_notes(standin, idle)
    assert script.value("take(8192)") == 0
    assert (standin.nvml(idle.pid), standin.nvml(script.pid)) == (2518 * MIB, 8710 * MIB)
    process = server.process_of(script.pid, lambda process: (process["rescue"] or {}).get("count"))
    events = lambda: [it for it in server.get("events", process=process["id"])["events"] if it["kind"] == "rescue"]  # noqa: E731
    (event,) = until(events)
    assert (event["rescue"]["requested_bytes"], event["rescue"]["uuid"]) == (8192 * MIB, process["memory"][0]["uuid"])
    metrics = httpx.get(f"{server.url}/metrics", headers=server.http.headers, trust_env=False).text
    assert [line[-2:] for line in metrics.splitlines() if line.startswith("vramscope_rescues{")] == [" 1"]
    (line,) = finish(script).splitlines()
    assert f"Rescued from a refused request for 8.0 GiB: `empty-cache` on puppet.py (PID {idle.pid}) freed 10.0" in line
    assert f"by a rescue of puppet.py (PID {script.pid}). Nothing was lost." in idle.process.stderr.readline()
    logged = [(it["action"], it["freed_bytes"]) for it in standin.json("log")["actions"]]
    assert sorted(logged) == [("empty_cache", 10240 * MIB), ("rescue", 10240 * MIB)]


def test_a_new_context_and_a_pool_are_rescued_and_repeats_are_summed(standin):
    idle = [neighbour(standin, live, cached) for live, cached in [(4800, 4096), (2000, 4096)]]
    script = job(standin, start=False, **QUICK)
    wait_for_notes(standin, *idle)
    script.run("cuda.start(); cuda.churn(cuda.pool(), 6000)")
    (line,) = finish(script).splitlines()
    assert "Rescued from 2 refused requests" in line and "freed 8.0 GiB" in line


SPARED = {
    "idle for under a minute": ({}, {}, ""),
    "rescue is off": (QUICK | {"VRAMSCOPE_RESCUE": "off"}, {}, ""),
    "busy": (QUICK, {}, SPIN),
    "a rank": (QUICK, {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"}, ""),
    "stopped": (QUICK, {}, "threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGSTOP]).start()"),
}


@pytest.mark.parametrize("why", SPARED)
def test_other_neighbours_keep_their_caches_and_the_error_is_the_drivers(standin, why):
    settings, environment, code = SPARED[why]
    other, script = neighbour(standin, 2000, 10240, **environment), job(standin, **settings)
    if why == "a rank":
        until(lambda: standin.listed(other.pid)["idle_since"])
    else:
        wait_for_notes(standin, other)
    other.run(code)
    if why == "stopped":
        until(lambda: "(stopped)" in Path(f"/proc/{other.pid}/status").read_text())
    elif why == "busy":
        other.run("time.sleep(0.3)")
    assert script.value("take(8192)") == OUT_OF_MEMORY
    assert (standin.nvml(other.pid), finish(script)) == (12758 * MIB, "")


def test_nothing_is_touched_for_a_request_that_could_not_fit(standin):
    idle, script = neighbour(standin, 6000, 4096), job(standin, **QUICK)
    wait_for_notes(standin, idle)
    assert script.value("[take(2**20), take(12000)]") == [OUT_OF_MEMORY] * 2
    assert standin.nvml(idle.pid) == 10614 * MIB
    assert script.value("take(8000)") == 0


def test_following_the_settings_up_to_park_loses_nothing(standin):
    idle, script = neighbour(standin, 12000), job(standin, **QUICK)
    wait_for_notes(standin, idle)
    assert script.value("take(8192)") == OUT_OF_MEMORY
    assert "then reclaim and park" in standin.cli("rescue", script.pid, "--rescue", "Park")
    assert script.value("take(8192)") == 0
    assert standin.listed(idle.pid)["parked"]["asked"]["trigger"] == "rescue"
    # The neighbour's own settings do not let it take the memory back, so it waits for the job's end.
    idle.send("_result = take(2)")
    assert held_call(standin, idle)["reason"] == "wake"
    assert "for room to wake" in standin.cli("ps")
    assert "`park` on puppet.py" in finish(script)
    assert (idle.receive(), standin.nvml(idle.pid)) == (0, 12520 * MIB)


def test_a_kernel_is_told_under_its_cell(standin):
    idle, kernel = neighbour(standin, 2000, 10240), standin.kernel(PYTHONPATH=str(PROGRAMS))
    kernel.run(RAW + "cuda.start()")
    assert "idle for 1 s" in kernel.show("%vram rescue --idle 1s")["stdout"]
    wait_for_notes(standin, idle)
    shown = kernel.show("print(take(8192))")
    assert (shown["stdout"], shown["stderr"].count("Rescued from a refused request")) == ("0\n", 1)
    assert "stderr" not in kernel.show("pass")


def test_it_waits_for_another_job_but_not_for_what_no_job_could_give(standin):
    other, script = neighbour(standin, 12000, probe=False), job(standin, VRAMSCOPE_WAIT="1h")
    assert script.value("take(16000)") == OUT_OF_MEMORY
    script.send("_result = take(8192)")
    assert held_call(standin, script)["size_bytes"] == 8192 * MIB
    assert "Waiting up to 1 h for another job" in script.process.stderr.readline()
    assert "A request for 8.0 GiB has been waiting" in standin.cli("ps")
    other.process.kill()
    assert script.receive() == 0
    assert script.value("take(8192)") == OUT_OF_MEMORY
    assert "another process freed memory" in finish(script)


def test_two_that_run_out_together_both_get_the_error_at_their_deadlines(standin):
    scripts = [job(standin, **QUICK, VRAMSCOPE_RESCUE="park", VRAMSCOPE_WAIT="6s") for _ in range(2)]
    for script in scripts:
        script.run("take(7000)")
    for script in scripts:
        script.send(f"_result = take(4000); {SPIN}")
    assert [script.receive() for script in scripts] == [OUT_OF_MEMORY] * 2
    assert [standin.nvml(script.pid) for script in scripts] == [7518 * MIB] * 2


HANDLED = "got = []; signal.signal(signal.SIGTERM, lambda *_: got.append(1)); "
ON_THREAD = "found = []; (it := threading.Thread(target=lambda: found.append(take(8192)))).start(); it.join(); _result = found[0]"
WITH_GIL = (
    "_result = ctypes.PyDLL('libcuda.so.1').cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_uint64(2**33))"
)


@pytest.mark.parametrize(
    "code",
    ["_result = take(8192)", ON_THREAD.replace("lambda: ", "lambda: cuda.start() or "), WITH_GIL],
    ids=["main", "thread", "gil"],
)
def test_a_signal_that_the_program_handles_ends_the_hold(standin, code):
    neighbour(standin, 12000, probe=False)
    script = job(standin, VRAMSCOPE_WAIT="1h")
    script.send(HANDLED + code)
    held_call(standin, script)
    script.process.terminate()
    assert script.receive() == OUT_OF_MEMORY
    script.process.terminate()
    until(lambda: script.value("got") == [1, 1])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_termination_end_a_held_program(standin, number):
    neighbour(standin, 12000, probe=False)
    script = job(standin, VRAMSCOPE_WAIT="1h")
    script.send("take(8192)")
    held_call(standin, script)
    script.process.send_signal(number)
    assert script.process.wait(30) == -number


def test_a_program_can_exit_while_its_thread_is_held_and_a_wait_can_be_called_off(standin):
    neighbour(standin, 12000, probe=False)
    scripts = [job(standin, VRAMSCOPE_WAIT="1h") for _ in range(2)]
    scripts[0].run("threading.Thread(target=lambda: cuda.start() or take(8192), daemon=True).start()")
    scripts[1].send("_result = take(8192)")
    for script in scripts:
        held_call(standin, script)
    finish(scripts[0])
    standin.cli("rescue", scripts[1].pid, "--wait", "off")
    assert (scripts[0].process.returncode, scripts[1].receive()) == (0, OUT_OF_MEMORY)


def test_a_helper_that_is_killed_leaves_the_drivers_error(standin):
    idle, script = neighbour(standin, 2000, 10240), job(standin, **QUICK)
    wait_for_notes(standin, idle)
    # The neighbour's probe cannot answer while this has the GIL, so the helper stays.
    idle.send("ctypes.PyDLL(None).sleep(4)")
    script.send("_result = take(8192)")
    children = Path(f"/proc/{script.pid}/task/{script.pid}/children")
    os.kill(int(until(lambda: children.read_text().split())[0]), signal.SIGKILL)
    assert script.receive() == OUT_OF_MEMORY
    assert children.read_text() == ""


def test_a_program_with_no_python_is_rescued(standin):
    source = """
int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *), cuMemAlloc_v2(void **, long);
int main(void) { void *it; cuInit(0); cuDevicePrimaryCtxRetain(&it, 0); cuCtxPushCurrent_v2(it); return cuMemAlloc_v2(&it, 8L << 30); }
"""
    (standin.folder / "job.c").write_text(source)
    subprocess.run(["cc", "job.c", "-Ldriver", "-l:libcuda.so.1", "-o", "job"], cwd=standin.folder, check=True)
    wait_for_notes(standin, neighbour(standin, 2000, 10240))
    program = standin.command("run", "--idle", "1s", "--", "./job")
    assert ("Rescued from" in program.communicate()[1], program.returncode) == (True, 0)


def test_a_server_rescues_by_its_own_settings(standin):
    idle, script = neighbour(standin, 12000), job(standin)
    server = standin.serve("--rescue", "park", "--idle", "1s")
    wait_for_notes(standin, idle, seconds=2)
    server.process_of(idle.pid, lambda process: process["idle_since"])
    until(lambda: script.value("[take(8192), time.sleep(2.1)][0]") == 0)
    assert f"a rescue of puppet.py (PID {script.pid})" in standin.listed(idle.pid)["parked"]["asked"]["by"]


def test_the_settings_are_the_same_everywhere_and_bad_ones_are_refused(standin):
    flags = ["--rescue", "reclaim", "--idle", "5min", "--wait", "90s", "--spill", "2GiB", "--park-after", "2h"]
    wanted = {
        "rescue": "reclaim",
        "idle_seconds": 300,
        "wait_seconds": 90,
        "spill_bytes": 2**31,
        "park_after_seconds": 7200,
    }
    code = "import json, vramscope; print(json.dumps(vramscope.rescue()))"
    assert wanted.items() <= json.loads(standin.cli("run", *flags, "--", sys.executable, "-c", code)).items()
    script, server = standin.script("import vramscope"), standin.serve()
    assert wanted.items() <= standin.json("rescue", script.pid, *flags).items()
    route = f"processes/{server.process_of(script.pid)['id']}/rescue"
    assert server.http.post(route, json={"wait_seconds": 0}).json() == standin.json("rescue", script.pid)
    assert (
        script.value("vramscope.rescue('off', spill_bytes=0)").items() >= {"rescue": "off", "wait_seconds": 0}.items()
    )
    for wrong in ({"wait_seconds": -1}, {"wait_seconds": 1e30}, {"rescue": "kill"}, {"spill": 1}):
        assert server.http.post(route, json=wrong).status_code in (400, 422)
    assert "off, empty-cache, reclaim or park" in standin.fails("rescue", script.pid, "--rescue", "kill")
    assert 'VRAMSCOPE_SPILL cannot be "lots"' in standin.fails("run", "--", "true", VRAMSCOPE_SPILL="lots")
    assert "this is not a time" in standin.fails("rescue", script.pid, "--idle", "off")
    assert standin.json("rescue", script.pid)["idle_seconds"] == 300


def test_a_typo_in_one_variable_leaves_the_others_in_force(standin):
    options = {"VRAMSCOPE_RESCUE": "off", "VRAMSCOPE_WAIT": "5", "stderr": subprocess.PIPE}
    script = standin.script("import vramscope", probe=False, PYTHONPATH=SITE, **options)
    assert script.value("vramscope.rescue()").items() >= {"rescue": "off", "wait_seconds": 0}.items()
    assert "VRAMSCOPE_WAIT is ignored" in finish(script)


def test_a_longer_wait_applies_at_once_after_a_failure(standin):
    other, script = neighbour(standin, 12000, probe=False), job(standin, VRAMSCOPE_WAIT="1s")
    script.send("import vramscope; _result = [take(8192), vramscope.rescue(wait_seconds=60) and take(8192)]")
    until(lambda: (found := standin.json("rescue", script.pid))["wait_seconds"] == 60 and found["held"])
    other.process.kill()
    assert script.receive() == [OUT_OF_MEMORY, 0]


def test_processes_that_take_from_each_other_in_turn_all_get_their_memory(standin):
    code = RAW + "cuda.start(); pool = cuda.pool()"
    scripts = [standin.script(code, **QUICK, VRAMSCOPE_WAIT="1min") for _ in range(4)]
    for script in scripts[2:]:
        script.run("cuda.churn(pool, -6000)")
    for turn, pair in enumerate([scripts[:2], scripts[2:], scripts[:2]]):
        for script in pair:
            script.send("cuda.call('cuMemPoolTrimTo', pool, ctypes.c_uint64(0)); cuda.churn(pool, -6000)")
        for script in pair:
            script.receive()
        # The other two have the room that these two need.
        assert sum(standin.json("rescue", script.pid)["count"] for script in scripts) >= 2 * (turn + 1)
