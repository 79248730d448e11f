"""`compact` and `offload` keep every value, also when they fail."""

import pytest
from harness import MIB, until

FRAGMENT = """
import torch, vramscope
warmup = [torch.empty(2**28, dtype=torch.uint8, device="cuda") for _ in range(8)]
del warmup
kept = [torch.randn(2**21, device="cuda") for _ in range(256)][::32]
view = kept[0][5:9]
copies = [tensor.cpu() for tensor in kept]
def is_intact():
    view.add_(1); copies[0][5:9].add_(1)
    return all(torch.equal(tensor.cpu(), copy) for tensor, copy in zip(kept, copies))
"""


@pytest.mark.parametrize("setting", ["", "expandable_segments:True"])
def test_compact_keeps_values_and_views(gpu, setting):
    script = gpu.script(FRAGMENT, PYTORCH_CUDA_ALLOC_CONF=setting)
    report = script.value("vramscope.compact()")
    assert report["freed_bytes"] == pytest.approx(report["predicted_bytes"], abs=32 * MIB)
    assert script.value("torch.cuda.memory_reserved()") <= 100 * MIB
    assert script.value("[is_intact(), all(tensor.is_cuda for tensor in kept)]") == [True, True]


def test_compact_leaves_what_is_shared_with_another_library(gpu):
    script = gpu.script(
        FRAGMENT + "import cupy\nshared = [cupy.from_dlpack(kept[1]), cupy.asarray(kept[2]), kept[3].__dlpack__()]"
    )
    before = script.value("[tensor.data_ptr() for tensor in kept]")
    assert script.value("vramscope.compact()")["freed_bytes"] == 5 * 256 * MIB
    after = script.value("[tensor.data_ptr() for tensor in kept]")
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, True, True, True] + [False] * 4
    assert script.value("is_intact()")


def test_compact_with_no_room_to_come_back_loses_nothing(gpu):
    script = gpu.script(
        FRAGMENT + "torch.cuda.set_per_process_memory_fraction(45 * 2**20 / torch.cuda.mem_get_info()[1])"
    )
    with pytest.raises(AssertionError, match="no room for 4 of 8 storages"):
        script.run("vramscope.compact()")
    assert script.value("[is_intact(), sum(tensor.is_cuda for tensor in kept)]") == [True, 4]


@pytest.mark.parametrize("call", ["compact()", "offload('kept', 'view')"])
def test_a_move_with_no_room_on_the_host_changes_nothing(gpu, call):
    script = gpu.script(FRAGMENT + "kept.append(torch.ones(2**25, device='cuda')); copies.append(kept[-1].cpu())")
    script.run("""
import resource
used = int(open("/proc/self/statm").read().split()[5]) * 4096
resource.setrlimit(resource.RLIMIT_DATA, (used + 100 * 2**20, resource.RLIM_INFINITY))
""")
    with pytest.raises(AssertionError, match="nothing was moved"):
        script.run(f"vramscope.{call}")
    script.run("resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)")
    assert script.value("[is_intact(), all(tensor.is_cuda for tensor in kept)]") == [True, True]


def test_a_signal_handler_waits_until_compact_has_put_everything_back(gpu):
    script = gpu.script(FRAGMENT)
    script.run("""
import os, signal
real = torch.cuda.empty_cache
torch.cuda.empty_cache = lambda: (real(), os.kill(os.getpid(), signal.SIGINT))
def save_and_quit(*_): raise TimeoutError(is_intact())
signal.signal(signal.SIGINT, save_and_quit)
try:
    vramscope.compact()
except TimeoutError as error:
    (interrupted,) = error.args
""")
    assert script.value("[interrupted, is_intact(), all(tensor.is_cuda for tensor in kept)]") == [True, True, True]


def test_an_offloaded_model_trains_on_with_its_optimizer(gpu):
    kernel = gpu.kernel()
    kernel.run("""
import torch
model = torch.nn.Linear(4096, 4096, device="cuda")
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(1, 4096, device="cuda")).sum().backward(); optimizer.step()
row = model.weight.detach()[7]
expected = model.weight.detach().cpu()
""")
    partial = gpu.json("offload", kernel.pid, "model", "optimizer", "--dry-run")
    assert "another holder" in partial["steps"][-1]["note"]
    report = gpu.json("offload", kernel.pid, "model", "optimizer", "row", "--yes")
    assert report["freed_bytes"] == pytest.approx(report["predicted_bytes"], abs=32 * MIB)
    assert report["predicted_bytes"] - partial["predicted_bytes"] == 64 * MIB
    kernel.run("assert torch.equal(model.weight, expected) and not model.weight.grad.is_cuda")
    kernel.run(
        "model(torch.ones(1, 4096)).sum().backward(); optimizer.step(); assert torch.equal(row, model.weight[7])"
    )


def test_offload_takes_a_kept_graph_too(gpu):
    script = gpu.script(
        "import torch, vramscope; loss = (torch.ones(2**26, device='cuda', requires_grad=True) + 1).exp().sum()"
    )
    assert script.value("vramscope.offload('loss')")["steps"][-1]["freed_bytes"] >= 512 * MIB
    assert script.value("[torch.cuda.memory_allocated(), loss.item() > 0]") == [0, True]


def test_compact_refuses_beside_the_users_own_thread(gpu):
    script = gpu.script(
        FRAGMENT + "import threading; threading.Thread(target=lambda: threading.Event().wait()).start()"
    )
    with pytest.raises(AssertionError, match="Wait for the thread to finish"):
        script.run("vramscope.compact()")


def test_compact_moves_nothing_if_its_question_listed_nothing(gpu):
    kernel, server = gpu.kernel(), gpu.serve()
    kernel.run("import torch; torch.ones(1, device='cuda');")
    plan = server.act(kernel.pid, "compact", dry_run=True).json()
    kernel.run(FRAGMENT)
    report = server.act(kernel.pid, "compact", plan=plan["id"]).json()
    assert (plan["losses"], report["losses"], "Try again" in report["steps"][-1]["skipped"]) == ([], [], True)


def test_compact_refuses_beside_a_thread_that_is_inside_a_library(gpu):
    script = gpu.script(FRAGMENT)
    script.run("""
import queue, threading
batches = queue.Queue()
class Waiting(torch.utils.data.IterableDataset):
    __iter__ = staticmethod(__import__("functools").partial(iter, batches.get, None))
threading.Thread(target=list, args=[torch.utils.data.DataLoader(Waiting())], daemon=True).start()
""")
    until(lambda: script.value("len(batches.not_empty._waiters)"))
    with pytest.raises(AssertionError, match="Wait for the thread to finish"):
        script.run("vramscope.compact()")


@pytest.mark.parametrize(
    "change", ["os.environ.update(VRAMSCOPE_SEARCH_SECONDS='1e-9')", "shared.append(kept[0].__dlpack__())"]
)
def test_offload_never_splits_views_when_its_second_walk_differs(gpu, change):
    script = gpu.script(FRAGMENT)
    # A finalizer runs in the step before the move.
    script.run(f"""
import gc, os
class Cycle:
    def __del__(self): {change}
gc.disable(); shared, cycle = [], Cycle(); cycle.me = cycle; del cycle
report = vramscope.offload("kept", "view")
""")
    assert script.value("[is_intact(), kept[0].is_cuda, view.is_cuda]") == [True, True, True]
    assert script.value("report['skipped'] or 'Some tensors were not moved' in str(report['notes'])")
