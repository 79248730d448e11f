"""A step's peak, on the CPU with the real PyTorch. Each prediction is set beside a recording of the change itself."""

import json
import os
import re
import signal
import sqlite3
from contextlib import closing, suppress

import pytest
from harness import MIB, until
from harness.parts import PROGRAMS
from harness.peaks import START, start
from harness.skips import skip_for_version
from harness.wire import ask, connect

WEIGHT_BYTES = 4 * (2 * 4000 * 256 + 4000 + 4 * (9 * 256 * 256 + 8 * 256))
# From Python 3.12 on, a profile function on any thread slows all threads.
INSTRUMENTED = "sys.monitoring._all_events() if sys.version_info >= (3, 12) else {}"


@pytest.fixture
def script(lab):
    return lab.script(START)


def recorded(script, **options):
    return script.value(f"record(Job(**{options!r})()())")


def stored_batches(lab):
    for file in lab.folder.glob("state/vramscope/history-*.sqlite"):
        with closing(sqlite3.connect(file)) as database, suppress(sqlite3.OperationalError):
            return [json.loads(body)["batch"] for (body,) in database.execute("SELECT body FROM peaks")]
    return None


def finish(lab, job):
    (lab.folder / "stop").touch()
    return job.communicate()[0], job.returncode


def test_the_anatomy_adds_up_and_names_modules_lines_and_tensors(script):
    found = recorded(script)
    parts, modules = found["parts"], {one["path"]: one for one in found["modules"]}
    assert (found["phase"], found["batch"], found["device"]) == ("backward", 32, None)
    assert sum(parts.values()) == found["peak_bytes"] == max(map(sum, found["curve_bytes"]))
    assert (parts["parameters_bytes"], parts["gradients_bytes"]) == (WEIGHT_BYTES, 0)
    assert parts["optimizer_bytes"] == pytest.approx(2 * WEIGHT_BYTES, rel=1e-3)
    assert modules["layers.*.up"]["parts"]["activations_bytes"] == 4 * (32 * 32 * 1024 * 4)
    assert any(re.search(r"small_model.py:\d+ in head_and_loss", line["line"]) for line in found["lines"])
    assert (found["tensors"][0]["size_bytes"], found["tensors"][0]["shape"][-1]) == (32 * 32 * 4000 * 4, 4000)
    assert [span["phase"] for span in found["phases"]] == ["forward", "backward", "optimizer"]


def test_the_step_itself_takes_what_pytorchs_profiler_says(script):
    script.run("job = Job()()()\nwith torch.profiler.profile(profile_memory=True) as profile: job()")
    events = "sorted(profile.profiler.kineto_results.events(), key=lambda it: getattr(it, 'start_ns', None) and it.start_ns() or it.start_us())"
    script.run(
        f"import itertools; most = max(itertools.accumulate(it.nbytes() for it in {events} if it.name() == '[memory]'))"
    )
    found = script.value("record(job)")
    assert found["peak_bytes"] - 3 * WEIGHT_BYTES == pytest.approx(script.value("most"), rel=0.01)


@pytest.mark.parametrize("batch", [8, 32])
def test_other_batches_are_predicted_even_where_an_activation_is_like_a_weight(script, batch):
    sizes = {
        one["batch"]: one["peak_bytes"] for one in recorded(script, batch=batch)["what_if"] if one["change"] == "batch"
    }
    for other in (batch // 4, 4 * batch):
        assert sizes[other] == pytest.approx(recorded(script, batch=other)["peak_bytes"], rel=0.03)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"batch": 64}, {"accumulation", "checkpointing", "chunked_loss"}),
        ({"batch": 2}, {"fused_optimizer"}),
        ({"trains": False}, {"no_grad", "autocast"}),
    ],
)
def test_each_change_that_is_offered_gives_what_was_predicted(script, options, wanted):
    if "fused_optimizer" in wanted and script.value("torch.__version__ < (2, 4)"):
        skip_for_version("this PyTorch has no fused optimizer for the CPU")
    found = recorded(script, **options)
    peaks, changes = (
        [one["peak_bytes"] for one in found["what_if"]],
        [it for it in found["what_if"] if it["change"] not in ("batch", "length")],
    )
    assert peaks == sorted(peaks)
    assert wanted <= {one["change"] for one in changes} <= wanted | {"autocast"}
    for one in changes:
        # Most CPUs multiply in 16 bits very slowly.
        if one["change"] == "autocast" and found["is_training"]:
            continue
        parts = found["batch"] // (one["batch"] or found["batch"])
        real = recorded(script, **options, change=one["change"], parts=parts)
        low, high = one["low_bytes"] or one["peak_bytes"] / 1.1, one["high_bytes"] or one["peak_bytes"] / 0.9
        assert low <= real["peak_bytes"] <= high, one["title"]
        assert one["change"] == "accumulation" or one["change"] not in [it["change"] for it in real["what_if"]]


