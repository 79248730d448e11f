"""Owners beside the real libraries, which must go on as they would without."""

import subprocess
import sys

from harness import MIB
from harness.owners import assert_all_is_named, checked_owners

WORK = """import torch, os
torch.manual_seed(0); torch.backends.cudnn.deterministic = True
model = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 3), torch.nn.Flatten(), torch.nn.LazyLinear(64)).cuda()
x = torch.randn(8, 3, 32, 32).pin_memory().cuda(); model(x)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with torch.profiler.profile() as profile:
    for _ in range(5): model(x).square().mean().backward(); optimizer.step()
    torch.fft.fft(torch.ones(2048, 2048, device="cuda")); torch.linalg.svd(x[0, 0]); torch.cuda.synchronize()
assert any(event.device_type.name == "CUDA" for event in profile.events())
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): doubled = 2 * torch.ones(2**24, device="cuda")
graph.replay(); assert doubled[0] == 2
if not (child := os.fork()): os._exit(0)
assert os.waitpid(child, 0)[1] == 0
weights = [parameter.flatten()[:500].tolist() for parameter in model.parameters()]
"""


def test_libraries_are_named_beside_the_profiler_a_capture_and_a_fork_and_weights_are_the_same(gpu):
    watched, alone = gpu.script(WORK), gpu.script(WORK, probe=False)
    print(gpu.cli("owners", watched.pid, "--all"))
    owners = assert_all_is_named(gpu, watched.pid)
    wanted = {"CUDA context", "kernel stacks", "cuBLAS", "cuFFT", "cuSOLVER", "cuDNN's streams", "the profiler (CUPTI)"}
    assert wanted | {"PyTorch's allocator", "PyTorch's streams"} <= set(owners)
    assert owners["PyTorch's allocator"]["size_bytes"] == watched.value("torch.cuda.memory_reserved()")
    assert owners["cuSOLVER"]["origins"][0]["line"].endswith(":8")
    assert 400 * MIB < owners["kernel stacks"]["size_bytes"] < 600 * MIB
    assert watched.value("weights") == alone.value("weights")
    before = gpu.json("owners", watched.pid)["pinned_host_bytes"]
    watched.run("pinned = torch.empty(2**28, dtype=torch.uint8, pin_memory=True)")
    assert gpu.json("owners", watched.pid)["pinned_host_bytes"] == before + 256 * MIB


def test_an_arena_is_traced_to_the_import_of_a_package_that_starts_jax(gpu):
    (package := gpu.folder / "site-packages/layers").mkdir(parents=True)
    (package / "__init__.py").write_text("import jax.numpy as jnp\nEPSILON = jnp.ones(4)")
    (gpu.folder / "train.py").write_text("import sys\nsys.path.append('site-packages')\nimport layers\ninput('\\n')")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = ["vramscope", "run", "--", sys.executable, "train.py"]
    program = gpu.start(command, XLA_PYTHON_CLIENT_MEM_FRACTION=".02", XLA_PYTHON_CLIENT_PREALLOCATE="true", **pipes)
    program.stdout.readline()
    assert_all_is_named(gpu, program.pid)
    assert "JAX's arena, since `import layers` at train.py:3" in gpu.cli("owners", program.pid)


def test_after_a_late_attach_the_allocator_has_its_share_even_once_it_has_been_parked(gpu):
    script = gpu.script("import torch; early = torch.ones(2**26, device='cuda')", probe=False)
    unnamed = gpu.nvml(script.pid) - 256 * MIB
    gpu.cli("attach", script.pid)
    script.run("late = torch.ones(2**25, device='cuda')")
    before = checked_owners(gpu, script.pid)
    assert (before["unnamed_bytes"], list(before["by_label"])) == (unnamed, ["PyTorch's allocator"])
    gpu.cli("park", script.pid, "--yes")
    gpu.cli("wake", script.pid, "--wait", "2min")
    assert checked_owners(gpu, script.pid)["owners"] == before["owners"]
