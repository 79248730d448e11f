"""The line that `vramscope run` prints, with no server, when growth would soon fill the GPU."""

import re
import sys

import pytest
from harness.parts import PROGRAMS

LOOP = """import time, raw_cuda as cuda
cuda.start(); pool = cuda.pool(); start = time.monotonic()
def loop(*sizes):
    for step in range(340):
        cuda.churn(pool, *sizes)
        time.sleep(max(0, start + step / 10 - time.monotonic()))
"""
REUSED = "import os; os.close(2); data = open('data', 'w'); assert data.fileno() == 2; loop(8)"
LOADING = "exec(compile('def load(): loop(8)', '/env/torch/serialization.py', 'exec')); load()"


def test_a_leak_gets_one_line_and_all_else_none(standin):
    (standin.folder / "driver/unlimited").touch()

    def start(code, *flags):
        return standin.command("run", *flags, "--", sys.executable, "-c", LOOP + code, PYTHONPATH=str(PROGRAMS))

    leaking, silent = (
        start("loop(8)"),
        [start("loop(8)", "--quiet"), start("loop(-900)"), start(REUSED), start(LOADING)],
    )
    (line,) = leaking.communicate()[1].splitlines()
    assert float(re.search(r"GPU 0 grows ([\d.]+) GiB a minute", line)[1]) == pytest.approx(4.7, rel=0.15)
    assert f"`vramscope holders {leaking.pid} --growth 5s`" in line
    assert [(job.communicate()[1], job.returncode) for job in silent] == [("", 0)] * 4
    assert (standin.folder / "data").read_text() == ""
