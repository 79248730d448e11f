"""What following the driver's calls costs: programs with a probe, started with and without `VRAMSCOPE_OWNERS=0`.

Each pair runs in random order. The start of CUDA is `cuInit` and the making of a context. The loop is launch-bound
training, whose figure is its median step.
"""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, stdev

PAIRS = int(os.environ.get("OWNERS_PAIRS", "20"))
START = """
import ctypes, time
started, cuda = time.perf_counter(), ctypes.CDLL("libcuda.so.1")
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
seconds = time.perf_counter() - started
"""
LOOP = """
import statistics, time, torch
model = torch.nn.Sequential(*[torch.nn.Linear(64, 64, device="cuda") for _ in range(8)])
batch, optimizer = torch.randn(16, 64, device="cuda"), torch.optim.AdamW(model.parameters())
def step():
    started = time.perf_counter()
    optimizer.zero_grad(); (loss := model(batch).square().mean()).backward(); optimizer.step(); loss.item()
    return time.perf_counter() - started
def spell(): return statistics.median(step() for _ in range(50))
spell()
"""
LOOP_COPIES = 6


def start_seconds(lab, setting):
    script = lab.script(START, VRAMSCOPE_OWNERS=setting)
    seconds = script.value("seconds")
    script.process.kill()
    script.process.wait()
    return seconds


def compare(pairs):
    usual = mean(off for _, off in pairs)
    shares = [(on - off) / usual for on, off in pairs]
    return f"{100 * mean(shares):+.1f}% ± {196 * stdev(shares) / len(shares) ** 0.5:.1f} of {1000 * usual:.1f} ms"


def paired(measure):
    seconds = {setting: measure(setting) for setting in random.sample("01", 2)}
    return seconds["1"], seconds["0"]


def run(lab):
    # With no context on it, the GPU would be set up anew for each program.
    lab.script(START)
    starts = [paired(lambda setting: start_seconds(lab, setting)) for _ in range(PAIRS)]
    print(f"  the start of CUDA: {compare(starts)}", flush=True)
    with ThreadPoolExecutor(2 * LOOP_COPIES) as pool:
        scripts = list(pool.map(lambda setting: lab.script(LOOP, VRAMSCOPE_OWNERS=setting), "01" * LOOP_COPIES))
    # One process is faster than another for good, so each pair of processes counts once.
    loops = []
    for both in zip(scripts[::2], scripts[1::2], strict=True):
        spells = [paired(lambda setting, both=both: both[int(setting)].value("spell()")) for _ in range(5)]
        loops.append([mean(column) for column in zip(*spells, strict=True)])
    return f"a step: {compare(loops)} (95%)"
