"""The build backend: maturin's, after the page, the Jupyter extension and the binary have been built and staged.

maturin packs an extension module or a binary, and not both. So the binary goes in as one of the wheel's scripts.
zig links all against glibc 2.17, so that the wheel runs on old hosts too. VRAMSCOPE_ARCH names another
architecture to build for.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import maturin
from extension import DATA, build_extension
from page import ROOT, TARGET_DIR, build_page, environment_for

get_requires_for_build_sdist = maturin.get_requires_for_build_sdist
build_sdist = maturin.build_sdist

STAGED = {"vramscope": "scripts/vramscope", "libvramscope_native.so": "platlib/vramscope/libvramscope.so"}


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    if shutil.which("cargo") is None:
        sys.exit("Building vramscope takes Rust 1.89 or newer. Install it with rustup, or install a built wheel.")
    os.environ["CARGO_ZIGBUILD_PYTHON_PATH"] = sys.executable
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    shutil.rmtree(DATA, ignore_errors=True)
    build_page()
    build_extension()
    target = f"{os.environ.get('VRAMSCOPE_ARCH') or platform.machine()}-unknown-linux-gnu"
    os.environ.update(environment_for(target))
    packages = ["--package", "vramscope", "--package", "vramscope-native"]
    build = ["cargo-zigbuild", "build", "--locked", "--release", *packages, "--target", f"{target}.2.17"]
    subprocess.run(build, cwd=ROOT, check=True)
    for built, staged in STAGED.items():
        (DATA / staged).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(TARGET_DIR / target / "release" / built, DATA / staged)
    # Its own folder: maturin names zig differently, so in a shared one each build would undo the other.
    folder = ["--target-dir", str(TARGET_DIR / "maturin")]
    arguments = ["--zig", "--compatibility", "manylinux2014", "--target", target, *folder]
    return str(maturin.build_wheel(wheel_directory, {"maturin.build-args": arguments}, metadata_directory))
