"""Builds the JupyterLab extension."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from toolchain import ROOT, conda_environment

SOURCE = ROOT / "notebook-ext"
BUILT = ROOT / "build/labextension"
# Each folder that Jupyter reads, and its place under an environment's prefix.
JUPYTER_FILES = {
    BUILT: "share/jupyter/labextensions/vramscope",
    SOURCE / "config": "etc/jupyter/jupyter_server_config.d",
}


def node_environment() -> dict[str, str]:
    if shutil.which("npm"):
        return dict(os.environ)
    return conda_environment("nodejs", ["nodejs=22"], "Building the JupyterLab extension takes Node.js 20. Install it")


def newest(files: Iterable[Path]) -> float:
    return max((file.stat().st_mtime for file in files), default=0)


def build_extension() -> None:
    sources = [*SOURCE.glob("*.json"), *SOURCE.glob("src/*"), *SOURCE.glob("schema/*")]
    if newest(BUILT.glob("static/remoteEntry*")) > newest(sources):
        return
    environment, modules = node_environment(), SOURCE / "node_modules"

    def run(*command: object) -> None:
        subprocess.run(list(map(str, command)), cwd=SOURCE, env=environment, check=True, stdout=sys.stderr)

    stamp = modules / ".installed"
    if not stamp.exists() or stamp.stat().st_mtime < (SOURCE / "package.json").stat().st_mtime:
        run(
            "npm",
            "install",
            f"--cache={modules / '.cache'}",
            "--no-package-lock",
            "--no-audit",
            "--no-fund",
            "--include=dev",
            "--loglevel=error",
        )
        stamp.touch()
    run(modules / ".bin/tsc")
    core = modules / "@jupyterlab/core-meta/core.package.json"
    run("node", modules / "@jupyter/builder/lib/build-labextension.js", "--core-package-file", core, SOURCE)
