"""`cleanup`, on the stand-in driver. Each test has its own, so only its own processes are listed."""

import json
import os
import pty
import re
import subprocess
import sys
import time

import pytest
from harness import MIB, until
from harness.lab import ROOT
from harness.parts import PROGRAMS

START = "import raw_cuda as cuda; cuda.start(); cuda.allocate({}); cuda.churn(cuda.pool(), -{})"
SPIN = "import threading; threading.Thread(target=exec, args=['while True: pass'], daemon=True).start()"
ON_FIRST = ("cleanup", "--device", 0, "--idle", "1s", "--yes")


def wait_until_idle(lab, *processes):
    for process in processes:
        until(lambda pid=process.pid: time.time() - (lab.listed(pid)["idle_since"] or time.time()) > 1)


def taken(report):
    return [(step["action"], step["pid"]) for step in report["steps"] if not step["skipped"]]


def unmet(lab, *arguments):
    child = lab.command("--json", *arguments)
    output, errors = child.communicate()
    assert (child.returncode, "not enough free memory for --need" in errors) == (1, True), errors
    return json.loads(output)


def test_it_climbs_only_as_far_as_the_need_and_tells_the_owner(standin):
    kernel, busy = standin.kernel(PYTHONPATH=str(PROGRAMS)), standin.script(START.format(6000, 2048) + f"\n{SPIN}")
    kernel.run(START.format(3000, 1024))
    wait_until_idle(standin, kernel)
    assert standin.json(*ON_FIRST, "--need", "3GiB", "--up-to", "kill")["steps"] == []
    plan = standin.json(*ON_FIRST, "--need", "8 gib", "--up-to", "KILL", "--dry-run")
    assert taken(plan) == [("empty_cache", busy.pid), ("empty_cache", kernel.pid), ("park", kernel.pid)]
    assert [(one["pid"], one["reason"]) for one in plan["spared"]] == [(busy.pid, "The process is not idle.")]
    assert standin.nvml(kernel.pid) == 4542 * MIB
    assert "Add --yes" in standin.fails(*ON_FIRST[:-1], "--need", "8GiB", "--up-to", "park")

    assert taken(standin.json(*ON_FIRST, "--need", "5GiB", "--up-to", "kill")) == [("empty_cache", busy.pid)]
    printed = standin.cli(*ON_FIRST, "--need", "8GiB", "--up-to", "kill")
    assert printed.startswith("The plan:")
    assert "Freed 4.4 GiB. GPU 0 has 9.6 GiB free, which meets the 8.0 GiB needed." in printed
    told = kernel.show("pass")["stderr"]
    assert re.search(r"\d\d:\d\d:\d\d: `park` was run on this process.* by \w+.*, by vramscope cleanup", told)
    assert "`empty-cache` was run on this process, which freed 1.0 GiB" in told


def test_a_need_that_is_out_of_reach_costs_nobody_anything_and_fails(standin):
    script = standin.script(START.format(3000, 1024))
    wait_until_idle(standin, script)
    report = unmet(standin, *ON_FIRST, "--need", "20GiB", "--up-to", "kill")
    assert (taken(report), report["met"], script.process.poll()) == ([("empty_cache", script.pid)], False, None)


def test_with_no_device_any_gpu_that_has_the_room_will_do(standin):
    standin.script(START.format(9000, 1024))
    report = standin.json("cleanup", "--need", "12GiB")
    assert (report["device"], report["steps"]) == (1, [])


def test_without_a_probe_only_history_tells_idleness(standin):
    script = standin.script(START.format(3000, 32), probe=False)
    arguments = (*ON_FIRST, "--need", "15GiB", "--up-to", "park")
    assert "no probe reports its activity" in unmet(standin, *arguments)["spared"][0]["reason"]
    standin.serve()
    until(lambda: standin.command(*arguments, "--dry-run").wait() == 0)
    assert taken(standin.json(*arguments)) == [("park", script.pid)]


def test_a_process_that_wakes_up_after_the_plan_is_left_alone(standin):
    kernel = standin.kernel(PYTHONPATH=str(PROGRAMS))
    kernel.run(START.format(3000, 32))
    wait_until_idle(standin, kernel)
    keyboard, terminal = pty.openpty()
    command = ["vramscope", "--json", *ON_FIRST[:-1], "--need", "15GiB", "--up-to", "kill"]
    asking = standin.start(command, terminal, subprocess.PIPE, subprocess.PIPE)
    assert asking.stderr.readline() == "The plan:\n"
    kernel.run("pass")
    os.write(keyboard, b"y\n")
    steps = json.loads(asking.stdout.read())["steps"]
    assert [(step["action"], "idle" in (step["skipped"] or "")) for step in steps[:2]] == [
        ("empty_cache", False),
        ("park", True),
    ]


def test_filters_protect_and_kill_is_the_last_resort(standin):
    (standin.folder / "driver/version").write_text("550.1")
    kept, lost, other = (standin.script(START.format(3000, 32), SLURM_JOB_ID=job) for job in "123")
    wait_until_idle(standin, kept, lost, other)
    arguments = (*ON_FIRST, "--up-to", "kill", "--pid", f"{kept.pid},{lost.pid}", "--exclude", "slurm*1")
    assert standin.json(*arguments, "--user", "nobody")["steps"] == []
    assert taken(standin.json(*arguments)) == [("empty_cache", lost.pid), ("kill", lost.pid)]
    assert [script.process.poll() for script in (kept, lost, other)] == [None, -15, None]


