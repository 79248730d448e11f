"""What real stacks leave behind is named, and cured to the figure that an expert's remedy reaches."""

import pytest
from harness import MIB
from harness.cases import Case
from harness.owners import assert_all_is_named

TORCH = "ones = torch.ones(64, 64, device='cuda'); assert (ones @ ones).sum().item() == 64**3"
RECURSIVE = """import cupy
deep = cupy.RawKernel('''__device__ __noinline__ int down(int n) { volatile int pad[32]; pad[n % 32] = n;
  return n ? down(n - 1) + pad[n % 32] - n + 1 : 0; }
extern "C" __global__ void deep(int *out) { *out = down(*out); }''', "deep")
def depth(n): out = cupy.array([n], "int32"); deep((1,), (1,), (out,)); return int(out[0])
"""

# The cure, NVML's MiB after the expert's remedy (H100, driver 580), words that name the cause, and code that must work after.
STACKS = {
    "hf-trainer-interrupted": ("reclaim", 834, "last traceback", TORCH),
    "fsdp-model": ("reset", 812, "model", TORCH + "; dist.all_reduce(ones)"),
    "jax-jit-constant": ("reset", 550, "look_up", "assert make()(3) == 4096"),
    "compiled-graph-pool": ("drop resource:compiled", 812, "compiled code of Sequential.forward()", "train()"),
    "cupy-thread-plans": ("reclaim", 534, "CuPy's FFT plans", "assert pool.submit(transform, 1024).result() == 1024"),
    "nccl-groups": ("drop " + " ".join(f"resource:group-{n}" for n in "1234"), 788, "process group 1", "experiment()"),
    "stack-reservation": (
        "reclaim",
        520,
        "kernel stacks, since In [2]:",
        "kernel((1,), (1,), (cupy.zeros(1, 'f'), cupy.int32(7)))",
    ),
    "graph-allocations": ("reclaim", 520, "CUDA graphs", "assert not rt.cudaStreamSynchronize(stream)[0]"),
    "rmm-pool": ("reset", 518, "kept", "assert rmm.DeviceBuffer.to_device(b'abc').tobytes() == b'abc'"),
}


def play(gpu, name, **options):
    kernel = gpu.kernel(**options)
    Case(f"stacks/{name}").play(kernel, "cuda")
    return kernel


@pytest.mark.parametrize("name", STACKS)
def test_stack(gpu, name, record_property):
    cure, expected, cause, survivor = STACKS[name]
    kernel = play(gpu, name)
    assert_all_is_named(gpu, kernel.pid)
    ledger, found = gpu.ledger(kernel.pid), gpu.json("holders", kernel.pid)
    print(text := gpu.cli("holders", kernel.pid) + gpu.cli("owners", kernel.pid))
    assert cause in text
    assert found["in_use_bytes"] == ledger["in_use_bytes"]
    action, *named = cure.split()
    print(gpu.cli(action, kernel.pid, *named, "--dry-run"))
    report = gpu.json(action, kernel.pid, *named, "--yes")
    after = gpu.nvml(kernel.pid)
    figures = [
        figure // MIB for figure in (ledger["total_bytes"], report["predicted_bytes"], report["freed_bytes"], after)
    ]
    record_property("stuck, predicted, freed, after", figures)
    print(name, figures, report["steps"], report["notes"])
    assert after <= (expected + 16) * MIB
    assert report["predicted_bytes"] == pytest.approx(report["freed_bytes"], abs=96 * MIB)
    kernel.run(survivor)
    assert_all_is_named(gpu, kernel.pid)


def test_compiled_code_goes_only_after_a_word_on_recompiling_and_its_model_stays(gpu):
    kernel = gpu.kernel()
    kernel.run("""import torch
model, x = torch.nn.Linear(4096, 4096).cuda(), torch.ones(8192, 4096, device="cuda")
@torch.compile(mode="reduce-overhead")
@torch.no_grad()
def predict(x): return model(x).relu().cumsum(1).sum()
before = [predict(x).item() for _ in range(4)][-1]""")
    (holder,) = [one for one in gpu.holders(kernel.pid, 0) if one["kind"] == "resource"]
    assert "predict()" in holder["path"]
    assert not gpu.json("reclaim", kernel.pid, "--yes")["losses"]
    assert "recompiled" in gpu.cli("drop", kernel.pid, holder["id"], "--dry-run")
    report = gpu.json("drop", kernel.pid, holder["id"], "--yes")
    assert 128 * MIB <= report["freed_bytes"] == pytest.approx(report["predicted_bytes"], abs=32 * MIB)
    # A scan on the GPU adds its numbers in no fixed order.
    assert kernel.value("[predict(x).item() for _ in range(4)][-1]") == pytest.approx(kernel.value("before"), rel=1e-4)


