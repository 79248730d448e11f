"""What other commands say and do once memory is swapped."""

from harness import MIB
from harness.skips import needs_cuda_build
from harness.swaps import EXPANDABLE, SETUP, both_allocators, swap, swapped

pytestmark = needs_cuda_build()


@both_allocators
def test_swapping_back_leaves_no_host_ram_of_freed_tensors(gpu, cuda, allocator):
    code = "large, small = take(60), [take(0.25, at) for at in range(80)]"
    script = gpu.script(SETUP + code, **cuda, **allocator)
    swap(gpu, script.pid, "large", "small")
    script.run("del large, small[::2]")
    swap(gpu, script.pid, "--back")
    assert swapped(gpu, script.pid) == 0
    assert script.value("[marks(*small), torch.cuda.memory_allocated()]") == [list(range(1, 80, 2)), 10 * MIB]


def test_pages_that_return_are_counted_whole(gpu, cuda):
    script = gpu.script(SETUP + "leak = [take(4, at) for at in range(50)]", **cuda, **EXPANDABLE)
    swap(gpu, script.pid, "leak")
    script.run("del leak[::2]")
    before, report = gpu.nvml(script.pid), swap(gpu, script.pid, "--back")
    assert report["restored_bytes"] == gpu.nvml(script.pid) - before == 200 * MIB
    assert script.value("[marks(*leak), torch.cuda.memory_allocated()]") == [list(range(1, 50, 2)), 100 * MIB]


def test_drop_and_offload_know_that_a_holder_is_swapped(gpu, cuda):
    script = gpu.script(SETUP + "x = take(60)", **cuda)
    swap(gpu, script.pid, "x")
    assert [loss["size_bytes"] for loss in gpu.json("drop", script.pid, "x", "--dry-run")["losses"]] == [60 * MIB]
    assert "already in host RAM" in gpu.fails("offload", script.pid, "x", "--yes")
    assert script.value("marks(x)") == [7]
