"""`reclaim` clears the variables of finished frames in any stored error, and nothing that is still in use."""

import shutil
import subprocess
import sys

import pexpect
import pytest
from harness import MIB, until

FAIL = """
def fail():
    scratch = big()
    raise ValueError("bad input")
def caught():
    try: fail()
    except ValueError as error: return error
import traceback
def has_text(error): return "in fail" in "".join(traceback.format_exception(error)) and str(error).startswith("bad input")
"""
# Code that stores an error, and how to get at that error afterwards.
STORED = {
    "variable": ("kept = caught()", "kept"),
    "future": ("import concurrent.futures as f\nwith f.ThreadPoolExecutor() as pool: job = pool.submit(fail)", "job.exception()"),
    "task": ("async def run(): fail()\nloop = asyncio.new_event_loop(); task = loop.create_task(run()); loop.run_until_complete(asyncio.wait([task]))", "task.exception()"),
    "log record": ("import logging.handlers as h; handler = h.BufferingHandler(9); log = __import__('logging').Logger('x'); log.addHandler(handler); log.error('', exc_info=caught())", "handler.buffer[0].exc_info[1]"),
    "cause": ("kept = KeyError(); kept.__cause__ = caught()", "kept.__cause__"),
    "argument": ("kept = RuntimeError([caught()])", "kept.args[0][0]"),
    "locals were read": ("kept = caught(); kept.__traceback__.tb_next.tb_frame.f_locals", "kept"),
}  # fmt: skip
# Code whose error or frame is still in use, and what must be true afterwards.
IN_USE = {
    "suspended generator": (
        "def steps():\n  held = big()\n  try: 1 / 0\n  except Exception as e: errors.append(e)\n  yield\n  yield len(held)\nerrors = []; run = steps(); next(run)",
        "next(run) == 2**21",
    ),
    "suspended coroutine": (
        "async def job():\n  held = big()\n  try: 1 / 0\n  except Exception as e: errors.append(e)\n  await asyncio.sleep(0)\n  errors.append(len(held))\n  await asyncio.sleep(0)\nerrors = []; run = job(); run.send(None)",
        "run.send(None) or errors[1] == 2**21",
    ),
    "handled by a generator": (
        "def steps():\n  try: fail()\n  except ValueError:\n    yield\n    yield sys.exc_info()[2].tb_next.tb_frame.f_locals\nrun = steps(); next(run)",
        "'scratch' in next(run)",
    ),
    "handled by a thread": (
        "def work():\n  try: fail()\n  except ValueError as e: ready.set(); go.wait(); seen.extend(e.__traceback__.tb_next.tb_frame.f_locals)\n"
        "ready, go, seen = threading.Event(), threading.Event(), []; worker = threading.Thread(target=work); worker.start(); ready.wait()",
        "go.set() or worker.join() or seen == ['scratch']",
    ),
    "shared with a closure": (
        "def make():\n  held = big(); global size; size = lambda: len(held); 1 / 0\ntry: make()\nexcept Exception as e: kept = e",
        "size() == 2**21",
    ),
}


@pytest.mark.parametrize("name", STORED)
def test_its_variables_go_and_the_error_and_its_text_stay(forker, name):
    code, error = STORED[name]
    code = f"{FAIL}{code}\n(holder,) = found().values(); report = vramscope.reclaim('cpu')"
    holder, report, has_text = forker(code, f"[holder, report, has_text({error})]")
    assert (holder["best_remedy"]["action"], holder["best_remedy"]["size_bytes"]) == ("reclaim", 8 * MIB)
    assert (report["predicted_bytes"], report["freed_bytes"], has_text) == (8 * MIB, 8 * MIB, True)


@pytest.mark.parametrize("name", IN_USE)
def test_what_is_still_in_use_is_neither_recommended_nor_touched(forker, name):
    code, keeps = IN_USE[name]
    code = (
        f"{FAIL}{code}\nadvised = [one['best_remedy'] for one in found().values()]; report = vramscope.reclaim('cpu')"
    )
    advised, report, works = forker(code, f"[advised, report, bool({keeps})]")
    assert (advised, report["predicted_bytes"], report["freed_bytes"], works) == ([None], 0, 0, True)


