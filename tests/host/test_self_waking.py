"""A process with a probe parks and wakes by itself, on the stand-in driver."""

import subprocess
import threading

import pytest
from harness import MIB, until
from harness.parts import PROGRAMS
from harness.rescues import QUICK, RAW, held_call, job, neighbour, wait_for_notes


def is_parked(lab, process):
    return bool(list(lab.folder.glob(f"run/{process.pid}-*.parked")))


def test_a_parked_script_stays_parked_until_it_calls_cuda(standin):
    script = neighbour(standin, 3000)
    script.run(
        "threading.Thread(target=lambda: cuda.start() or take(2) or threading.Event().wait(), daemon=True).start()"
    )
    script.run("done = threading.Event(); callback = ctypes.CFUNCTYPE(None)(done.set)")
    script.run("cuda.call('cuLaunchHostFunc', None, callback, None); done.wait()")
    assert "wakes at its next CUDA call" in standin.cli("park", script.pid, "--dry-run")
    standin.cli("park", script.pid, "--yes")
    script.run("for _ in range(30): threading.Event().wait(0.05)")
    assert (standin.nvml(script.pid), standin.json("rescue", script.pid)["held"]) == (0, None)
    assert (script.value("take(2)"), standin.nvml(script.pid)) == (0, 3522 * MIB)


def test_a_parked_program_that_calls_cuda_as_it_exits_does_not_hang(standin):
    script = neighbour(standin, 3000)
    script.run("class Last:\n    def __del__(self, call=cuda._cuda.cuMemPoolTrimTo): call(1, 0)\nlast = Last()")
    standin.cli("park", script.pid, "--yes")
    script.process.communicate(timeout=60)
    assert script.process.returncode == 0


def test_a_call_that_holds_the_gil_wakes_it_and_makes_room_by_its_settings(standin):
    script = neighbour(standin, 8000, **QUICK)
    standin.cli("park", script.pid, "--yes")
    idle = neighbour(standin, 1000, 10240)
    wait_for_notes(standin, idle)
    script.run("cuda._cuda = ctypes.PyDLL('libcuda.so.1'); take(2)")
    assert (standin.nvml(script.pid), standin.nvml(idle.pid)) == (8520 * MIB, 1518 * MIB)


def test_memory_that_a_cleanup_freed_goes_to_the_next_job(standin):
    script = neighbour(standin, 10000)
    wait_for_notes(standin, script)
    standin.cli("cleanup", "--device", 0, "--need", "12GiB", "--up-to", "park", "--idle", "1s", "--yes")
    script.send("_result = take(2)")
    held_call(standin, script)
    trainer = job(standin, probe=False)
    assert trainer.value("[time.sleep(3), take(12000)][1]") == 0
    trainer.process.kill()
    assert script.receive() == 0


def test_two_servers_that_each_need_most_of_the_gpu_take_turns(standin):
    first = neighbour(standin, 10000, VRAMSCOPE_PARK_AFTER="1s")
    until(lambda: is_parked(standin, first) and standin.nvml(first.pid) == 0)
    second = neighbour(standin, 10000, VRAMSCOPE_PARK_AFTER="1s")
    for turn in range(2):
        for script, other in ((first, second), (second, first)):
            assert script.value("take(2)") == 0
            assert (standin.nvml(script.pid), standin.nvml(other.pid)) == ((10520 + 2 * turn) * MIB, 0)
    assert {it["by"] for it in standin.json("log")["actions"]} == {"the process itself"}


def test_a_light_job_that_keeps_allocating_is_not_parked_until_it_stops(standin):
    script = neighbour(standin, 3000, VRAMSCOPE_PARK_AFTER="3s")
    script.run("for _ in range(60): cuda.free(cuda.allocate(2)); time.sleep(0.2)")
    assert standin.json("log")["actions"] == []
    until(lambda: is_parked(standin, script))


