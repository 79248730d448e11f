"""VRAMSCOPE_LOG."""

import re
import subprocess
import sys


def test_the_probe_logs_what_it_does_and_keeps_no_descriptor_for_that(lab):
    (lab.folder / "probe log").write_text("earlier\n")
    script = lab.script("import os, numpy, vramscope; kept = numpy.ones(2**20)", VRAMSCOPE_LOG="probe log")
    script.run("os.closerange(3, 4096); data = open('data', 'w'); os.chdir('/'); vramscope.drop('kept', device='cpu')")
    lab.holders(script.pid)
    script.process.stdin.close()
    assert script.process.wait() == 0
    first, *lines = (lab.folder / "probe log").read_text().splitlines()
    said = [re.fullmatch(rf"\d{{4}}-\S+Z {script.pid} INFO (.*)", line)[1] for line in lines]
    assert (first, said[-1], (lab.folder / "data").read_text()) == ("earlier", "probe stops", "")
    for start in ("probe 0.2.0 starts", "action 1, drop: Freed 8 MiB", "a search took"):
        assert any(line.startswith(start) for line in said), said


def test_a_log_that_cannot_be_written_is_named_and_the_program_runs(lab):
    command = ["vramscope", "run", "--", sys.executable, "-c", "print('ran')"]
    program = lab.start(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, VRAMSCOPE_LOG="missing/probe.log")
    output, errors = program.communicate(timeout=60)
    assert (output, program.returncode) == ("ran\n", 0)
    assert "missing/probe.log, which cannot be written" in errors
