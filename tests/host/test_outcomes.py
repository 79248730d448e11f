"""The report, the exit status and the log say what happened."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import MIB, until

CPU = ("--device", "cpu")
SETUP = "import numpy; data = numpy.ones(2**20)\n"
DROP = {"action": "drop", "holders": ["data"], "device": "cpu"}


@pytest.fixture
def kernel(lab):
    kernel = lab.kernel()
    kernel.run(SETUP)
    return kernel


def states(lab):
    return sorted(row["state"] for row in lab.json("log")["actions"])


def stop(program):
    program.process.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(program.pid).status() == psutil.STATUS_STOPPED)


def test_a_request_that_a_stopped_process_did_not_answer_never_runs(lab, kernel):
    server = lab.serve()
    path = f"processes/{server.process_of(kernel.pid)['id']}/actions"
    stop(kernel)
    assert server.http.post(path, json=DROP).status_code == 409
    kernel.process.send_signal(signal.SIGCONT)
    assert server.act(kernel.pid, "reclaim", device="cpu").status_code == 200
    assert (kernel.value("len(data)"), states(lab)) == (2**20, ["done", "failed"])


def test_an_action_that_was_accepted_before_the_stop_is_not_called_failed(lab, kernel):
    with kernel.busy():
        command = lab.command("drop", kernel.pid, "data", *CPU, "--yes")
        assert "the running cell" in command.stderr.readline()
        stop(kernel)
        assert "stopped" in command.stderr.readline()
        command.send_signal(signal.SIGINT)
        assert "may run when the process continues" in command.communicate()[1]
        assert "failed" not in states(lab)
        kernel.process.send_signal(signal.SIGCONT)
    until(lambda: states(lab) == ["done"])
    assert not kernel.value("'data' in globals()")


def test_an_interrupt_during_a_drop_reaches_the_program_and_the_drop_is_done(lab):
    script = lab.script(SETUP + "import os, signal, vramscope; vramscope.safe_point()")
    script.run("""
release = vramscope._bridge.release
def interrupted(*given):
    vramscope._bridge.release = release; release(*given); os.kill(os.getpid(), signal.SIGINT); [0 for _ in range(99)]
vramscope._bridge.release = interrupted
""")
    command = lab.command("drop", script.pid, "data", *CPU, "--yes")
    assert "safe_point()" in command.stderr.readline()
    assert script.run("try: vramscope.safe_point()\nexcept KeyboardInterrupt: _result = 'interrupted'") == "interrupted"
    assert not script.value("'data' in globals()")
    assert (command.communicate()[0][:11], command.returncode, states(lab)) == ("Freed 8 MiB", 0, ["done"])


def test_a_program_that_exits_just_after_a_drop_still_delivers_its_report(lab):
    script = lab.script(SETUP + "import vramscope; vramscope.safe_point()")
    command = lab.command("drop", script.pid, "data", *CPU, "--yes")
    assert "safe_point()" in command.stderr.readline()
    script.send("vramscope.safe_point(); raise SystemExit")
    assert (command.communicate()[0][:11], command.returncode) == ("Freed 8 MiB", 0)


def test_no_row_stays_open_after_concurrent_drops_of_one_name(lab, kernel):
    server = lab.serve()
    with kernel.busy(), ThreadPoolExecutor() as pool:
        assert {answer.status_code for answer in pool.map(lambda _: server.act(kernel.pid, **DROP), range(4))} == {202}
    until(lambda: states(lab) == ["done"] * 4)
    rows = server.get("actions")["actions"]
    assert sorted((row["freed_bytes"], bool(row["skipped"])) for row in rows) == [(0, True)] * 3 + [(8 * MIB, False)]


@pytest.mark.parametrize("is_served", [True, False])
def test_no_row_stays_open_after_the_process_is_killed(lab, kernel, is_served):
    server = lab.serve()
    kernel.client.execute("import time; time.sleep(600)")
    server.process_of(kernel.pid, lambda process: process["cell_running"])
    assert server.act(kernel.pid, **DROP).status_code == 202
    for process in [kernel.process] if is_served else [server.process, kernel.process]:
        process.kill()
        process.wait()
    assert states(lab) == ["failed"]


def test_a_reset_that_was_skipped_fails_and_the_log_says_why(lab):
    script = lab.script(SETUP + "class Handler:\n  def handle(self): return data")
    command = lab.command("--json", "reset", script.pid, *CPU, "--yes")
    report = json.loads(command.communicate()[0])
    assert (command.returncode, report["state"], "may still use" in report["skipped"]) == (1, "done", True)
    assert "skipped: The program is running" in lab.cli("log")


def test_an_action_that_finds_nothing_to_do_has_done_what_was_asked(lab, kernel):
    assert lab.json("reclaim", kernel.pid, *CPU, "--yes")["skipped"] is None


def test_a_search_that_was_cut_off_does_not_say_that_a_name_holds_nothing(lab):
    script = lab.script("import numpy; z = [numpy.ones(9)]", VRAMSCOPE_SEARCH_SECONDS="1e-9")
    error = lab.fails("drop", script.pid, "z", *CPU, "--yes")
    assert ("ended early" in error, "holds no memory" in error) == (True, False)
