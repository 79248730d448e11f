"""Builds the page into web/dist, from where the binary embeds it.

It gets Rust's wasm target from rustup or, where that cannot supply it, from conda-forge.
"""

import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET_DIR = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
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


def build_page() -> None:
    # Panic messages name source files, which would put the builder's home in everyone's browser.
    environment = environment_for(WASM) | {"RUSTFLAGS": f"--remap-path-prefix={Path.home()}=~"}
    build = ["cargo", "build", "--locked", "--package", "vramscope-web", "--profile", "web", "--target", WASM]
    subprocess.run(build, cwd=ROOT, env=environment, check=True)
    dist = ROOT / "web/dist"
    shutil.rmtree(dist, ignore_errors=True)
    shutil.copytree(ROOT / "web/static", dist)
    module = TARGET_DIR / WASM / "web/vramscope_web.wasm"
    subprocess.run(["cargo", "run", "--locked", "--package", "xtask", "--", module, dist], cwd=ROOT, check=True)
    # Packing it for each browser would take a tenth of a second.
    bound = dist / "vramscope_bg.wasm"
    bound.with_suffix(".wasm.gz").write_bytes(gzip.compress(bound.read_bytes(), mtime=0))
    bound.unlink()


if __name__ == "__main__":
    build_page()
