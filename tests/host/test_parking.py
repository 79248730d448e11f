"""`park` and `wake`, on the stand-in driver, whose allocations block while a process is parked."""

import signal

import pytest
from harness import MIB, until
from harness.parts import PROGRAMS

START = "import raw_cuda as cuda; cuda.start(); cuda.allocate({})"


def holding(lab, mib, **options):
    return lab.script(START.format(mib), **options)


def parked_kernel(lab, mib):
    kernel = lab.kernel(PYTHONPATH=str(PROGRAMS))
    kernel.run(START.format(mib))
    lab.cli("park", kernel.pid, "--yes")
    return kernel


@pytest.mark.parametrize("probe", [True, False])
def test_it_goes_to_nothing_stays_listed_and_comes_back(standin, probe):
    script, first = holding(standin, 1000, probe=probe), standin.serve()
    assert "--yes" in standin.fails("park", script.pid)
    assert standin.json("park", script.pid, "--dry-run")["predicted_bytes"] == standin.nvml(script.pid) == 1518 * MIB
    assert standin.json("park", script.pid, "--yes")["freed_bytes"] == 1518 * MIB
    assert standin.nvml(script.pid) == 0
    assert "parked already" in standin.fails("park", script.pid, "--yes")
    assert "vramscope wake" in standin.fails("empty-cache", script.pid)
    assert "Parked with 1.5 GiB" in standin.cli("ps")

    first.process.kill()
    second = standin.serve()
    process = second.process_of(script.pid, lambda process: process["parked"])
    assert (process["parked"]["size_bytes"], process["memory"][0]["total_bytes"]) == (1518 * MIB, 0)
    assert process["probe_trouble"] is None
    woken = second.http.post(f"processes/{process['id']}/actions", json={"action": "wake"}).json()
    assert woken["restored_bytes"] == standin.nvml(script.pid) == 1518 * MIB
    script.run("cuda.allocate(2)")
    second.process_of(script.pid, lambda process: not process["parked"] and process["memory"][0]["total_bytes"])
    assert standin.cli("wake", script.pid) == "The process is awake.\n"


def test_without_room_it_stays_parked_and_says_who_has_it(standin):
    script = holding(standin, 3000)
    standin.cli("park", script.pid, "--yes")
    # The state itself would fit, but not with the margin.
    neighbour = holding(standin, 12100, probe=False)
    refusal = standin.fails("wake", script.pid)
    assert f"puppet.py (PID {neighbour.pid}" in refusal
    assert standin.fails("wake", script.pid, "--dry-run") == refusal
    advice = refusal.split("`")[1].split()
    assert advice == ["vramscope", "wake", str(script.pid), "--wait", "1h"]
    waiting = standin.command(*advice[1:])
    assert "Waiting for free memory" in waiting.stderr.readline()
    neighbour.process.kill()
    assert waiting.wait() == 0
    script.run("cuda.allocate(2)")


def test_of_two_that_wake_at_once_into_room_for_one_neither_is_lost(standin):
    scripts = [holding(standin, 2000, probe=False) for _ in range(2)]
    for script in scripts:
        standin.cli("park", script.pid, "--yes")
    neighbour = holding(standin, 11500, probe=False)
    wakes = [standin.command("wake", script.pid) for script in scripts]
    assert sorted(wake.wait() for wake in wakes) == [0, 1]
    neighbour.process.kill()
    for script in scripts:
        standin.cli("wake", script.pid, "--wait", "30s")
        script.run("cuda.allocate(2)")


@pytest.mark.parametrize("step", ["Lock", "Checkpoint", "Restore", "Unlock"])
def test_wake_recovers_from_a_death_at_any_step(standin, step):
    script = holding(standin, 1000)
    for command in (["park", script.pid, "--yes"], ["wake", script.pid]):
        if standin.command(*command, STANDIN_DIE_AFTER=step).wait():
            break
    else:
        pytest.fail("nothing died")
    assert standin.listed(script.pid)["parked"]
    standin.cli("wake", script.pid)
    script.run("cuda.allocate(2)")
    assert (standin.listed(script.pid)["parked"], standin.ledger(script.pid)["total_bytes"]) == (None, 1520 * MIB)


def test_wake_works_without_the_note(standin):
    script = holding(standin, 1000, probe=False)
    standin.cli("park", script.pid, "--yes")
    next(standin.folder.glob("run/*.parked")).unlink()
    standin.cli("wake", script.pid)
    script.run("cuda.allocate(2)")


