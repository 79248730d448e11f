"""Actions in real kernels and scripts, on the `cpu` device: questions, plans, waiting and cancelling."""

import os
import pty
import signal
import subprocess
import sys

import pexpect
import pytest
from harness import MIB, until
from harness.lab import SITE

SETUP = "import numpy, sys\ndef big(): return numpy.ones(2**20)\n"
CPU = ("--device", "cpu")


@pytest.fixture
def kernel(lab):
    kernel = lab.kernel()
    kernel.run(SETUP)
    return kernel


def has(program, *names):
    return [name for name in names if program.value(f"{name!r} in globals()")]


def test_reset_drops_what_holds_memory_and_keeps_all_else(lab, kernel):
    kernel.run("""
import functools, logging, types
data, nested, rate, shell = big(), {"a": [big()]}, 0.1, get_ipython()
alias = data
def scale(x, table=numpy.ones(3)): return x
@functools.cache
def load(): return big()
class Model: pass
sys.modules["lib"] = lib = types.ModuleType("lib"); lib.TABLE = [numpy.ones(3)]
from lib import TABLE
load()
""")
    kernel.run("(lambda held: 1 / 0)(big())", may_fail=True)
    plan = lab.json("reset", kernel.pid, *CPU, "--dry-run")
    lost = {"data", "alias", "nested", "load() cache", "Out[2]", "%debug on the last error"}
    assert ({loss["what"] for loss in plan["losses"]}, plan["freed_bytes"]) == (lost, None)
    report = lab.json("reset", kernel.pid, *CPU, "--yes")
    assert report["freed_bytes"] == plan["predicted_bytes"] == 32 * MIB
    kept = ["rate", "shell", "scale", "load", "Model", "lib", "TABLE", "numpy"]
    assert has(kernel, "data", "alias", "nested", *kept) == kept


def test_reclaim_forgets_only_outputs_that_hold_memory_and_underscores_go_on(lab, kernel):
    for cell in ("kept = big()", "'text'", "big()", "big()", "kept"):
        kernel.run(cell)
    assert {holder["path"] for holder in lab.holders(kernel.pid)[:3]} == {"Out[6] + kept", "Out[4]", "Out[5]"}
    assert lab.json("reclaim", kernel.pid, *CPU, "--yes")["freed_bytes"] == 16 * MIB
    assert (kernel.value("Out"), has(kernel, "kept", "_3", "_4")) == ({3: "text"}, ["kept", "_3"])
    kernel.run("6 * 7")
    assert kernel.value("_") == 42


def test_an_underscore_that_the_user_bound_is_a_variable(lab, kernel):
    kernel.run("_, labels = big(), 3")
    assert lab.json("reclaim", kernel.pid, *CPU, "--yes")["losses"] == []
    kernel.run("_")
    lab.cli("reclaim", kernel.pid, *CPU, "--yes")
    assert kernel.value("len(_)") == 2**20


def test_forgetting_an_error_leaves_the_users_generator_open(lab, kernel):
    kernel.run(
        "def count():\n    try: 1 / 0\n    except Exception as error: yield error\n    yield 'open'\ncounter = count()"
    )
    kernel.run("def fail(held): raise next(counter)\nfail(big())", may_fail=True)
    lab.cli("reclaim", kernel.pid, *CPU, "--yes")
    assert kernel.value("[next(counter), hasattr(sys, 'last_value')]") == ["open", False]


def test_the_variables_of_a_script_that_was_run_are_let_go_too(lab, kernel):
    (lab.folder / "job.py").write_text("import numpy\nweights = numpy.ones(2**20)\nother = numpy.ones(2**20)")
    kernel.run("%run job.py\nother = 5")
    assert {holder["path"] for holder in lab.holders(kernel.pid)[:2]} == {"weights", "%run job.py: other"}
    assert lab.json("drop", kernel.pid, "weights", "%run job.py: other", *CPU, "--yes")["freed_bytes"] == 16 * MIB
    assert kernel.value("other") == 5


def test_drop_takes_globals_class_attributes_caches_and_joint_entries(forker):
    code = """
sys.modules["lib"] = lib = types.ModuleType("lib"); lib.TABLE = big()
class Net: table = big()
@functools.cache
def load(): return big()
load(); a = b = big()
try: (lambda held: 1 / 0)(big())
except Exception as caught: lib.WHY = caught
report = vramscope.drop(*[holder["id"] for holder in found().values()], device="cpu")
"""
    left = (
        "[report['freed_bytes'], hasattr(lib, 'TABLE'), hasattr(Net, 'table'), 'a' in globals(), str(lib.WHY), found()]"
    )
    assert forker(code, left) == [40 * MIB, False, False, False, "division by zero", {}]


