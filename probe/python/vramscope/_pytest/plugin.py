"""Measures each test, fails one that is past a limit, and prints the summary.

Figures travel in the reports' properties, so that xdist's controller and JUnit's file get them too.
"""

from __future__ import annotations

import sys
from collections.abc import Generator

import pytest
from _pytest.runner import runtestprotocol

from .. import VramscopeError, _native
from .._typing import Any
from .leftovers import LEAST_BYTES, Leftovers
from .meters import meter_for

_LISTED_PEAKS = 5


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
        # What each wider fixture that is alive took, and the sum for those that have ended in this test.
        self.fixture_bytes: dict[object, int] = {}
        self.freed_bytes = 0
        self.peak_bytes: int | None = None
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
            self.fixture_bytes[fixturedef] = max(0, self.leftovers.settle())

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[object]) -> None:
        self.freed_bytes += self.fixture_bytes.pop(fixturedef, 0)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        self.meter.begin_peak(self._limits_of(item)["max_peak"] is not None)
        yield
        self.peak_bytes = self.meter.peak()

    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """What a test leaves is known only once its fixtures have gone, so its reports are held back until then."""
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        limits, self.freed_bytes, self.peak_bytes = self._limits_of(item), 0, None
        try:
            if self.leftovers.holders is None:
                self.leftovers.settle()
        except VramscopeError as error:
            raise pytest.UsageError(f"vramscope: {error}") from None
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        if all(report.passed for report in reports) and len(reports) == 3:
            self._judge(reports[1], reports[2], limits)
        else:
            # pytest keeps the error, and with it the test's variables, until the next test is called.
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)
            self.leftovers.judge(LEAST_BYTES, self.freed_bytes)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _judge(self, call: pytest.TestReport, teardown: pytest.TestReport, limits: dict[str, int | None]) -> None:
        size, most_left, most_taken = _native.format_size, limits["max_leak"], limits["max_peak"]
        least = LEAST_BYTES if most_left is None else min(LEAST_BYTES, most_left + 1)
        # The CPU's level moves a little in every test.
        grown = self.leftovers.judge(max(least, 2**16) if self.meter.device == "cpu" else least, self.freed_bytes)
        left = sum(bytes_ for _, bytes_ in grown)
        holders = ", ".join(f"{path} ({size(bytes_)})" for path, bytes_ in grown[:3])
        figures: dict[str, object] = {"leak_bytes": left, "holders": holders} if left >= least else {}
        figures |= {} if self.peak_bytes is None else {"peak_bytes": self.peak_bytes}
        teardown.user_properties += [(f"vramscope_{name}", value) for name, value in figures.items()]
        faults = []
        if most_left is not None and left > most_left:
            faults.append(f"The test left {size(left)} behind, over the limit of {size(most_left)}. Held by {holders}.")
        if most_taken is not None and (self.peak_bytes or 0) > most_taken:
            faults.append(f"The test's peak was {size(self.peak_bytes or 0)}, over the limit of {size(most_taken)}.")
        if faults:
            call.outcome, call.longrepr = "failed", f"vramscope: {' '.join(faults)}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if own := {name[10:]: value for name, value in report.user_properties if name.startswith("vramscope_")}:
            self.results[report.nodeid] = own

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        def ranked(figure: str) -> list[str]:
            named = (test for test, own in self.results.items() if own.get(figure))
            return sorted(named, key=lambda test: -self.results[test][figure])

        write, size = terminalreporter.write_line, _native.format_size
        terminalreporter.section("vramscope")
        write("These tests left memory behind:" if ranked("leak_bytes") else "No test left memory behind.")
        for test in ranked("leak_bytes"):
            write(f"{size(self.results[test]['leak_bytes']):>10}  {test}\n{'':14}{self.results[test]['holders']}")
        if peaks := ranked("peak_bytes")[:_LISTED_PEAKS]:
            write("The highest peaks, above the memory in use when the test began:")
        for test in peaks:
            write(f"{size(self.results[test]['peak_bytes']):>10}  {test}")
        if self.limits["max_peak"] is not None and not any("peak_bytes" in own for own in self.results.values()):
            write("No peak could be measured, so the peak limit was not checked.", yellow=True)
