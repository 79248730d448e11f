"""Decides which skips are allowed, and lists every skip at the end of a run.

- A skip by `needs_version` or `skip_for_version` is always allowed.
- A skip by `require_package` or `require_program` is a failure, except with `--real-driver` or `--allow-missing`.
- With `--no-skips`, every skip but the first kind is a failure.
"""

import importlib.util
import os
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

_VERSION = "Another version or build is needed: "
_MISSING = "Not installed: "

fills_the_gpu = pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it fills the GPU, so run it without -n")


def needs_version(is_met, reason):
    """A mark for a test that only some versions or builds of PyTorch, ipykernel or Linux can run."""
    return pytest.mark.skipif(not is_met, reason=_VERSION + reason)


def needs_cuda_build():
    library = Path(importlib.util.find_spec("torch").origin).parent / "lib/libc10_cuda.so"
    return needs_version(library.exists(), "this PyTorch has no CUDA")


def skip_for_version(reason):
    """The same as `needs_version`, from inside a test."""
    pytest.skip(_VERSION + reason)


def require_package(name):
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"{_MISSING}the package {name}", allow_module_level=True)


def require_program(name, path=None):
    """Returns where it is."""
    return shutil.which(name, path=path) or pytest.skip(f"{_MISSING}the program {name}", allow_module_level=True)


def _reason(report):
    return report.longrepr[2].removeprefix("Skipped: ")


class SkipRules:
    """A pytest plugin."""

    def __init__(self, config):
        self.no_skips = config.getoption("--no-skips")
        self.allows_missing = config.getoption("--allow-missing") or config.getoption("--real-driver")

    def judge(self, report):
        if not report.skipped or hasattr(report, "wasxfail"):
            return report
        reason = _reason(report)
        if reason.startswith(_MISSING) and not self.allows_missing:
            report.outcome, report.longrepr = "failed", f"{reason}. `make test` installs it."
        elif self.no_skips and not reason.startswith(_VERSION):
            report.outcome, report.longrepr = "failed", f"--no-skips forbids this skip: {reason}"
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return self.judge((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        return self.judge((yield))

    def pytest_terminal_summary(self, terminalreporter):
        tests = defaultdict(list)
        for report in terminalreporter.stats.get("skipped", []):
            tests[_reason(report), report.nodeid.partition("::")[0]].append(report.nodeid)
        if tests:
            terminalreporter.section("skipped tests")
        for (reason, file), skipped in sorted(tests.items()):
            which = skipped[0] if len(skipped) == 1 else f"{len(skipped)} tests in {file}"
            terminalreporter.line(f"{which}: {reason}")
