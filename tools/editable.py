"""Makes build/dev: laid out as the installed wheel is, but with debug builds and links to the Python sources.

A change to a Python file or to the page then takes effect with no further install.
"""

import shutil
import subprocess
from pathlib import Path

from extension import DATA, SOURCE, build_extension
from page import ROOT, TARGET_DIR, build_page

PREFIX = ROOT / "build/dev"
PACKAGES = ["vramscope", "vramscope-native", "vramscope-python", "standin-driver"]
# Copied, since the binary finds the package from its own real path.
BUILT = {
    "vramscope": "bin/vramscope",
    "lib_native.so": "vramscope/_native.abi3.so",
    "libvramscope_native.so": "vramscope/libvramscope.so",
}


def newest(*folders: Path) -> float:
    return max((file.stat().st_mtime for folder in folders for file in folder.rglob("*")), default=0)


def install_editable() -> None:
    if not (ROOT / "web/dist").exists():
        build_page()
    if newest(DATA / "data/share") < newest(SOURCE / "src", SOURCE / "schema"):
        build_extension()
    subprocess.run(["cargo", "build", "--locked", *(f"--package={name}" for name in PACKAGES)], cwd=ROOT, check=True)
    shutil.rmtree(PREFIX, ignore_errors=True)
    for built, placed in BUILT.items():
        (PREFIX / placed).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(TARGET_DIR / "debug" / built, PREFIX / placed)
    for source in (ROOT / "probe/python/vramscope").iterdir():
        (PREFIX / "vramscope" / source.name).symlink_to(source)
    for source in (SOURCE / "vramscope_jupyter", DATA / "data/etc", DATA / "data/share"):
        (PREFIX / source.name).symlink_to(source)
    (about := PREFIX / "vramscope-0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: vramscope\nVersion: 0\n")
    (about / "entry_points.txt").write_text("[pytest11]\nvramscope = vramscope._pytest\n")


if __name__ == "__main__":
    install_editable()
