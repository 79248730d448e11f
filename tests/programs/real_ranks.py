"""One rank of a job that trains with real NCCL on a single GPU. Start it with torchrun, as `real_ranks.py WAY`.

Each rank writes `rank-N.pid`, and a line with its step's peak and a digest of its weights to `rank-N.steps`. The job
ends once the file `stop` exists. Both ranks run the code in the file `commands` once, between two steps.
"""

import os
import sys
import time
from pathlib import Path

RANK = int(os.environ["RANK"])
# NCCL refuses two ranks of one host on one GPU, so each claims to be on a host of its own.
os.environ |= {"NCCL_HOSTID": f"host-{RANK}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

WIDTH, DEPTH, BATCH = 1024, 8, 64
MOST_KEPT = 40


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def plain(model):
    return model, lambda x: model(x).square().mean().backward()


def ddp(model):
    return plain(torch.nn.parallel.DistributedDataParallel(model))


kept = []


def leaking(model):
    model, train = ddp(model)

    def step(x):
        train(x)
        kept.extend([x.repeat(96, 1)] * (len(kept) < MOST_KEPT))

    return model, step


def fsdp(model):
    from torch.distributed.fsdp import fully_shard

    for part in [*model, model]:
        fully_shard(part)
    return plain(model)


def pipeline(model):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    half = model[RANK * DEPTH // 2 : (RANK + 1) * DEPTH // 2]
    stage = PipelineStage(half, RANK, 2, torch.device("cuda", 0))
    schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    return half, lambda x: schedule.step(target=x) if RANK else schedule.step(x)


def overlapped(model):
    """Rank 0 posts the receive of its gradient before it sends its output, as pipelines do to overlap the two."""
    forward, backward = dist.new_group(), dist.new_group()
    for group in (forward, backward):
        dist.send(torch.ones(1, device="cuda"), 1, group) if RANK == 0 else dist.recv(
            torch.ones(1, device="cuda"), 0, group
        )

    def first(x):
        gradient = torch.empty_like(x)
        received = dist.irecv(gradient, 1, backward) if os.path.exists("overlap") else None
        time.sleep(0.2)
        output = model(x)
        dist.send(output.detach(), 1, forward)
        (received or dist.irecv(gradient, 1, backward)).wait()
        output.backward(gradient)

    def second(x):
        dist.recv(x, 0, forward)
        model(x.requires_grad_()).square().mean().backward()
        dist.send(x.grad, 0, backward)

    return model, second if RANK else first


def goes_on():
    """The ranks must agree on the step at which a file has come."""
    seen = torch.tensor([os.path.exists("stop"), os.path.exists("commands")], dtype=torch.int32)
    dist.all_reduce(seen, group=control)
    if seen[1] and not os.path.exists(f"done-{RANK}"):
        exec(Path("commands").read_text(), globals())
        Path(f"done-{RANK}").touch()
    return not seen[0]


torch.cuda.set_device(0)
dist.init_process_group("nccl")
control = dist.new_group(backend="gloo")
torch.manual_seed(0)
model, train = globals()[sys.argv[1]](torch.nn.Sequential(*(Block() for _ in range(DEPTH))).cuda())
optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
torch.manual_seed(1 + RANK)
Path(f"rank-{RANK}.pid").write_text(str(os.getpid()))
with open(f"rank-{RANK}.steps", "w", buffering=1) as steps:
    while goes_on():
        torch.cuda.reset_peak_memory_stats()
        train(torch.randn(BATCH, WIDTH, device="cuda"))
        optimizer.step()
        optimizer.zero_grad()
        peak, weights = torch.cuda.max_memory_allocated(), next(model.parameters()).detach()
        print(peak, getattr(weights, "to_local", lambda: weights)().double().sum().item(), file=steps)  # noqa: B023
        # It leaves a segment for an action to free.
        torch.empty(2**28 + 2**20, dtype=torch.uint8, device="cuda")
dist.destroy_process_group()
