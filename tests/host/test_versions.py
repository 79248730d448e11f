"""A process whose probe speaks another protocol shows its total, says why, and is sent nothing but a status request."""

import json

import pytest
from harness import MIB
from harness.lab import ROOT

EXCHANGE = [json.loads(line) for line in (ROOT / "tests/formats/probe-1.jsonl").read_text().splitlines()]
(OLDER,) = (one["reply"] for one in EXCHANGE if one["request"]["ask"] == "status")
# Nothing but these two fields is known of a later protocol.
NEWER = {"status": {"protocol": 99, "version": "9.0.0", "waiting": "the moon", "events": {}}, "more": 1}
PROBE = """
import raw_cuda as cuda; cuda.start(); cuda.churn(cuda.pool(), 32, -64)
import json, os, socket, threading
name = "run/%d-%s.sock" % (os.getpid(), open("/proc/self/stat").read().split()[21])
listener = socket.socket(socket.AF_UNIX); os.makedirs("run", exist_ok=True); listener.bind(name); listener.listen()
asked = []
def answer(link):
    for line in link: asked.append(json.loads(line)["ask"]); print(json.dumps({!r}), file=link, flush=True)
def serve():
    while True: threading.Thread(target=answer, args=[listener.accept()[0].makefile("rw")], daemon=True).start()
threading.Thread(target=serve, daemon=True).start()
"""


@pytest.mark.parametrize(
    ("status", "version", "fix"),
    [(OLDER, "0.1.0", "restart the process, or use vramscope 0.1.0"), (NEWER, "9.0.0", ": use vramscope 9.0.0")],
)
def test_a_probe_of_another_protocol_is_named_and_not_used(standin, status, version, fix):
    script = standin.script(PROBE.format(status), probe=False)
    listed = standin.listed(script.pid)
    why, (ledger,) = listed["probe_trouble"], listed["memory"]
    assert f"from vramscope {version}" in why
    assert fix in why
    assert (listed["attached"], ledger["total_bytes"], ledger["cached_bytes"]) == (False, 614 * MIB, None)
    for command in ("ps", "ps --device cpu", "doctor"):
        output = " ".join(standin.cli(*command.split()).split())
        assert why in output
        assert "vramscope attach" not in output
    for command in ("holders", "owners", "peak", "attach", "empty-cache"):
        assert why in standin.fails(command, script.pid), command

    server = standin.serve()
    found = server.process_of(script.pid, lambda process: process["probe_trouble"] == why)
    assert found["memory"][0]["total_bytes"] == 614 * MIB
    assert server.http.post(f"processes/{found['id']}/actions", json={"action": "reclaim"}).json()["detail"] == why
    assert server.http.post(f"processes/{found['id']}/attach").json()["detail"] == why
    assert set(script.value("asked")) == {"status"}
    assert standin.nvml(script.pid) == 614 * MIB


def test_cleanup_spares_it_and_says_why(standin):
    script = standin.script(PROBE.format(OLDER), probe=False)
    report = standin.json("cleanup", "--up-to", "kill", "--idle", "0s", "--yes")
    assert (report["steps"], [one["pid"] for one in report["spared"]]) == ([], [script.pid])
    assert "vramscope 0.1.0" in report["spared"][0]["reason"]
    assert script.value("1 + 1") == 2


def test_what_needs_no_probe_still_works(standin):
    script = standin.script(PROBE.format(OLDER), probe=False)
    assert standin.json("park", script.pid, "--yes")["freed_bytes"] == 614 * MIB
    assert standin.json("wake", script.pid)["restored_bytes"] == 614 * MIB
    assert standin.json("kill", script.pid, "--yes")["freed_bytes"] == 614 * MIB
