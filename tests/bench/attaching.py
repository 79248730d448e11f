"""How long `attach` takes, for how long it stops a program, and whether any program comes to harm."""

import os
import random
import statistics
from collections import defaultdict

from harness.awkward import MODES, compile_awkward, trial


def run(lab):
    count, chance = int(os.environ.get("ATTACHES", "1000")), random.Random(os.environ.get("SEED", "1"))
    binary, results, harmed = compile_awkward(lab.folder), defaultdict(list), 0
    for number in range(count):
        mode = MODES[number % len(MODES)]
        try:
            results[mode].append(trial(lab, binary, mode, chance))
        except Exception as error:
            harmed += 1
            print(f"trial {number}, {mode}: {error!r}")
    for mode, found in results.items():
        seconds, steps = zip(*found, strict=True)
        times = f"median {statistics.median(seconds) * 1000:.0f} ms, longest {max(seconds) * 1000:.0f} ms"
        print(f"{mode:18} {len(found)} attaches: {times}. The program's longest step: {max(steps) * 1000:.0f} ms")
    return f"{harmed} of {count} failed"
