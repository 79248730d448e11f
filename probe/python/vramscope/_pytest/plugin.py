"""Measures each test, fails one that is past a limit, and prints the summary.

Figures travel in the reports' properties, so that xdist's controller and JUnit's file get them too.
"""

from __future__ import annotations

import sys
from collections.abc import Generator
from contextlib import suppress

import pytest

from .. import VramscopeError, _native
from .._typing import Any
from . import protocol
from .leftovers import LEAST_BYTES, Leftovers
from .meters import meter_for
from .timeouts import Timeouts

_LISTED_PEAKS = 5
_LISTS = (
    ("leak_bytes", "holders", "These tests left memory behind:"),
    ("cache_bytes", "caches", "These tests were the first to fill a library's cache, which is not counted as a leak:"),
)


def _named(holders: list[tuple[str, int]]) -> str:
    return ", ".join(f"{path} ({_native.format_size(size)})" for path, size in holders[:3])


def _size(typed: object, where: str) -> int | None:
    try:
        return typed if typed is None or (type(typed) is int and typed >= 0) else _native.parse_size(str(typed))
    except VramscopeError as error:
        raise pytest.UsageError(f"{where}: {typed!r}: {error}.") from None


class Plugin:
    def __init__(self, config: pytest.Config) -> None:
        options = {name: config.getoption(f"vramscope_{name}") for name in ("max_leak", "max_peak")}
        self.limits = {name: _size(it, f"--vramscope-{name.replace('_', '-')}") for name, it in options.items()}
        device = config.getoption("vramscope_device")
        try:
            self.meter = meter_for(device and _native.parse_device(device))
        except VramscopeError as error:
            raise pytest.UsageError(f"--vramscope-device: {error}") from None
        self.leftovers = Leftovers(self.meter)
        self.timeouts = Timeouts()
        config.pluginmanager.register(self.timeouts)
        # What each wider fixture that is alive took, and the sum for those that have ended in this test.
        self.fixture_bytes: dict[object, int] = {}
        self.freed_bytes = 0
        self.peak_bytes: int | None = None
        self.blind_spot: str | None = None
        # The running test's reports by phase, and the phases that have been passed on.
        self.reports: dict[str, pytest.TestReport] = {}
        self.logged: set[str] = set()
        self.has_run_test = False
        self.results: dict[str, dict[str, Any]] = {}

    def _limits_of(self, item: pytest.Item) -> dict[str, int | None]:
        limits = dict(self.limits)
        for marker in reversed(list(item.iter_markers("vramscope"))):
            if marker.args or not marker.kwargs.keys() <= limits.keys():
                raise pytest.UsageError(f"{item.nodeid}: the vramscope marker takes only max_leak= and max_peak=.")
            limits |= {name: _size(typed, item.nodeid) for name, typed in marker.kwargs.items()}
        return limits

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self._limits_of(item)

    def pytest_report_header(self) -> str:
        return f"vramscope: watching {self.meter.device or 'every GPU'}"

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> Generator[None, Any, None]:
        yield
        if fixturedef.scope != "function":
            with suppress(VramscopeError), self.timeouts.paused():
                self.fixture_bytes[fixturedef] = max(0, self.leftovers.settle())

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[object]) -> None:
        self.freed_bytes += self.fixture_bytes.pop(fixturedef, 0)

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        """xdist's controller has no items."""
        try:
            if session.items and not session.config.getoption("collectonly"):
                self.leftovers.settle()
        except VramscopeError as error:
            raise pytest.UsageError(f"vramscope: {error}") from None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_setup(self) -> Generator[None, Any, None]:
        self.freed_bytes, self.peak_bytes, self.blind_spot, self.reports, self.logged = 0, None, None, {}, set()
        if self.leftovers.holders is None:
            with suppress(VramscopeError), self.timeouts.paused():
                self.leftovers.settle()
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        is_checked = self._limits_of(item)["max_peak"] is not None
        self.meter.begin_peak(is_checked)
        yield
        self.peak_bytes, self.blind_spot = self.meter.peak(), self.meter.blind_spot() if is_checked else None

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if all(limit is None for limit in self._limits_of(item).values()):
            return None
        if not protocol.run_by_another_plugin(item, nextitem, self):
            protocol.run_and_report_late(item, nextitem)
        return True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        outcome = yield
        self.reports[call.when] = outcome.get_result()
        if call.when != "teardown":
            return
        # The fixtures' values, which pytest lets go of only after this report.
        if getattr(item, "funcargs", None):
            vars(item).update(funcargs={}, _request=False)
        reports, self.reports, limits = self.reports, {}, self._limits_of(item)
        has_passed = len(reports) == 3 and all(report.passed for report in reports.values())
        try:
            with self.timeouts.paused():
                faults = self._judge(reports["teardown"], limits) if has_passed else self._pass_over()
        except VramscopeError as error:
            reports["teardown"].user_properties.append(("vramscope_error", str(error)))
            faults = [f"The test's memory could not be checked. {error}"] * (limits["max_leak"] is not None)
        if faults and has_passed:
            # Another plugin may have reported the call already.
            failed = reports["teardown" if "call" in self.logged else "call"]
            failed.outcome, failed.longrepr = "failed", f"vramscope: {' '.join(faults)}"
            # pytest does not count a failure that has this attribute.
            vars(failed).pop("wasxfail", None)

    def _pass_over(self) -> list[str]:
        # pytest keeps the error, and with it the test's variables, until the next test is called.
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        self.leftovers.judge(LEAST_BYTES, self.freed_bytes)
        return []

    def _judge(self, teardown: pytest.TestReport, limits: dict[str, int | None]) -> list[str]:
        size, most_left, most_taken = _native.format_size, limits["max_leak"], limits["max_peak"]
        least = LEAST_BYTES if most_left is None else min(LEAST_BYTES, most_left + 1)
        # The CPU's level moves a little in every test.
        grown = self.leftovers.judge(max(least, 2**16) if self.meter.device == "cpu" else least, self.freed_bytes)
        left, cached = (sum(bytes_ for _, bytes_ in holders) for holders in (grown, self.leftovers.excused))
        figures: dict[str, object] = {"leak_bytes": left, "holders": _named(grown)} if left >= least else {}
        figures |= {"cache_bytes": cached, "caches": _named(self.leftovers.excused)} if cached >= LEAST_BYTES else {}
        figures |= {} if self.peak_bytes is None else {"peak_bytes": self.peak_bytes}
        teardown.user_properties += [(f"vramscope_{name}", value) for name, value in figures.items()]
        faults = []
        if most_left is not None and left > most_left:
            faults.append(
                f"The test left {size(left)} behind, over the limit of {size(most_left)}. Held by {_named(grown)}."
            )
        if most_taken is not None and (self.peak_bytes or 0) > most_taken:
            faults.append(f"The test's peak was {size(self.peak_bytes or 0)}, over the limit of {size(most_taken)}.")
        elif self.blind_spot:
            faults.append(f"The peak limit cannot be checked, because {self.blind_spot}. Remove the limit.")
        return faults

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A subtest's report is of a subclass, and is not the call's own.
        if type(report) is pytest.TestReport:
            self.logged.add(report.when)
        self.has_run_test |= report.when == "call" and report.passed
        if own := {name[10:]: value for name, value in report.user_properties if str(name).startswith("vramscope_")}:
            self.results[report.nodeid] = own

    def _lacks_peaks(self) -> bool:
        is_checked = self.limits["max_peak"] is not None and self.has_run_test
        return is_checked and not any("peak_bytes" in own for own in self.results.values())

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for error in self.leftovers.finalizer_errors:
            sys.unraisablehook(error)
        if (
            session.exitstatus == pytest.ExitCode.OK
            and self._lacks_peaks()
            and not hasattr(session.config, "workerinput")
        ):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        def ranked(figure: str) -> list[str]:
            named = (test for test, own in self.results.items() if own.get(figure))
            return sorted(named, key=lambda test: -self.results[test][figure])

        write, size = terminalreporter.write_line, _native.format_size
        terminalreporter.section("vramscope")
        errors = [own["error"] for own in self.results.values() if "error" in own]
        if errors:
            write(f"The memory of {len(errors)} of the tests could not be checked. {errors[0]}", yellow=True)
        elif not ranked("leak_bytes") and not ranked("cache_bytes"):
            write("No test left memory behind.")
        for figure, holders, title in _LISTS:
            for place, test in enumerate(ranked(figure)):
                if place == 0:
                    write(title)
                write(f"{size(self.results[test][figure]):>10}  {test}\n{'':14}{self.results[test][holders]}")
        if peaks := ranked("peak_bytes")[:_LISTED_PEAKS]:
            write("The highest peaks, above the memory in use when the test began:")
        for test in peaks:
            write(f"{size(self.results[test]['peak_bytes']):>10}  {test}")
        if self._lacks_peaks():
            write("No peak could be measured, so the peak limit fails. Does PyTorch use this device?", red=True)
