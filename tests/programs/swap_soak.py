"""Threads that read, write, train and free on streams of their own, until the file `stop` exists.

It then does as many steps again from the start, and prints whether both runs gave the same bits.
"""

import json
import os
import random
import sys
import threading
import time

import torch

SEED = int(sys.argv[1])
MIB = 2**20


class Worker:
    def __init__(self):
        self.stream, self.steps = torch.cuda.Stream(), 0
        self.generator = torch.Generator("cuda").manual_seed(SEED)
        with torch.cuda.stream(self.stream):
            self.start()

    def random(self, *shape):
        return torch.randn(*shape, device="cuda", generator=self.generator)

    def run(self, goes_on, rest):
        with torch.cuda.stream(self.stream):
            while goes_on(self):
                self.step()
                self.steps += 1
                rest()

    def digest(self):
        self.stream.synchronize()
        return [one.detach().view(torch.int32).sum(dtype=torch.int64).item() for one in self.tensors]


class Writer(Worker):
    """It changes large and small tensors in place, and seldom waits for the GPU."""

    def start(self):
        self.tensors = [self.random(mib * MIB // 4) for mib in (90, 45, 7, 3, 1)]

    def step(self):
        one = self.tensors[self.steps % len(self.tensors)]
        one[self.steps % 9 :: 257].mul_(0.5).add_(self.tensors[-1][self.steps % 999].clone())
        if self.steps % 25 == 0:
            self.stream.synchronize()


class Trainer(Worker):
    def start(self):
        self.tensors = [self.random(256, 256).div_(16).requires_grad_() for _ in range(3)]
        self.optimizer = torch.optim.Adam(self.tensors)

    def step(self):
        x = self.random(64, 256)
        for weight in self.tensors:
            x = (x @ weight).tanh()
        x.square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=self.steps % 2 == 0)
        self.stream.synchronize()


class Evicter(Worker):
    """It frees its oldest tensor while a slow second stream has yet to read that."""

    def start(self):
        self.tensors, self.reader = [self.random(12 * MIB) for _ in range(4)], torch.cuda.Stream()

    def step(self):
        oldest = self.tensors.pop(0)
        self.reader.wait_stream(self.stream)
        with torch.cuda.stream(self.reader):
            torch.cuda._sleep(10**6)
            result = oldest.sin()
        oldest.record_stream(self.reader)
        del oldest
        self.random(12 * MIB)
        self.reader.synchronize()
        result.record_stream(self.stream)
        self.tensors.append(result + 1)


class Copier(Worker):
    def start(self):
        self.tensors, self.pinned = [self.random(16 * MIB)], torch.empty(MIB, pin_memory=True)

    def step(self):
        rows = self.tensors[0].view(16, MIB)
        self.pinned.copy_(rows[self.steps % 16].cos(), non_blocking=True)
        rows[(5 * self.steps + 3) % 16].copy_(self.pinned, non_blocking=True)
        self.stream.synchronize()


def run_all(workers, goes_on, rest=lambda: None):
    threads = [threading.Thread(target=worker.run, args=[goes_on, rest]) for worker in workers]
    for thread in threads:
        thread.start()
    print("running", flush=True)
    for thread in threads:
        thread.join()
    return [worker.digest() for worker in workers]


KINDS = (Writer, Trainer, Evicter, Copier)
workers = [kind() for kind in KINDS]
touched = run_all(workers, lambda _: not os.path.exists("stop"), lambda: time.sleep(random.choice([0, 0, 0.02])))
steps = {type(worker): worker.steps for worker in workers}
untouched = run_all([kind() for kind in KINDS], lambda worker: worker.steps < steps[type(worker)])
print(json.dumps({"steps": list(steps.values()), "same": [a == b for a, b in zip(touched, untouched, strict=True)]}))
