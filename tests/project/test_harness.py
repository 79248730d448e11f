"""The harness loses nothing of what a child prints."""

import subprocess


def test_lines_that_arrived_with_the_first_one_are_still_returned(lab):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    child = lab.start(["sh", "-c", r"printf 'first\nsecond\n'; cat; echo error >&2; exit 3"], **pipes)
    assert child.stdout.readline() == "first\n"
    assert (child.communicate("third\n", timeout=30), child.returncode) == (("second\nthird\n", "error\n"), 3)
