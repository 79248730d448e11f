"""Builds the page into web/dist, from where the binary embeds it."""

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


def build_page() -> None:
    environment = environment_for(WASM) | {"CARGO_ENCODED_RUSTFLAGS": "\x1f".join(FLAGS)}
    build = ["cargo", "build", "--locked", "--package"]
    with ThreadPoolExecutor() as pool:
        binder = pool.submit(subprocess.run, [*build, "xtask"], cwd=ROOT, check=True)
        subprocess.run(
            [*build, "vramscope-web", "--profile=web", "--target", WASM], cwd=ROOT, env=environment, check=True
        )
        binder.result()
    dist = ROOT / "web/dist"
    shutil.rmtree(dist, ignore_errors=True)
    shutil.copytree(ROOT / "web/static", dist)
    subprocess.run([TARGET_DIR / "debug/xtask", TARGET_DIR / WASM / "web/vramscope_web.wasm", dist], check=True)
    # Packing it for each browser would take a tenth of a second.
    bound = dist / "vramscope_bg.wasm"
    bound.with_suffix(".wasm.gz").write_bytes(gzip.compress(bound.read_bytes(), mtime=0))
    bound.unlink()


if __name__ == "__main__":
    build_page()
