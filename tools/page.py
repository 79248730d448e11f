"""Builds the page into web/dist. The wheel's binary embeds the page from there, and a debug build reads it there."""

import gzip
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from toolchain import ROOT, TARGET_DIR, WASM, environment_for

FLAGS = [
    # Panic messages name source files, which would put the builder's home in everyone's browser.
    f"--remap-path-prefix={Path.home()}=~",
    # Leptos otherwise gives each view a type as large as the view, which is slow to compile.
    "--cfg=erase_components",
]
# For the probe's sake a debug build optimises this crate, which would take as long as the rest of the page.
DEBUG_OPTIONS = ["--config=profile.dev.package.vramscope-analysis.opt-level=0"]


def build_page(is_optimised: bool = False) -> None:
    options, folder = (["--profile=web"], "web") if is_optimised else (DEBUG_OPTIONS, "debug")
    environment = environment_for(WASM) | {"CARGO_ENCODED_RUSTFLAGS": "\x1f".join(FLAGS)}
    build = ["cargo", "build", "--locked", "--package"]
    with ThreadPoolExecutor() as pool:
        binder = pool.submit(subprocess.run, [*build, "xtask"], cwd=ROOT, check=True)
        subprocess.run([*build, "vramscope-web", *options, "--target", WASM], cwd=ROOT, env=environment, check=True)
        binder.result()
    dist = ROOT / "web/dist"
    shutil.rmtree(dist, ignore_errors=True)
    shutil.copytree(ROOT / "web/static", dist)
    subprocess.run([TARGET_DIR / "debug/xtask", TARGET_DIR / WASM / folder / "vramscope_web.wasm", dist], check=True)
    # Packing it for each browser would take a tenth of a second.
    bound = dist / "vramscope_bg.wasm"
    bound.with_suffix(".wasm.gz").write_bytes(gzip.compress(bound.read_bytes(), 9 if is_optimised else 1, mtime=0))
    bound.unlink()


if __name__ == "__main__":
    build_page()
