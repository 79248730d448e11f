"""A program dies on a full GPU. With the rescue setting that its verdict names, it gives an untouched run's result."""

import re
import subprocess
import sys

import pytest
from harness.rescues import QUICK, held_call, wait_for_notes
from harness.shortages import DETERMINISTIC, TIMED, Ballast
from harness.skips import fills_the_gpu, require_package

pytestmark = fills_the_gpu

TORCH = "import torch; torch.manual_seed(0); torch.use_deterministic_algorithms(True)\n"
LIGHTNING = """
import lightning, timm
class Task(lightning.LightningModule):
    def __init__(self): super().__init__(); self.net = timm.create_model("vit_small_patch16_224")
    def training_step(self, batch): return self.net(batch).square().mean()
    def configure_optimizers(self): return torch.optim.AdamW(self.parameters())
task, images = Task(), torch.rand(192, 3, 224, 224)
def work():
    trainer = lightning.Trainer(max_steps=3, devices=1, barebones=True)
    trainer.fit(task, torch.utils.data.DataLoader(images, 64))
    return digest(*task.parameters())
"""
NUMBA = """
import numpy
from numba import cuda
def work():
    values = cuda.device_array(2**31, numpy.int32)
    values[-4096:].copy_to_device(numpy.arange(4096, dtype=numpy.int32))
    return int(values[-4096:].copy_to_host().sum())
"""
GPYTORCH = """
import gpytorch
points = torch.rand(16000, 3)
def work():
    covariance = gpytorch.kernels.MaternKernel().cuda()(points.cuda()).add_jitter(0.1)
    with torch.no_grad(): return digest(covariance.cholesky().to_dense()[-1])
"""
LORA = """
import peft, transformers as hf
config = hf.Qwen2Config(hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=4)
model = peft.get_peft_model(hf.Qwen2ForCausalLM(config), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
def work():
    optimizer = torch.optim.AdamW([it for it in model.cuda().parameters() if it.requires_grad])
    dataset = torch.empty(torch.cuda.mem_get_info()[0] - 3 * 2**30, dtype=torch.uint8, device="cuda") if is_short else None
    for length in (64, 64, 1024, 64, 64):
        ids = torch.randint(config.vocab_size, (2, length)).cuda()
        model(ids, labels=ids).loss.backward(); optimizer.step(); optimizer.zero_grad()
    return digest(*model.parameters())
"""
HANDLE = """
square = torch.arange(2**16, device="cuda").float().view(256, 256)
def work(): return digest(square @ square)
"""
CONTEXT = "def work(): return torch.ones(8, device='cuda').sum().item()\n"
WHEN_TOLD = "print(flush=True); is_short = input() == 'short'; print(work())"
# A program, the package that it needs, what has the GPU's memory, the MiB that are left, and the flag to be named.
JOBS = {
    "an array": (NUMBA, "numba", "cache", 6000, "--idle"),
    "a handle": (TORCH + HANDLE, "torch", "cache", 16, "--idle"),
    "a context": (TORCH + CONTEXT, "torch", "cache", 100, "--idle"),
    "a vision model": (TORCH + LIGHTNING, "timm", "idle data", 1500, "--rescue"),
    "a Gaussian process": (TORCH + GPYTORCH, "gpytorch", "busy job", 1500, "--wait"),
    "a long sample": (TORCH + LORA, "peft", "own data", None, "--spill"),
}
NEIGHBOURS = {
    "cache": "torch.empty(2**32, device='cuda')",
    "idle data": "live = torch.ones(2**31, device='cuda')",
}


def start(gpu, code, has_probe, **environment):
    command = [*["vramscope", "run", "--"] * has_probe, sys.executable, "-c", TIMED + code + WHEN_TOLD]
    return gpu.start(command, subprocess.PIPE, subprocess.PIPE, subprocess.PIPE, **DETERMINISTIC, **environment)


def begin(job, is_short):
    print("short" if is_short else "room", file=job.stdin, flush=True)
    return job


@pytest.mark.parametrize("name", JOBS)
def test_the_setting_that_the_verdict_names_saves_the_job_and_changes_no_result(gpu, name):
    code, package, holder, left, flag = JOBS[name]
    require_package(package)
    # By default, `park` is advised only for a neighbour that has been idle for a minute.
    jobs = [start(gpu, code, bool(at), **(QUICK if holder == "idle data" else {})) for at in range(3)]
    neighbour = gpu.script("import torch; kept = torch.arange(9, device='cuda')\n" + NEIGHBOURS.get(holder, ""))
    ballast = Ballast(gpu)
    untouched, failing, advised = jobs
    assert [job.stdout.readline() for job in jobs] == ["\n"] * 3, untouched.communicate("")[1]
    expected, errors = begin(untouched, False).communicate()
    assert untouched.returncode == 0, errors

    fill = lambda: left and ballast.leave(left)  # noqa: E731
    fill()
    if holder in NEIGHBOURS:
        wait_for_notes(gpu, neighbour, has_cache=holder == "cache")
    errors = begin(failing, True).communicate()[1]
    print(errors.rpartition("vramscope: ")[2])
    flags = re.search(r"rescue setting `(.*?)`", errors)[1].split()
    assert (failing.returncode, flags[0]) == (1, flag)

    gpu.cli("rescue", advised.pid, *flags)
    fill()
    begin(advised, True)
    if holder == "busy job":
        held_call(gpu, advised)
        ballast.clear()
    result, errors = advised.communicate()
    print(errors[errors.find("vramscope: ") :])
    assert (advised.returncode, result, "Rescued" in errors) == (0, expected, True)
    ballast.clear()
    assert neighbour.value("kept.sum().item()") == 36
