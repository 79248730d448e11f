"""The pause of a swap, beside a plain copy of the same bytes into newly pinned memory, and a job's speed afterwards.

The pause is the longest gap between two turns of a loop that launches a small kernel, while `vramscope swap --yes` runs.
The copy is `cuMemHostAlloc` and one `cudaMemcpy` for each tensor, in the same process. Each figure is the median of five
alternating rounds. A job's step time is the median of the 30 steps before its leak is swapped, and of 30 steps after.
"""

import time
from itertools import pairwise
from statistics import median

from harness import until
from harness.real_ranks import Job
from harness.swaps import EXPANDABLE, TrainerJob, swap

ROUNDS, STEPS = 5, 30
# The number of tensors, and the MiB of each.
LEAKS = [(4, 64), (4, 256), (16, 256), (1024, 4)]
PROGRAM = """
import ctypes, os, time, torch
driver, x = ctypes.CDLL("libcuda.so.1"), torch.ones(9, device="cuda")
def plain_copy():
    size, host = leak[0].nbytes, ctypes.c_uint64()
    started = time.perf_counter()
    assert driver.cuMemHostAlloc(ctypes.byref(host), ctypes.c_uint64(size * len(leak)), 0) == 0
    for at, one in enumerate(leak):
        driver.cuMemcpyDtoH_v2(*map(ctypes.c_uint64, (host.value + at * size, one.data_ptr(), size)))
    seconds = time.perf_counter() - started
    driver.cuMemFreeHost(host)
    return seconds
def longest_gap():
    open("started", "w").close()
    last, longest = time.perf_counter(), 0
    while not os.path.exists("stop"):
        x.add_(1)
        longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
    os.remove("started"), os.remove("stop")
    return max(longest, time.perf_counter() - last)
"""


def pause(lab, script):
    script.send("_result = longest_gap()")
    until((lab.folder / "started").exists)
    swap(lab, script.pid, "leak")
    (lab.folder / "stop").touch()
    seconds = script.receive()
    swap(lab, script.pid, "--back")
    return seconds


def pauses(lab):
    for name, allocator in {"default allocator": {}, "expandable segments": EXPANDABLE}.items():
        script = lab.script(PROGRAM, **allocator)
        for count, mib in LEAKS:
            script.run(
                f"leak = None; torch.cuda.empty_cache(); leak = [torch.ones({mib} * 2**18, device='cuda') for _ in range({count})]"
            )
            rounds = [(pause(lab, script), script.value("plain_copy()")) for _ in range(ROUNDS)]
            ours, plain = map(median, zip(*rounds, strict=True))
            print(
                f"  {name}, {count} × {mib} MiB: {ours:.2f} s against {plain:.2f} s ({ours / plain:.2f} times)",
                flush=True,
            )
        script.process.kill()


def trainer_steps(lab):
    job = TrainerJob(lab)
    until(lambda: len(job.times()) > 30 + STEPS, 200)
    before = job.times()[-STEPS - 1 :]
    swap(lab, job.process.pid, "Trainer.seen")
    job.finish()
    return [median(b - a for a, b in pairwise(times)) for times in (before, job.times()[-STEPS - 1 :])]


def ddp_steps(lab):
    def step_time():
        times = [job.go_on(1) and time.perf_counter(), job.go_on(STEPS) and time.perf_counter()]
        return (times[1] - times[0]) / STEPS

    job = Job(lab, "leaking").go_on(40)
    before = step_time()
    for rank in (0, 1):
        swap(lab, job.pid(rank), "kept")
    return before, job.go_on() and step_time(), job.finish()


def run(lab):
    pauses(lab)
    figures = {"Trainer": trainer_steps(lab), "DDP, as a mean": ddp_steps(lab)[:2]}
    return "; ".join(f"{name}: {1e3 * a:.1f} ms a step before, {1e3 * b:.1f} after" for name, (a, b) in figures.items())
