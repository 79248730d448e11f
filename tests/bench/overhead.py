"""A launch-bound training loop, watched at 10 Hz by a server with a viewer, beside the same loop unwatched.

Runs vary by more than the effect, so short runs alternate. The server is stopped for the unwatched ones.
"""

import random
import signal
import threading
from pathlib import Path
from statistics import mean, stdev

PAIRS = 500
SECONDS = 0.2
LOOP = """
import time, torch
model = torch.nn.Sequential(*[torch.nn.Linear(64, 64, device="cuda") for _ in range(8)])
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-6), torch.randn(16, 64, device="cuda")
def rate(seconds):
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
        steps += 1
    return steps / (time.perf_counter() - start)
rate(2)
"""


def probe_seconds(pid):
    """The CPU time of the worker, the only thread of the probe that takes the interpreter."""
    tasks = Path(f"/proc/{pid}/task").iterdir()
    (worker,) = (task for task in tasks if (task / "comm").read_text() == "vramscope-work\n")
    return int((worker / "schedstat").read_text().split()[0]) / 1e9


def run(lab):
    script, server = lab.script(LOOP), lab.serve()
    server.process_of(script.pid)
    slowdowns, rates, before = [], {}, probe_seconds(script.pid)
    with server.stream(ping_interval=None) as stream:
        threading.Thread(target=lambda: sum(1 for _ in stream), daemon=True).start()
        for _ in range(PAIRS):
            for order in random.sample([signal.SIGSTOP, signal.SIGCONT], 2):
                server.process.send_signal(order)
                rates[order] = script.value(f"rate({SECONDS})")
            slowdowns.append(100 * (1 - rates[signal.SIGCONT] / rates[signal.SIGSTOP]))
        server.process.send_signal(signal.SIGCONT)
    margin = 1.96 * stdev(slowdowns) / PAIRS**0.5
    share = 100 * (probe_seconds(script.pid) - before) / (PAIRS * SECONDS)
    return (
        f"probe CPU {share:.2f}% of a core; "
        f"{mean(slowdowns):.2f}% ± {margin:.2f} slower (95%, {PAIRS} pairs, {rates[signal.SIGSTOP]:.0f} steps/s)"
    )
