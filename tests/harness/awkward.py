"""Attaches to an awkward program at a random moment, and checks that it comes to no harm."""

import glob
import os
import shutil
import subprocess
import sys
import time

from .lab import ROOT
from .parts import PROGRAMS

IN_C = ["allocating", "loading", "forking", "registers", "sleeping", "polling", "epolling", "receiving", "signalled", "threads", "crowded"]  # fmt: skip
IN_PYTHON = ["computing", "sleeping", "importing", "forking", "threads", "awaiting", "exiting", "listing"]
MODES = [f"c-{mode}" for mode in IN_C] + [f"python-{mode}" for mode in IN_PYTHON]


def pythons():
    """Every CPython from 3.10 on that is at hand, by version."""
    pyenv = glob.glob(os.path.join(os.environ.get("PYENV_ROOT", os.path.expanduser("~/.pyenv")), "versions/3.1?.*"))
    versions = {os.path.basename(folder).rpartition(".")[0]: f"{folder}/bin/python" for folder in pyenv}
    versions |= {folder.name: str(folder / "bin/python") for folder in ROOT.glob(".tools/pythons/3.1?")}
    found = {f"3.{minor}": shutil.which(f"python3.{minor}") for minor in range(10, 20)} | versions
    return {version: path for version, path in found.items() if path and "shims" not in path} or {"own": sys.executable}


def compile_awkward(folder):
    subprocess.run(["cc", "-O1", "-pthread", PROGRAMS / "awkward.c", "-o", folder / "awkward", "-ldl"], check=True)
    return folder / "awkward"


class Awkward:
    def __init__(self, lab, binary, mode, python=sys.executable, prefix=(), **environment):
        language, _, name = mode.partition("-")
        self.stop = lab.folder / f"stop-{len(lab.children)}"
        program = [binary] if language == "c" else [python, "-Wignore:This process", PROGRAMS / "awkward.py"]
        command = [*prefix, *program, name, self.stop]
        self.process = lab.start(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **environment)
        self.pid = self.process.pid
        assert self.process.stdout.readline() == "ready\n"

    def finish(self):
        """The longest step of its loop, in seconds. It must have printed nothing else."""
        self.stop.touch()
        output = self.process.communicate(timeout=60)[0]
        assert (self.process.returncode, output.split()[:-1]) == (0, ["ok"]), output
        return int(output.split()[1]) / 1e6


def trial(lab, binary, mode, random, is_cut_off=False):
    """Returns how long `attach` took, and the program's longest step. With `is_cut_off`, `attach` is killed."""
    python = random.choice(sorted(pythons().values()))
    program = Awkward(lab, binary, mode, python, SECONDS_LEFT=str(random.uniform(0.05, 0.25)))
    time.sleep(random.uniform(0, 0.1))
    started, command = time.monotonic(), lab.command("attach", program.pid)
    if is_cut_off:
        # It is killed as soon as it is seen to trace, or has ended.
        tasks = glob.glob(f"/proc/{program.pid}/task/*/status")
        while command.poll() is None and not any(map(is_traced, tasks)):
            pass
        deadline = time.perf_counter() + random.uniform(0, 0.001)
        while time.perf_counter() < deadline:
            pass
        command.kill()
    errors = command.communicate(timeout=60)[1]
    seconds = time.monotonic() - started
    assert is_cut_off or mode == "python-exiting" or command.returncode == 0, (mode, python, errors)
    return seconds, program.finish()


def is_traced(status):
    try:
        with open(status) as file:
            return "TracerPid:\t0\n" not in file.read()
    except OSError:
        return False