@pytest.mark.parametrize(("answer", "kept"), [(b"\n", ["data"]), (b" Yes\r\n", [])])
def test_the_question_lists_the_losses_and_only_a_yes_goes_ahead(lab, kernel, answer, kept):
    kernel.run("data = big()")
    assert "--yes" in lab.fails("reset", kernel.pid, *CPU)
    ours, theirs = pty.openpty()
    child = lab.start(["vramscope", "reset", kernel.pid, *CPU], stdin=theirs, stderr=subprocess.PIPE)
    os.write(ours, answer)
    assert "8 MiB  data" in child.communicate()[1]
    assert (child.returncode, has(kernel, "data")) == (len(kept), kept)


def test_a_plan_touches_nothing_that_was_not_on_its_list(lab, kernel):
    server = lab.serve()
    kernel.run("listed, rebound, grown = big(), big(), [big()]")
    plan = server.act(kernel.pid, "reset", device="cpu", dry_run=True).json()
    kernel.run("new, rebound = big(), big(); grown.append(big())")
    assert server.act(kernel.pid, "reclaim", plan=plan["id"]).status_code == 400
    assert server.act(kernel.pid, "reset", plan="nonsense").status_code == 409
    report = server.act(kernel.pid, "reset", plan=plan["id"]).json()
    assert has(kernel, "listed", "rebound", "grown", "new") == ["rebound", "grown", "new"]
    assert "Left alone" in report["notes"][0]
    assert {holder["name"] for holder in report["remaining"]} == {"rebound", "grown", "new"}


@pytest.mark.parametrize("during", ["time.sleep(0.01)", "await asyncio.sleep(0.01)", "get_ipython().run_cell('pass')"])
def test_an_action_waits_for_the_cell_then_runs_on_the_main_thread(lab, kernel, during):
    server = lab.serve()
    kernel.run(
        "import asyncio, threading, weakref; data = big(); weakref.finalize(data, lambda: print(threading.current_thread().name, file=open('where', 'w')));"
    )
    with kernel.busy(during=during, after="assert data.sum() == 2**20"):
        response = server.act(kernel.pid, "reset", device="cpu")
        action = response.json()
        assert (response.status_code, action["state"], action["freed_bytes"]) == (202, "waiting", None)
        assert server.process_of(kernel.pid, lambda process: process["waiting"])["waiting"][0]["id"] == action["id"]
        assert server.act(kernel.pid, "empty_cache").status_code == 200
    assert until(lambda: server.get(f"actions/{action['id']}")["freed_bytes"]) == action["predicted_bytes"] == 8 * MIB
    assert (lab.folder / "where").read_text() == "MainThread\n"
    assert server.http.delete(f"actions/{action['id']}").status_code == 409


def test_a_waiting_action_can_be_cancelled_even_through_a_restarted_server(lab, kernel):
    first = lab.serve()
    kernel.run("data = big()")
    with kernel.busy():
        action = first.act(kernel.pid, "reset", device="cpu").json()
        first.process.kill()
        second = lab.serve()
        second.process_of(kernel.pid)
        assert second.http.delete(f"actions/{action['id']}").json()["state"] == "cancelled"
        command = lab.command("reset", kernel.pid, *CPU, "--yes")
        assert "the running cell" in command.stderr.readline()
        command.send_signal(signal.SIGINT)
        assert command.wait() == 1
    kernel.run("data.sum()")


def test_a_thread_that_calls_an_action_is_told_what_was_skipped(lab):
    script = lab.script(SETUP + "import vramscope; from concurrent.futures import ThreadPoolExecutor; data = big()")
    report = script.value("ThreadPoolExecutor().submit(vramscope.reset, 'cpu').result()")
    assert ("main thread" in report["skipped"], report["losses"]) == (True, [])
    assert has(script, "data") == ["data"]


def test_a_script_serves_actions_at_its_safe_points(lab):
    script = lab.script(SETUP + "import vramscope; data = big(); vramscope.safe_point()")
    command = lab.command("drop", script.pid, "data", *CPU, "--yes")
    assert "safe_point()" in command.stderr.readline()
    assert has(script, "data") == ["data"]
    script.run("vramscope.safe_point()")
    assert command.communicate()[0].startswith("Freed 8 MiB")


