"""The PyTorch adapter, against NVML."""

import itertools
import time

import pytest
from harness import MIB, until
from harness.lab import rows
from harness.wire import ask, connect

TRAIN = """
import torch
model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, device="cuda") for _ in range(6)])
optimizer = torch.optim.Adam(model.parameters())
def step(batch=4096):
    optimizer.zero_grad()
    model(torch.randn(batch, 2048, device="cuda")).square().mean().backward()
    optimizer.step()
for batch in (512, 9000, 30000, 100):
    step(batch)
"""
SETTINGS = ["", "expandable_segments:True", "backend:cudaMallocAsync"]


def assert_cached_is_returned(lab, pid):
    ledger = lab.ledger(pid)
    print(ledger)
    assert sum(rows(ledger)) == ledger["total_bytes"] == lab.nvml(pid)
    report = lab.json("empty-cache", pid)
    assert report["predicted_bytes"] == report["freed_bytes"] == ledger["cached_bytes"]
    assert ledger["total_bytes"] - lab.nvml(pid) == ledger["cached_bytes"]
    return ledger


@pytest.mark.parametrize("setting", SETTINGS)
def test_attach_watch_free_and_go_on(gpu, setting):
    """The main job, with requests as the page sends them."""
    kernel = gpu.kernel(attach=False, PYTORCH_CUDA_ALLOC_CONF=setting)
    kernel.run(TRAIN + "learning_rate = 3")
    gpu.cli("attach", kernel.pid)
    server = gpu.serve()
    process = server.process_of(kernel.pid, lambda one: one["attached"] and one["memory"][0]["cached_bytes"])
    assert process["memory"][0]["in_use_bytes"] == kernel.value("torch.cuda.memory_allocated()")
    segments = server.get(f"processes/{process['id']}/map")["devices"][0]["segments"]
    assert sum(segment["size_bytes"] for segment in segments) == sum(rows(process["memory"][0])[:4])

    for action, least in (("empty_cache", 500 * MIB), ("reset", 300 * MIB)):
        before = gpu.nvml(kernel.pid)
        plan = server.act(kernel.pid, action, dry_run=True).json()
        report = server.act(kernel.pid, action, plan=plan["id"]).json()
        print(report)
        assert report["freed_bytes"] == before - gpu.nvml(kernel.pid) >= least
        assert report["freed_bytes"] == pytest.approx(
            plan["predicted_bytes"], abs=0 if action == "empty_cache" else 32 * MIB
        )
    assert kernel.value("['model' in globals(), learning_rate, callable(step)]") == [False, 3, True]
    kernel.run(TRAIN)


@pytest.mark.parametrize("setting", SETTINGS)
def test_cached_is_exact_in_a_random_heap_beside_a_stranger(gpu, setting):
    script = gpu.script("import random, torch; random.seed(1); kept = []", PYTORCH_CUDA_ALLOC_CONF=setting)
    script.run("torch.ones(1, device='cuda'); import raw_cuda; raw_cuda.start(); raw_cuda.allocate(100)")
    for _ in range(3):
        script.run(
            "kept += [torch.empty(int(2 ** random.uniform(20, 27)), dtype=torch.uint8, device='cuda') for _ in range(200)]\n"
            "kept = random.sample(kept, 20)"
        )
        ledger = assert_cached_is_returned(gpu, script.pid)
        assert ledger["unclaimed_bytes"] == pytest.approx(100 * MIB, abs=2 * MIB)


def test_a_private_pool_is_stranded_until_its_graph_is_deleted(gpu):
    script = gpu.script("""
import torch
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    torch.ones(2**26, device="cuda").add_(1)
""")
    assert assert_cached_is_returned(gpu, script.pid)["stranded_bytes"] >= 256 * MIB
    script.run("import vramscope; vramscope.safe_point(); graph.replay(); torch.cuda.synchronize()")
    assert "CUDA graph" in gpu.fails("compact", script.pid, "--yes")
    script.run("del graph")
    assert assert_cached_is_returned(gpu, script.pid)["cached_bytes"] >= 256 * MIB


def test_a_block_that_waits_on_a_stream(gpu):
    script = gpu.script(
        "import torch; x = torch.ones(2**26, device='cuda'); x.record_stream(torch.cuda.Stream()); del x"
    )
    assert assert_cached_is_returned(gpu, script.pid)["cached_bytes"] == 256 * MIB


