"""History in SQLite: what outlasts a server, and what a damaged file or a full disk does."""

import resource
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
from harness import MIB, until

START = "import raw_cuda as cuda; cuda.start(); cuda.churn(cuda.pool(), 32, -64)"


def file_of(lab):
    return until(lambda: next(lab.folder.glob("state/vramscope/history-*.sqlite"), None))


def wait_until_written(lab):
    asked = time.time()
    with closing(sqlite3.connect(file_of(lab))) as database:
        until(lambda: database.execute("PRAGMA user_version").fetchone()[0])
        until(lambda: database.execute("SELECT seen FROM clock").fetchone()[0] > 1000 * asked)


def totals(server, process):
    (series,) = (one for one in server.get("history", process=process)["series"] if one["device"] == 0)
    return [point["total_bytes"] and point["total_bytes"] // MIB for point in series["points"]]


def test_the_last_minutes_have_every_change(standin):
    script, server = standin.script("import raw_cuda as cuda; cuda.start()"), standin.serve()
    process, expected = server.process_of(script.pid, lambda one: one["memory"])["id"], range(618, 1218, 100)
    for total in expected:
        script.run("cuda.allocate(100)")
        until(lambda total=total: totals(server, process)[-1] == total)
    assert set(totals(server, process)) >= set(expected)
    wait_until_written(standin)
    assert set(totals(server, process)) >= set(expected)


def test_a_killed_server_keeps_timelines_exited_processes_and_every_action(standin):
    gone, living, first = standin.script(START), standin.script(START), standin.serve()
    ids = [first.process_of(script.pid)["id"] for script in (gone, living)]
    gone.run("cuda.allocate(1000); import vramscope; vramscope.empty_cache()")
    until(lambda: 1550 in totals(first, ids[0]) and first.get("events")["events"])
    assert first.act(gone.pid, "kill").status_code == 200
    until(lambda: totals(first, ids[0])[-1] == 0)
    wait_until_written(standin)
    assert first.act(living.pid, "empty_cache").status_code == 200
    first.process.kill()
    assert file_of(standin).stat().st_mode & 0o777 == 0o600

    second = standin.serve()
    wait_until_written(standin)
    assert max(totals(second, ids[0])) >= 1550
    assert totals(second, ids[0])[-1] == 0
    seen = totals(second, ids[1])
    assert (seen[0], None in seen, seen[-1]) == (614, True, 550)
    (past,) = second.get("history/processes")["processes"]
    assert (past["id"], past["name"], past["peak_bytes"] >= 1550 * MIB) == (ids[0], "puppet.py", True)
    assert [event.get("action", event["kind"]) for event in second.get("events", process=ids[0])["events"]] == [
        "empty_cache",
        "kill",
        "exit",
    ]
    log = second.get("actions")["actions"]
    assert [(one["action"], one["state"]) for one in log] == [
        ("empty_cache", "done"),
        ("kill", "done"),
        ("empty_cache", "done"),
    ]
    assert (log[0]["freed_bytes"], log[2]["by"]) == (64 * MIB, "the process itself")
    assert log[0]["by"].endswith("by the page or the API from 127.0.0.1")
    assert standin.json("log")["actions"] == log


def test_the_command_line_logs_with_no_server_and_failures_too(standin):
    script = standin.script(START)
    standin.cli("empty-cache", script.pid, "--dry-run")
    assert "No action is logged" in standin.cli("log")
    standin.cli("empty-cache", script.pid)
    standin.fails("wake", standin.script(probe=False).pid)
    first, second = standin.cli("log").splitlines()
    assert "by the command line  freed 64 MiB" in first
    assert "failed: PID" in second


def test_a_second_server_takes_over_the_writing(standin):
    first = standin.serve()
    wait_until_written(standin)
    standin.serve()
    first.process.kill()
    first.process.wait()
    wait_until_written(standin)
    assert list(file_of(standin).parent.glob("*damaged*")) == []


@pytest.mark.parametrize("harm", ["header", "middle", "foreign"])
def test_a_damaged_file_is_set_aside_as_it_is(standin, harm):
    first = standin.serve()
    wait_until_written(standin)
    first.process.kill()
    first.process.wait()
    file = file_of(standin)
    with closing(sqlite3.connect(file)) as database:
        database.execute("PRAGMA application_id = 7" if harm == "foreign" else "SELECT * FROM clock").fetchall()
    content = bytearray(file.read_bytes())
    if harm != "foreign":
        start = 0 if harm == "header" else 3 * 4096
        content[start : start + 9000] = b"\xff" * 9000
    file.write_bytes(content)
    second = standin.serve()
    aside = until(lambda: list(file.parent.glob("*.damaged-*[0-9]")))
    wait_until_written(standin)
    assert [one.read_bytes() for one in aside] == [content]
    assert second.get("history")["series"]


def test_a_newer_file_is_left_alone(standin):
    standin.cli("empty-cache", standin.script(START).pid)
    with closing(sqlite3.connect(file_of(standin))) as database:
        database.execute("PRAGMA user_version = 9")
    before = file_of(standin).read_bytes()
    assert "Upgrade vramscope" in standin.serve(stderr=subprocess.PIPE).process.stderr.readline()
    assert file_of(standin).read_bytes() == before


def test_when_nothing_can_be_written_the_live_view_and_actions_go_on(standin):
    script, server = standin.script(START), standin.serve(stderr=subprocess.PIPE)
    wait_until_written(standin)
    failing = lambda: "vramscope_history_failing 1\n" in server.http.get(f"{server.url}/metrics").text  # noqa: E731
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    until(failing)
    script.run("cuda.allocate(100)")
    process = server.process_of(script.pid, lambda process: process["memory"][0]["total_bytes"] == 714 * MIB)
    report = server.act(script.pid, "empty_cache").json()
    assert (report["freed_bytes"], "could not be logged" in report["notes"][-1]) == (64 * MIB, True)
    assert 714 in totals(server, process["id"])
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    until(lambda: not failing())
    assert [one["action"] for one in server.get("actions")["actions"]] == ["empty_cache"]
