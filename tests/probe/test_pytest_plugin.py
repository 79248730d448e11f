"""The pytest plugin, in real runs of pytest on the CPU."""

import pytest
from harness.plugin_runs import check_limits, run

ON_CPU = ("--vramscope", "--vramscope-device=cpu")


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
    text = run(lab, "-o", "addopts=--vramscope-max-leak=0", "--strict-markers")
    assert "1 failed, 9 passed" in text
    assert "left memory" not in text
    assert not (lab.folder / "run").exists()
    assert "the size has no unit" in run(lab, "--vramscope", "--vramscope-max-peak=4")


def test_a_limit_on_the_command_line_needs_the_flag(lab):
    assert "is checked only with --vramscope" in run(lab, "--vramscope-max-peak", "1GiB")


CACHES = """
import functools, torch, library
@functools.cache
def load(): return torch.ones(1 << 22)
def test_own(): load()
def test_librarys(): library.CACHE[0] = torch.ones(1 << 21)
"""


def test_the_users_own_cache_is_a_leak_and_a_librarys_first_growth_is_listed_apart(lab):
    text = run(lab, *ON_CPU, "--vramscope-max-leak=4MiB", suite=CACHES)
    leaks, _, caches = text.partition("first to fill a library's cache")
    assert "16 MiB  test_suite.py::test_own" in leaks and "8 MiB  test_suite.py::test_librarys" in caches
    assert "1 failed, 1 passed" in text


OUTCOMES = """
import unittest, pytest
tries = []
@pytest.fixture(scope="session")
def broken():
    yield
    raise OSError("no teardown")
@pytest.mark.flaky(reruns=2)
def test_flaky(broken): tries.append(1); assert len(tries) == 2
def test_fails(): assert False
@pytest.mark.xfail
def test_expected(): assert False
@pytest.mark.xfail
def test_unexpected(): pass
def test_skipped(): pytest.skip()
def test_parts(subtests):
    for n in range(2):
        with subtests.test(n=n): assert n
class TestOld(unittest.TestCase):
    def test_method(self): pass
"""


@pytest.mark.parametrize("flags", [(), ("-x",), ("-x", "-p", "no:rerunfailures", "-k", "not parts")], ids=str)
def test_no_outcome_changes_beside_other_plugins(lab, flags):
    def outcomes(*more):
        text = run(lab, "-rA", *flags, *more, suite=OUTCOMES)
        assert "Traceback (most recent call last)" not in text
        return text.partition("short test summary")[2].rpartition(" in ")[0].replace("=", ""), lab.children[-1].wait()

    assert outcomes() == outcomes(*ON_CPU) == outcomes(*ON_CPU, "--vramscope-max-leak=1GiB")


@pytest.mark.parametrize("flags", [(), ("-p", "no:rerunfailures")], ids=str)
def test_a_leak_fails_the_run_though_the_test_is_marked_xfail(lab, flags):
    suite = "\nimport pytest, torch\nKEPT = []\n@pytest.mark.xfail\ndef test_it(): KEPT.append(torch.ones(1 << 22))"
    assert "1 failed" in run(lab, *ON_CPU, "--vramscope-max-leak=1MiB", *flags, suite=suite)
    assert lab.children[-1].wait() == 1


def test_a_peak_limit_that_nothing_could_measure_fails_the_run(standin):
    suite = "\ndef test_it(): pass"
    text = run(standin, "--vramscope", "--vramscope-device=0", "--vramscope-max-peak=1GiB", suite=suite)
    assert ("No peak could be measured" in text, standin.children[-1].wait()) == (True, 1)


SLOW_SEARCH = """
import time, numpy, vramscope
search = vramscope.holders
vramscope.holders = lambda device: time.sleep(1.5) or search(device)
KEPT = []
def test_keeps(): KEPT.append(numpy.ones(1 << 20))
def test_hangs(): time.sleep(60)
"""


def test_a_search_does_not_count_against_a_tests_timeout(lab):
    text = run(lab, *ON_CPU, "--timeout=1", suite=SLOW_SEARCH)
    assert ("1 failed, 1 passed" in text, "FAILED test_suite.py::test_hangs" in text) == (True, True), text


def test_an_error_in_a_finalizer_of_garbage_fails_no_other_test_and_is_still_reported(lab):
    suite = "\nimport numpy\ndef test_cycle(): a = [open(__file__), numpy.ones(1 << 20)]; a.append(a)\ndef test_next(): pass"
    text = run(lab, *ON_CPU, "-W", "error", suite=suite)
    assert ("2 passed" in text, "ERROR" in text, "unclosed file" in text) == (True, False, True), text
