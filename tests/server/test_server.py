"""The server: access control, bad requests, the stream, and how it starts."""

import fcntl
import signal
import socket
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest
from harness import MIB, until
from harness.parts import records
from websockets.exceptions import InvalidStatus

START = "import raw_cuda as cuda; cuda.start()\n"


def assert_problem(response, status, fix):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/problem+json")
    assert response.json()["status"] == status
    assert fix in response.json()["detail"]


def test_every_route_in_the_document_needs_the_token(standin):
    server = standin.serve()
    paths = server.get("openapi.json")["paths"]
    routes = [(method, path.replace("{id}", "1-1")) for path, methods in paths.items() for method in methods]
    assert len(routes) == 29
    for method, path in [*routes, ("get", "/api/v1/openapi.json")]:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": f"Basic {server.token}"}):
            assert_problem(
                httpx.request(method, server.url + path, headers=headers, trust_env=False), 401, "Bearer TOKEN"
            )
    assert httpx.get(f"{server.url}/api/v1/devices?token={server.token}", trust_env=False).status_code == 401
    assert httpx.get(f"{server.url}/healthz", trust_env=False).status_code == 200


def test_the_document_defines_every_schema_that_it_names(standin):
    response = standin.serve().http.get("openapi.json")
    named = {part.partition('"')[0] for part in response.text.split("#/components/schemas/")[1:]}
    assert {"Problem", "Ledger", "Action"} <= named <= set(response.json()["components"]["schemas"])


def test_a_foreign_host_or_origin_is_refused_unless_it_is_named(standin):
    server = standin.serve("--allow-host", "hub.example")
    for headers in ({"Host": "other.example"}, {"Origin": "http://other.example"}, {"Origin": "http://127.0.0.1:1"}):
        assert_problem(server.http.get("devices", headers=headers), 403, "--allow-host")
    for headers in (
        {"Host": "localhost:9"},
        {"Origin": server.url},
        {"Host": "hub.example", "Origin": "https://hub.example"},
    ):
        assert server.http.get("devices", headers=headers).status_code == 200
    with pytest.raises(InvalidStatus, match="403"), server.stream(origin="http://other.example"):
        pass


def test_an_answer_that_comes_before_the_body_says_that_the_connection_closes(standin):
    server = standin.serve()
    refusals = [("/api/v1/cleanup", "wrong", 401), ("/api/v1/devices", server.token, 405), ("/api/v1/no", "", 404)]
    for path, token, status in refusals:
        with closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
            connection.request("POST", path, headers={"Authorization": f"Bearer {token}", "Content-Length": "2"})
            answer = connection.getresponse()
            assert (answer.status, answer.will_close) == (status, True)
    read_whole = [server.http.post("cleanup", json={}), server.http.post("cleanup", content="{")]
    assert [(one.status_code, one.headers.get("connection")) for one in read_whole] == [(200, None), (400, None)]


def test_a_read_only_server_looks_and_does_not_act(standin):
    script, server = standin.script(START), standin.serve("--read-only")
    assert_problem(server.act(script.pid, "kill"), 403, "--read-only")
    assert server.get(f"processes/{server.process_of(script.pid)['id']}/holders")["holders"] == []
    assert script.process.poll() is None


def test_malformed_requests_get_the_cause_and_the_fix(standin):
    script, server = standin.script(START), standin.serve()
    process = f"processes/{server.process_of(script.pid)['id']}"
    for body, status, fix in [
        (b"", 400, "openapi.json"),
        (b"[" * 10000, 400, "openapi.json"),
        (b'{"action": "explode"}', 400, "`empty_cache`"),
        (b'{"action": "kill", "dryrun": true}', 400, "`dry_run`"),
        (b'{"action": "drop"}', 400, "needs a holder"),
        (b'{"action": "reset", "device": "cuda:0"}', 400, "vramscope ps"),
        (b'{"action": "reset", "device": 9}', 404, "0, 1, cpu"),
        (b" " * 300000, 413, "262144 bytes"),
    ]:
        assert_problem(server.http.post(f"{process}/actions", content=body), status, fix)
    for path, status, fix in [
        (f"processes/{script.pid}", 404, "not the PID"),
        ("processes/%ff", 400, "openapi.json"),
        (f"{process}/holders?device=x", 400, "not a device"),
        ("history?since=yesterday", 400, "since"),
        ("actions/x", 404, "no such action"),
        (f"{process}/actions", 405, "openapi.json"),
        ("stream", 400, "upgrade"),
        ("nothing", 404, "openapi.json"),
    ]:
        assert_problem(server.http.get(path), status, fix)
    assert script.process.poll() is None


def test_devices_are_joined_by_uuid_whatever_cuda_calls_them(standin):
    script = standin.script(START + "cuda.churn(cuda.pool(), -64)", CUDA_VISIBLE_DEVICES="1")
    server = standin.serve()
    process = server.process_of(script.pid, lambda one: one["memory"][0]["cached_bytes"])
    assert [(ledger["device"], ledger["cached_bytes"]) for ledger in process["memory"]] == [(1, 64 * MIB)]
    assert [part["device"] for part in server.get(f"processes/{process['id']}/map")["devices"]] == [1]
    assert [device["unattributed_bytes"] for device in server.get("devices")["devices"]] == [9 * MIB] * 2
    freed = [
        standin.json("empty-cache", script.pid, "--device", device)["freed_bytes"] for device in (0, "gpu-A1A1A1A1")
    ]
    assert freed == [0, 64 * MIB]


