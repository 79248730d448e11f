"""What `install --scripts` adds to a start of Python that imports no GPU library. Each pair is in random order."""

import random
import subprocess
import sys
import time
from statistics import mean, stdev

from harness.lab import copy_installation

PAIRS = 300


def run(lab):
    prefixes = [lab.folder / "bare", lab.folder / "hook"]
    for prefix in prefixes:
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    copy_installation(prefixes[1])
    lab.cli("install", "--scripts", PATH=str(prefixes[1] / "bin"))
    added, took = [], {}
    for _ in range(PAIRS):
        for prefix in random.sample(prefixes, 2):
            start = time.perf_counter()
            subprocess.run([prefix / "bin/python", "-c", "import json"], env={}, check=True)
            took[prefix.name] = 1000 * (time.perf_counter() - start)
        added.append(took["hook"] - took["bare"])
    return (
        f"a start of {took['bare']:.0f} ms takes {mean(added):.2f} ms ± {1.96 * stdev(added) / PAIRS**0.5:.2f} longer"
    )
