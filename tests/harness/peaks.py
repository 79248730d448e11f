"""Starts programs/small_model.py, whose steps the tests of `peak` record."""

import subprocess
import sys

from .parts import PROGRAMS

START = "import sys, torch, vramscope; from small_model import *\n"


def start(lab, kind="trains", probe=True):
    command = [*(["vramscope", "run", "--"] if probe else []), sys.executable, PROGRAMS / "small_model.py", kind]
    job = lab.start(command, stdout=subprocess.PIPE)
    assert job.stdout.readline() == "running\n"
    return job
