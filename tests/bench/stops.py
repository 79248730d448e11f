"""For how long `attach` stops a thread, from strace's log of its ptrace calls.

A stop lasts from an interrupt, or from the reading of a stopped thread's registers, until that thread is continued or
detached. It includes strace's own cost for each call.
"""

import random
import re
import subprocess
import time

from harness.awkward import MODES, Awkward, compile_awkward

ROUNDS = 7
CALL = re.compile(r"(\d+\.\d+) ptrace\(PTRACE_(INTERRUPT|GETREGS|CONT|DETACH), (\d+)")


def stops(log):
    """In milliseconds."""
    since = {}
    for seconds, call, thread in CALL.findall(log):
        if call in ("INTERRUPT", "GETREGS"):
            since.setdefault(thread, float(seconds))
        elif thread in since:
            yield 1000 * (float(seconds) - since.pop(thread))


def run(lab):
    binary, log, chance, attaches = compile_awkward(lab.folder), lab.folder / "calls", random.Random(1), []
    for mode in [mode for mode in MODES if mode != "python-exiting"] * ROUNDS:
        program = Awkward(lab, binary, mode)
        time.sleep(chance.uniform(0, 0.1))
        traced = ["strace", "-f", "-ttt", "-e", "trace=ptrace", "-o", log, "vramscope", "attach", program.pid]
        assert lab.start(traced, stdout=subprocess.DEVNULL).wait() == 0, mode
        program.finish()
        attaches.append((list(stops(log.read_text())), mode))
    longest, most = (max((measure(own), mode) for own, mode in attaches) for measure in (max, sum))
    return (
        f"in {len(attaches)} attaches, the longest stop was {longest[0]:.1f} ms ({longest[1]}), "
        f"and one attach's stops took at most {most[0]:.1f} ms in total ({most[1]})"
    )
