"""A pool whose allocator calls Python takes the GIL with PyTorch's lock held. The probe must not take them the other way."""

import subprocess
import sys

import pytest
from harness import MIB
from harness.cases import FOLDER

PROGRAM = FOLDER / "callback-pool.py"
SETUP = PROGRAM.read_text().partition("time.sleep(1)")[0]
ALLOCATE = """
def allocate():
    with torch.cuda.use_mem_pool(pool):
        kept.append(torch.empty(12 * 2**20, dtype=torch.uint8, device="cuda"))
"""


@pytest.mark.parametrize("stacks", [(), ("--stacks",)])
def test_a_watched_program_with_such_a_pool_finishes(gpu, stacks):
    server = gpu.serve()
    command = ["vramscope", "run", *stacks, "--", sys.executable, PROGRAM]
    for program in [gpu.start(command, stdout=subprocess.PIPE) for _ in range(3)]:
        assert program.communicate(timeout=120)[0] == "done\n"
    assert server.get("devices")


@pytest.mark.parametrize("is_late", [False, True])
def test_its_counters_are_read_and_the_rest_is_unknown_with_the_reason(gpu, is_late):
    kernel, server = gpu.kernel(attach=not is_late), gpu.serve()
    kernel.run(SETUP + ALLOCATE + "allocate(); spare = torch.ones(2**26, device='cuda')")
    gpu.cli("attach", kernel.pid)
    path = f"processes/{server.process_of(kernel.pid)['id']}"
    with kernel.busy(during="len(kept) < 400 and allocate(); time.sleep(0.005)"):
        for _ in range(5):
            assert server.get(f"{path}/holders")["holders"]
            server.get(f"{path}/map")
            assert server.act(kernel.pid, "empty_cache").status_code == 200
    ledger = gpu.ledger(kernel.pid)
    assert ledger["in_use_bytes"] == kernel.value("torch.cuda.memory_allocated()")
    assert (ledger["cached_bytes"], ledger["stranded_bytes"]) == (None, None)
    for said in (ledger["unknown_reason"], gpu.cli("ps"), gpu.cli("doctor"), gpu.fails("compact", kernel.pid, "--yes")):
        assert "custom allocator" in said
    assert gpu.json("drop", kernel.pid, "spare", "--yes")["freed_bytes"] >= 256 * MIB
    kernel.run("allocate(); assert kept[-1].fill_(1).sum().item() == 12 * 2**20")


def test_running_out_of_memory_beside_it_raises_as_usual(gpu):
    script = gpu.script(SETUP + ALLOCATE)
    script.run("import threading; threading.Thread(target=lambda: [allocate() for _ in range(300)]).start()")
    for _ in range(5):
        with pytest.raises(AssertionError, match="OutOfMemoryError"):
            script.run("torch.empty(2**40, device='cuda')")


def test_a_pool_with_the_usual_allocator_is_read_in_full(gpu):
    script = gpu.script("import torch; pool, kept = torch.cuda.MemPool(), []" + ALLOCATE + "allocate()")
    assert gpu.ledger(script.pid)["stranded_bytes"] is not None
