"""Actions in programs that name no safe point: they work, and the program goes on."""

import subprocess
import sys

import httpx
import pexpect
import psutil
import pytest
from harness import MIB, free_port, until
from harness.awkward import pythons
from harness.cases import FOLDER
from harness.lab import SITE
from harness.unmodified import cure_a_server_under_load, cure_a_training_run

CPU = ("--device", "cpu")
# The probe of a Python with no NumPy is told of arrays by an adapter. One is 8 MiB.
ARRAYS = """
import os, sys, time
_adapters = sys.modules["vramscope._adapters"]
class big:
    count = 0
    def __init__(self): big.count += 1; self.address = big.count << 32
class Adapter(_adapters.base.Adapter):
    name = needs = "__main__"
    def array_types(self): return [big]
    def describe(self, array): return _adapters.base.Buffer("test", None, array.address, 2**23, 2**23, (1,), "uint8"), []
_adapters.ADAPTERS.append(Adapter())
def goes_on():
    if not goes_on.__dict__: goes_on.said = print("ready", flush=True)
    return not os.path.exists("stop")
"""
WAITS = {
    "busy": "while goes_on(): sum(range(999))",
    "busy between system calls": "while goes_on(): sum(range(50_000))",
    "asleep": "goes_on(); sys.stdin.read()",
    "asyncio": "import asyncio\nasync def main():\n  while goes_on(): await asyncio.sleep(0.5)\nasyncio.run(main())",
    "threads": "import threading\ndef work():\n  while goes_on(): time.sleep(0.01)\nthreading.Thread(target=work).start()",
}


