"""The adapters of CuPy, Numba, PyCUDA, JAX and RMM."""

import pytest
from harness import MIB
from harness.lab import rows

# Each makes `kept`, a view of 256 MiB, and can do so again.
MAKERS = {
    "cupy": "import cupy; kept = {'x': cupy.ones(2**26, 'float32')[:16]}",
    "numba": "from numba import cuda; kept = {'x': cuda.device_array(2**26, 'float32')[:16]}",
    "pycuda": "import pycuda.autoprimaryctx, pycuda.gpuarray as g; kept = {'x': g.empty(2**26, 'float32')[:16]}",
}


@pytest.mark.parametrize("library", MAKERS)
def test_rows_holders_and_drop(gpu, library):
    kernel = gpu.kernel()
    kernel.run(MAKERS[library])
    ledger, holder = gpu.ledger(kernel.pid), gpu.holders(kernel.pid, 0)[0]
    assert sum(rows(ledger)) == gpu.nvml(kernel.pid)
    assert [(share["library"], share["in_use_bytes"]) for share in ledger["libraries"]] == [(library, 256 * MIB)]
    assert ledger["unclaimed_bytes"] < 2 * MIB
    assert (holder["path"][:9], holder["retained_bytes"]) == ("kept['x']", 256 * MIB)
    assert holder["shapes"] == [{"dtype": "float32", "shape": [16], "count": 1}]
    report = gpu.json("drop", kernel.pid, "kept", "--yes")
    assert report["predicted_bytes"] == report["freed_bytes"] == 256 * MIB
    kernel.run(MAKERS[library])


def test_cupy_says_that_split_blocks_cannot_be_sized_then_counts_them_stranded(gpu):
    script = gpu.script("import cupy; cupy.empty(2**28, 'uint8'); pin = cupy.empty(2**21, 'uint8')")
    assert "The exact size is unknown" in gpu.json("empty-cache", script.pid)["steps"][0]["note"]
    assert rows(gpu.ledger(script.pid))[:3] == [2 * MIB, 0, 254 * MIB]


def test_pycuda_frees_only_proven_orphans(gpu):
    kernel = gpu.kernel()
    kernel.run("""
import threading, numpy, pycuda.autoinit, pycuda.driver as driver
live, doomed, freed = driver.to_device(numpy.arange(2**22)), [driver.mem_alloc(2**27)], driver.mem_alloc(2**26)
freed.free()
thread = threading.Thread(target=doomed.clear); thread.start(); thread.join()
""")
    holders = {holder["id"]: holder["retained_bytes"] for holder in gpu.holders(kernel.pid, 0)}
    assert holders == {"orphans": 128 * MIB, "var:live": 32 * MIB}
    assert gpu.json("reclaim", kernel.pid, "--yes")["freed_bytes"] == 128 * MIB
    kernel.run("assert driver.from_device(live, 2**22, 'int64')[-1] == 2**22 - 1")


def test_jax_has_an_arena_that_is_explained(gpu):
    kernel = gpu.kernel(XLA_PYTHON_CLIENT_MEM_FRACTION="0.03")
    kernel.run("import jax")
    assert (gpu.listed(kernel.pid)["memory"], gpu.holders(kernel.pid, 0), gpu.nvml(kernel.pid)) == ([], [], 0)
    kernel.run("state = [jax.numpy.ones(2**26).block_until_ready()]")
    ledger, holder = gpu.ledger(kernel.pid), gpu.holders(kernel.pid, 0)[0]
    assert (holder["path"], holder["retained_bytes"]) == ("state[0]", 256 * MIB)
    assert ledger["stranded_bytes"] > 1024 * MIB > ledger["context_bytes"] + ledger["unclaimed_bytes"]
    kernel.run("(lambda scratch: 1 / 0)(jax.numpy.ones(2**26).block_until_ready())", may_fail=True)
    remedies = [one for it in gpu.holders(kernel.pid, 0) for one in [it["best_remedy"], *it["remedies"]] if one]
    assert {(one["action"], one["size_bytes"]) for one in remedies} == {("reclaim", 0), ("clear", 0)}
    report = gpu.json("reset", kernel.pid, "--yes")
    assert report["predicted_bytes"] == report["freed_bytes"] == 0
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" in " ".join(report["notes"])
    assert gpu.ledger(kernel.pid)["in_use_bytes"] < MIB
    kernel.run("assert jax.numpy.ones(4).sum() == 4")


