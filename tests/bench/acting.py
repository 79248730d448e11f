"""How long an action takes, from the command's start to its end, in a program with PyTorch and no safe point."""

import time
from statistics import median

RUNS = 5
WAITS = {"busy": "while not os.path.exists('stop'): sum(range(999))", "asleep": "pass"}


def run(lab):
    figures = []
    for name, wait in WAITS.items():
        script = lab.script(f"import os, torch; rows = [[torch.ones(2**21)] for _ in range({RUNS})]")
        script.send(wait)
        seconds = []
        for number in range(RUNS):
            start = time.perf_counter()
            assert lab.json("clear", script.pid, f"rows[{number}]", "--device", "cpu", "--yes")["freed_bytes"] == 2**23
            seconds.append(time.perf_counter() - start)
        figures.append(f"{name} {median(seconds):.2f} s")
        script.process.kill()
    return f"`clear` takes, as the median of {RUNS}: {', '.join(figures)}"
