"""Programs whose memory is swapped while they run end with the same bits as ones that are left alone."""

import json
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from harness import MIB, free_port, until
from harness.advice import commands_in
from harness.cases import FOLDER
from harness.parts import PROGRAMS
from harness.skips import fills_the_gpu
from harness.swaps import EXPANDABLE, SETUP, TrainerJob, both_allocators, skipped, swap, swapped

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
# Each moves a part of a case to the GPU, or makes the case read values where it read only sizes.
PORTS = {
    r"numpy as np": "torch",
    r"np\.full\((1 << \d+), (float\(\w+\)|3\.0)\)": r"torch.full([\1], \2, dtype=torch.float64, device='cuda')",
    r"np\.ones\((\(.*?\)|.*?)\)": r"torch.ones(\1, dtype=torch.float64, device='cuda')",
    r"\.size\b": ".sum().item()",
    r"buf\.ctypes\.data": "buf.data_ptr()",
    r"t \+= ctypes.*": "x = ctypes.c_double(); ctypes.CDLL('libcuda.so.1').cuMemcpyDtoH_v2(ctypes.byref(x), ctypes.c_uint64(bindings[0] + 8 * i), 8); t += x.value",
    r"(?m)^(?=model = )": "torch.manual_seed(0); torch.set_default_device('cuda'); ",
    r'"checkpoint saved"': "[one.double().sum().item() for one in best_state.values()]",
}
CASES = sorted({path.stem for path in (FOLDER / "running").glob("*.py")} - {"finalizer-on-own-thread"})


@pytest.mark.parametrize("case", CASES)
def test_a_case_goes_on_with_its_largest_holder_swapped(gpu, case):
    code = (FOLDER / f"running/{case}.py").read_text()
    for pattern, port in PORTS.items():
        code = re.sub(pattern, port, code)
    (gpu.folder / "job.py").write_text(code)
    alone, job = (
        gpu.start([*prefix, sys.executable, "job.py"], **PIPES) for prefix in ([], ["vramscope", "run", "--"])
    )
    assert alone.stdout.readline() == job.stdout.readline() == "PAUSE\n"
    largest = next(one for one in gpu.holders(job.pid, 0) if one["kind"] != "workspace")
    if case == "raw-pointer":
        assert "saved the memory's address" in skipped(gpu, job.pid, largest["id"])
    else:
        report = swap(gpu, job.pid, largest["id"])
        assert report["freed_bytes"] == report["predicted_bytes"]
        assert swapped(gpu, job.pid) >= largest["retained_bytes"] // MIB > 0
    assert (job.communicate("\n")[0], job.returncode) == (alone.communicate("\n")[0], 0)