class Job:
    def __init__(self, lab, code, python=sys.executable):
        (lab.folder / "job.py").write_text(ARRAYS + code)
        self.lab = lab
        self.process = lab.start(
            ["vramscope", "run", "--", python, "job.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self.process.stdout.readline() == "ready\n"

    def act(self, action, *parts):
        """Its output and its errors."""
        return "".join(self.lab.command(action, self.process.pid, *parts, *CPU, "--yes").communicate())

    def finish(self):
        (self.lab.folder / "stop").touch()
        output = self.process.communicate("", timeout=60)[0]
        assert self.process.returncode == 0
        return output


@pytest.mark.parametrize("wait", WAITS)
def test_each_action_works_wherever_the_program_is(lab, wait):
    job = Job(
        lab,
        "import gc; gc.disable(); a, b, rows, cycle = big(), big(), [big()], [big()]; cycle.append(cycle); del cycle\n"
        + WAITS[wait],
    )
    for command in (["reclaim"], ["drop", "a"], ["clear", "rows"], ["reset"]):
        assert job.act(*command).startswith("Freed 8 MiB"), command
    assert job.finish() == ""


IN_USE = """
import atexit, contextlib, signal, types
class Box:
    def __init__(self): self.kept = big()
    def __call__(self): return implicit
def helper(): return through_helper
def on_signal(*_): return for_signal
def at_exit(): print(type(for_exit).__name__, type(globals()["by_text"]).__name__, imports())
def imports():
    from store import INDEX
    return type(INDEX).__name__
store = sys.modules["store"] = types.ModuleType("store"); store.INDEX = big()
signal.signal(signal.SIGUSR1, on_signal); atexit.register(at_exit)
through_helper, implicit, for_signal, for_exit, by_text = big(), big(), big(), big(), big()
before, after, handler, box, rows = big(), big(), big(), Box(), [big(), big(), big()]
box.stale, by_key = big(), {"first": big(), "second": big()}
with contextlib.nullcontext(): len([])
print(before, file=open(os.devnull, "w"))
try:
    while goes_on():
        helper(), box(), box.kept.address, len(rows), by_key["first"]
except ValueError:
    print(handler)
print(type(after).__name__, len(rows))
"""
LOOKED_UP = ["through_helper", "implicit", "for_signal", "for_exit", "by_text", "after", "handler", "box", "rows"]


@pytest.mark.parametrize("python", pythons().values(), ids=pythons())
def test_a_name_that_live_code_could_look_up_is_spared(lab, python):
    job = Job(lab, IN_USE, python)
    question = lab.cli("reset", job.process.pid, *CPU, "--dry-run")
    assert "cannot tell whether it needs" in question
    output = job.act("reset")
    assert output.startswith("Freed 8 MiB"), output
    (spared,) = [line for line in output.splitlines() if line.startswith("Left alone")]
    assert all(name in spared for name in LOOKED_UP), spared
    for name in [*LOOKED_UP, "box.kept", "store.INDEX", "by_key['first']"]:
        assert "may still use that name" in job.act("drop", name), name
    assert job.act("drop", "by_key['second']").startswith("Freed 8 MiB")
    assert job.act("drop", "box.stale").startswith("Freed 8 MiB")
    assert job.act("clear", "rows").startswith("Freed 24 MiB")
    assert job.finish() == "big 0\nbig big big\n"


def test_a_name_that_is_stored_as_text_or_as_compiled_code_is_spared(lab):
    code = """
first, second, third, fourth, unused = (big() for _ in range(5))
metric, formulas = compile("first.address", "config", "eval"), {"size": ["second.address + 1"]}
def by_name(name="third"): return globals()[name]
while goes_on(): time.sleep(0.01)
eval(metric), eval(formulas["size"][0]), by_name(), eval(b"fourth")
"""
    job = Job(lab, code)
    assert job.act("reset").count("Freed 8 MiB") == 1
    job.finish()


def test_a_script_that_resets_itself_keeps_what_its_code_can_still_look_up(lab):
    code = """
import atexit, torch, vramscope
class Net(torch.nn.Module):
    def forward(self, x): return x + len(table)
table, saved, done, model = torch.ones(2**21), torch.ones(2**21), torch.ones(2**21), Net()
atexit.register(lambda: print(len(saved)))
print([loss["what"] for loss in vramscope.reset("cpu")["losses"]], model(0))
"""
    child = lab.start([sys.executable, "-c", code], stdout=subprocess.PIPE, PYTHONPATH=SITE)
    assert child.communicate(timeout=120)[0] == f"['done'] {2**21}\n{2**21}\n"


def test_the_variables_of_main_are_holders_and_can_be_cleared(lab):
    job = Job(lab, "def main():\n  seen = [big(), big()]\n  while goes_on(): len(seen)\n  print(seen)\nmain()")
    (holder,) = lab.holders(job.process.pid)
    assert (holder["path"], holder["best_remedy"], holder["prevention"]) == ("main thread → main() → seen", None, None)
    assert "cannot be dropped" in job.act("drop", "seen")
    assert (holder["remedies"], "is not a container" in job.act("clear", holder["id"])) == ([], True)
    (remedy,) = holder["main_part"]["remedies"]
    assert job.act(remedy["action"], remedy["part"]).startswith("Freed 16 MiB")
    assert job.finish() == "[]\n"


def test_a_servers_names_work_whether_or_not_a_client_is_connected(lab):
    port = free_port()
    server = lab.start(["vramscope", "run", "--", sys.executable, FOLDER / "aiohttp-server.py", port])
    transport = httpx.HTTPTransport(retries=20)
    client = lab.cleanups.enter_context(httpx.Client(trust_env=False, transport=transport))
    until(lambda: [one for one in psutil.Process(server.pid).net_connections() if one.status == "LISTEN"], 60)
    holder = lab.holders(server.pid)[0]
    assert holder["path"].endswith("app['engine'].cache")
    (printed,) = [one["part"] for one in holder["main_part"]["remedies"] if one["action"] == "clear"]
    for _ in ("alone", "with a client"):
        for name in (printed, 'app["engine"].cache'):
            assert lab.json("clear", server.pid, name, *CPU, "--dry-run")["predicted_bytes"] == 64 * MIB
        assert client.get(f"http://127.0.0.1:{port}").text == "8"
    assert lab.json("clear", server.pid, printed, *CPU, "--yes")["freed_bytes"] == 64 * MIB
    assert client.get(f"http://127.0.0.1:{port}").text == "0"


def test_the_task_that_a_program_runs_in_is_never_cancelled(lab):
    job = Job(
        lab,
        "import asyncio\nasync def main(held):\n  while goes_on(): await asyncio.sleep(0.5)\nasyncio.run(main(big()))",
    )
    (holder,) = until(lambda: [holder for holder in lab.holders(job.process.pid) if holder["kind"] == "task"])
    assert holder["droppable"] is False
    assert not job.act("drop", holder["id"]).startswith("Freed 8")
    job.finish()


def test_a_finalizer_runs_on_a_busy_main_thread_and_a_bound_one_never_runs_on_another(lab):
    finalizers = "import threading, weakref; data = [big(), big(), big()]; [weakref.finalize(one, lambda: print(threading.current_thread().name)) for one in data]\n"
    job = Job(lab, finalizers + WAITS["busy"])
    # On a crowded machine, the main thread may once get no core in time, and pass for blocked.
    for _ in range(3):
        assert job.act("drop", "data[0]").startswith("Freed 8 MiB")
    assert "MainThread" in job.finish()
    (lab.folder / "stop").unlink()
    job = Job(
        lab,
        "import gc; gc.disable(); sys.modules['_tkinter'] = sys; x = [big()]; x.append(x); del x\n" + WAITS["asleep"],
    )
    assert "Tk frees its objects only on the main thread" in job.act("reclaim")
    assert lab.holders(job.process.pid)[0]["id"] == "garbage"


@pytest.mark.parametrize("prompt", [">>> ", "(Pdb) "])
def test_at_a_prompt(lab, prompt):
    (lab.folder / "job.py").write_text(
        "import numpy\ndata, later = numpy.ones(2**20), numpy.ones(9)\n"
        + "breakpoint()\nprint('has', len(later))" * (prompt == "(Pdb) ")
    )
    environment = lab.environment | {"TERM": "dumb"}
    shell = pexpect.spawn(
        sys.executable, ["-i", "job.py"], env=environment, cwd=lab.folder, timeout=60, encoding="utf-8"
    )
    lab.cleanups.callback(shell.close, force=True)
    shell.expect_exact(prompt)
    lab.cli("attach", shell.pid)
    assert lab.json("reset", shell.pid, *CPU, "--yes")["freed_bytes"] // MIB == 8
    shell.sendline("continue" if prompt == "(Pdb) " else "print('has', 'data' in dir() or 9)")
    shell.expect_exact("has 9")


def test_a_fastapi_server_is_cured_under_load_and_no_request_fails(lab):
    assert cure_a_server_under_load(lab, "cpu", 256)["skipped"] is None


def test_a_training_run_is_cured_and_its_weights_come_out_the_same(lab):
    assert cure_a_training_run(lab, "cpu", 200, 256)["skipped"] is None
