"""Runs a test that has a limit. What a test leaves is known only after its teardown, so its reports wait until then."""

from __future__ import annotations

import pytest
from _pytest import runner


def run_by_another_plugin(item: pytest.Item, nextitem: pytest.Item | None, own: object) -> bool:
    """Give the plugins that come after `own`, such as pytest-rerunfailures, their turn. True if one ran the test."""
    in_order = reversed(item.ihook.pytest_runtest_protocol.get_hookimpls())
    plain = [one for one in in_order if not one.hookwrapper and not getattr(one, "wrapper", False)]
    later = plain[[one.plugin for one in plain].index(own) + 1 :]
    arguments = {"item": item, "nextitem": nextitem}
    results = (one.function(*map(arguments.get, one.argnames)) for one in later if one.plugin is not runner)
    return any(result is not None for result in results)


def run_and_report_late(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    *earlier, teardown = runner.runtestprotocol(item, log=False, nextitem=nextitem)
    for report in earlier:
        item.ihook.pytest_runtest_logreport(report=report)
    # With -x, this has just become the last test. Its wider fixtures end with it, so that their errors are reported.
    if nextitem is not None and (item.session.shouldfail or item.session.shouldstop):
        rest = pytest.CallInfo.from_call(lambda: item.session._setupstate.teardown_exact(None), "teardown")
        if rest.excinfo is not None and teardown.passed:
            teardown.outcome, teardown.longrepr = "failed", pytest.TestReport.from_item_and_call(item, rest).longrepr
    item.ihook.pytest_runtest_logreport(report=teardown)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