@pytest.mark.parametrize("kind", ["trains", "evaluates", "compiles"])
def test_the_next_step_of_an_unmodified_job_is_found_and_the_job_comes_out_the_same(lab, kind):
    job, alone = start(lab, kind, probe=False), start(lab, kind, probe=False)
    lab.cli("attach", job.pid)
    first, second = lab.json("peak", job.pid, "--batch", "16"), lab.json("peak", job.pid, "--batch", "4")
    assert (first["is_training"], first["batch"], second["batch"]) == (kind != "evaluates", 16, 4)
    assert first["peak_bytes"] == pytest.approx(second["peak_bytes"], rel=0.01)
    assert first["parts"]["parameters_bytes"] == WEIGHT_BYTES
    if kind != "compiles":
        own = recorded(lab.script(START), batch=16, trains=kind == "trains")
        assert first["peak_bytes"] == pytest.approx(own["peak_bytes"], rel=0.01)
    assert "With a batch of 16, the step peaks at " in lab.cli("peak", job.pid, "--batch", "16")
    output, status = finish(lab, job)
    assert (output, status) == finish(lab, alone)
    assert output.endswith(" None False\n")


@pytest.mark.parametrize(
    "request_", ["pool.submit(job).result()", "thread = threading.Thread(target=job); thread.start(); thread.join()"]
)
def test_a_model_that_a_server_calls_once_on_another_thread_is_a_step(lab, script, request_):
    script.run("import threading; job = Job(trains=False, change='no_grad')")
    script.run(
        "from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor(1); pool.submit(job).result()"
    )
    asking = lab.command("--json", "peak", script.pid)
    assert "Waiting for a whole step" in asking.stderr.readline()
    script.run(request_)
    assert '"is_training":false' in asking.communicate()[0].replace(" ", "")
    assert script.value("pool.submit(lambda: (job(), sys.getprofile())[1]).result()") is None


@pytest.mark.parametrize("worker", ["ends", "waits"])
def test_steps_are_recorded_one_after_another_though_the_last_thread_never_runs_again(lab, script, worker):
    script.run("from concurrent.futures import ThreadPoolExecutor; job = Job(4, trains=False, change='no_grad')")
    script.run("pools = [ThreadPoolExecutor(1) for _ in range(3)]")
    found = []
    for at in range(3):
        asking = lab.command("--json", "peak", script.pid)
        assert "Waiting for a whole step" in asking.stderr.readline()
        script.run(f"pools[{at}].submit(job).result()" + f"; pools[{at}].shutdown()" * (worker == "ends"))
        found.append(json.loads(asking.communicate()[0])["peak_bytes"])
    assert worker == "waits" or script.value(INSTRUMENTED) == {}
    assert found == [script.value("record(job)")["peak_bytes"]] * 3
    if worker == "waits":
        script.run("def profiled():\n with torch.profiler.profile() as profile: job()\n return len(profile.events())")
        assert min(script.value("[pool.submit(profiled).result() for pool in pools]")) > 100
        assert script.value("[pool.submit(lambda: sys.getprofile()).result() for pool in pools]") == [None] * 3
        assert script.value(INSTRUMENTED) == {}


# `map` makes both calls from C, so the recorder is the first to run once the signal is pending.
PENDING_SIGNAL = """
import _thread, functools, signal
def handler(*_): raise TimeoutError
signal.signal(signal.SIGUSR1, handler)
def reaches_program(*call):
    calls = [functools.partial(_thread.interrupt_main, signal.SIGUSR1), functools.partial(*call)]
    try:
        list(map(functools.partial.__call__, calls))
    except TimeoutError:
        return True
    return False
"""


@pytest.mark.parametrize("call", ["job.model, job.tokens", "torch.autograd.backward, loss"])
def test_what_a_signal_handler_raises_during_a_recording_reaches_the_program(script, call):
    script.run(PENDING_SIGNAL + "job = Job(4)(); loss = job.model(job.tokens[:2])")
    script.run(f"with vramscope.peak() as found:\n was_raised = reaches_program({call}); job()")
    assert script.value("was_raised")
    assert script.value("found.result")["parts"]["parameters_bytes"] == WEIGHT_BYTES


