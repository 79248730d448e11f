"""The probe is a guest: the ways in, and what it must leave as it was."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from harness import until
from harness.lab import ROOT, SITE
from harness.wire import ask, connect, socket_of

STATE = "[get_ipython().execution_count, In, _, sorted(globals()), sys.path, repr(sys.last_value)]"


def probe_threads(pid):
    names = [open(f"/proc/{pid}/task/{task}/comm").read() for task in os.listdir(f"/proc/{pid}/task")]  # noqa: SIM115
    return sorted(name.strip() for name in names if name.startswith("vramscope"))


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_attach_leaves_no_trace_in_a_kernel_that_lacks_vramscope(lab, transport):
    kernel = lab.kernel(attach=False, transport=transport, JPY_SESSION_NAME="work/fit.ipynb")
    kernel.run("import importlib.util, sys; assert importlib.util.find_spec('vramscope') is None; 42")
    kernel.run("1 / 0", may_fail=True)
    before = kernel.value(STATE)
    assert "fit.ipynb" in lab.cli("attach", kernel.pid)
    assert kernel.value(STATE) == before
    assert kernel.value("[name for name in ('torch', 'numpy') if name in sys.modules]") == []
    assert lab.listed(kernel.pid)["cell_running"] is False


def test_there_is_one_probe_however_many_ways_it_was_started(lab):
    kernel = lab.kernel(prefix=["vramscope", "run", "--"])
    kernel.run("%load_ext vramscope\nimport vramscope; vramscope.start()")
    assert "already" in lab.cli("attach", kernel.pid)
    assert probe_threads(kernel.pid) == ["vramscope-help", "vramscope-sock", "vramscope-work"]


def test_load_ext_prints_nothing_and_knows_that_its_cell_is_running(lab):
    kernel, outputs = lab.kernel(attach=False, PYTHONPATH=SITE), []
    with kernel.busy(before="%load_ext vramscope"):
        assert lab.listed(kernel.pid)["cell_running"] is True
    until(lambda: lab.listed(kernel.pid)["cell_running"] is False)
    while kernel.client.iopub_channel.msg_ready():
        outputs.append(kernel.client.get_iopub_msg()["msg_type"])
    assert set(outputs) - {"iopub_welcome"} == {"status", "execute_input"}


def test_attach_waits_for_a_running_cell_even_one_that_fails(lab):
    kernel = lab.kernel(attach=False)
    request = kernel.client.execute("import time; open('running', 'w').close(); time.sleep(600)")
    until((lab.folder / "running").exists)
    attach = lab.command("attach", kernel.pid, "--no-trace")
    assert "Waiting for the running cell" in attach.stderr.readline()
    kernel.process.send_signal(signal.SIGINT)
    assert kernel.reply(request)["ename"] == "KeyboardInterrupt"
    assert attach.wait() == 0


def test_a_deleted_connection_file_gets_a_line_that_works_instead(lab):
    kernel = lab.kernel(attach=False)
    kernel.file.unlink()
    error = lab.fails("attach", kernel.pid, "--no-trace")
    assert "has been deleted" in error
    kernel.run(error.partition("Run this in a cell instead: ")[2])
    assert lab.listed(kernel.pid)["attached"]


@pytest.mark.parametrize(
    ("code", "status"), [("exit(7)", 7), ("1 / 0", 1), ("import os; os.kill(os.getpid(), 15)", -15)]
)
def test_run_keeps_the_exit_status(lab, code, status):
    child = lab.command("run", "--", sys.executable, "-c", code)
    assert (child.wait(), "vramscope" in child.stderr.read()) == (status, False)


def test_run_keeps_signals_the_path_and_the_users_sitecustomize(lab):
    (lab.folder / "sitecustomize.py").write_text("MARK = 5")
    code = "import signal, sitecustomize, sys; print(sys.path, sitecustomize.MARK, [signal.getsignal(n) for n in range(1, 32)], signal.pthread_sigmask(0, []))"
    plain = lab.start([sys.executable, "-c", code], stdout=subprocess.PIPE, PYTHONPATH=str(lab.folder)).communicate()[0]
    assert lab.cli("run", "--", sys.executable, "-c", code, PYTHONPATH=str(lab.folder)) == plain
    assert "no-such-command" in lab.fails("run", "--", "no-such-command")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_run_reaches_workers_and_groups_them(lab, method):
    script = lab.script(f"""
