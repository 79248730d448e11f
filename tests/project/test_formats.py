"""What users have stored, and probes that are still running, go on working."""

import gzip
import json
import socket
from pathlib import Path

import pytest
from harness import MIB
from harness.wire import ask, connect

FOLDER = Path(__file__).parent.parent / "formats"
EXCHANGE = [json.loads(line) for line in (FOLDER / "probe-1.jsonl").read_text().splitlines()]
START = "import raw_cuda as cuda; cuda.start(); cuda.churn(cuda.pool(), 32, -64)"
OLD_PROBE = """
import json, os, socket, threading
replies = {{one["request"]["ask"]: one["reply"] for one in {}}}
listener = socket.socket(socket.AF_UNIX); os.makedirs("run", exist_ok=True); listener.bind("run/1-1.sock"); listener.listen()
def answer(link):
    for line in link: print(json.dumps(replies[json.loads(line)["ask"]]), file=link, flush=True)
def serve():
    while True: threading.Thread(target=answer, args=[listener.accept()[0].makefile("rw")], daemon=True).start()
threading.Thread(target=serve, daemon=True).start()
"""


def test_a_recording_opens_whole(lab):
    server = lab.serve(FOLDER / "recording-1.jsonl.gz", "--no-browser", command="open")
    (process,) = server.get("processes")["processes"]
    assert (process["name"], process["memory"][0]["in_use_bytes"]) == ("fit.ipynb", 32 * MIB)
    assert [event["kind"] for event in server.get("events")["events"]] == ["cell", "finding", "cell", "error", "action"]
    assert server.get(f"processes/{process['id']}/map")["devices"][0]["segments"]
    assert server.get(f"processes/{process['id']}/holders")["in_use_bytes"] == 32 * MIB
    assert lab.json("report", FOLDER / "recording-1.jsonl.gz")["findings"][0]["cause"] == "too_large"


# A server that writes will roll these old points up, and then keeps only the peak and the floor.
@pytest.mark.parametrize(("limit", "kept"), [("0", {614, 550, 0}), ("500MiB", {614, 0})])
def test_a_history_opens_whole(lab, limit, kept):
    file = lab.folder / f"history-{socket.gethostname()}.sqlite"
    file.write_bytes(gzip.decompress((FOLDER / "history-1.sqlite.gz").read_bytes()))
    server = lab.serve("--data-dir", ".", "--history-limit", limit)
    (past,) = server.get("history/processes")["processes"]
    assert (past["name"], past["peak_bytes"]) == ("fit.ipynb", 614 * MIB)
    history = server.get("history", process=past["id"], until=past["last_seen"] + 1)
    (series,) = (one for one in history["series"] if one["device"] == 0)
    assert {mib * MIB for mib in kept} <= {point["total_bytes"] for point in series["points"]}
    assert {"cell", "finding", "action", "exit"} <= {
        one["kind"] for one in server.get("events", process=past["id"])["events"]
    }
    assert [one["action"] for one in server.get("actions")["actions"]] == ["kill", "park", "empty_cache"]
    assert list(lab.folder.glob("*damaged*")) == []


def test_a_watcher_understands_an_old_probe(standin):
    script = standin.script(START + OLD_PROBE.format(EXCHANGE), probe=False)
    assert standin.ledger(script.pid)["cached_bytes"] == 64 * MIB
    assert standin.json("holders", script.pid)["in_use_bytes"] == 32 * MIB
    assert standin.json("empty-cache", script.pid)["freed_bytes"] == 64 * MIB
    server = standin.serve()
    assert server.get(f"processes/{server.process_of(script.pid)['id']}/map")["devices"][0]["segments"]


def test_a_probe_understands_an_old_watcher(standin):
    link = connect(standin, standin.script(START).pid)
    for one in EXCHANGE:
        request = dict(one["request"])
        ((kind, old),), reply = one["reply"].items(), ask(link, request.pop("ask"), **request)
        assert set(old[0] if isinstance(old, list) else old) <= set(
            reply[kind][0] if isinstance(old, list) else reply[kind]
        )


def test_a_parked_processs_note_is_read(standin):
    script = standin.script(START, probe=False)
    standin.cli("park", script.pid, "--yes")
    next(standin.folder.glob("run/*.parked")).write_bytes((FOLDER / "note-1.json").read_bytes())
    assert standin.listed(script.pid)["parked"]["size_bytes"] == 550 * MIB
    assert standin.json("wake", script.pid)["restored_bytes"] == 550 * MIB
