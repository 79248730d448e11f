"""Starts `real_ranks.py`, a job of real NCCL ranks on one GPU."""

import sys

import psutil

from . import free_port, until
from .parts import PROGRAMS


class Job:
    def __init__(self, lab, way, ranks=2, watched=True):
        (folder := lab.folder / f"job-{len(lab.children)}").mkdir()
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command = [*launcher, f"--master-port={free_port()}", PROGRAMS / "real_ranks.py", way]
        self.folder, self.ranks = folder, ranks
        self.process = lab.start(["env", "-C", folder, *["vramscope", "run", "--"] * watched, *command])
        lab.stops.append(self.kill)

    def kill(self):
        for rank in psutil.Process(self.process.pid).children() if self.process.poll() is None else ():
            rank.kill()

    def steps(self, rank=0):
        """Each as its peak and its weights' digest."""
        file = self.folder / f"rank-{rank}.steps"
        return [line.split() for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def go_on(self, steps=3):
        goal = len(self.steps()) + steps
        until(lambda: len(self.steps()) >= goal, 200)
        return self

    def pid(self, rank):
        return int((self.folder / f"rank-{rank}.pid").read_text())

    def finish(self):
        (self.folder / "stop").touch()
        assert self.process.wait(60) == 0
        return [[digest for _, digest in self.steps(rank)] for rank in range(self.ranks)]
