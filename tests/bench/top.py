"""`vramscope top` and nvitop, each at its default rate in a terminal of 120 by 50, side by side while a job trains.

The first picture is timed from the start of the command until its table's heading has been written.
"""

import fcntl
import os
import pty
import struct
import sys
import termios
import time
from statistics import median

from .footprint import JOB, cpu_seconds, drain, resident

SECONDS = 30
STARTS = 9
COMMANDS = {"top": ["vramscope", "top"], "nvitop": [sys.executable, "-m", "nvitop", "--monitor"]}


def start(lab, command):
    screen, terminal = pty.openpty()
    fcntl.ioctl(screen, termios.TIOCSWINSZ, struct.pack("4H", 50, 120, 0, 0))
    started, written = time.perf_counter(), b""
    process = lab.start(["setsid", "--ctty", *command], terminal, terminal, TERM="xterm-256color")
    os.close(terminal)
    while b"COMMAND" not in written:
        written += os.read(screen, 65536)
    seconds = time.perf_counter() - started
    drain(lambda: os.read(screen, 65536))
    return process, seconds


def first_picture(lab, command):
    process, seconds = start(lab, command)
    process.kill()
    return seconds


def run(lab):
    lab.script(JOB)
    firsts = {name: median(first_picture(lab, command) for _ in range(STARTS)) for name, command in COMMANDS.items()}
    pids = {name: start(lab, command)[0].pid for name, command in COMMANDS.items()}
    time.sleep(4)
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    time.sleep(SECONDS)
    return "; ".join(
        f"{name} {1000 * firsts[name]:.0f} ms, {100 * (cpu_seconds(pid) - before[name]) / SECONDS:.3f}% of a core, {resident(pid):.1f} MiB"
        for name, pid in pids.items()
    )