@pytest.mark.parametrize("step", ["Lock", "Checkpoint"])
def test_a_step_that_fails_leaves_the_process_running(standin, step):
    script = holding(standin, 1000)
    (standin.folder / f"driver/fail-{step}").touch()
    assert "The process continues as before" in standin.fails("park", script.pid, "--yes")
    script.run("cuda.allocate(2)")
    assert standin.listed(script.pid)["parked"] is None


MAP = "import mmap, os; os.makedirs(os.path.dirname({0!r}), exist_ok=True); file = open({0!r}, 'w+b'); file.truncate(2**26); kept = mmap.mmap(file.fileno(), 0)"
OBSTACLES = {
    "Upgrade to 570": "open('driver/version', 'w').write('565.57.01')",
    "MIG": "open('driver/mig', 'w')",
    "no figure": "open('driver/no-figures', 'w')",
    "NCCL": "open('/proc/self/comm', 'w').write('pt_nccl_watchdg')",
    "CUDA IPC": MAP.format("shm/cuda.shm.0.27f.1"),
    "managed memory": MAP.format("dev/nvidia-uvm"),
    "host RAM": "open('driver/unlimited', 'w'); cuda.allocate(2**22)",
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_is_not_safe_is_refused_with_the_reason(standin, reason):
    script = holding(standin, 100)
    script.run(OBSTACLES[reason])
    assert reason in standin.fails("park", script.pid, "--yes")
    assert list(standin.folder.glob("driver/*.state")) == list(standin.folder.glob("run/*.parked")) == []


def test_a_kernel_is_not_parked_in_a_cell_and_wakes_by_itself_before_the_next(standin):
    kernel = standin.kernel(PYTHONPATH=str(PROGRAMS))
    with kernel.busy(before=START.format(1000)):
        assert "running a cell" in standin.fails("park", kernel.pid, "--yes")
    standin.cli("park", kernel.pid, "--yes")
    shown = kernel.show("cuda.allocate(2); print('ran')")
    assert shown["stdout"] == "ran\n"
    assert "`park` was run on this process, which freed 1.5 GiB. The action was requested by" in shown["stderr"]
    assert "The process is awake, with 1.5 GiB" in shown["stderr"]
    assert "stderr" not in kernel.show("pass")
    latest = standin.json("log")["actions"][0]
    assert (latest["action"], latest["by"]) == ("wake", "the process itself")


@pytest.mark.parametrize("cell", ["", "import asyncio; await asyncio.sleep(0); "])
def test_with_no_room_a_cell_waits_visibly_and_can_be_interrupted(standin, cell):
    kernel = parked_kernel(standin, 3000)
    neighbour = holding(standin, 13000, probe=False)

    def start_waiting():
        request = kernel.client.execute(f"{cell}cuda.allocate(2); ran = True", stop_on_error=False)
        until(lambda: f"(PID {neighbour.pid}" in kernel.client.get_iopub_msg(timeout=30)["content"].get("text", ""))
        return request

    request = start_waiting()
    kernel.process.send_signal(signal.SIGINT)
    assert "The cell did not run" in kernel.reply(request)["traceback"][0]
    assert (kernel.value("'ran' in globals()"), bool(standin.listed(kernel.pid)["parked"])) == (False, True)
    request = start_waiting()
    neighbour.process.kill()
    assert kernel.reply(request)["status"] == "ok"


def test_after_a_failed_restore_cells_still_run_and_say_so(standin):
    kernel = parked_kernel(standin, 100)
    (standin.folder / "driver/fail-Restore").touch()
    shown = kernel.show("print('saved')")
    assert (shown["stdout"], "is lost" in shown["stderr"]) == ("saved\n", True)
    assert standin.listed(kernel.pid)["parked"]["is_lost"]


def test_it_is_not_woken_beside_a_neighbour_that_is_growing_fast(standin):
    script, growth = holding(standin, 6000), standin.folder / "driver/growth"
    standin.cli("park", script.pid, "--yes")
    growth.write_text("500")
    assert "stays parked: another process is taking the free memory" in standin.fails("wake", script.pid)
    assert standin.nvml(script.pid) == 0
    growth.write_text("100")
    assert standin.json("wake", script.pid)["restored_bytes"] == standin.nvml(script.pid) == 6518 * MIB
    script.run("cuda.allocate(2)")


def test_a_parked_process_can_be_killed_and_its_note_goes(standin):
    script = holding(standin, 100, probe=False)
    parked = standin.nvml(script.pid)
    standin.cli("park", script.pid, "--yes")
    (loss,) = standin.json("kill", script.pid, "--dry-run")["losses"]
    assert loss["size_bytes"] == parked > 0
    standin.cli("kill", script.pid, "--yes")
    script.process.wait()
    assert standin.json("ps")["processes"] == list(standin.folder.glob("run/*.parked")) == []
