"""What users have stored goes on opening."""

import gzip
import socket
from pathlib import Path

import pytest
from harness import MIB

FOLDER = Path(__file__).parent.parent / "formats"
START = "import raw_cuda as cuda; cuda.start(); cuda.churn(cuda.pool(), 32, -64)"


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


def test_a_parked_processs_note_is_read(standin):
    script = standin.script(START, probe=False)
    standin.cli("park", script.pid, "--yes")
    next(standin.folder.glob("run/*.parked")).write_bytes((FOLDER / "note-1.json").read_bytes())
    assert standin.listed(script.pid)["parked"]["size_bytes"] == 550 * MIB
    assert standin.json("wake", script.pid)["restored_bytes"] == 550 * MIB
