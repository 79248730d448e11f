"""8 devices, with 50 and with 500 processes that all have probes, and 20 and 200 viewers, a tenth of them stalled.

A fifth of the processes change in every sample. The delay is from a change in NVML to its bytes at each viewer that reads.
The viewers all connect at once, and the first change comes with the full state, so that one is timed apart.
"""

import contextlib
import random
import selectors
import socket
import subprocess
import time
from statistics import median, quantiles

from harness import MIB, until
from harness.lab import Lab

from .footprint import cpu_seconds, resident

SECONDS = 120
PROGRAM = """
#include <stdlib.h>
#include <unistd.h>
int cuInit(int), cuDevicePrimaryCtxRetain(void **, int);
int main(int count, char **words) { void *context; cuInit(0), cuDevicePrimaryCtxRetain(&context, atoi(words[1])), pause(); }
"""
UPGRADE = (
    "GET /api/v1/stream?token={} HTTP/1.1\r\nHost: 127.0.0.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


def publish(lab, totals):
    for device in range(8):
        lines = "".join(f"{pid} {total}\n" for at, (pid, total) in enumerate(totals.items()) if at % 8 == device)
        (lab.folder / "table").write_text(lines)
        (lab.folder / "table").rename(lab.folder / f"driver/table-{device}")


def change(lab, totals, reading):
    """Changes some totals, and returns each viewer's delay in milliseconds."""
    (marked, *others), delays = totals, []
    totals |= {pid: random.randrange(518, 700) * MIB for pid in random.sample(others, len(totals) // 5)}
    totals[marked] += 1
    publish(lab, totals)
    changed, waiting, mark = time.monotonic(), set(reading.get_map()), str(totals[marked]).encode()
    while waiting and time.monotonic() < changed + 5:
        for key, _ in reading.select(1):
            if mark in key.fileobj.recv(2**20) and key.fd in waiting:
                waiting.remove(key.fd)
                delays.append(1000 * (time.monotonic() - changed))
    return delays + [5000] * len(waiting)


def measure(lab, processes, viewers):
    lab.use_standin(refuses=False)
    lab.environment["STANDIN_DEVICES"] = "8"
    (lab.folder / "job.c").write_text(PROGRAM)
    subprocess.run(["cc", "job.c", "-o", "job", "-Ldriver", "-l:libcuda.so.1"], cwd=lab.folder, check=True)
    totals = {lab.start(["vramscope", "run", "--", "./job", at % 8]).pid: 518 * MIB for at in range(processes)}
    publish(lab, totals)
    server, reading = lab.serve(), selectors.DefaultSelector()
    until(lambda: sum(one["attached"] for one in server.get("processes")["processes"]) == processes, 90)
    for number in range(viewers):
        viewer = lab.cleanups.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        viewer.sendall(UPGRADE.format(server.token).encode())
        if number % 10:
            reading.register(viewer, selectors.EVENT_READ)
    joined, delays, sizes = max(change(lab, totals, reading)), [], []
    started, before = time.monotonic(), cpu_seconds(server.process.pid)
    while time.monotonic() < started + SECONDS:
        delays += change(lab, totals, reading)
        sizes.append(resident(server.process.pid))
        time.sleep(random.uniform(0, 0.05))
    share = 100 * (cpu_seconds(server.process.pid) - before) / SECONDS
    memory = ", ".join(f"{sizes[(len(sizes) - 1) * part // 4]:.0f}" for part in range(1, 5))
    delay = (
        f"{median(delays):.0f} ms (median), {quantiles(delays, n=100)[-1]:.0f} ms (99%), {max(delays):.0f} ms (worst)"
    )
    return f"all joined in {joined:.0f} ms; delay {delay}; {share:.1f}% of a core; {memory} MiB by quarter"


def run(lab):
    lines = []
    for processes, viewers in ((50, 20), (500, 200)):
        (lab.folder / str(processes)).mkdir()
        with contextlib.closing(Lab(lab.folder / str(processes))) as own:
            lines.append(f"\n  {processes} processes, {viewers} viewers: {measure(own, processes, viewers)}")
    return "".join(lines)