def test_a_cell_can_act_on_its_own_kernel(kernel):
    kernel.run("(lambda held: 1 / 0)(big())", may_fail=True)
    kernel.run("import vramscope; report = vramscope.reclaim('cpu')")
    assert kernel.value("report['freed_bytes']") == 8 * MIB
    assert "in quotes" in kernel.run("vramscope.drop(big())", may_fail=True)["evalue"]


def test_terminal_ipython_serves_actions_at_its_prompt(lab):
    environment = lab.environment | {"PYTHONPATH": SITE, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    shell = pexpect.spawn(sys.executable, ["-m", "IPython", "--ext", "vramscope"], env=environment, timeout=60)
    lab.cleanups.callback(shell.close, force=True)
    shell.expect("In")
    shell.send("import numpy; data = numpy.ones(2**20); print(6 * 7 * 101)\r")
    shell.expect("4242")
    assert lab.json("reset", shell.pid, *CPU, "--yes")["freed_bytes"] == 8 * MIB


def test_mistakes_name_their_fix(lab, kernel):
    kernel.run("import signal; signal.signal(signal.SIGUSR1, lambda *_, held=big(): 0);")
    hint = f"`vramscope holders {kernel.pid} --device cpu` lists"
    assert hint in lab.fails("drop", kernel.pid, "nothing", *CPU, "--yes")
    assert "no name that could be deleted" in lab.fails("drop", kernel.pid, "signal:SIGUSR1", *CPU, "--yes")
    assert "does not apply to `cpu`" in lab.fails("compact", kernel.pid, *CPU)
    assert "choose the device `cpu`" in lab.fails("drop", kernel.pid, "held", "--yes")
    assert "no GPU 7" in lab.fails("reset", kernel.pid, "--device", "7")


def test_kill_takes_sigkill_to_a_process_that_ignores_sigterm(lab):
    script = lab.script("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    server = lab.serve()
    process = server.process_of(script.pid)
    reused = f"processes/{script.pid}-{int(process['id'].partition('-')[2]) + 1}/actions"
    assert server.http.post(reused, json={"action": "kill"}).status_code == 404
    report = server.act(script.pid, "kill").json()
    assert (script.process.wait(), "SIGKILL" in report["steps"][0]["note"]) == (-signal.SIGKILL, True)
    assert server.get(f"actions/{report['id']}") == report


def test_reset_takes_closures_and_objects_that_are_registered_elsewhere(forker):
    code = """
def make(table):
    def step(): return table
    return step
class Trainer:
    def __init__(self): self.data, Trainer.current = big(), self
script = getattr(torch.jit, "script", lambda module: module)  # The newest PyTorch has no TorchScript.
step, trainer, scripted = make(big()), Trainer(), script(torch.nn.Embedding(2**11, 2**10))
report = vramscope.reset("cpu")
"""
    report, left = forker(code, "[report, list(found())]")
    assert sorted(loss["what"] for loss in report["losses"]) == ["scripted", "step", "trainer"]
    assert (report["freed_bytes"] // MIB, left) == (16, ["Trainer.current.data"])


def test_a_step_says_when_weak_keys_keep_it_from_being_sized(forker):
    code = "class Key: pass\nkey = Key(); key.own = big(); table = weakref.WeakKeyDictionary({key: big()})"
    assert (
        "exact size is unknown"
        in forker(code, "vramscope.drop('key', device='cpu', dry_run=True)")["steps"][-1]["note"]
    )


def test_a_widgets_failing_callback_is_no_running_cell(lab, kernel):
    kernel.run("try: from comm import create_comm\nexcept ImportError: from ipykernel.comm import Comm as create_comm")
    kernel.run("data = big(); channel = create_comm(comm_id='c'); channel.on_msg(lambda _: 1 / 0)")
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", {"comm_id": "c", "data": {}}))
    kernel.run("")
    assert lab.json("reset", kernel.pid, *CPU, "--yes")["freed_bytes"] == 8 * MIB


def test_a_path_into_a_variable_never_drops_all_of_it(kernel):
    kernel.run("import types, vramscope; cfg = types.SimpleNamespace(table=big()); data = {'a': big(), 'b': big()}")
    kernel.run("""vramscope.drop('cfg.table', "data['b']", device='cpu');""")
    assert kernel.value("[vars(cfg), list(data)]") == [{"table": None}, ["a"]]


def test_one_of_two_like_items_does_not_stand_for_both(lab, kernel):
    kernel.run("pair, uneven = [big(), big()], [big(), numpy.ones(9)]")
    assert [holder["path"] for holder in lab.json("holders", kernel.pid, *CPU)["holders"][:2]] == ["pair", "uneven[0]"]