def test_a_fastapi_server_that_is_attached_to_late_fails_no_request(gpu):
    port, answers = free_port(), []
    command = [sys.executable, "-m", "uvicorn", "--app-dir", PROGRAMS, "leaking_server:app", "--port", port]
    server = gpu.start([*command, "--log-level", "error"], DEVICE="cuda", ROWS="8192")
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False, transport=httpx.HTTPTransport(retries=9)
    )

    def load():
        while not (gpu.folder / "stop").exists():
            answers.append(client.get("/predict").json()["key"])
            time.sleep(0.2)

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load) for _ in range(4)]
        try:
            until(lambda: len(answers) > 60, 120)
            gpu.cli("attach", server.pid)
            command = commands_in(gpu.cli("holders", server.pid))[0]
            report, before = gpu.json(*command, "--yes"), len(answers)
            until(lambda: len(answers) > before + 20)
        finally:
            (gpu.folder / "stop").touch()
    print(command, report["freed_bytes"] // MIB, len(answers))
    assert [one.result() for one in clients] == [None] * 4
    assert command[0] == "swap" and "results" in command[-1]
    assert report["freed_bytes"] == report["predicted_bytes"] >= 60 * 16 * MIB
    assert {client.get(f"/sum/{key}").text for key in answers} == {client.get(f"/sum/{answers[-1]}").text}


def test_a_trainer_job_ends_with_the_same_weights(gpu):
    alone, job = TrainerJob(gpu, watched=False), TrainerJob(gpu)
    until(lambda: len(job.times()) > 25, 200)
    found = gpu.json("holders", job.process.pid)
    (remedy,) = [
        one["best_remedy"]
        for one in found["holders"]
        if one["best_remedy"] and one["best_remedy"]["size_bytes"] > 99 * MIB
    ]
    report = swap(gpu, job.process.pid, remedy["part"])
    print(remedy, report["freed_bytes"] // MIB, len(job.times()))
    assert "seen" in remedy["part"] and report["freed_bytes"] == report["predicted_bytes"] > 1900 * MIB
    assert job.finish() == alone.finish() != ""


SOAK_PARTS = [
    "workers",
    "workers[0].tensors",
    "workers[0].tensors[1]",
    "workers[1]",
    "workers[2].tensors",
    "workers[3]",
]


@both_allocators
@pytest.mark.parametrize("seed", range(5))
def test_fifty_swaps_and_returns_at_random_moments(gpu, allocator, seed):
    job, chance, moves = (
        gpu.start(["vramscope", "run", "--", sys.executable, PROGRAMS / "swap_soak.py", seed], **PIPES, **allocator),
        random.Random(seed),
        0,
    )
    assert job.stdout.readline() == "running\n"
    started, is_swapped = time.monotonic(), False
    while moves < 50:
        time.sleep(chance.random() / 20)
        returns = is_swapped and chance.random() < 0.6
        part = [] if returns and chance.random() < 0.7 else [chance.choice(SOAK_PARTS)]
        words = ["swap", job.pid, *part, "--yes", *["--back"] * returns]
        output, errors = gpu.command("--json", *words).communicate()
        assert not errors or "already in host RAM" in errors or "None of this memory is swapped" in errors
        moves += not json.loads(output)["skipped"]
        is_swapped = bool(part)
    (gpu.folder / "stop").touch()
    result = json.loads(job.communicate()[0].splitlines()[-1])
    print(result, f"{time.monotonic() - started:.0f} s")
    assert result["same"] == [True] * 4 and min(result["steps"]) > 20


GRAPH = """
weights, x = torch.ones(50 * 2**20, device="cuda"), torch.ones(2**20, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph): total = weights.sum() + x.sum()
def replayed(): graph.replay(); return total.item()
"""


@both_allocators
def test_beside_a_graph_only_memory_that_keeps_its_address_moves(gpu, allocator):
    script = gpu.script(SETUP + GRAPH, **allocator)
    assert "A CUDA graph exists" in skipped(gpu, script.pid, "x")
    assert "private pool" in skipped(gpu, script.pid, "total")
    if allocator:
        assert swap(gpu, script.pid, "weights")["freed_bytes"] == 200 * MIB
    else:
        assert "A CUDA graph exists" in skipped(gpu, script.pid, "weights")
    assert script.value("[replayed(), weights.mul_(2) is weights, replayed()]") == [51 * 2**20, True, 101 * 2**20]


def test_a_capture_is_not_disturbed(gpu):
    capture = "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):\n  y = leak + 1; open('started', 'w').close(); sys.stdin.readline()"
    script = gpu.script(SETUP + "leak = take(100); leak + 1", **EXPANDABLE)
    script.send(capture)
    until((gpu.folder / "started").exists)
    assert "being captured" in skipped(gpu, script.pid, "leak")
    script.run("")
    assert script.value("graph.replay() or y[0].item()") == 8


def test_cupy_arrays_stay_and_so_does_a_tensor_that_cupy_shares(gpu):
    code = (
        "import cupy; own, a, b = cupy.ones(2**23), take(60), take(60); shared = cupy.asarray(a), cupy.from_dlpack(b)"
    )
    script = gpu.script(SETUP + code)
    assert "Only PyTorch's tensors" in skipped(gpu, script.pid, "own")
    for name in "ab":
        assert "Another array shares" in skipped(gpu, script.pid, name)


def test_the_asynchronous_back_end_is_refused(gpu):
    script = gpu.script(SETUP + "leak = take(60)", PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert "`cudaMallocAsync` back end" in skipped(gpu, script.pid, "leak")


@both_allocators
@fills_the_gpu
def test_a_gpu_that_is_completely_full(gpu, allocator):
    fill = """
leak, filler, at = [take(100, at) for at in range(10)], [], ctypes.c_uint64()
def fill():
    for mib in (1024, 32, 2):
        while ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(at), ctypes.c_uint64(mib * 2**20)) == 0: pass
fill()"""
    script = gpu.script(SETUP + fill, **allocator)
    report = swap(gpu, script.pid, "leak")
    assert report["freed_bytes"] == report["predicted_bytes"] == 1000 * MIB
    script.run("fill()")
    assert "no room" in skipped(gpu, script.pid, "leak", "--back")
    assert script.value("marks(*leak)") == list(range(10))


def test_pages_that_have_returned_are_pytorchs_again(gpu):
    script = gpu.script(SETUP + "x = take(200)", **EXPANDABLE)
    swap(gpu, script.pid, "x")
    swap(gpu, script.pid, "--back")
    owners = gpu.cli("owners", script.pid)
    assert "200 MiB  PyTorch" in owners and "_native" not in owners
