"""`vramscope holders` on a million small tensors, from its start to its exit, beside the time that making them took.

Each run has a new process, whose peak of RAM is reset just before the search.
"""

import time
from pathlib import Path
from statistics import median

RUNS = 3
HEAPS = {
    "list": "[torch.ones(4) for _ in range(10**6)]",
    "dictionary": "{str(at): torch.ones(4) for at in range(10**6)}",
    "views of one tensor": "list(torch.ones(10**6, 4))",
    "each in a dictionary": "[{'value': torch.ones(4)} for _ in range(10**6)]",
}


def mib(pid, field):
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def measure(lab, heap):
    script = lab.script("import time, torch")
    making = script.run(f"start = time.perf_counter(); heap = {heap}; _result = time.perf_counter() - start")
    Path(f"/proc/{script.pid}/clear_refs").write_text("5")
    before, start = mib(script.pid, "VmRSS"), time.perf_counter()
    found = lab.json("holders", script.pid, "--device", "cpu")
    searching = time.perf_counter() - start
    peak, left = mib(script.pid, "VmHWM") - before, mib(script.pid, "VmRSS") - before
    script.process.kill()
    return making, searching, peak, left, sum(holder["tensor_count"] for holder in found["holders"][:1])


def run(lab):
    line = "\n  {}: made in {:.2f} s, searched in {:.2f} s, with {:.0f} MiB more, of which {:.0f} stay; {} found"
    runs = {name: [measure(lab, heap) for _ in range(RUNS)] for name, heap in HEAPS.items()}
    return "".join(line.format(name, *map(median, zip(*figures, strict=True))) for name, figures in runs.items())
