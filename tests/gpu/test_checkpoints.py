"""`park` and `wake` with the real driver. No process that uses NCCL or IPC is ever parked: those get only dry runs."""

import time

import pytest
from harness import MIB, until

FILL = "import torch; torch.manual_seed(0); data = torch.rand({}, device='cuda'); digest = lambda: [part.sum().item() for part in data.chunk(64)]"
CALL = "import ctypes; cuda = ctypes.CDLL('libcuda.so.1'); cuda.cuInit(0); assert cuda.cuCheckpointProcess{}({}, (ctypes.c_uint * 16)({})) == 0"
# Tests that run beside these may be filling the GPU, and `wake` does not start while free memory shrinks fast.
PATIENCE = ("--wait", "2min")


def timed(lab, *arguments):
    started = time.monotonic()
    return lab.json(*arguments), time.monotonic() - started


@pytest.mark.parametrize("probe", [True, False])
def test_8_gib_go_to_nothing_and_come_back_equal(gpu, probe):
    script, server = gpu.script(FILL.format(2**31), probe=probe), gpu.serve()
    before, held = script.value("digest()"), gpu.nvml(script.pid)
    parked, parking = timed(gpu, "park", script.pid, "--yes")
    assert (parked["freed_bytes"], gpu.nvml(script.pid)) == (held, 0)
    assert server.process_of(script.pid, lambda process: process["parked"])["parked"]["size_bytes"] == held > 8192 * MIB
    waking = timed(gpu, "wake", script.pid, *PATIENCE)[1]
    print(f"\nprobe {probe}: {held // MIB} MiB parked in {parking:.1f} s, woken in {waking:.1f} s")
    assert script.value("digest()") == before
    assert gpu.nvml(server.process.pid) == 0


def test_cleanup_parks_an_idle_kernel_which_wakes_for_its_next_cell(gpu):
    kernel = gpu.kernel()
    kernel.run(FILL.format(2**28) + "; before = digest(); torch.ones(2**28, device='cuda')")
    until(lambda: time.time() - (gpu.listed(kernel.pid)["idle_since"] or time.time()) > 1)
    arguments = ("cleanup", "--pid", kernel.pid, "--idle", "1s", "--yes", "--up-to")
    report = gpu.json(*arguments, "reclaim")
    assert [step["action"] for step in report["steps"]][-1] == "reclaim", report
    assert [(step["action"], step["skipped"]) for step in gpu.json(*arguments, "park")["steps"]] == [("park", None)]
    assert gpu.nvml(kernel.pid) == 0
    shown = kernel.show("print(digest() == before)")
    print(shown["stderr"])
    assert (shown["stdout"], "`reclaim` was run" in shown["stderr"]) == ("True\n", True)


def test_wake_recovers_a_process_that_was_left_locked_before_or_after(gpu):
    script, other = gpu.script(FILL.format(2**26)), gpu.script(probe=False)
    before = script.value("digest()")
    other.run(CALL.format("Lock", script.pid, 5000))
    gpu.cli("wake", script.pid, *PATIENCE)
    gpu.cli("park", script.pid, "--yes")
    other.run(CALL.format("Restore", script.pid, 0))
    gpu.cli("wake", script.pid, *PATIENCE)
    assert script.value("digest()") == before


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("data.untyped_storage()._share_cuda_()", "CUDA IPC"),
        (
            "torch.distributed.init_process_group('nccl', 'file://' + __import__('os').path.abspath('store'), rank=0, world_size=1); torch.distributed.all_reduce(data)",
            "NCCL",
        ),
        (
            "import ctypes; assert ctypes.CDLL('libcuda.so.1').cuIpcGetMemHandle((ctypes.c_char * 64)(), ctypes.c_void_p(data.data_ptr())) == 0",
            "CUDA IPC",
        ),
    ],
    ids=["ipc", "nccl", "raw-ipc"],
)
def test_a_dry_run_sees_the_signs(gpu, code, reason):
    script = gpu.script(f"{FILL.format(64)}; {code}")
    assert reason in gpu.fails("park", script.pid, "--dry-run")
