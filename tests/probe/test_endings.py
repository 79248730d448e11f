"""A short, seeded part of `make bench ARGS=endings`."""

import subprocess
import sys

import pytest
from harness.endings import try_endings
from harness.lab import ROOT

OTHERS = sorted(ROOT.glob(".tools/pythons/*/bin/python"))


@pytest.mark.parametrize("python", [sys.executable, *OTHERS], ids=["own", *(one.parts[-3] for one in OTHERS)])
def test_programs_end_as_they_would_with_no_probe(standin, python):
    changed, answers = try_endings(standin, python, 44, seed=1)
    assert changed == []
    assert answers["holders"] > 20
    assert answers["error"] < answers["holders"]


@pytest.mark.parametrize("python", OTHERS, ids=[one.parts[-3] for one in OTHERS])
def test_a_probe_outlasts_a_slow_start_of_the_interpreter(lab, python):
    (lab.folder / "sitecustomize.py").write_text("import time; time.sleep(0.3)")
    command = ["vramscope", "run", "--", python, "-c", "print(flush=True); input()"]
    program = lab.start(command, subprocess.PIPE, subprocess.PIPE, PYTHONPATH=str(lab.folder))
    program.stdout.readline()
    assert lab.json("holders", program.pid, "--device", "cpu")["holders"] == []
