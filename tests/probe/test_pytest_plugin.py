"""The pytest plugin, in real runs of pytest on the CPU."""

import pytest
from harness.plugin_runs import check_limits, run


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
    assert "the size has no unit" in run(lab, "--vramscope", "--vramscope-max-peak=4")
