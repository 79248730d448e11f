"""Other Unix users, containers, and the token that can only look."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest
from harness import MIB, until
from harness.lab import folders_in_tmp
from harness.parts import PROGRAMS
from harness.rescues import OUT_OF_MEMORY, finish, job, neighbour
from harness.users import needs_root, shared_lab

START = "import raw_cuda as cuda; cuda.start(); cuda.allocate(1000); cuda.churn(cuda.pool(), -64)"
needs_namespaces = pytest.mark.skipif(
    subprocess.run(["unshare", "--pid", "--fork", "--mount-proc", "true"]).returncode != 0, reason="no namespaces here"
)


@pytest.fixture
def host():
    with shared_lab() as lab:
        lab.use_standin()
        (lab.folder / "driver").chmod(0o777)
        yield lab


def share_parked_state(lab, script):
    """The stand-in keeps that state in a file, which only the user who parked the process could otherwise change."""
    (lab.folder / f"driver/{script.pid}.state").chmod(0o666)


@needs_root
def test_a_user_sees_only_the_totals_of_others_and_root_can_act(host):
    script = host.script(START, **host.ada)
    bobs, roots = host.serve(**host.bob), host.serve()
    process = bobs.process_of(script.pid, bool)
    assert (process["permitted"], process["attached"], process["user"]) == (False, False, str(host.ada["as_user"]))
    assert (process["memory"][0]["total_bytes"], process["memory"][0]["cached_bytes"]) == (1582 * MIB, None)
    path = f"processes/{process['id']}"
    refused = [bobs.http.get(f"{path}/{part}") for part in ("holders", "map")]
    refused += [
        bobs.http.post(f"{path}/actions", json={"action": name}) for name in ("empty_cache", "park", "wake", "kill")
    ]
    assert [answer.status_code for answer in refused] == [403] * 6
    assert "belongs to" in host.json("cleanup", "--pid", script.pid, **host.bob)["spared"][0]["reason"]
    assert host.nvml(script.pid) == 1582 * MIB

    assert roots.act(script.pid, "empty_cache").json()["freed_bytes"] == 64 * MIB
    assert "holders" in roots.get(f"{path}/holders")


@needs_root
@pytest.mark.parametrize("probe", [True, False])
def test_the_owner_can_wake_what_root_has_parked(host, probe):
    script = host.script(START, probe=probe, **host.ada)
    host.cli("park", script.pid, "--yes")
    share_parked_state(host, script)
    assert host.listed(script.pid, **host.ada)["parked"]["asked"]["by"].endswith("root, by the command line")
    host.cli("wake", script.pid, **host.ada)
    script.run("cuda.allocate(2)")
    assert host.listed(script.pid)["parked"] is None


@needs_root
def test_what_another_user_has_planted_is_refused(host):
    planted = f"/tmp/vramscope-{host.ada['as_user']}"
    planter = host.script(VRAMSCOPE_RUN_DIR=planted, **host.bob)
    os.chmod(planted, 0o755)
    for socket in Path(planted).iterdir():
        socket.chmod(0o777)
    assert host.listed(planter.pid, **host.ada) is host.listed(planter.pid) is None
    assert "belongs to user" in host.command("doctor", **host.ada).communicate()[0]
    victim = host.script(START, probe=False, **host.ada)
    assert "belongs to another user" in host.fails("park", victim.pid, "--yes")

    # In their own directory, a note that says that another's process is parked.
    forger = host.script(**host.bob)
    forger.run(
        f"open('/tmp/vramscope-{host.bob['as_user']}/{host.listed(victim.pid)['id']}.parked', 'w').write('{{}}')"
    )
    assert host.listed(victim.pid)["parked"] is None


def test_the_look_only_token_cannot_act_and_sees_no_variables_names(standin):
    kernel, server = standin.kernel(PYTHONPATH=str(PROGRAMS)), standin.serve()
    kernel.run(f"{START}; import numpy; secret_weights, secret_more = numpy.ones(2**21), numpy.ones(2**21)")
    path = f"processes/{server.process_of(kernel.pid)['id']}"
    done = server.act(kernel.pid, "drop", holders=["secret_weights"], device="cpu").json()
    assert "secret_typo" in server.act(kernel.pid, "drop", holders=["secret_typo"], device="cpu").text
    server.token = server.process.stdout.readline().split()[-1]
    server.http.headers["Authorization"] = f"Bearer {server.token}"

    refused = [server.http.get(f"{path}/holders?device=cpu"), server.http.get(f"actions/{done['id']}")]
    refused += [server.http.post(route, json={}) for route in (f"{path}/actions", f"{path}/stacks", "cleanup")]
    refused += [server.http.delete(f"actions/{done['id']}")]
    assert [(answer.status_code, "token is look-only" in answer.text) for answer in refused] == [(403, True)] * 6
    seen = [server.get(route) for route in ("devices", "processes", f"{path}/map", "history", "events", "actions")]
    assert len(seen[-1]["actions"]) == 2
    assert "secret" not in json.dumps(seen) + server.http.get(f"{server.url}/metrics").text
    with server.stream() as stream:
        assert json.loads(stream.recv())["read_only"]


def contained(lab):
    """What goes before a command to give it its own PIDs and its own /tmp."""
    carried = [f"tmp/{name}" for name in folders_in_tmp()]
    for folder in ("proc", "tmp", *carried):
        (lab.folder / folder).mkdir(exist_ok=True)
    mounts = [("--bind", f"/{folder}", folder) for folder in ("proc", *carried)]
    mounts += [("-t", "proc", "proc", "/proc"), ("--rbind", "tmp", "/tmp")]
    setup = "".join(f"mount {shlex.join(words)} && " for words in mounts) + 'exec "$@"'
    unshare = ["unshare", "--pid", "--mount", "--kill-child"]
    return [*unshare, "env", f"STANDIN_HOST_PROC={lab.folder}/proc", "sh", "-c", setup, "-"]


@needs_root
@needs_namespaces
def test_a_containers_process_is_matched_named_and_stays_listed_when_parked(host):
    pod = {"KUBERNETES_SERVICE_HOST": "kubernetes", "HOSTNAME": "trainer-0"}
    script = host.script(START, prefix=contained(host), **pod)
    assert script.value("__import__('os').getpid()") == 1
    pid = int(script.value(f"__import__('os').readlink('{host.folder}/proc/self')"))
    process = host.listed(pid)
    assert (process["container"], process["memory"][0]["cached_bytes"]) == ("pod trainer-0", 64 * MIB)
    assert host.json("empty-cache", pid)["freed_bytes"] == 64 * MIB
    host.cli("park", pid, "--yes")
    assert host.listed(pid)["parked"]["size_bytes"] == 1518 * MIB
    host.cli("wake", pid)
    assert host.listed(pid)["parked"] is None


@needs_root
@needs_namespaces
def test_the_hosts_pids_in_a_container_are_unattributed_even_where_one_is_a_process_there(host):
    (host.folder / "driver/hosts-pids").touch()
    host.script(START, probe=False)
    inside = host.script(START, prefix=contained(host))
    # The host's PID 1 is on the GPU too, and here that is this script's number.
    inside.run("import fcntl, os; os.makedirs('driver/1.d/dev'); held = open('driver/1.d/dev/nvidia0', 'w')")
    inside.run(f"fcntl.flock(held, fcntl.LOCK_EX); open('driver/1', 'w').write('{9000 * MIB} 0'); import subprocess")
    (process,) = json.loads(inside.value("subprocess.check_output(['vramscope', 'ps', '--json'], text=True)"))[
        "processes"
    ]
    assert (process["pid"], process["memory"][0]["total_bytes"], process["memory"][0]["cached_bytes"]) == (
        1,
        None,
        64 * MIB,
    )


@needs_root
def test_only_roots_server_rescues_across_users_and_the_owner_is_told(host):
    idle = neighbour(host, 12000, stderr=subprocess.PIPE, **host.ada)
    script = job(host, **host.bob, VRAMSCOPE_RESCUE="park", VRAMSCOPE_IDLE="1s")
    until(lambda: host.listed(idle.pid)["idle_since"])
    assert script.value("take(8192)") == OUT_OF_MEMORY
    host.serve("--rescue", "park", "--idle", "1s")
    until(lambda: script.value("[take(8192), time.sleep(2.1)][0]") == 0)
    assert f"requested by root, by a rescue of puppet.py (PID {script.pid})" in idle.process.stderr.readline()
    assert "`park` on puppet.py" in finish(script)
    share_parked_state(host, idle)
    assert idle.value("take(2)") == 0
