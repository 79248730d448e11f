"""Where things are built, and the compilers for them.

A Rust target that is missing comes from rustup or, where rustup cannot supply it, from conda-forge.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET_DIR = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
PACKAGES = ["--package=vramscope", "--package=vramscope-native", "--package=vramscope-python"]
# Each library as cargo names it, and its place in the installed package.
LIBRARIES = {"lib_native.so": "vramscope/_native.abi3.so", "libvramscope_native.so": "vramscope/libvramscope.so"}
WASM = "wasm32-unknown-unknown"
# A target's library must be of exactly the compiler's version, and conda-forge has both for these.
CONDA_RUST = {WASM: "1.96.0", "aarch64-unknown-linux-gnu": "1.94.0", "x86_64-unknown-linux-gnu": "1.96.0"}


def has_target(target: str) -> bool:
    folder = subprocess.check_output(["rustc", "--print", "target-libdir", "--target", target], text=True)
    return any(Path(folder.strip()).glob("libstd-*"))


def environment_for(target: str) -> dict[str, str]:
    """An environment in which cargo can build for that target."""
    if not has_target(target) and shutil.which("rustup"):
        subprocess.run(["rustup", "target", "add", target], check=False)
    if has_target(target):
        return dict(os.environ)
    packages = [f"rust={CONDA_RUST[target]}", f"rust-std-{target}={CONDA_RUST[target]}"]
    name = "rust" if target == WASM else f"rust-{target}"
    return conda_environment(name, packages, f"Rust's {target} target is missing. Install rustup")


def conda_environment(name: str, packages: list[str], otherwise: str) -> dict[str, str]:
    """An environment that has these packages of conda-forge on its PATH."""
    prefix = ROOT / ".tools" / name
    if not (prefix / "bin").exists():
        if shutil.which("micromamba") is None:
            sys.exit(f"{otherwise}, or micromamba, with which the build gets it by itself.")
        subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages], check=True)
    return {**os.environ, "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"}
