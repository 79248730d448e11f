"""Runs a small suite under vramscope's pytest plugin, on the CPU or on a GPU."""

import subprocess
import sys
from xml.etree import ElementTree

from .lab import SITE

SUITE = """
import pytest, torch, library
ones = lambda mib: torch.ones(mib << 18, device=DEVICE)
KEPT = []
@pytest.fixture(scope="session")
def model(): return ones(32)
@pytest.fixture(scope="class")
def wide(): return ones(64)
@pytest.fixture
def own(): return ones(16)
def test_with_fixtures(model, own): assert (model[:9] @ own[:9]) == 9
def test_first_use(): library.CACHE.setdefault(0, ones(24))
def test_cycle(): cycle = [ones(20)]; cycle.append(cycle)
def test_leaks(): KEPT.append(ones(12))
def test_fails(): held = ones(40); assert held is None
def test_clean(): pass
def test_tall(): assert ones(200)[0]
@pytest.mark.vramscope(max_leak="20 mib", max_peak="1GiB")
def test_allowed(): KEPT.append(ones(10)); ones(150)
class TestWide:
    def test_first(self, wide): pass
    def test_hidden_by_the_fixtures_end(self, wide): KEPT.append(ones(8))
"""


def run(lab, *flags, device="cpu", suite=SUITE):
    (lab.folder / "site-packages").mkdir(exist_ok=True)
    (lab.folder / "site-packages/library.py").write_text("CACHE = {}")
    (lab.folder / "test_suite.py").write_text(f"DEVICE = {device!r}{suite}")
    command = [sys.executable, "-m", "pytest", "--junitxml=out.xml", "test_suite.py", *flags]
    child = lab.start(command, None, subprocess.PIPE, subprocess.STDOUT, PYTHONPATH=f"{SITE}:site-packages")
    return child.communicate()[0]


def check_limits(lab, *flags, device="cpu"):
    text = run(lab, "--vramscope", "--vramscope-max-leak=4MiB", "--vramscope-max-peak=100MiB", *flags, device=device)
    cases = {case.get("name"): case for case in ElementTree.parse(lab.folder / "out.xml").iter("testcase")}
    failed = {name for name, case in cases.items() if case.find("failure") is not None}
    assert failed == {"test_leaks", "test_fails", "test_tall", "test_hidden_by_the_fixtures_end"}, text
    left = {
        name: it.get("value")
        for name, case in cases.items()
        for it in case.iter("property")
        if "leak" in it.get("name")
    }
    assert sorted(int(size) >> 20 for size in left.values()) == [8, 10, 12], text
    assert "test_suite.KEPT" in cases["test_leaks"].find("failure").text
    assert "test_tall" in text.partition("The highest peaks")[2].splitlines()[1]
