"""A real JupyterLab, which finds vramscope where the wheel put it."""

import json
import sys

import httpx

from . import until
from .lab import SITE
from .parts import PROGRAMS

TOKEN = "jupyter-token"


class Jupyter:
    def __init__(self, lab, *options, base="/", settings=None, app="jupyterlab", **environment):
        self.lab, self.home = lab, lab.folder / "jupyter"
        self.add_kernel("python3", sys.executable, PYTHONPATH=f"{SITE}:{PROGRAMS}")
        self.set("@jupyterlab/apputils-extension:notification", fetchNews="false", checkForUpdates=False)
        self.set("vramscope:plugin", **settings or {})
        places = {name: str(self.home / name) for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR")}
        self.process = lab.start(
            [
                *(sys.executable, "-m", app, "--no-browser", "--allow-root", "--port=0", "--ip=127.0.0.1"),
                *(
                    f"--ServerApp.base_url={base}",
                    f"--IdentityProvider.token={TOKEN}",
                    "--LabApp.expose_app_in_browser=True",
                ),
                *("--LabApp.extension_manager=readonly", "--ServerApp.log_level=WARN", *options),
            ],
            PYTHONPATH=SITE,
            JUPYTER_PATH=f"{self.home}:{SITE}/share/jupyter",
            JUPYTER_CONFIG_PATH=f"{SITE}/etc/jupyter",
            **places | environment,
        )
        lab.stops.append(self.stop)
        info = self.home / f"JUPYTER_RUNTIME_DIR/jpserver-{self.process.pid}.json"
        self.url = until(lambda: info.exists() and info.read_text().endswith("}") and json.loads(info.read_text()), 90)[
            "url"
        ]
        headers = {"Authorization": f"token {TOKEN}"}
        self.http = lab.cleanups.enter_context(
            httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False)
        )
        # The server writes that file before it listens.
        until(self._is_listening, 90)

    def _is_listening(self):
        try:
            return self.http.get("api") is not None
        except httpx.ConnectError:
            return False

    def stop(self):
        """By SIGTERM, so that it ends its kernels."""
        self.process.terminate()
        self.process.wait(60)

    def add_kernel(self, name, python, language="python", arguments=("-m", "ipykernel_launcher", "-f"), **environment):
        folder = self.home / "kernels" / name
        folder.mkdir(parents=True)
        command = [str(python), *arguments, "{connection_file}"]
        spec = {
            "argv": command,
            "display_name": name,
            "language": language,
            "env": {"PYTHONPATH": str(PROGRAMS)} | environment,
        }
        (folder / "kernel.json").write_text(json.dumps(spec))

    def set(self, plugin, **settings):
        file = self.home / f"JUPYTER_CONFIG_DIR/lab/user-settings/{plugin.replace(':', '/')}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"// As the editor saves it\n{json.dumps(settings)}")

    def write(self, name, cells, kernel="python3"):
        blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
        cells = [blank | {"id": f"cell-{at}", "source": source} for at, source in enumerate(cells)]
        metadata = {"kernelspec": {"name": kernel, "display_name": kernel}}
        notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}
        (self.lab.folder / name).write_text(json.dumps(notebook))

    def start_kernel(self, name="python3"):
        """Start one as a notebook would, and return its id."""
        session = {"path": f"{name}.ipynb", "name": f"{name}.ipynb", "type": "notebook", "kernel": {"name": name}}
        return self.http.post("api/sessions", json=session).json()["kernel"]["id"]

    def processes(self):
        return self.http.get("vramscope/api/v1/processes").json()["processes"]

    def process_of(self, kernel, condition=lambda process: True):
        return until(lambda: [one for one in self.processes() if one["kernel_id"] == kernel and condition(one)], 60)[0]
