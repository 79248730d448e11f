"""Programs that were started with no probe, on a real GPU."""

import random
import subprocess

from harness import MIB, until
from harness.awkward import MODES, compile_awkward, trial
from harness.unmodified import cure_a_server_under_load, cure_a_training_run

POOL = """
#include <cstdio>
int main() {
    void *data;
    cudaMemPool_t pool;
    unsigned long long keep = ~0ull;
    cudaDeviceGetDefaultMemPool(&pool, 0);
    cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &keep);
    cudaMallocAsync(&data, 1 << 30, 0);
    cudaFreeAsync(data, 0);
    printf("%d\\n", cudaDeviceSynchronize());
    fflush(stdout);
    getchar();
    return cudaMallocAsync(&data, 1 << 20, 0) + cudaDeviceSynchronize();
}
"""
FRAGMENTED = """
import os, torch
kept = []
for _ in range(8):
    torch.empty(2**26, device="cuda")
    kept.append(torch.full([2**21], 3.0, device="cuda"))
    filler = [*globals().get("filler", []), torch.empty(62 * 2**20, device="cuda")]
del filler
weight = torch.ones(4, device="cuda", requires_grad=True); optimizer = torch.optim.SGD([weight], lr=0)
"""


def test_a_fastapi_server_is_cured_under_load_and_no_request_fails(gpu):
    report = cure_a_server_under_load(gpu, "cuda", 8192)
    print(f"server: freed {report['freed_bytes'] // MIB} MiB of {report['predicted_bytes'] // MIB} predicted")
    assert report["measured_by"] == "nvml"


def test_a_training_run_is_cured_and_its_weights_come_out_the_same(gpu):
    report = cure_a_training_run(gpu, "cuda", 400, 4096)
    print(f"training: freed {report['freed_bytes'] // MIB} MiB of {report['predicted_bytes'] // MIB} predicted")
    assert report["measured_by"] == "nvml"


def test_a_cuda_program_with_no_python_gives_its_pool_back(gpu):
    (gpu.folder / "pool.cu").write_text(POOL)
    subprocess.run(["nvcc", "pool.cu", "-o", "pool"], cwd=gpu.folder, check=True)
    program = gpu.start(["./pool"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert program.stdout.readline() == "0\n"
    gpu.cli("attach", program.pid)
    assert gpu.json("empty-cache", program.pid)["freed_bytes"] >= 1000 * MIB
    assert (program.communicate("")[0], program.returncode) == ("", 0)


def test_compact_waits_for_the_end_of_a_step_or_says_why_it_cannot_run(gpu):
    script = gpu.script(FRAGMENTED, probe=False)
    gpu.cli("attach", script.pid)
    assert "no optimizer step has ended" in gpu.fails("compact", script.pid, "--yes")
    script.send("while not os.path.exists('stop'): weight.sum().backward(); optimizer.step()")
    assert gpu.json("compact", script.pid, "--yes")["freed_bytes"] >= 1500 * MIB
    (gpu.folder / "stop").touch()
    script.receive()
    assert script.value("[one.mean().item() for one in kept]") == [3.0] * 8
    until(
        lambda: (
            script.value("type(sys.modules['torch.optim.optimizer']._global_optimizer_post_hooks).__name__")
            == "OrderedDict"
        )
    )


def test_offload_takes_a_part_and_spares_what_a_loop_uses(gpu):
    script = gpu.script(
        "import os, torch, types; x = types.SimpleNamespace(a=torch.ones(2**26, device='cuda'), b=torch.ones(9, device='cuda')); used = torch.ones(2**26, device='cuda')"
    )
    script.send(
        "open('started', 'w').close()\nwhile not os.path.exists('stop'): used.add_(torch.ones(1, device='cuda'))"
    )
    until((gpu.folder / "started").exists)
    assert "may still use that name" in gpu.fails("offload", script.pid, "used", "--yes")
    assert gpu.json("offload", script.pid, "x.a", "--yes")["freed_bytes"] >= 256 * MIB
    (gpu.folder / "stop").touch()
    script.receive()
    assert script.value("[x.a.device.type, x.b.device.type, used.device.type]") == ["cpu", "cuda", "cuda"]


def test_awkward_programs_on_this_kernel(lab):
    binary, chance = compile_awkward(lab.folder), random.Random(1)
    for mode in MODES:
        assert trial(lab, binary, mode, chance)[0] > 0
