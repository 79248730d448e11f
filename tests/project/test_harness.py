"""The harness loses nothing of what a child prints."""

import subprocess

import pytest


def test_lines_that_arrived_with_the_first_one_are_still_returned(lab):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    child = lab.start(["sh", "-c", r"printf 'first\nsecond\n'; cat; echo error >&2; exit 3"], **pipes)
    assert child.stdout.readline() == "first\n"
    assert (child.communicate("third\n", timeout=30), child.returncode) == (("second\nthird\n", "error\n"), 3)


def test_a_pipe_that_a_grandchild_keeps_open_times_out_as_with_popen(lab):
    child = lab.start(["sh", "-c", "mkfifo gate; cat gate &"], stdout=subprocess.PIPE)
    child.wait()
    with pytest.raises(subprocess.TimeoutExpired):
        child.communicate(timeout=0.1)
    (lab.folder / "gate").write_text("")
