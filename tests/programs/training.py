"""Seeded training in one of several ways. It prints its PID, then its weights' digest, then what that way recorded."""

import contextlib
import hashlib
import os
import sys
import time

import torch

STEPS, STEPS_PER_REQUEST = 150, 3


def wait_for_requests(count):
    """A test that watches this run adds a byte to the file REQUESTS after each request. Other runs do not wait."""
    if path := os.environ.get("REQUESTS"):
        size = os.path.getsize(path) + count
        while os.path.getsize(path) < size:
            time.sleep(0.001)


def main(way):
    torch.manual_seed(0)
    rows = torch.randn(STEPS * 64, 512)
    layers = [one for _ in range(4) for one in (torch.nn.Linear(512, 512), torch.nn.GELU(), torch.nn.LayerNorm(512))]
    model = forward = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    batch, batches, profile = torch.zeros(64, 512, device="cuda"), rows.split(64), contextlib.nullcontext()
    print(os.getpid(), flush=True)

    def step(requests=0):
        optimizer.zero_grad()
        loss = (forward(batch) - batch.flip(1)).square().mean()
        wait_for_requests(requests)
        loss.backward()
        optimizer.step()

    if way == "graph":
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            step(requests=7)
        step = graph.replay
    elif way == "compile":
        forward = torch.compile(model, options={"deterministic": True, "compile_threads": 1})
    elif way == "profiler":
        profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    elif way == "history":
        torch.cuda.memory._record_memory_history(max_entries=999, stacks="python")
    elif way in ("fork", "spawn"):
        batches = torch.utils.data.DataLoader(rows, 64, num_workers=2, multiprocessing_context=way, pin_memory=True)
    elif way == "torchrun":
        torch.distributed.init_process_group("nccl")
        forward = torch.nn.parallel.DistributedDataParallel(model)

    with profile:
        for number, one in enumerate(batches):
            batch.copy_(one)
            step()
            if number % STEPS_PER_REQUEST == 0:
                wait_for_requests(1)
    print(hashlib.sha256(b"".join(one.detach().cpu().numpy().tobytes() for one in model.parameters())).hexdigest())
    if way == "profiler":
        print(sum("Gelu" in event.name for event in profile.events()), "GELU kernels")
    elif way == "history":
        print(len(torch.cuda.memory._snapshot()["device_traces"][0]), "events")
    elif way == "torchrun":
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
