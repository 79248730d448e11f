"""Actions in programs that name no safe point: they work, and the program goes on."""

import re
import subprocess
import sys

import pexpect
import pytest
from harness import MIB, until
from harness.awkward import pythons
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
import contextlib
class Box:
    def __init__(self): self.kept = big()
    def cached(self):
        if not hasattr(self, "cache"): self.cache = big()
        return self.cache
def helper(): return through_helper
def never_called(): return unused
through_helper, unused, before, after, handler, box = big(), big(), big(), big(), big(), Box()
fixed, rows, by_key = {1: big()}, [big(), big(), big()], {"first": big(), 2: big(), 3: big()}
box.stale = big(); box.cached()
with contextlib.nullcontext(): len([])
print(before, file=open(os.devnull, "w"))
try:
    while goes_on():
        helper(), box.kept.address, fixed[len(sys.argv)], rows[-1], by_key["first"]
        if os.path.exists("never"): rows.append(1); by_key[len(rows)] = box.cached()
except ValueError:
    print(handler)
print(type(after).__name__, len(rows), [*by_key])
"""


@pytest.mark.parametrize("python", pythons().values(), ids=pythons())
def test_what_running_code_still_uses_is_spared(lab, python):
    job = Job(lab, IN_USE, python)
    output = job.act("reset")
    assert output.startswith("Freed 16 MiB"), output
    (spared,) = [line for line in output.splitlines() if line.startswith("Left alone, as running code")]
    assert all(name in spared for name in ("through_helper", "after", "handler", "box", "fixed"))
    assert re.search(r"`vramscope clear \d+ rows --device cpu` frees 16 MiB", spared), spared
    for command in (["drop", "after"], ["drop", "box.kept"], ["clear", "fixed"], ["drop", "fixed[1]"]):
        assert "Running code still uses it" in job.act(*command), command
    assert job.act("drop", "box.stale").startswith("Freed 8 MiB")
    assert job.act("clear", "rows").startswith("Freed 16 MiB")
    assert job.act("drop", "by_key").startswith("Freed 16 MiB")
    assert job.finish() == "big 1 ['first']\n"


def test_the_variables_of_main_are_holders_and_can_be_cleared(lab):
    job = Job(lab, "def main():\n  seen = [big(), big()]\n  while goes_on(): len(seen)\n  print(seen)\nmain()")
    (holder,) = lab.holders(job.process.pid)
    assert (holder["path"], holder["best_remedy"]["action"]) == ("main thread → main() → seen", "clear")
    assert "`clear` empties it" in job.act("drop", "seen")
    assert job.act("clear", holder["best_remedy"]["part"]).startswith("Freed 16 MiB")
    assert job.finish() == "[]\n"


def test_a_list_whose_index_is_worked_out_is_not_emptied(lab):
    job = Job(
        lab,
        "import random\nbuffer = [big()]\nwhile goes_on(): buffer[random.randrange(len(buffer))]; len(buffer) > 9 and buffer.append(1)",
    )
    assert "Running code still uses it" in job.act("clear", "buffer")
    job.finish()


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
