"""Runs the tests of the aarch64 wheel under qemu-user, on an x86-64 machine. Arguments go to pytest.

The kernel is told to use qemu only inside a new user namespace, which takes Linux 6.7. No setting of the host changes.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from environments import UV, pinned
from toolchain import ROOT, environment_for

TARGET = "aarch64-unknown-linux-gnu"
PREFIX, FOLDER = ROOT / ".tools/aarch64", ROOT / "build/aarch64"
SYSROOT = PREFIX / "aarch64-conda-linux-gnu/sysroot"
# Older ones' saved tensors are read with process_vm_readv, which qemu lacks.
TORCH = "torch==2.10.*"
# These start the host's own Pythons, outlast the search's time limit when they are emulated, or need process_vm_readv.
CHOSEN = "not python_at_hand and not million_deep and not frees_them_all[set] and not leaves_no_object_behind"
TOOLS = ["pytest", "pytest-timeout", "pytest-xdist", "httpx", "ipykernel", "matplotlib", "psutil", "websockets"]
# qemu-user has no ptrace, and these need neither that nor a browser.
TESTS = "actions driver drop_harm explain formats history holders machines magic many_tensors parts report search_harm"
# An ELF file for aarch64, and the bits of that which count.
MAGIC = b"\x7fELF\x02\x01\x01" + bytes(9) + b"\x02\x00\xb7\x00"
MASK = b"\xff" * 7 + b"\x00" + b"\xff" * 8 + b"\xfe\xff\xff\xff"


def install() -> None:
    uv: list[str | Path] = [*UV, "pip", "install"]
    uv += ["--python-version", "3.12", "--python-platform", "aarch64-manylinux_2_28", "--target"]
    if not (PREFIX / "ready").exists():
        create = ["micromamba", "create", "-qy", "-p", str(PREFIX), "--platform", "linux-aarch64", "-c", "conda-forge"]
        subprocess.run([*create, "--no-pyc", "python=3.12", "libstdcxx", "sysroot_linux-aarch64=2.34"], check=True)
        # PyTorch's wheel expects the system to have these.
        for name in ("libstdc++.so.6", "libgcc_s.so.1"):
            (SYSROOT / "lib64" / name).unlink(missing_ok=True)
            (SYSROOT / "lib64" / name).symlink_to(PREFIX / "lib" / name)
        subprocess.run([*uv, PREFIX / "lib/python3.12/site-packages", TORCH, *pinned(TOOLS)], check=True)
        (PREFIX / "ready").touch()
    shutil.rmtree(FOLDER / "installed", ignore_errors=True)
    subprocess.run([*uv, FOLDER / "installed", *FOLDER.glob("dist/*.whl")], check=True)
    (FOLDER / "installed/.lock").unlink(missing_ok=True)
    environment = environment_for(TARGET) | {"CARGO_ZIGBUILD_PYTHON_PATH": sys.executable}
    build = [str(Path(sys.executable).with_name("cargo-zigbuild")), "build", "--locked", "--package", "standin-driver"]
    subprocess.run([*build, "--target", f"{TARGET}.2.17"], cwd=ROOT, env=environment, check=True)


def run_tests(qemu: str) -> int:
    magic, mask = ("".join(f"\\x{byte:02x}" for byte in pattern) for pattern in (MAGIC, MASK))
    register = 'mount -t binfmt_misc none "$0" && printf %s "$1" >"$0/register" && shift && exec "$@"'
    inside = ["sh", "-c", register, "/proc/sys/fs/binfmt_misc", f":aarch64:M::{magic}:{mask}:{qemu}:PF"]
    files = [
        str(file)
        for name in TESTS.split()
        for file in ROOT.glob(f"tests/*/test_{name}.py")
        if file.parent.name != "gpu"
    ]
    pytest = [
        str(PREFIX / "bin/python"),
        "-m",
        "pytest",
        "-q",
        "-n",
        "2",
        "--timeout",
        "900",
        "-k",
        CHOSEN,
        *files,
        *sys.argv[1:],
    ]
    environment = os.environ | {
        "QEMU_LD_PREFIX": str(SYSROOT),
        # By default it emulates pointer authentication, which is several times slower.
        "QEMU_CPU": "neoverse-n1",
        "PYTHONPATH": str(FOLDER / "installed"),
        "CARGO_BUILD_TARGET": TARGET,
    }
    return subprocess.run(
        ["unshare", "--map-root-user", "--mount", *inside, *pytest], cwd=ROOT, env=environment
    ).returncode


if __name__ == "__main__":
    found = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
    if found is None or shutil.which("micromamba") is None:
        sys.exit("This takes micromamba, and qemu-aarch64, which Debian has in the package qemu-user-static.")
    install()
    sys.exit(run_tests(found))
