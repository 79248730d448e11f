"""A kernel, a script and a server, each a child process."""

import ast
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
from jupyter_client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from . import until
from .skips import require_package

PROGRAMS = Path(__file__).parent.parent / "programs"


class Kernel:
    """An unmodified IPython kernel, in an environment that has no vramscope."""

    def __init__(self, lab, is_awaited=True, **environment):
        self.file = lab.folder / f"kernel-{len(lab.children)}.json"
        # Unix sockets: kernels that start side by side would race for TCP ports.
        transport = environment.pop("transport", "ipc")
        ip = str(lab.sockets / self.file.stem) if transport == "ipc" else "127.0.0.1"
        write_connection_file(str(self.file), ip=ip, transport=transport, key=b"secret")
        command = [*environment.pop("prefix", ()), sys.executable, "-m", "ipykernel_launcher", "-f", self.file.name]
        self.process = lab.start(command, **environment)
        self.pid = self.process.pid
        self.client = BlockingKernelClient(connection_file=str(self.file))
        self.client.load_connection_file()
        self.client.start_channels(hb=False)
        lab.cleanups.callback(self.client.stop_channels)
        if is_awaited:
            self.client.wait_for_ready(120)

    def reply(self, request):
        while (reply := self.client.get_shell_msg(timeout=150))["parent_header"]["msg_id"] != request:
            pass
        return reply["content"]

    def run(self, code, may_fail=False):
        reply = self.reply(self.client.execute(code, stop_on_error=False))
        assert may_fail or reply["status"] == "ok", "\n".join(reply.get("traceback", []))
        return reply

    def show(self, code, answer=None):
        """Run a cell, and return its outputs by media type. Its prompt gets `answer`."""
        outputs = {}

        def collect(message):
            content = message["content"]
            for kind, text in (content.get("data") or {content.get("name"): content.get("text")}).items():
                outputs[kind] = outputs.get(kind, "") + (text or "")

        reply = lambda _: self.client.input(answer)  # noqa: E731
        self.client.execute_interactive(
            code,
            allow_stdin=answer is not None,
            stop_on_error=False,
            output_hook=collect,
            stdin_hook=reply,
            timeout=150,
        )
        return outputs

    def value(self, expression):
        """Evaluate a literal without leaving an output."""
        request = self.client.execute("", silent=True, user_expressions={"it": f"repr({expression})"})
        result = self.reply(request)["user_expressions"]["it"]
        assert result["status"] == "ok", result
        return ast.literal_eval(ast.literal_eval(result["data"]["text/plain"]))

    @contextmanager
    def busy(self, before="", during="time.sleep(0.01)", after=""):
        """A cell that runs for as long as the block."""
        started, stop = (self.file.with_suffix(suffix) for suffix in (".started", ".stop"))
        loop = f"while not os.path.exists({str(stop)!r}): {during}"
        request = self.client.execute(
            f"import os, time\n{before}\nopen({str(started)!r}, 'w').close()\n{loop}\n{after}"
        )
        until(started.exists, 120)
        yield
        stop.touch()
        reply = self.reply(request)
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", []))
        started.unlink()
        stop.unlink()


class Script:
    """A plain Python program that runs what it is sent, in its `__main__`."""

    def __init__(self, lab, probe=True, python=sys.executable, **environment):
        command = [
            *environment.pop("prefix", ()),
            *(["vramscope", "run", "--"] if probe else []),
            python,
            PROGRAMS / "puppet.py",
        ]
        self.process = lab.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **environment)
        self.pid = self.process.pid
        self.run("")

    def send(self, code):
        print(json.dumps(code), file=self.process.stdin, flush=True)

    def run(self, code):
        self.send(code)
        return self.receive()

    def receive(self):
        answer = json.loads(self.process.stdout.readline())
        assert "error" not in answer, answer["error"]
        return answer["value"]

    def value(self, expression):
        return self.run(f"_result = {expression}")


class Server:
    def __init__(self, lab, *arguments, command="serve", port=0, **environment):
        ports = [] if port is None else ["--port", str(port)]
        self.process = lab.start(["vramscope", command, *ports, *arguments], stdout=subprocess.PIPE, **environment)
        self.link, self.url, self.token = re.search(
            r"((http://\S+)/#token=(\S+))", self.process.stdout.readline()
        ).groups()
        self.port = int(self.url.rpartition(":")[2])
        headers = {"Authorization": f"Bearer {self.token}"}
        self.http = lab.cleanups.enter_context(
            httpx.Client(base_url=f"{self.url}/api/v1", headers=headers, timeout=60, trust_env=False)
        )

    def get(self, path, **query):
        response = self.http.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def process_of(self, pid, condition=lambda process: process["attached"]):
        listed = lambda: [one for one in self.get("processes")["processes"] if one["pid"] == pid and condition(one)]  # noqa: E731
        return until(listed)[0]

    def act(self, pid, action, **request):
        found = self.process_of(pid, lambda process: process["attached"] or action == "kill")
        return self.http.post(f"processes/{found['id']}/actions", json={"action": action, **request})

    def stream(self, query="", **options):
        headers = {"Authorization": f"Bearer {self.token}"}
        url = f"ws://127.0.0.1:{self.port}/api/v1/stream{query}"
        require_package("websockets")
        from websockets.sync.client import connect

        return connect(url, additional_headers=headers, proxy=None, max_size=None, **options)


def records(stream):
    while True:
        yield json.loads(stream.recv(timeout=30))