def test_a_signal_at_either_end_of_a_block_leaves_no_recording_on(script):
    script.run(PENDING_SIGNAL + "job = Job(4)(); block = vramscope.peak()")
    assert script.value("reaches_program(block.__enter__)")
    script.run("block.__enter__(); job(); was_raised = reaches_program(block.__exit__, None, None, None)")
    assert script.value(f"[was_raised, {INSTRUMENTED}, record(job)['batch']]") == [True, {}, 4]
    script.run("block.__enter__(); job(); del block")
    assert script.value(f"[{INSTRUMENTED}, record(job)['batch']]") == [{}, 4]


def test_a_star_stands_only_for_layers_of_one_kind(script):
    script.run("""
stage = lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())
blocks = nn.Sequential(Block(), Block())
model = nn.Sequential(nn.Embedding(WORDS, WIDTH), blocks, nn.Sequential(stage(), stage()), nn.Linear(WIDTH, WORDS))
with vramscope.peak() as found: model(torch.randint(WORDS, (32, LENGTH))).sum().backward()""")
    paths = {one["path"] for one in script.value("found.result")["modules"]}
    assert {"0", "1.*.up", "2.*.0", "2.*.1", "3"} <= paths
    assert {path.split(".")[0] for path in paths} == set("0123")


def test_what_cannot_be_recorded_gets_its_reason_and_is_left_alone(lab, script):
    assert "has not imported PyTorch" in lab.fails("peak", lab.script().pid)
    assert "did not complete a step in 1 s" in lab.fails("peak", script.pid, "--wait", "1s")
    assert "whole number from 1" in lab.fails("peak", script.pid, "--batch", "0")
    script.run("job = Job(4)(); profile = torch.profiler.profile(); profile.start()")
    with pytest.raises(AssertionError, match="is running PyTorch's profiler"):
        script.run("record(job)")
    assert script.value("(job(), profile.stop(), len(profile.events()))[2]") > 100
    script.run("calls = []; sys.setprofile(lambda *_: calls.append(1))")
    assert "profile function" in lab.fails("peak", script.pid)
    assert script.value("(calls.clear(), job(), sys.setprofile(None), len(calls))[3]") > 100
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        script.run("with vramscope.peak(): job(); 1 / 0")
    with pytest.raises(AssertionError, match="already being recorded"):
        script.run("with vramscope.peak(): record(job)")
    with pytest.raises(AssertionError, match="allocated nothing on the CPU"):
        script.run("with vramscope.peak(): pass")
    assert script.value("record(job)")["batch"] == 4


def test_a_recording_keeps_nothing_alive_and_survives_a_fork_and_a_watcher_that_goes(lab, script):
    script.run("import os, weakref; job = Job(4)(); model = weakref.ref(job.model)")
    script.run("with vramscope.peak() as found:\n job(); child = os.fork() or os._exit(job() and 0)")
    assert script.value("os.waitpid(child, 0)[1]") == 0
    asking = lab.command("peak", script.pid)
    assert "Waiting for a whole step" in asking.stderr.readline()
    asking.kill()
    until(lambda: "did not complete a step" in lab.fails("peak", script.pid, "--wait", "0.1s"))
    assert script.value("record(job)")["batch"] == 4
    assert script.value("(globals().pop('job') and None, model())[1] is None")


def test_a_wait_that_is_cancelled_ends_though_its_watcher_stays(lab, script):
    link = connect(lab, script.pid)
    ask(link, "peak", request={"wait_seconds": 3600})
    assert "did not complete" not in str(ask(link, "last_peak", is_waiting=True))
    ask(link, "cancel_peak")
    until(lambda: "did not complete" in str(ask(link, "last_peak", is_waiting=True)))
    assert script.value(INSTRUMENTED) == {}


def test_the_routes_record_a_step_and_keep_the_last(lab):
    job, server = start(lab), lab.serve()
    path = f"processes/{server.process_of(job.pid, lambda one: one['attached'])['id']}/peak"
    assert server.http.get(path).status_code == 404
    assert server.http.post(path, json={"batch": -1}).status_code in (400, 422)
    found = server.http.post(path, json={"batch": 16}).json()
    assert found["peak_bytes"] > 60 * MIB
    assert server.http.get(path).json() == found