def test_a_kernel_without_a_probe_gets_one_before_it_is_parked(standin):
    kernel, script = standin.kernel(attach=False, PYTHONPATH=str(PROGRAMS)), standin.script(START.format(10, 32))
    kernel.run(START.format(3000, 32))
    standin.serve()
    arguments = (*ON_FIRST, "--notebooks", "--up-to", "park")
    until(lambda: standin.json(*arguments, "--dry-run")["steps"])
    assert taken(standin.json(*arguments)) == [("empty_cache", kernel.pid), ("park", kernel.pid)]
    assert standin.nvml(script.pid) == 560 * MIB
    kernel.client.inspect("cuda")
    assert kernel.client.get_shell_msg(timeout=30)["content"]["found"] is False
    assert "The process is awake" in kernel.show("cuda.allocate(2)")["stderr"]


def test_a_parent_is_not_killed_over_a_busy_child_and_nobody_else_is_in_vain(standin):
    (standin.folder / "driver/version").write_text("550.1")
    parent, other = standin.script(START.format(6000, 32)), standin.script(START.format(3000, 32))
    parent.run("import subprocess; child = subprocess.Popen(['timeout', '40', 'sh', '-c', 'while :; do :; done'])")
    try:
        wait_until_idle(standin, parent, other)
        report = unmet(standin, *ON_FIRST, "--need", "15GiB", "--up-to", "kill")
        assert "which is not idle" in report["steps"][-1]["skipped"]
        assert (parent.process.poll(), other.process.poll()) == (None, None)
    finally:
        parent.run("child.terminate()")


def test_excluding_a_program_protects_its_workers(standin):
    worker = standin.script(START.format(3000, 32), RANK="0")
    (spared,) = standin.json(*ON_FIRST, "--exclude", os.getpid())["spared"]
    assert (spared["pid"], "excluded" in spared["reason"]) == (worker.pid, True)


def test_it_waits_for_room(standin):
    script = standin.script(START.format(9000, 32), probe=False)
    unmet(standin, *ON_FIRST, "--need", "12GiB", "--wait", "1s")
    waiting = standin.command(*ON_FIRST, "--need", "12GiB", "--wait", "1min")
    script.process.kill()
    assert waiting.wait() == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--need 40", "no unit"),
        ("--need 1,5GiB", "not a size"),
        ("--up-to drop", "must be empty-cache"),
        ("--idle 2", "90s"),
        ("--wait 1h", "--need"),
        ("--device 7", "no GPU 7"),
    ],
)
def test_mistakes_are_refused_with_the_cause(standin, arguments, cause):
    assert cause in standin.fails("cleanup", *arguments.split())


@pytest.mark.parametrize("language", ["sh", "python"])
def test_the_manuals_examples_make_room_through_the_route(standin, language):
    script, server = standin.script(START.format(100, 9216)), standin.serve()
    server.process_of(script.pid)
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/hosts.md").read_text(), re.S)
    (example,) = (block for block in blocks if "/api/v1/cleanup" in block)
    example = example.replace("127.0.0.1:8642", f"127.0.0.1:{server.port}")
    command = ["sh" if language == "sh" else sys.executable, "-c", example]
    assert standin.start(command, VRAMSCOPE_TOKEN=server.token, no_proxy="127.0.0.1").wait() == 0
    assert standin.nvml(script.pid) == 618 * MIB
    assert server.get("actions")["actions"][0]["by"].endswith("a cleanup through the API from 127.0.0.1")
    assert server.http.post("cleanup", json={"up_to": "drop"}).status_code == 400


def test_a_need_is_met_only_on_a_gpu_that_the_next_program_can_see(standin):
    standin.script(START.format(8000, 2))
    need = ("cleanup", "--need", "12GiB", "--yes")
    assert "not enough free memory for --need" in standin.fails(*need, CUDA_VISIBLE_DEVICES="0")
    assert standin.json(*need, CUDA_VISIBLE_DEVICES="1")["device"] == 1
    assert standin.json(*need, "--device", 1, CUDA_VISIBLE_DEVICES="0")["device"] == 1
    assert "names no GPU" in standin.fails(*need, CUDA_VISIBLE_DEVICES="")
    assert "Start your program with CUDA_VISIBLE_DEVICES=GPU-" in standin.cli(*need)


@pytest.mark.parametrize(("name", "role"), [("nvidia-cuda-mps-server", "MPS"), ("Xorg", "display server")])
def test_a_service_that_others_depend_on_is_never_parked_or_killed(standin, name, role):
    (standin.folder / name).symlink_to(sys.executable)
    script = standin.script(START.format(3000, 2), python=standin.folder / name)
    wait_until_idle(standin, script)
    report = standin.json(*ON_FIRST, "--up-to", "kill", "--pid", script.pid)
    assert (report["steps"], role in report["spared"][0]["reason"]) == ([], True)
    for action in ("park", "kill"):
        assert role in standin.fails(action, script.pid, "--yes")
    launcher = standin.script(f"import subprocess; child = subprocess.Popen(['./{name}', '-c', 'input()'], stdin=-1)")
    assert role in standin.fails("kill", launcher.pid, "--yes")
    assert (script.process.poll(), launcher.value("child.poll()")) == (None, None)
