"""Two programs that start with no probe and are cured while they work, on any device."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx

from . import MIB, free_port, until
from .advice import follow_holders
from .parts import PROGRAMS


def cure_a_server_under_load(lab, device, rows):
    port, chosen = free_port(), ("--device", "cpu") if device == "cpu" else ()
    command = [sys.executable, "-m", "uvicorn", "--app-dir", PROGRAMS, "--port", port, "--log-level", "error"]
    server = lab.start([*command, "leaking_server:app"], DEVICE=device, ROWS=str(rows))
    stop, statuses = Event(), []

    def load():
        with httpx.Client(trust_env=False, timeout=60, transport=httpx.HTTPTransport(retries=10)) as client:
            while not stop.wait(0.1):
                statuses.append(client.get(f"http://127.0.0.1:{port}/predict").status_code)

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load) for _ in range(4)]
        try:
            until(lambda: len(statuses) >= 60, 120)
            lab.cli("attach", server.pid)
            print(lab.cli("holders", server.pid, *chosen))
            largest = lab.json("holders", server.pid, *chosen)["holders"][0]
            report = lab.json("clear", server.pid, "app.state.results", *chosen, "--yes")
            served = len(statuses)
            until(lambda: len(statuses) >= served + 20 or any(client.done() for client in clients))
        finally:
            stop.set()
    assert [client.result() for client in clients] == [None] * 4
    assert set(statuses) == {200}
    recommended = (largest["best_remedy"] or {}).get("action")
    assert (largest["path"], recommended) == ("app.state.results", None if device == "cpu" else "swap")
    assert "clear" in [remedy["action"] for remedy in largest["main_part"]["remedies"]]
    assert report["predicted_bytes"] >= 50 * rows * 2048
    assert report["freed_bytes"] >= 30 * rows * 2048, report
    return report


def cure_a_training_run(lab, device, steps, width):
    chosen = ("--device", "cpu") if device == "cpu" else ()
    command = [sys.executable, PROGRAMS / "unmodified_training.py", device, steps, width]
    start = lambda: lab.start(command, stdout=subprocess.PIPE, CUBLAS_WORKSPACE_CONFIG=":4096:8")  # noqa: E731
    expected = start().communicate()[0].split()[-1]
    (lab.folder / "hold").touch()
    job = start()
    assert job.stdout.readline() == "running\n"
    lab.cli("attach", job.pid)
    assert lab.json("holders", job.pid, *chosen)["holders"][0]["path"] == "main thread → main() → outputs"
    report = lab.json("clear", job.pid, "outputs", *chosen, "--yes")
    assert report["freed_bytes"] >= steps // 8 * width * 4096 >= MIB, report
    lab.command("reset", job.pid, *chosen, "--yes").communicate()
    assert "cannot be dropped" in (refusal := lab.fails("drop", job.pid, "model[0]", *chosen, "--yes")), refusal
    assert "cannot be dropped" in lab.fails("drop", job.pid, "optimizer.state", *chosen, "--yes")
    follow_holders(lab, job.pid, "cpu" if device == "cpu" else 0)
    (lab.folder / "hold").unlink()
    assert (job.communicate()[0].split(), job.returncode) == ([expected], 0)
    return report
