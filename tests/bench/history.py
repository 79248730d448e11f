"""A month of 8 GPUs and 100 processes whose every figure changes all the time: the file's size, and each view's time.

The server's own writer fills the file, from a Rust test, so this one benchmark needs Rust.
"""

import os
import subprocess
import time
from statistics import median

from harness.lab import ROOT

SPANS = {"minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400, "month": 30 * 86400}


def run(lab):
    data = lab.folder / "data"
    fill = [
        "cargo",
        "test",
        "--quiet",
        "--release",
        "--package",
        "vramscope-store",
        "--",
        "--ignored",
        "a_month_of_8_gpus",
    ]
    subprocess.run(fill, cwd=ROOT, env=os.environ | {"VRAMSCOPE_DATA_DIR": str(data)}, check=True, capture_output=True)
    size = sum(file.stat().st_size for file in data.iterdir())
    server = lab.serve("--data-dir", data)
    end = max(point["time"] for point in server.get("history")["series"][0]["points"] if point["total_bytes"])
    time.sleep(10)  # The server checks the whole file when it starts.
    lines = [f"{size / 2**20:.0f} MiB"]
    for whose, query in (("8 GPUs", {}), ("a process", {"process": "50-1"})):
        for name, span in SPANS.items():
            times = []
            for ago in [0] * 5 + [min(days * 86400, 30 * 86400 - span) for days in (0.5, 3, 7, 20, 29)]:
                started = time.perf_counter()
                answer = server.http.get("history", params=query | {"since": end - ago - span, "until": end - ago})
                times.append(1000 * (time.perf_counter() - started))
                assert answer.json()["series"][0]["points"]
            lines.append(f"{whose}, {name}: median {median(times):.0f} ms, worst {max(times):.0f} ms")
    return "\n  ".join(lines)
