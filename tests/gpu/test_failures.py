"""Real out-of-memory errors, and allocation stacks. Each process has a limit, so that tests can share the GPU."""

import pytest
from harness import MIB, until

START = """
import torch
take = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
torch.cuda.set_per_process_memory_fraction(4300 * 2**20 / torch.cuda.get_device_properties(0).total_memory)
"""
CAUSES = {
    "full of live data": "kept = [take(512) for _ in range(20)]",
    "the request is too large": "take(2**20)",
    "fragmentation": "take(4096); pins = [take(64) for _ in range(64)][::8]; take(512)",
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_cell_that_runs_out_gets_its_cause_and_leaves_evidence(gpu, cause):
    kernel = gpu.kernel()
    kernel.run(START)
    told = kernel.show(CAUSES[cause])["text/plain"]
    print(told)
    assert told.startswith(f"Out of memory: {cause}.")
    assert "The allocation failed at `In [1]:2 in <lambda>`" in told
    opened = gpu.serve("--no-browser", command="open")
    assert "holders" in opened.get(f"processes/{opened.process_of(kernel.pid)['id']}/holders")
    assert len(list(gpu.folder.glob("state/vramscope/oom/*"))) == 1


def test_a_leak_that_was_seen_is_the_verdict_with_its_line(gpu):
    kernel, server = gpu.kernel(), gpu.serve()
    kernel.run(START + "take(1)")
    process = server.process_of(kernel.pid)["id"]
    assert server.http.post(f"processes/{process}/stacks", json={"enabled": True}).json()["stacks"] == "on"
    told = kernel.show("import time; kept = []\nwhile True:\n    kept.append(take(12))\n    time.sleep(0.1)")
    print(told["text/plain"])
    assert told["text/plain"].startswith("Out of memory: a leak.")
    assert "a minute, at `In [1]:2 in <lambda>`" in told["text/plain"]
    assert "This process's memory is held by `kept`" in told["text/plain"]


def test_errors_that_are_caught_in_a_loop_leave_few_files_and_events(gpu):
    script, server = gpu.script(START), gpu.serve()
    script.run("for _ in range(2000):\n    try: take(8000)\n    except torch.OutOfMemoryError: pass")
    findings = until(lambda: server.get("events", process=server.process_of(script.pid)["id"])["events"])
    assert 1 <= len(findings) == len(list(gpu.folder.glob("state/vramscope/oom/*"))) <= 5


@pytest.mark.parametrize(
    "code",
    [
        pytest.param("import cupy; cupy.empty(2**41, 'u1')", id="cupy"),
        pytest.param("import jax; jax.numpy.ones(2**39).block_until_ready()", id="jax"),
    ],
)
def test_other_libraries_errors_get_a_verdict(gpu, code):
    kernel = gpu.kernel(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert kernel.show(code)["text/plain"].startswith(
        "Out of memory: the request is too large. A request for 2.0 TiB was refused."
    )


def test_stacks_give_lines_and_give_way_to_the_programs_own_recording(gpu):
    script, server = gpu.script(VRAMSCOPE_STACKS="1"), gpu.serve()
    (gpu.folder / "model.py").write_text("import torch\nweights = torch.ones(2**26, device='cuda')\n")
    script.run("import sys; sys.path.append('.'); import model, torch")
    (line,) = gpu.json("holders", script.pid)["lines"]
    assert (line["line"].endswith("model.py:2"), line["size_bytes"]) == (True, 256 * MIB)

    script.run(
        "torch.cuda.memory._record_memory_history(max_entries=500); more = [model.weights + 1 for _ in range(3)]"
    )
    process = server.process_of(script.pid, lambda process: process["stacks"] == "program")["id"]
    for enabled in (False, True):
        assert "left alone" in server.http.post(f"processes/{process}/stacks", json={"enabled": enabled}).text
    assert (
        script.value("[event['action'] for event in torch.cuda.memory._snapshot()['device_traces'][0]].count('alloc')")
        == 3
    )
