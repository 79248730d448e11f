"""Builds what the wheel has beside its Python files: the binary with its page, both probes, and the Jupyter extension.

zig links them against glibc 2.17, so that the wheel runs on old hosts too. VRAMSCOPE_ARCH names another architecture to
build for.
"""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# hatchling loads this file by its path.
sys.path.insert(0, str(Path(__file__).parent))

from extension import JUPYTER_FILES, build_extension
from page import build_page
from toolchain import LIBRARIES, PACKAGES, ROOT, TARGET_DIR, environment_for


def build_native(target: str, *options: str) -> Path:
    """Every call names all three packages. Their shared crates then have the same features, and are compiled once."""
    environment = environment_for(target) | {"CARGO_ZIGBUILD_PYTHON_PATH": sys.executable}
    environment["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    build = ["cargo-zigbuild", "build", "--locked", "--release", *PACKAGES, *options, "--target", f"{target}.2.17"]
    subprocess.run(build, cwd=ROOT, env=environment, check=True)
    return TARGET_DIR / target / "release"


class WheelHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if shutil.which("cargo") is None:
            sys.exit("Building vramscope needs Rust 1.89 or newer. Install Rust with rustup, or install a built wheel.")
        machine = os.environ.get("VRAMSCOPE_ARCH") or platform.machine()
        target = f"{machine}-unknown-linux-gnu"
        with ThreadPoolExecutor() as pool:
            others = [pool.submit(build_page, is_optimised=True), pool.submit(build_extension)]
            # The server embeds the page. The probes and SQLite take about as long as the page, and need not wait.
            build_native(target, "--lib", "--package=vramscope-store")
            for job in others:
                job.result()
        built = build_native(target)
        build_data["pure_python"] = False
        build_data["tag"] = f"cp310-abi3-manylinux2014_{machine}.manylinux_2_17_{machine}"
        build_data["shared_scripts"] = {str(built / "vramscope"): "vramscope"}
        build_data["force_include"] = {str(built / name): placed for name, placed in LIBRARIES.items()}
        build_data["shared_data"] = {str(folder): placed for folder, placed in JUPYTER_FILES.items()}