def test_a_process_that_cannot_be_parked_says_so_once(standin):
    script = neighbour(standin, 100, VRAMSCOPE_PARK_AFTER="1s", stderr=subprocess.PIPE)
    script.run("open('/proc/self/comm', 'w').write('pt_nccl_watchdg')")
    line = script.process.stderr.readline()
    assert "`--park-after` did not park the process" in line and "NCCL" in line
    assert script.value("[time.sleep(3), take(2)][1]") == 0
    assert script.process.communicate()[1] == ""


@pytest.mark.parametrize("cell", ["assert more() == 0", "%whos"])
def test_with_no_room_a_kernel_runs_the_cells_that_need_no_gpu(standin, cell):
    kernel = standin.kernel(PYTHONPATH=str(PROGRAMS))
    kernel.run(RAW + "cuda.start(); take(3000); notes = {'loss': [1, 2]}\ndef more(): return take(2)")
    standin.cli("park", kernel.pid, "--yes")
    other = neighbour(standin, 13000, probe=False)
    shown = kernel.show("import json; open('saved.json', 'w').write(json.dumps(notes))")
    assert "seems to need no GPU" in shown["stderr"]
    assert (standin.folder / "saved.json").read_text() == '{"loss": [1, 2]}'
    request = kernel.client.execute(cell)
    until(lambda: "Waiting for free memory" in kernel.client.get_iopub_msg(timeout=30)["content"].get("text", ""))
    assert held_call(standin, kernel)["reason"] == "wake"
    assert "for room to wake with its 3.4 GiB" in standin.cli("ps")
    other.process.kill()
    assert kernel.reply(request)["status"] == "ok"
    until(lambda: standin.json("rescue", kernel.pid)["held"] is None)


def test_a_server_makes_room_for_a_cell_that_waits_to_wake(standin):
    kernel = standin.kernel(PYTHONPATH=str(PROGRAMS))
    kernel.run(RAW + "cuda.start(); take(3000)")
    standin.cli("park", kernel.pid, "--yes")
    idle = neighbour(standin, 13000)
    standin.serve("--rescue", "park", "--idle", "1s")
    kernel.run("assert take(2) == 0")
    assert (is_parked(standin, idle), standin.nvml(idle.pid)) == (True, 0)


def test_a_restore_that_loses_the_race_waits_and_loses_nothing(standin):
    (standin.folder / "driver/restores-inside").touch()
    scripts = [
        neighbour(standin, 3000, probe=probe, stderr=subprocess.PIPE, VRAMSCOPE_RESCUE="off") for probe in (False, True)
    ]
    for script in scripts:
        standin.cli("park", script.pid, "--yes")

    def race(script):
        (pause := standin.folder / "driver/pause-restore").touch()
        wake = standin.command("wake", script.pid)
        until(lambda: (standin.folder / f"driver/{script.pid}.restore").exists())
        winner = neighbour(standin, 13000, probe=False)
        pause.unlink()
        return wake, winner

    wake, winner = race(scripts[0])
    assert "is lost" in wake.communicate()[1]
    winner.process.kill()
    winner.process.wait()
    wake, winner = race(scripts[1])
    assert "waits for free memory for as long as it takes" in scripts[1].process.stderr.readline()
    assert held_call(standin, scripts[1])["reason"] == "restore"
    threading.Timer(0.5, winner.process.kill).start()
    assert (wake.wait(), scripts[1].value("take(2)")) == (0, 0)


def test_cleanup_offers_to_attach_to_an_idle_kernel_and_then_frees_its_cache(standin):
    kernel = standin.kernel(attach=False, PYTHONPATH=str(PROGRAMS))
    kernel.run(RAW + "cuda.start(); cuda.churn(cuda.pool(), -4096); kept = 7")
    assert [it["pid"] for it in standin.json("cleanup", "--dry-run")["attachable"]] == [kernel.pid]
    assert standin.json("cleanup")["freed_bytes"] == 0
    assert "Run this with --yes" in standin.fails("cleanup", "--device", 0, "--need", "14GiB")
    assert not standin.listed(kernel.pid)["attached"]
    assert standin.json("cleanup", "--yes")["freed_bytes"] == 4096 * MIB
    assert kernel.value("kept") == 7
