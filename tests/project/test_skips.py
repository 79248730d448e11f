"""Which skips this suite allows, in real runs of pytest with its conftest.py."""

import shutil
import subprocess
import sys

import pytest
from harness.lab import ROOT, SITE

SUITE = """
import pytest
from harness.skips import *
@needs_version(False, "it is too old")
def test_marked(): pass
def test_version(): skip_for_version("it is too new")
def test_package(): require_package("no_such_package")
def test_program(): require_program("no-such-program")
@pytest.mark.skipif(True, reason="it takes root")
def test_other(): pass
"""
MODULE = "from harness.skips import *; require_package('no_such_module')"
REASONS = ["too old", "too new", "it takes root", "no_such_package", "no-such-program", "no_such_module"]


@pytest.mark.parametrize(
    ("flags", "allowed"),
    [("", 3), ("--allow-missing", 6), ("--real-driver", 6), ("--no-skips", 2), ("--no-skips --allow-missing -n1", 2)],
)
def test_a_skip_is_listed_or_is_a_failure(lab, flags, allowed):
    shutil.copy(ROOT / "tests/conftest.py", lab.folder)
    (lab.folder / "test_suite.py").write_text(SUITE)
    (lab.folder / "test_module.py").write_text(MODULE)
    command = [sys.executable, "-m", "pytest", "-rN", "--continue-on-collection-errors", *flags.split()]
    child = lab.start(command, stdout=subprocess.PIPE, PYTHONPATH=f"{SITE}:{ROOT}/tests")
    failures, _, listed = child.communicate()[0].partition("skipped tests")
    assert [reason for reason in REASONS if reason in listed] == REASONS[:allowed]
    assert [reason for reason in REASONS if reason in failures] == REASONS[allowed:]
    assert child.returncode == (allowed < len(REASONS))
