"""Makes build/released: a debug build of the last release, which tests run beside today's.

Probes outlive upgrades, so each must work with the other's watchers. It is built from this repository's history.
"""

import shutil
import subprocess
import sys

from page import ROOT, TARGET_DIR

COMMIT = "cbdb938"
PREFIX = ROOT / "build/released"
SOURCE = ROOT / "build/released-source"
BUILT = {"vramscope": "bin/vramscope", "lib_native.so": "vramscope/_native.abi3.so"}


def build_release() -> None:
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode != 0:
        print(f"This checkout lacks commit {COMMIT}, so the tests against that release are skipped.", file=sys.stderr)
        return
    SOURCE.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x"], cwd=SOURCE, input=archive.stdout, check=True)
    packages = ["--package=vramscope", "--package=vramscope-python"]
    subprocess.run(["cargo", "build", "--locked", "--target-dir", TARGET_DIR, *packages], cwd=SOURCE, check=True)
    shutil.copytree(SOURCE / "probe/python/vramscope", PREFIX / "vramscope", dirs_exist_ok=True)
    (PREFIX / "bin").mkdir(exist_ok=True)
    for built, placed in reversed(BUILT.items()):
        shutil.copy(TARGET_DIR / "debug" / built, PREFIX / placed)


if __name__ == "__main__" and not (PREFIX / "bin/vramscope").exists():
    build_release()
