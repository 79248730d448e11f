"""Today's watchers and probes beside those of the last release, and beside ones from the future."""

import json
import re

import pytest
from harness import MIB, until
from harness.lab import ROOT
from test_formats import EXCHANGE, OLD_PROBE, START

RELEASED = ROOT / "build/released/bin"
CPU = ("--device", "cpu")
SETUP = "import numpy, types, vramscope\ndef big(): return numpy.ones(2**20)\ncfg = types.SimpleNamespace(rows=[big()], table=big())"


@pytest.fixture
def old(lab):
    """The environment in which `vramscope` is the last release."""
    if not RELEASED.exists():
        pytest.skip("`make released` builds the last release")
    return {"PATH": f"{RELEASED}:{lab.environment['PATH']}"}


def test_a_released_watcher_reads_a_probe_that_clears_and_has_tasks(lab, old):
    kernel = lab.kernel()
    kernel.run(
        SETUP
        + "\nimport asyncio\nasync def wait(held): await asyncio.Event().wait()\ntask = asyncio.ensure_future(wait(big()))"
    )
    server = lab.serve(**old)
    server.process_of(kernel.pid)
    with kernel.busy():
        command = lab.command("clear", kernel.pid, "cfg.rows", *CPU, "--yes")
        assert "the running cell" in command.stderr.readline()
        listed = lab.listed(kernel.pid, **old)
        assert (listed["attached"], listed["probe_trouble"], listed["waiting"]) == (True, None, [])
    assert command.communicate()[0].startswith("Freed 8 MiB")
    until(lambda: "other" in [event["kind"] for event in server.get("events")["events"]])
    kinds = {
        holder["id"].partition(":")[0]: holder["kind"]
        for holder in lab.json("holders", kernel.pid, *CPU, **old)["holders"]
    }
    assert kinds["task"] == "thread"
    assert lab.json("drop", kernel.pid, "cfg", *CPU, "--yes", **old)["freed_bytes"] == 8 * MIB


def test_a_released_probe_is_not_asked_what_it_would_misunderstand(lab, old):
    kernel = lab.kernel(attach=False)
    lab.cli("attach", kernel.pid, **old)
    kernel.run(SETUP + "; cfg.table = numpy.ones(2**22)")
    holder = lab.holders(kernel.pid)[0]
    assert (holder["path"], holder["prevention"]) == ("cfg.table", None)
    assert "del " in lab.json("holders", kernel.pid, *CPU, **old)["holders"][0]["prevention"]
    assert "cfg.table" in lab.cli("holders", kernel.pid, *CPU)
    for action, part in [("clear", "cfg.rows"), ("drop", "cfg.table")]:
        assert "needs a newer probe" in lab.fails(action, kernel.pid, part, *CPU, "--yes")
    assert "A restart gives it a new one" in lab.cli("doctor")
    assert lab.json("holders", kernel.pid, *CPU, "--growth", "0s")["holders"][0]["growth_bytes"] == 0
    assert lab.json("drop", kernel.pid, "cfg", *CPU, "--yes")["freed_bytes"] == 40 * MIB


def future_probe(lab, **status):
    exchange = json.loads(
        re.sub(r'"state": "\w+"', '"state": "paused"', json.dumps(EXCHANGE).replace("empty_cache", "shrink"))
    )
    for one in exchange:
        one["reply"].get("status", {}).update(status)
    return lab.script(START + OLD_PROBE.format(exchange), probe=False)


def test_what_a_newer_probe_says_is_shown_as_unknown(standin):
    script = future_probe(
        standin,
        waiting=[{"id": "9", "action": "shrink", "waiting_for": "the moon"}],
        leaks=[{"kind": "mould", "summary": "It is damp.", "row": "cellar"}],
        stacks="sampled",
        events=[[1.0, {"kind": "action", "action": "shrink", "freed_bytes": 1}]],
    )
    listed = standin.listed(script.pid)
    assert (listed["memory"][0]["cached_bytes"], listed["waiting"][0]["action"]) == (64 * MIB, "unknown")
    assert [(finding["kind"], finding["summary"]) for finding in listed["findings"]] == [("other", "It is damp.")]
    assert "state is unknown" in standin.fails("empty-cache", script.pid)
    assert standin.serve().act(script.pid, "shrink").status_code == 400


def test_a_probe_that_cannot_speak_this_protocol_is_named_and_not_acted_on(standin):
    script = future_probe(standin, protocol=99)
    assert "protocol 99" in standin.listed(script.pid)["probe_trouble"]
    assert "Upgrade vramscope" in standin.fails("empty-cache", script.pid)