@pytest.mark.parametrize("is_late", [False, True])
def test_reset_keeps_process_groups_and_drop_takes_only_the_one_that_is_named(gpu, is_late):
    kernel = play(gpu, "nccl-groups", attach=not is_late)
    gpu.cli("attach", kernel.pid)
    gpu.cli("reset", kernel.pid, "--yes")
    groups = [one for one in gpu.holders(kernel.pid, 0) if one["kind"] == "resource"]
    assert [one["retained_bytes"] for one in groups] == [0 if is_late else 388 * MIB] * 4
    print(gpu.cli("holders", kernel.pid))
    assert "other ranks would hang" in gpu.cli("drop", kernel.pid, groups[0]["id"], "--dry-run")
    assert gpu.json("drop", kernel.pid, groups[0]["id"], "--yes")["freed_bytes"] == 388 * MIB
    kernel.run("for group in dist.distributed_c10d._world.pg_map: dist.all_reduce(torch.ones(4).cuda(), group=group)")
    assert kernel.value("len(dist.distributed_c10d._world.pg_map)") == 4


def test_the_process_that_keeps_a_shared_tensor_is_named_and_so_is_its_holder(gpu):
    kernel = play(gpu, "shared-with-child")
    child = kernel.value("child.pid")
    assert_all_is_named(gpu, kernel.pid)
    holder = gpu.holders(kernel.pid, 0)[0]
    assert (f"PID {child}" in holder["path"], holder["retained_bytes"]) == (True, 1024 * MIB)
    assert f"PID {child}" in gpu.cli("reclaim", kernel.pid, "--yes")
    gpu.cli("attach", child)
    print(text := gpu.cli("holders", kernel.pid), gpu.cli("holders", child))
    assert "through CUDA IPC, in `kept`" in text
    kernel.run("child.stdin.close(); child.wait()")
    gpu.cli("reclaim", kernel.pid, "--yes")
    assert gpu.nvml(kernel.pid) <= (610 + 16) * MIB


def test_a_recursive_cupy_kernel_keeps_the_stack_that_its_program_set(gpu):
    kernel = gpu.kernel()
    kernel.run(RECURSIVE + "cupy.cuda.runtime.deviceSetLimit(0, 8192); assert depth(40) == 40")
    Case("stacks/stack-reservation").play(kernel, "cuda")
    assert gpu.json("reclaim", kernel.pid, "--yes")["freed_bytes"] >= 2000 * MIB
    assert kernel.value("cupy.cuda.runtime.deviceGetLimit(0), depth(40)".join("()")) == (8192, 40)


def test_an_rmm_pool_tells_what_is_free_and_stays_while_a_buffer_lives(gpu):
    kernel = play(gpu, "rmm-pool")
    kernel.run("kept.copy_from_host(b'abc'); pool = rmm.mr.get_current_device_resource()")
    ledger = gpu.ledger(kernel.pid)
    assert (ledger["in_use_bytes"], ledger["stranded_bytes"]) == (128 * MIB, 1152 * MIB)
    assert gpu.json("reclaim", kernel.pid, "--yes")["freed_bytes"] == 0
    assert kernel.value("kept.tobytes()[:3]") == b"abc"
    assert "variable" in gpu.cli("reset", kernel.pid, "--yes")
    assert kernel.value("pool is rmm.mr.get_current_device_resource()")
    kernel.run("del pool; rmm.reinitialize(pool_allocator=True, initial_pool_size=2**28, maximum_pool_size=2**29)")
    assert gpu.json("reclaim", kernel.pid, "--yes")["freed_bytes"] == 256 * MIB
    assert kernel.run("rmm.DeviceBuffer(size=2**30)", may_fail=True)["ename"] == "MemoryError"


def test_jax_with_no_arena_has_its_arrays_in_use_and_reclaim_takes_those_that_only_its_caches_have(gpu):
    kernel = play(gpu, "jax-jit-constant")
    assert gpu.ledger(kernel.pid)["in_use_bytes"] == 768 * MIB
    assert not [one for one in gpu.holders(kernel.pid, 0) if "jax._src" in one["id"] + str(one["shared_by"])]
    kernel.run(
        "tables = [jnp.ones((2**14, 2**12))]\nscaled = jax.jit(lambda x: tables[0] * x)\nscaled(2).sum(); tables.clear()"
    )
    print(gpu.cli("holders", kernel.pid))
    assert gpu.json("reclaim", kernel.pid, "--yes")["freed_bytes"] >= 256 * MIB
    assert kernel.value("float(look_up(3) + weights['w'][0, 0])") == 4097
