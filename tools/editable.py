"""Makes build/dev: laid out as the installed wheel is, but with debug builds and links to the Python sources.

A change to a Python file or to the page then takes effect with no further install. `--for-tests` adds the Jupyter
extension, and leaves a page that was built already as it is.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from extension import JUPYTER_FILES, SOURCE, build_extension
from page import build_page
from toolchain import LIBRARIES, PACKAGES, ROOT, TARGET_DIR

PREFIX = ROOT / "build/dev"


def place(name: str) -> Path:
    (PREFIX / name).parent.mkdir(parents=True, exist_ok=True)
    return PREFIX / name


def install_package() -> None:
    subprocess.run(["cargo", "build", "--locked", *PACKAGES, "--package=standin-driver"], cwd=ROOT, check=True)
    shutil.rmtree(PREFIX, ignore_errors=True)
    # Copied, since the binary finds the package from its own real path.
    for built, placed in {"vramscope": "bin/vramscope", **LIBRARIES}.items():
        shutil.copy(TARGET_DIR / "debug" / built, place(placed))
    for source in (ROOT / "probe/python/vramscope").iterdir():
        place(f"vramscope/{source.name}").symlink_to(source)
    place("vramscope-0.dist-info/METADATA").write_text("Name: vramscope\nVersion: 0\n")
    place("vramscope-0.dist-info/entry_points.txt").write_text("[pytest11]\nvramscope = vramscope._pytest\n")


def install_extension() -> None:
    build_extension()
    for folder, placed in {SOURCE / "vramscope_jupyter": "vramscope_jupyter", **JUPYTER_FILES}.items():
        place(placed).symlink_to(folder)


if __name__ == "__main__":
    is_for_tests = sys.argv[1:] == ["--for-tests"]
    if not (is_for_tests and (ROOT / "web/dist").exists()):
        build_page()
    install_package()
    if is_for_tests:
        install_extension()
