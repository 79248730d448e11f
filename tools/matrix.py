"""Runs the holder, action, harm and notebook tests against other versions of PyTorch, IPython and ipykernel.

With no argument it takes every minor version of PyTorch, and prints a table of what passed.
"""

import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

from toolchain import ROOT

FOLDER = ROOT / ".tools/matrix"
# The newest that PyTorch 2.1 runs on.
PYTHON = "3.11"
VERSIONS = [f"2.{minor}" for minor in range(1, 17)]
# `make test` runs these, so their environments are kept. Each takes about 5 GB.
KEPT = ["2.1", "2.8", VERSIONS[-1]]
# Colab has the first pair. The tests of notebooks and peaks run where a pair is named.
SHELLS = {
    "2.1": ["ipython==7.34.0", "ipykernel==6.17.1"],
    "2.8": ["ipython==8.37.0", "ipykernel==6.29.5"],
    VERSIONS[-1]: ["ipython==9.19.1", "ipykernel==7.4.0"],
}
TOOLS = ["pytest", "pytest-timeout", "pytest-xdist", "httpx", "jupyter_client", "matplotlib", "psutil", "websockets"]
GROUPS = {
    "Holders": ["holders", "many_tensors"],
    "Actions": ["parts"],
    "Harm": ["search_harm", "drop_harm"],
    "Allocator": ["pytorch_allocator"],
    "Peaks": ["peaks"],
    "Notebooks": ["actions", "cases", "magic", "subshells"],
}
# These take long, and depend on no version.
NOT_SLOW = "not every_remedy and not million_deep"
NOT_SLOW += " and not each_change_that and not the_routes and not evaluates and not other_batches"
# Only the versions that are kept run these long ones.
NOT_LONG = " and not survives_whatever and not safe_beside_backward"


def pinned(names: list[str]) -> list[str]:
    """These packages, at the versions that the tests use."""
    pins = (ROOT / "tools/test-requirements.txt").read_text().split()
    return [pin for pin in pins if pin.partition("==")[0] in names]


def with_bytecode() -> dict[str, str]:
    """An environment that lets Python write bytecode. Without it, importing PyTorch takes several times as long."""
    return {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}


def install(version: str) -> str:
    """Returns the environment's interpreter. PyPI's builds have CUDA's allocator, which the tests run too."""
    prefix, uv = FOLDER / version, [sys.executable, "-m", "uv", "--quiet", "--no-cache"]
    if not (prefix / "ready").exists():
        tools = pinned(TOOLS)
        numpy = "numpy<2" if version in ("2.1", "2.2") else "numpy"
        packages = [f"torch=={version}.*", numpy, "setuptools<80", *SHELLS.get(version, SHELLS[VERSIONS[-1]]), *tools]
        subprocess.run([*uv, "venv", "--clear", "--python", PYTHON, str(prefix)], check=True)
        subprocess.run([*uv, "pip", "install", "--python", str(prefix), *packages], check=True)
        (prefix / "ready").touch()
    return str(prefix / "bin/python")


def run_tests(version: str) -> tuple[bool, list[str]]:
    """Whether all passed, and for each group how many did."""
    groups = {name: files for name, files in GROUPS.items() if name not in ("Peaks", "Notebooks") or version in SHELLS}
    report = ROOT / f"build/matrix-{version}.xml"
    files = [f"tests/probe/test_{name}.py" for names in groups.values() for name in names]
    chosen = NOT_SLOW + ("" if version in KEPT else NOT_LONG)
    command = [install(version), "-m", "pytest", "-q", "-n", "2", f"--junitxml={report}", "-k", chosen, *files]
    has_passed = subprocess.run(command, cwd=ROOT, env=with_bytecode()).returncode == 0
    cases = [case for case in ElementTree.parse(report).iter("testcase") if case.find("skipped") is None]

    def count(names: list[str]) -> str:
        own = [case for case in cases if case.get("classname", "").removeprefix("tests.probe.test_") in names]
        return f"{sum(case.find('failure') is case.find('error') is None for case in own)} of {len(own)}" if own else ""

    return has_passed, [count(names) for names in GROUPS.values()]


def main() -> None:
    versions = KEPT if sys.argv[1:] == ["--few"] else sys.argv[1:] or VERSIONS
    results = {}
    for version in versions:
        print(f"PyTorch {version}", *SHELLS.get(version, ()), flush=True)
        results[version] = run_tests(version)
        if version not in KEPT:
            shutil.rmtree(FOLDER / version)
    for row in (["PyTorch", *GROUPS], ["---"] * (len(GROUPS) + 1), *([name, *it[1]] for name, it in results.items())):
        print("|", " | ".join(row), "|")
    sys.exit(not all(has_passed for has_passed, _ in results.values()))


if __name__ == "__main__":
    main()