@pytest.mark.parametrize("setting", SETTINGS)
def test_capture_survives_being_read_searched_and_trimmed(gpu, setting):
    kernel = gpu.kernel(PYTORCH_CUDA_ALLOC_CONF=setting)
    kernel.run(
        "import torch; x = torch.zeros(8, device='cuda'); graph = torch.cuda.CUDAGraph(); capture = torch.cuda.graph(graph)"
    )
    with kernel.busy(before="capture.__enter__(); x += 1", after="x += 1; capture.__exit__(None, None, None)"):
        for command in ("holders", "empty-cache"):
            gpu.cli(command, kernel.pid)
        assert gpu.ledger(kernel.pid)["in_use_bytes"] > 0
    assert kernel.value("(graph.replay(), x.sum().item())[1]") == 16


def test_beside_the_users_history_recording_nothing_is_imported(gpu):
    script = gpu.script(
        "import torch; torch.cuda.memory._record_memory_history(); x = torch.ones(2**26, device='cuda')"
    )
    script.run("x.clone(); before = set(sys.modules)")
    assert gpu.holders(script.pid, 0)[0]["retained_bytes"] == assert_cached_is_returned(gpu, script.pid)["cached_bytes"]
    assert script.value("sorted(set(sys.modules) - before)") == []


def test_a_script_that_names_no_safe_point_is_told_what_was_skipped(gpu):
    script = gpu.script(TRAIN)
    report = gpu.json("reclaim", script.pid, "--yes")
    assert report["freed_bytes"] == report["predicted_bytes"] > 0
    skipped = {step["step"]: step["skipped"] for step in report["steps"] if step["skipped"]}
    assert list(skipped) == ["clear_workspaces", "clear_caches"]
    assert all("safe_point" in reason for reason in skipped.values())
    script.run("step()")


def test_models_trained_in_turn_under_distributed_stay_flat(gpu):
    script = gpu.script("""
import os, torch, torch.distributed as dist, vramscope
os.environ["NCCL_SOCKET_IFNAME"] = "lo"
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
def train(width):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(width, width, device="cuda"))
    optimizer = model.optimizer = torch.optim.Adam(model.parameters())
    model.cycle = [model]
    model(torch.randn(8, width, device="cuda")).mean().backward()
    optimizer.step()
""")
    totals = []
    for _ in range(6):
        report = script.value("(train(8192), vramscope.reclaim())[1]")
        print(report)
        assert report["freed_bytes"] >= 1024 * MIB
        totals.append(gpu.nvml(script.pid))
    assert max(totals) - min(totals) <= 16 * MIB
    assert "process group" in gpu.fails("compact", script.pid, "--dry-run").lower()
    script.run("dist.all_reduce(torch.ones(4, device='cuda'))")
    # The process group keeps the tensor of its last collective until the next one.
    assert [holder["id"] for holder in report["remaining"] if holder["id"] != "no-object"] == ["resource:group-0"]
    shares = {share["library"]: share["in_use_bytes"] for share in gpu.ledger(script.pid)["libraries"]}
    assert shares["pytorch"] < 2 * MIB < shares["nccl"]


@pytest.mark.parametrize("setting", SETTINGS[:2])
def test_changes_within_the_cache_are_read_without_the_interpreter(gpu, setting):
    script = gpu.script("import torch; torch.empty(2**28, device='cuda')", PYTORCH_CUDA_ALLOC_CONF=setting)
    link, totals = connect(gpu, script.pid), [[gpu.ledger(script.pid)["uuid"], gpu.nvml(script.pid)]]
    sizes = itertools.cycle(range(2**20, 2**26, 1234567))

    def is_read_freely():
        script.run(f"x = torch.empty({next(sizes)}, device='cuda')")
        before = ask(link, "status", events_since=0)["status"]["interpreter_seconds"]
        (share,) = ask(link, "read", totals=totals)["readings"][0][0]["shares"]
        assert share["in_use_bytes"] == script.value("torch.cuda.memory_allocated()")
        assert share["in_use_bytes"] + share["cached_bytes"] + share["stranded_bytes"] == script.value(
            "torch.cuda.memory_reserved()"
        )
        return ask(link, "status", events_since=0)["status"]["interpreter_seconds"] == before

    until(lambda: all(is_read_freely() for _ in range(10)))


def test_a_large_heap_is_not_mapped_again_and_again_while_an_idle_kernels_thread_works(gpu):
    kernel = gpu.kernel()
    kernel.run("""
import threading, torch
blocks = [torch.empty(128, device="cuda") for _ in range(30_000)]
def work():
    while True: blocks[0] + 1
threading.Thread(target=work, daemon=True).start()
""")
    link, times = connect(gpu, kernel.pid), set()
    for _ in range(100):
        time.sleep(0.1)
        times.add(ask(link, "map")["map"]["time"])
    assert len(times) <= 2
