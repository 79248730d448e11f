"""The server extension: its login, its child, what it does to kernels, and culling."""

import json
import sys
import uuid
from contextlib import contextmanager

import httpx
import psutil
import pytest
from harness import MIB, until
from harness.jupyter import TOKEN, Jupyter
from harness.peaks import START
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect


def socket(jupyter, path, **options):
    return connect(jupyter.url.replace("http", "ws", 1) + path, proxy=None, **options)


@contextmanager
def running(jupyter, kernel, code):
    """Start a cell. The block gets a function that waits for what it prints."""
    with socket(jupyter, f"api/kernels/{kernel}/channels?token={TOKEN}") as channels:
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": "test", "version": "5.3"}
        content = {"code": code, "silent": False}
        channels.send(
            json.dumps({"header": header, "parent_header": {}, "metadata": {}, "content": content, "channel": "shell"})
        )
        messages = (json.loads(channels.recv(60))["content"] for _ in iter(int, 1))
        yield lambda: next(one for one in messages if one.get("name") == "stdout" or "ename" in one)["text"].strip()


def printed(jupyter, kernel, code):
    with running(jupyter, kernel, code) as output:
        return output()


def child_of(jupyter):
    children = psutil.Process(jupyter.process.pid).children
    return until(lambda: [child for child in children() if child.name() == "vramscope"])[0]


def test_every_handler_refuses_a_caller_who_is_not_logged_in(lab):
    jupyter = Jupyter(lab, base="/user/ada/")
    paths = jupyter.http.get("vramscope/api/v1/openapi.json").json()["paths"]
    routes = [(method, path.replace("{id}", "1-1")) for path, methods in paths.items() for method in methods]
    for method, path in [*routes, *(("get", page) for page in ("", "/", "/vramscope.js", "/healthz", "/metrics"))]:
        for headers in ({}, {"Authorization": "token wrong"}):
            answer = httpx.request(method, f"{jupyter.url}vramscope{path}", headers=headers, trust_env=False)
            assert answer.status_code == 403 or answer.headers["location"].startswith("/user/ada/login"), path
    with pytest.raises(InvalidStatus, match="403"), socket(jupyter, "vramscope/api/v1/stream"):
        pass
    with socket(jupyter, f"vramscope/api/v1/stream?token={TOKEN}") as stream:
        assert json.loads(stream.recv(30))["type"] == "hello"

    with httpx.Client(base_url=jupyter.url, trust_env=False) as browser:
        browser.get(f"lab?token={TOKEN}")
        assert browser.get("vramscope/api/v1/devices").status_code == 200
        forged = browser.post("vramscope/api/v1/processes/1-1/actions", json={"action": "kill"})
        assert (forged.status_code, "xsrf" in forged.json()["detail"]) == (403, True)
        cookies = {"Cookie": "; ".join(f"{name}={value}" for name, value in browser.cookies.items())}
    foreign = {"origin": "http://other.example", "additional_headers": cookies}
    with pytest.raises(InvalidStatus, match="403"), socket(jupyter, "vramscope/api/v1/stream", **foreign):
        pass
    missing = jupyter.http.get("vramscope/api/v1/processes/a%2Fb")
    assert (missing.headers["content-type"], '"a/b"' in missing.json()["detail"]) == ("application/problem+json", True)


@pytest.mark.parametrize("end", ["terminate", "kill"])
def test_the_server_starts_and_stops_with_jupyter(lab, end):
    jupyter = Jupyter(lab)
    child = child_of(jupyter)
    getattr(jupyter.process, end)()
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_a_probed_kernel_is_as_it_would_have_been_and_a_setting_turns_probing_off(lab):
    (lab.folder / "mine.py").write_text("import sys; mine = __file__, sys.argv[0]")
    jupyter = Jupyter(lab, PYTHONSTARTUP=str(lab.folder / "mine.py"))
    look = "import os; print((sorted(globals()), __doc__, mine, sys.argv[1:-1], sys.path, sorted(os.environ), os.environ['PYTHONSTARTUP'], len(In)))"
    kernel = jupyter.start_kernel()
    probed = printed(jupyter, kernel, look)
    assert jupyter.process_of(kernel)["attached"]

    jupyter.set("vramscope:plugin", autoProbe=False)
    jupyter.http.post(f"api/kernels/{kernel}/restart")
    assert printed(jupyter, kernel, look) == probed
    assert printed(jupyter, kernel, "print('vramscope' in sys.modules)") == "False"


def test_a_kernel_of_another_language_gets_its_total_and_no_probe(standin):
    jupyter = Jupyter(standin)
    launch = "import raw_cuda, runpy; raw_cuda.start(); runpy.run_module('ipykernel_launcher', run_name='__main__')"
    jupyter.add_kernel("julia", sys.executable, "julia", ("-c", launch, "-f"))
    kernel = jupyter.start_kernel("julia")
    assert printed(jupyter, kernel, "import os; print('PYTHONSTARTUP' in os.environ)") == "False"
    process = jupyter.process_of(kernel)
    assert (process["name"], process["attached"], process["memory"][0]["total_bytes"]) == (
        "julia.ipynb",
        False,
        518 * MIB,
    )


def test_watching_neither_keeps_an_idle_kernel_nor_gets_a_busy_one_culled(lab):
    culling = ("cull_idle_timeout=8", "cull_interval=1", "cull_connected=True")
    jupyter = Jupyter(lab, *(f"--MappingKernelManager.{option}" for option in culling))
    jupyter.add_kernel("idle", sys.executable)
    busy = jupyter.start_kernel()
    cell = "import os, time\nprint('started', flush=True)\nwhile not os.path.exists('stop'): time.sleep(0.05)\nprint('done')"
    with (
        running(jupyter, busy, cell) as output,
        socket(jupyter, f"vramscope/api/v1/stream?token={TOKEN}", max_queue=None),
    ):
        assert output() == "started"
        idle = jupyter.start_kernel("idle")
        assert printed(jupyter, idle, "print(1)") == "1"
        watched = [jupyter.process_of(kernel)["id"] for kernel in (busy, idle)]

        def is_culled():
            for process in watched:
                jupyter.http.get(f"vramscope/api/v1/processes/{process}/holders")
            jupyter.http.post(f"vramscope/api/v1/processes/{watched[1]}/actions", json={"action": "reclaim"})
            return watched[1] not in [process["id"] for process in jupyter.processes()]

        until(is_culled, 60)
        (lab.folder / "stop").touch()
        assert output() == "done"
    # The end of the cell is activity too, and Jupyter hears of it after the output.
    until(lambda: jupyter.http.get(f"api/kernels/{busy}").json()["execution_state"] == "idle")
    before = jupyter.http.get("api/status").json()["last_activity"]
    jupyter.processes()
    assert jupyter.http.get("api/status").json()["last_activity"] == before


def test_a_caller_who_leaves_stops_the_wait_for_a_step(lab):
    script, jupyter = lab.script(START), Jupyter(lab)
    (process,) = until(lambda: [one for one in jupyter.processes() if one["pid"] == script.pid and one["attached"]])
    with pytest.raises(httpx.ReadTimeout):
        jupyter.http.post(f"vramscope/api/v1/processes/{process['id']}/peak", json={"wait_seconds": 3600}, timeout=3)
    until(lambda: "did not complete a step" in lab.fails("peak", script.pid, "--wait", "0.01s"))
