"""Environments for the tests that need large libraries of their own. Each is deleted after its run."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from toolchain import ROOT

# Without a cache, which would keep a second copy of each library.
UV = [str(ROOT / ".tools/uv/bin/uv"), "--quiet", "--no-cache"]
# The newest that PyTorch 2.1 runs on.
PYTHON = "3.11"
TEST_TOOLS = ["pytest", "pytest-timeout", "pytest-xdist", "httpx", "jupyter_client", "psutil", "websockets"]


def pinned(names: list[str]) -> list[str]:
    """These packages, at the versions that the main tests use."""
    pins = (ROOT / "tools/test-requirements.txt").read_text().split()
    return [pin for pin in pins if pin.partition("==")[0] in names]


def install(prefix: Path, *arguments: str) -> None:
    subprocess.run([*UV, "pip", "install", "--python", prefix, *arguments], check=True)


@contextmanager
def temporary_environment() -> Iterator[Path]:
    """The prefix of an environment that has pytest."""
    with TemporaryDirectory(dir=ROOT / ".tools") as folder:
        subprocess.run([*UV, "venv", "--python", PYTHON, folder], check=True)
        install(Path(folder), *pinned(TEST_TOOLS))
        yield Path(folder)