@pytest.mark.parametrize("recorder", ["route", "command", "program"])
def test_a_step_outlives_its_process_and_the_server(lab, recorder):
    script, server = lab.script(START + "job = Job(4)()"), lab.serve()
    process = server.process_of(script.pid, lambda one: one["attached"])["id"]
    path = f"processes/{process}/peak"
    script.run("record(Job(2)())")
    until(lambda: stored_batches(lab) == [2])
    if recorder != "program":
        script.run(
            "import threading; threading.Thread(target=lambda: [job() for _ in iter(int, 1)], daemon=True).start()"
        )
        found = (
            server.http.post(path, json={"batch": 4}).json()
            if recorder == "route"
            else lab.json("peak", script.pid, "--batch", "4")
        )
    else:
        found = script.value("record(job)")
        until(lambda: stored_batches(lab) == [4])
    os.kill(script.pid, signal.SIGKILL)
    until(lambda: server.http.get(f"processes/{process}").status_code == 404)
    assert (found["batch"], server.http.get(path).json()) == (4, found)
    server.process.kill()
    assert lab.serve().http.get(path).json() == found


def test_a_cell_that_awaits_is_recorded_and_keeps_its_value(lab):
    kernel = lab.kernel()
    kernel.run(f"import asyncio, sys; sys.path.append({str(PROGRAMS)!r}); from small_model import *; job = Job()()")
    plain = kernel.show("%%vram peak\njob();")["text/plain"]
    shown = kernel.show("%%vram peak\nawait asyncio.sleep(0.01)\njob()\nawait asyncio.sleep(0.01, 6 * 7)")
    assert shown["text/plain"].split(". ")[0] == plain.split(". ")[0]
    assert kernel.value("42 in Out.values()")
    assert "PyTorch allocated nothing" in kernel.show("%%vram peak\nawait asyncio.sleep(0, 43)")["stderr"]
    assert kernel.value("43 in Out.values()")
    assert kernel.value("sys.getprofile()") is None


def test_a_recorded_cell_has_the_value_that_it_has_without_the_magic(lab):
    kernel = lab.kernel()
    kernel.run("from __future__ import annotations\nimport ast, torch")
    kernel.run(
        "class Double(ast.NodeTransformer):\n"
        "  def visit_Constant(self, node): return ast.Constant(2 * node.value) if node.value == 500 else node\n"
        "get_ipython().ast_transformers.append(Double())"
    )
    cells = ["1; # quiet", "2;\n# quiet", "3 # loud;", "('é', 4) ;", "def f(a: Unknown): pass\n5", "500", "# nothing"]
    for cell in cells:
        kernel.show(f"%%vram peak\ntorch.ones(9); pass\n{cell}")
    assert kernel.value("[it for it in Out.values() if it]") == [3, 5, 1000]


def test_the_cell_magic_shows_a_picture_with_no_script_and_runs_in_the_users_namespace(lab):
    kernel = lab.kernel()
    kernel.run(f"import sys; sys.path.append({str(PROGRAMS)!r}); from small_model import *; job = Job()()")
    kernel.run(
        "job.model.add_module('<i>x', job.model._modules.pop('head')); Model.head = property(lambda it: it._modules['<i>x'])"
    )
    shown = kernel.show("%%vram peak --batch 32\nwide = torch.ones(2**22)\njob()")
    assert "Checkpointing each Block" in shown["text/plain"]
    # IPython 7 does not number its cells' files.
    assert "In [3]:2" in shown["text/plain"] or kernel.value("__import__('IPython').version_info[0]") == 7
    assert "&lt;i&gt;x" in shown["text/html"]
    assert not any(tag in shown["text/html"] for tag in ("<script", "<svg", "<style", "<i>"))
    assert kernel.value("len(wide)") == 2**22
    kernel.show("%%vram peak\njob(); 6 * 7")
    assert kernel.value("42 in Out.values()")
    assert "first line of a cell" in kernel.show("%vram peak")["stderr"]


def test_an_expanded_tensor_from_before_the_step_counts_as_its_storage(script):
    script.run("net, x, rows = nn.Linear(64, 512), torch.rand(4096, 64), torch.zeros(4096, 1, dtype=torch.long)")
    script.run("with vramscope.peak() as found: net(x).gather(0, rows.expand(-1, 512)).sum().backward()")
    assert script.value("found.result")["parts"]["other_bytes"] == 4096 * (64 * 4 + 8)
