"""Runs the holder, action, harm and notebook tests against other versions of PyTorch, IPython and ipykernel.

With no argument it takes every minor version of PyTorch, and prints a table of what passed.
"""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from environments import install, pinned, temporary_environment
from toolchain import ROOT

VERSIONS = [f"2.{minor}" for minor in range(1, 17)]
# Colab has the first pair. The tests of notebooks and peaks run where a pair is named.
SHELLS = {
    "2.1": ["ipython==7.34.0", "ipykernel==6.17.1"],
    "2.8": ["ipython==8.37.0", "ipykernel==6.29.5"],
    VERSIONS[-1]: ["ipython==9.19.1", "ipykernel==7.4.0"],
}
# PyTorch loads these only to compute on a GPU. Without them the oldest version takes 3.2 GB of disk, and not 4.8 GB.
OLDEST_CUDNN, OLDEST_UNUSED = "nvidia-cudnn-cu12==8.9.2.26", ["triton", "nvidia-cusolver-cu12"]
GROUPS = {
    "Holders": ["holders", "many_tensors"],
    "Actions": ["parts"],
    "Harm": ["search_harm", "drop_harm"],
    "Allocator": ["pytorch_allocator"],
    "Swap": ["swap", "after_swap", "swap_failures", "swap_screens", "spill"],
    "Peaks": ["peaks", "peak_axes"],
    "Notebooks": ["actions", "cases", "magic", "subshells"],
}
# These take long, and depend on no version.
NOT_SLOW = "not every_remedy and not million_deep"
NOT_SLOW += " and not each_change_that and not the_routes and not evaluates and not other_batches"
# Only the versions in SHELLS run these long ones.
NOT_LONG = " and not survives_whatever and not safe_beside_backward"


def install_pytorch(prefix: Path, version: str) -> None:
    """PyPI's builds have CUDA's allocator, which the tests run too."""
    numpy = "numpy<2" if version in ("2.1", "2.2") else "numpy"
    shell = SHELLS.get(version, SHELLS[VERSIONS[-1]])
    (excluded := prefix / "excluded.txt").write_text("\n".join(OLDEST_UNUSED if version == VERSIONS[0] else []))
    if version == VERSIONS[0]:
        install(prefix, "--no-deps", OLDEST_CUDNN)
        for kernels in prefix.rglob("libcudnn_*.so*"):
            kernels.unlink()
    packages = [
        f"torch=={version}.*",
        numpy,
        "setuptools<80",
        *shell,
        *pinned(["matplotlib", "pillow", "playwright", "pyte"]),
    ]
    install(prefix, "--excludes", str(excluded), *packages)


def run_tests(version: str) -> tuple[bool, list[str]]:
    """Whether all passed, and for each group how many did."""
    groups = {name: files for name, files in GROUPS.items() if name not in ("Peaks", "Notebooks") or version in SHELLS}
    report = ROOT / f"build/matrix-{version}.xml"
    files = [f"tests/probe/test_{name}.py" for names in groups.values() for name in names]
    options = ["-q", "-n", "4", "--dist", "worksteal", "--allow-missing", f"--junitxml={report}"]
    chosen = NOT_SLOW + ("" if version in SHELLS else NOT_LONG)
    with temporary_environment() as prefix:
        install_pytorch(prefix, version)
        command = [str(prefix / "bin/python"), "-m", "pytest", *options, "-k", chosen, *files]
        has_passed = subprocess.run(command, cwd=ROOT).returncode == 0
    cases = [case for case in ElementTree.parse(report).iter("testcase") if case.find("skipped") is None]

    def count(names: list[str]) -> str:
        own = [case for case in cases if case.get("classname", "").removeprefix("tests.probe.test_") in names]
        return f"{sum(case.find('failure') is case.find('error') is None for case in own)} of {len(own)}" if own else ""

    return has_passed, [count(names) for names in GROUPS.values()]


def main() -> None:
    versions = sys.argv[1:] or VERSIONS
    results = {}
    for version in versions:
        print(f"PyTorch {version}", *SHELLS.get(version, ()), flush=True)
        results[version] = run_tests(version)
    for row in (["PyTorch", *GROUPS], ["---"] * (len(GROUPS) + 1), *([name, *it[1]] for name, it in results.items())):
        print("|", " | ".join(row), "|")
    sys.exit(not all(has_passed for has_passed, _ in results.values()))


if __name__ == "__main__":
    main()