def test_an_error_that_is_being_debugged_keeps_its_variables(lab):
    (lab.folder / "job.py").write_text(
        f"import numpy, pdb\ndef big(): return numpy.ones(2**20)\n{FAIL}kept = caught()\npdb.post_mortem(kept.__traceback__)"
    )
    command, environment = ["run", "--", sys.executable, "job.py"], lab.environment | {"TERM": "dumb"}
    shell = pexpect.spawn(shutil.which("vramscope", path=environment["PATH"]), command, env=environment, cwd=lab.folder)
    lab.cleanups.callback(shell.close, force=True)
    shell.expect_exact("(Pdb) ", timeout=60)
    assert lab.json("reclaim", shell.pid, "--device", "cpu", "--yes")["freed_bytes"] == 0
    shell.sendline("p len(scratch)")
    shell.expect_exact(str(2**20))


FINALIZED = """
import gc, numpy, os, sys, tempfile, threading, time
gc.disable()
class Run:
    def __del__(self): print(threading.current_thread().name)
def fail(held): 1 / 0
errors = []
for finalized in (Run, int):
    try: fail([numpy.ones(2**20), finalized()])
    except ZeroDivisionError as error: errors.append(error)
print("ready", flush=True)
"""


def start(lab, wait):
    command = ["vramscope", "run", "--", sys.executable, "-c", FINALIZED + wait]
    job = lab.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert job.stdout.readline() == "ready\n"
    return job


def test_off_the_main_thread_a_frame_with_a_finalizer_stays_and_the_others_go(lab):
    job = start(lab, "sys.stdin.read(); print('ending')")
    found = lab.json("holders", job.pid, "--device", "cpu")
    assert found["holders"][0]["best_remedy"]["size_bytes"] == 8 * MIB
    report = lab.json("reclaim", job.pid, "--device", "cpu", "--yes")
    assert (report["freed_bytes"], "could run a finalizer" in report["notes"][0]) == (8 * MIB, True)
    assert job.communicate("")[0] == "ending\nMainThread\n"


# Each makes an object whose end runs a finalizer of another, to which it has no reference.
TIED = {
    "a weak key": "class Key: pass\ntable = weakref.WeakKeyDictionary()\ndef tied(): table[key := Key()] = Run(); return key",
    "a tensor on an array": "import torch\ndef tied(): weakref.finalize(array := numpy.ones(9), id, Run()); return torch.from_numpy(array)",
}
KEEPERS = {
    "an error": "try: fail([numpy.ones(2**20), tied()])\nexcept ZeroDivisionError as error: errors.append(error)",
    "garbage": "cycle = [numpy.ones(2**20), tied()]; cycle.append(cycle); del cycle",
}


@pytest.mark.parametrize("keeper", KEEPERS)
@pytest.mark.parametrize("tie", TIED)
def test_off_the_main_thread_no_finalizer_runs_through_a_tie_that_is_no_reference(lab, tie, keeper):
    wait = "print('tied', flush=True); sys.stdin.read(); errors.clear(); gc.collect()"
    job = start(lab, f"import weakref\n{TIED[tie]}\n{KEEPERS[keeper]}\n{wait}")
    assert job.stdout.readline() == "tied\n"
    report = lab.json("reclaim", job.pid, "--device", "cpu", "--yes")
    assert report["freed_bytes"] == report["predicted_bytes"] == 8 * MIB
    assert job.communicate("")[0] == "MainThread\nMainThread\n"


def test_on_the_main_thread_the_question_lists_the_finalizer_that_then_runs(lab):
    job = start(lab, "while not os.path.exists('stop'): sum(range(999))\nprint('ending')")
    until(lambda: "the finalizer of a Run" in lab.cli("reclaim", job.pid, "--device", "cpu", "--dry-run"))
    until(lambda: not lab.json("reclaim", job.pid, "--device", "cpu", "--yes")["remaining"])
    (lab.folder / "stop").touch()
    assert job.communicate("")[0] == "MainThread\nending\n"
