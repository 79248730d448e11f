"""Each fault affects only its own row, and no request gets a 5xx."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import schemathesis
from harness import MIB, until
from harness.snapshots import unpacked
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

START = "import raw_cuda as cuda; cuda.start({})\n"


def assert_followed(server, script):
    """Its row keeps up with it."""
    for _ in range(3):
        before = server.process_of(script.pid, lambda one: one["memory"][0]["unclaimed_bytes"] is not None)["memory"][
            0
        ]["unclaimed_bytes"]
        script.run("cuda.allocate(32)")
        after = server.process_of(
            script.pid, lambda one, before=before: one["memory"][0]["unclaimed_bytes"] == before + 32 * MIB
        )
        assert after["probe_trouble"] is None


IMPOSTOR = """
import os, socket, threading
listener = socket.socket(socket.AF_UNIX); os.chdir(os.environ["VRAMSCOPE_RUN_DIR"]); listener.bind("1-1.sock"); listener.listen()
def serve():
    while True:
        link = listener.accept()[0]; asked.append(link.recv(9999))
        try:
            while True: link.sendall({!r} * {})
        except OSError: pass
asked = []; threading.Thread(target=serve, daemon=True).start()
"""
HUGE = {"library": "x", "in_use_bytes": 2**64 - 1, "cached_bytes": 2**64 - 1, "stranded_bytes": 1}
READING = {"uuid": "none", "ordinal": 9, "shares": [HUGE] * 2, "unclaimed_bytes": 2**64 - 1}
STATUS = b'{"status": {"protocol": 4, "version": "0"}}\n'
RUBBISH = {
    "bytes": (b"\xff\x00\n", 1),
    "no end": (b"[", 2**16),
    "unasked": (STATUS, 999),
    "huge figures": (STATUS + json.dumps({"readings": [[READING], None]}).encode() + b"\n", 1),
}


@pytest.mark.parametrize("rubbish", RUBBISH)
def test_a_probe_that_sends_rubbish(standin, rubbish):
    sound, server = standin.script(START.format(0)), standin.serve()
    impostor = standin.script(START.format(0) + IMPOSTOR.format(*RUBBISH[rubbish]), probe=False)
    until(lambda: impostor.value("len(asked)") > 1)
    assert_followed(server, sound)
    assert server.process_of(impostor.pid, bool)["memory"][0]["total_bytes"] == 518 * MIB
    assert server.http.get(f"{server.url}/metrics").status_code == 200


def test_a_probe_whose_program_holds_the_interpreter(standin):
    slow, sound, server = standin.script(START.format(0)), standin.script(START.format(0)), standin.serve()
    slow.send("import ctypes; ctypes.PyDLL(None).sleep(60)")
    assert (
        "waiting for the interpreter" in server.process_of(slow.pid, lambda one: one["probe_trouble"])["probe_trouble"]
    )
    assert_followed(server, sound)


@pytest.mark.parametrize("fault", ["hang", "fail"])
def test_a_driver_call_that_hangs_or_fails(standin, fault):
    hit, sound, server = standin.script(START.format(0)), standin.script(START.format(1)), standin.serve()
    server.process_of(hit.pid)
    (standin.folder / f"driver/{fault}-0").touch()
    server.process_of(hit.pid, lambda one: one["memory"][0]["total_bytes"] is None)
    assert [device["used_bytes"] is None for device in server.get("devices")["devices"]] == [True, False]
    assert_followed(server, sound)
    assert standin.ledger(sound.pid)["unclaimed_bytes"] == 96 * MIB
    (standin.folder / f"driver/{fault}-0").unlink()
    server.process_of(hit.pid, lambda one: one["memory"][0]["total_bytes"] == 518 * MIB)


CLOCK = """
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *time) {
  long status = syscall(SYS_clock_gettime, clock, time), offset = 0;
  FILE *file = clock == CLOCK_REALTIME ? fopen("offset", "r") : 0;
  if (file) { if (fscanf(file, "%ld", &offset) == 1) time->tv_sec += offset; fclose(file); }
  return status;
}
"""


@pytest.mark.parametrize("jump", [86400, -86400])
def test_a_clock_that_jumps(standin, jump):
    (standin.folder / "clock.c").write_text(CLOCK)
    assert standin.start(["cc", "-shared", "-fPIC", "clock.c", "-o", "clock.so"]).wait() == 0
    standin.environment["LD_PRELOAD"] = str(standin.folder / "clock.so")
    idle, busy, server = standin.script(START.format(0)), standin.script(START.format(0)), standin.serve()
    server.process_of(idle.pid, lambda one: one["idle_since"])
    (standin.folder / "new").write_text(str(jump))
    (standin.folder / "new").rename(standin.folder / "offset")
    # It has been idle for seconds, and not for a day.
    server.process_of(idle.pid, lambda one: 0 < time.time() + jump - (one["idle_since"] or 0) < 60)
    assert_followed(server, busy)
    process = server.process_of(busy.pid)
    series = server.get("history", process=process["id"], since=time.time() + jump - 60, until=time.time() + jump)[
        "series"
    ]
    assert [one["points"][-1]["total_bytes"] for one in series if one["device"] == 0] == [614 * MIB]
    assert process["findings"] == []


@pytest.mark.skipif(not os.access("/proc/sys/kernel/ns_last_pid", os.W_OK), reason="only root can choose a PID")
def test_a_reused_pid_is_another_process(standin):
    server = standin.serve()

    def reuse():
        first = standin.script(START.format(0))
        old = server.process_of(first.pid)
        first.process.kill()
        first.process.wait()
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(first.pid - 1))
        second = standin.script()
        return second.pid == first.pid and (old, second)

    old, second = until(reuse)
    new = server.process_of(second.pid, lambda one: one["id"] != old["id"] and one["attached"])
    assert server.http.post(f"processes/{old['id']}/actions", json={"action": "kill"}).status_code == 404
    assert (new["memory"], second.value("1")) == ([], 1)


def test_too_many_requests_are_refused_and_the_other_token_still_works(lab):
    server = lab.serve(VRAMSCOPE_LOOK_TOKEN="looking")
    flood = [
        "curl",
        "-s",
        "--noproxy",
        "*",
        "-H",
        "Authorization: Bearer looking",
        f"{server.url}/api/v1/devices?[1-4000]",
    ]
    with ThreadPoolExecutor() as pool:
        answers = pool.submit(lambda: lab.start(flood, stdout=subprocess.PIPE).communicate()[0])
        statuses = {server.http.get("devices").status_code for _ in range(200)}
    assert ("over 200 requests a second" in answers.result(), statuses) == (True, {200})


def test_schemathesis_gets_no_5xx(standin):
    server = standin.serve()
    server.http.post("snapshots", content=unpacked("graphs-streams"))
    schema, sent = schemathesis.openapi.from_dict(server.get("openapi.json")), []
    scripts = [standin.script(START.format(0))]

    def real_id(path):
        if path.startswith("/api/v1/snapshots"):
            return 1
        if scripts[-1].process.poll() is not None:
            scripts.append(standin.script(START.format(0)))
        return server.process_of(scripts[-1].pid, bool)["id"]

    for operation in (found.ok() for found in schema.get_all_operations()):
        modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

        @settings(
            max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
        )
        @given(st.one_of(modes), st.booleans())
        def send(case, is_real):
            if is_real and "id" in (case.path_parameters or {}):
                case.path_parameters["id"] = real_id(case.path)
            if isinstance(case.body, dict) and isinstance(case.body.get("wait_seconds"), int | float):
                case.body["wait_seconds"] = min(case.body["wait_seconds"], 0.1)
            answer = case.call(base_url=server.url, headers={"Authorization": f"Bearer {server.token}"})
            sent.append(answer.status_code)
            assert answer.status_code < 500, answer.text

        send()
    assert sent.count(200) > 100
    assert server.process.poll() is None
