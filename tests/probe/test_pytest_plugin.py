"""The pytest plugin, in real runs of pytest on the CPU."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest
from harness.lab import SITE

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


@pytest.mark.parametrize("flags", [(), ("-n", "2", "--dist", "loadscope")], ids=["alone", "xdist"])
def test_it_fails_the_tests_past_their_limits_and_no_others(lab, flags):
    check_limits(lab, "--vramscope-device=cpu", *flags)


FIRST_TEST = """
import gc, weakref, torch
gc.disable()
KEPT, BY_KEY = [], weakref.WeakKeyDictionary()
class Key: pass
def test_first(): key = Key(); key.own = key; {}
def test_collections(): print("alive:", sum(type(one) is Key for one in gc.get_objects()))
"""


@pytest.mark.parametrize(
    ("statement", "summary", "keys_alive"),
    [
        ("KEPT.append(bytes(4 << 20))", "No test left", 1),
        ("key.value = torch.ones(1 << 20)", "No test left", 0),
        ("BY_KEY[key] = torch.ones(1 << 20)", "No test left", 0),
        ("KEPT.append(torch.ones(1 << 20))", "4 MiB  test_suite.py::test_first", 0),
    ],
    ids=["no array", "garbage", "keyed by garbage", "leak"],
)
def test_a_first_test_leads_to_a_collection_only_if_an_array_is_left(lab, statement, summary, keys_alive):
    text = run(lab, "--vramscope", "--vramscope-device=cpu", "-s", suite=FIRST_TEST.format(statement))
    assert summary in text
    assert f"alive: {keys_alive}" in text


def test_it_is_inert_without_its_flag_and_refuses_a_bad_size(lab):
    text = run(lab, "--vramscope-max-leak=0", "--strict-markers")
    assert "1 failed, 9 passed" in text
    assert "left memory" not in text
    assert not (lab.folder / "run").exists()
    assert "it has no unit" in run(lab, "--vramscope", "--vramscope-max-peak=4")