def test_a_process_on_the_second_device_gets_no_context_on_the_first(standin):
    script = standin.script("import raw_cuda; raw_cuda.start(1); raw_cuda.allocate(8)")
    standin.cli("empty-cache", script.pid)
    assert (standin.ledger(script.pid)["device"], standin.nvml(script.pid, 0)) == (1, 0)


def test_without_nvmls_figure_the_rows_still_show_and_the_allocator_counts(standin):
    (standin.folder / "driver/no-figures").touch()
    script = standin.script(START + "cuda.churn(cuda.pool(), -64)")
    ledger = standin.ledger(script.pid)
    assert (ledger["total_bytes"], ledger["cached_bytes"], ledger["context_bytes"]) == (None, 64 * MIB, None)
    assert "unknown" in standin.cli("ps")
    report = standin.json("empty-cache", script.pid)
    assert (report["freed_bytes"], report["measured_by"]) == (64 * MIB, "allocator")


def test_a_pid_from_another_namespace_is_not_pinned_on_a_stranger(standin):
    stranger = standin.script(probe=False)
    device = standin.folder / f"driver/{stranger.pid}.d/dev/nvidia0"
    device.parent.mkdir(parents=True)
    fcntl.flock(standin.cleanups.enter_context(device.open("w")), fcntl.LOCK_EX)
    (standin.folder / f"driver/{stranger.pid}").write_text(f"{700 * MIB} 0")
    assert standin.listed(stranger.pid) is None
    assert standin.serve().get("devices")["devices"][0]["unattributed_bytes"] == 709 * MIB


def test_a_stopped_process_affects_only_its_own_row(standin):
    stopped, running, server = standin.script(START), standin.script(START), standin.serve()
    server.process_of(stopped.pid)
    stopped.process.send_signal(signal.SIGSTOP)
    assert "SIGCONT" in server.process_of(stopped.pid, lambda one: one["probe_trouble"])["probe_trouble"]
    running.run("cuda.allocate(32)")
    assert (
        server.process_of(running.pid, lambda one: one["memory"][0]["unclaimed_bytes"] == 32 * MIB)["probe_trouble"]
        is None
    )
    stopped.process.send_signal(signal.SIGCONT)
    server.process_of(stopped.pid, lambda one: one["probe_trouble"] is None)


def test_the_server_and_the_process_outlive_each_other(standin):
    script, first = standin.script(START), standin.serve()
    first.process_of(script.pid)
    first.process.kill()
    script.run("cuda.allocate(32)")
    second = standin.serve()
    process = second.process_of(script.pid)
    script.process.kill()
    until(lambda: second.get("processes") == {"processes": []})
    assert_problem(second.http.get(f"processes/{process['id']}/map"), 404, "exited")
    assert second.get("events", process=process["id"])["events"][-1]["kind"] == "exit"
    series = [one for one in second.get("history", process=process["id"])["series"] if one["device"] == 0]
    assert [point["total_bytes"] for point in series[0]["points"]][-2:] == [550 * MIB, 0]


def test_a_viewer_that_stalls_holds_up_nobody_and_is_skipped_ahead(lab):
    kernel, server = lab.kernel(), lab.serve()
    server.process_of(kernel.pid)
    narrow = socket.socket()
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    narrow.connect(("127.0.0.1", server.port))
    with (
        server.stream(sock=narrow, max_queue=1, ping_interval=None) as stalled,
        server.stream(max_queue=None) as lively,
    ):
        # Far more events than the stalled viewer's buffers and its backlog hold.
        kernel.run("import time; from vramscope._native import cell_ended")
        for number in range(200):
            # The probe keeps few events, so each batch waits until the server has passed on the last.
            kernel.run(f"for error in [None] * 249 + ['Batch{number}']: cell_ended(1, time.time(), None, error)")
            assert any(record.get("name") == f"Batch{number}" for record in records(lively))
        kernel.run("1 / 0", may_fail=True)
        assert any(record.get("name") == "ZeroDivisionError" for record in records(lively))
        feed = records(stalled)
        assert next(record for record in feed if record["type"] == "dropped")["count"] > 0
        assert next(feed)["type"] == "state"


def test_a_quiet_kernel_becomes_idle_and_a_cell_ends_that(lab):
    kernel, server = lab.kernel(), lab.serve()
    server.process_of(kernel.pid, lambda process: process["idle_since"])
    with kernel.busy():
        assert server.process_of(kernel.pid, lambda process: process["cell_running"])["idle_since"] is None


def test_a_taken_default_port_gives_the_next_and_a_chosen_one_an_error(lab):
    first, second = lab.serve(port=None), lab.command("serve")
    assert f"Port 8642 is taken, so this server uses {first.port + 1}" in second.stderr.readline()
    assert "--port 0" in lab.fails("serve", "--port", first.port)


def test_over_ssh_it_prints_the_tunnel(standin):
    server = standin.serve(SSH_CONNECTION="192.0.2.1 50000 192.0.2.9 2222", USER="ada")
    assert f"ssh -N -L {server.port}:127.0.0.1:{server.port} -p 2222 ada@192.0.2.9" in server.process.stdout.readline()


def test_the_token_is_given_kept_or_made(lab):
    assert lab.serve(VRAMSCOPE_TOKEN=" given\r\n").token == "given"
    assert lab.serve("--data-dir", "data").token == lab.serve("--data-dir", "data").token
    assert (lab.folder / "data/token").stat().st_mode & 0o777 == 0o600
    assert lab.serve().token != lab.serve().token
    assert "no spaces" in lab.fails("serve", VRAMSCOPE_TOKEN="two words")