def test_an_adapter_that_does_not_understand_its_library_turns_off(gpu):
    script = gpu.script(
        "import torch; x = torch.ones(2**26, device='cuda'); torch._C._cuda_memoryStats = lambda device: {}"
    )
    assert rows(gpu.ledger(script.pid))[:4] == [0, 0, 0, pytest.approx(256 * MIB, abs=MIB)]
    (check,) = [check for check in gpu.json("doctor")["checks"] if check["check"] == f"PID {script.pid} pytorch"]
    assert not check["works"]


RMM_RESOURCES = {
    "pool": "mr.PoolMemoryResource(mr.CudaMemoryResource(), 2**30)",
    "pool-over-driver-pool": "mr.PoolMemoryResource(mr.CudaAsyncMemoryResource(), 2**30)",
    "driver-pool": "mr.CudaAsyncMemoryResource()",
    "plain": "mr.CudaMemoryResource()",
}


@pytest.mark.parametrize("name", RMM_RESOURCES)
def test_rmm_is_counted_once(gpu, name):
    script = gpu.script(
        f"import rmm; from rmm import mr; mr.set_current_device_resource(mr.StatisticsResourceAdaptor({RMM_RESOURCES[name]}))"
    )
    script.run("kept, gone = rmm.DeviceBuffer(size=2**28), rmm.DeviceBuffer(size=2**27)")
    ledger = gpu.ledger(script.pid)
    assert (ledger["in_use_bytes"], ledger.get("excess")) == (384 * MIB, None)
    assert sum(rows(ledger)) == ledger["total_bytes"] and ledger["context_bytes"] < 700 * MIB
    assert [one["path"] for one in gpu.holders(script.pid, "0")] == ["kept", "gone"]
    report = gpu.json("drop", script.pid, "gone", "--yes")
    assert name == "driver-pool" or report["freed_bytes"] == report["predicted_bytes"]
    assert gpu.ledger(script.pid)["in_use_bytes"] == 256 * MIB
    assert script.value("len(kept.tobytes())") == 2**28


def test_pytorch_on_rmm_has_holders(gpu):
    script = gpu.script("""
import rmm, torch
from rmm.allocators.torch import rmm_torch_allocator
rmm.reinitialize(pool_allocator=True, initial_pool_size=2**30); rmm.statistics.enable_statistics()
torch.cuda.change_current_allocator(rmm_torch_allocator)
kept, gone = torch.ones(2**26, device="cuda"), torch.ones(2**25, device="cuda")
""")
    assert gpu.ledger(script.pid)["in_use_bytes"] == 384 * MIB
    assert [one["path"] for one in gpu.holders(script.pid, "0")] == ["kept", "gone"]
    report = gpu.json("drop", script.pid, "gone", "--yes")
    assert report["predicted_bytes"] == report["freed_bytes"] == 0
    assert script.value("kept.sum().item()") == 2**26


def test_cupy_over_a_driver_pool_is_named_as_counted_twice(gpu):
    script = gpu.script(
        "import cupy; pool = cupy.cuda.MemoryPool(cupy.cuda.malloc_async); cupy.cuda.set_allocator(pool.malloc)"
    )
    script.run("kept = cupy.empty(2**30, 'u1')")
    ledger = gpu.ledger(script.pid)
    assert ledger["excess"]["size_bytes"] == 2**30 and "counted twice" in ledger["excess"]["reason"]


def test_memory_that_is_unmapped_as_in_a_sleeping_server_is_named(gpu):
    script = gpu.script(
        "import raw_cuda, torch; from ctypes import c_uint64", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"
    )
    script.run("kept = torch.empty(2000 * 2**20, dtype=torch.uint8, device='cuda')")
    before = gpu.ledger(script.pid)
    script.run("""
for page in range(kept.data_ptr(), kept.data_ptr() + kept.numel(), 20 * 2**20):
    handle = raw_cuda.made("cuMemRetainAllocationHandle", c_uint64(page))
    raw_cuda.call("cuMemUnmap", c_uint64(page), c_uint64(20 * 2**20))
    for owner in ("this loop", "PyTorch"): raw_cuda.call("cuMemRelease", handle)
""")
    ledger = gpu.ledger(script.pid)
    assert (ledger["in_use_bytes"], ledger["excess"]["size_bytes"]) == (2000 * MIB, 2000 * MIB)
    assert sum(rows(ledger)) == ledger["total_bytes"] + 2000 * MIB and "excess" not in before