import multiprocessing, os
pool = multiprocessing.get_context({method!r}).Pool(1)
""")
    worker = script.value("pool.apply(os.getpid)")
    assert lab.listed(worker)["parent"] == {"pid": script.pid, "name": "puppet.py"}
    script.run("pool.terminate()")


def test_a_forked_child_is_inert_and_does_not_keep_its_parents_socket(lab):
    script = lab.script("import os, signal, vramscope; vramscope.start()", probe=False, PYTHONPATH=SITE)
    assert script.value("os.waitpid(os.fork() or exit(3), 0)[1]") == 3 << 8
    assert lab.listed(script.pid)["attached"]
    child = psutil.Process(script.value("os.fork() or signal.pause()"))
    lab.cleanups.callback(child.kill)
    assert (probe_threads(child.pid), lab.listed(child.pid)) == ([], None)
    script.process.kill()
    script.process.wait()
    with pytest.raises(ConnectionRefusedError):
        connect(lab, script.pid)
    assert lab.json("ps") == {"processes": []}
    assert list((lab.folder / "run").iterdir()) == []


def test_status_answers_while_the_interpreter_is_held(lab):
    lab.use_standin()
    script = lab.script("import ctypes, raw_cuda; raw_cuda.start()")
    script.send("open('held', 'w').close(); ctypes.PyDLL(None).pause()")
    until((lab.folder / "held").exists)
    assert "waiting for the interpreter" in until(lambda: lab.listed(script.pid)["probe_trouble"])
    action = lab.command("empty-cache", script.pid)
    assert "release the GIL" in action.stderr.readline()
    action.send_signal(signal.SIGINT)
    assert "Cancelled" in action.communicate()[1]


def test_the_socket_takes_only_its_own_requests(lab):
    script = lab.script()
    link = connect(lab, script.pid)
    for line in ["import os", '{"ask": "exec", "code": "1"}', "[" * 10000, '{"ask": "status", "events_since": 0}']:
        print(line, file=link, flush=True)
    assert [next(iter(json.loads(link.readline()))) for _ in range(4)] == ["error"] * 3 + ["status"]
    with pytest.raises(ConnectionError):
        link.write("x" * 2**22)
        link.flush()
    assert lab.listed(script.pid)["attached"]


def test_a_full_ring_of_events_says_what_it_dropped(lab):
    kernel = lab.kernel()
    for _ in range(516):
        kernel.run("pass")
    server = lab.serve()
    events = until(lambda: server.get("events")["events"])
    assert (events[0]["kind"], events[0]["count"], len(events), events[-1]["count"]) == ("dropped", 4, 513, 516)


def test_a_socket_that_was_cleaned_away_comes_back(lab):
    script = lab.script()
    socket_of(lab, script.pid).unlink()
    assert until(lambda: lab.listed(script.pid))["attached"]


def test_a_run_directory_that_others_can_write_is_refused_and_the_program_goes_on(lab):
    (lab.folder / "run").mkdir()
    (lab.folder / "run").chmod(0o777)
    child = lab.command("run", "--", sys.executable, "-c", "print('ran')")
    output, errors = child.communicate()
    assert (child.returncode, output, "chmod 700" in errors) == (0, "ran\n", True)
    assert "first two checks" in lab.fails("doctor")


POND = """
import raw_cuda as cuda
cuda.start()
spare, _ = [cuda.allocate(64)], cuda.allocate(32)
reserved, in_use = lambda _: (32 + 64 * len(spare)) << 20, lambda _: 32 << 20
trim = lambda _: spare and cuda.free(spare.pop())
"""


def test_the_manuals_adapter_works(standin):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
    (standin.folder / "pond.py").write_text(POND)
    script = standin.script("import sys; sys.path.append('.'); import pond; from vramscope._adapters import ADAPTERS")
    script.run(example.replace("from .base", "from vramscope._adapters.base") + "ADAPTERS.append(Pond())")
    ledger = standin.ledger(script.pid)
    assert (ledger["in_use_bytes"], ledger["cached_bytes"], ledger["libraries"][0]["library"]) == (
        32 << 20,
        64 << 20,
        "pond",
    )
    assert standin.json("empty-cache", script.pid)["freed_bytes"] == 64 << 20


def test_asking_for_the_map_mostly_leaves_a_busy_programs_gil_alone(standin):
    script = standin.script("import raw_cuda as cuda; cuda.start(); cuda.allocate(64)")
    server = standin.serve()
    process, link = server.process_of(script.pid)["id"], connect(standin, script.pid)
    script.send("while True: pass")
    totals = set()
    for _ in range(100):
        server.get(f"processes/{process}/map")
        totals.add(ask(link, "status", events_since=0)["status"]["interpreter_seconds"])
    assert len(totals) < 50
