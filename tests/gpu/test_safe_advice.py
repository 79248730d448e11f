"""On a GPU too, only safe actions are recommended, and only those that this process would not skip."""

import subprocess
import sys

from harness import MIB, free_port
from harness.advice import code_in, commands_in, follow, follow_holders

DDP = """
import os, sys, torch, torch.distributed as dist
torch.manual_seed(0)
dist.init_process_group("nccl", init_method=f"tcp://127.0.0.1:{sys.argv[1]}", rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(4)]).cuda())
optimizer, kept = torch.optim.Adam(model.parameters()), []
def fail(scratch): raise ValueError
for step in range(12):
    model(torch.randn(512, 2048, device="cuda")).square().mean().backward(); optimizer.step(); optimizer.zero_grad()
    if step == 5:
        try: fail(torch.ones(2**26, device="cuda"))
        except ValueError as error: kept.append(error)
        # Every other block of these is freed, which strands the rest.
        rows = [torch.ones(2**17, device="cuda") for _ in range(512)][::2]
        print("PAUSE", flush=True); sys.stdin.readline()
print(sum(one.double().sum().item() for one in model.parameters()), len(rows), len(kept))
dist.destroy_process_group()
"""


def test_a_running_ddp_job_is_advised_only_what_works_and_ends_the_same(gpu):
    def start(*prefix):
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        job = gpu.start([*prefix, sys.executable, "-c", DDP, free_port()], **streams, CUBLAS_WORKSPACE_CONFIG=":4096:8")
        assert "PAUSE\n" in job.stdout
        return job

    expected = start().communicate("\n")[0]
    job = start("vramscope", "run", "--")
    before = gpu.nvml(job.pid)
    printed, actions = follow_holders(gpu, job.pid, 0)
    assert ("reclaim" in actions, before - gpu.nvml(job.pid) >= 256 * MIB) == (True, True)
    after = "".join(gpu.cli(view, job.pid) for view in ("holders", "owners"))
    print(printed, after)
    assert not {words[0] for words in commands_in(after)} & {"reclaim", "empty-cache", "compact", "park"}
    assert ("reclaim frees" in after, "destroy_process_group" in printed + after, code_in(after)) == (False, False, [])
    follow(gpu, after)
    assert (job.communicate("\n")[0], job.returncode) == (expected, 0)
