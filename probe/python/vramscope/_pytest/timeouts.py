"""Stops pytest-timeout's clock during a search, which is no part of the test."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from .._typing import Any

_LEAST_SECONDS = 0.001


class Timeouts:
    """A plugin of its own, which hears of each timer before pytest-timeout sets or cancels it."""

    def __init__(self) -> None:
        self.running: tuple[pytest.Item, Any, float] | None = None

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        self.running = item, settings, time.monotonic() + settings.timeout

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_cancel_timer(self) -> None:
        self.running = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        running, start = self.running, time.monotonic()
        if running is None or running[2] <= start:
            yield
            return
        item, settings, deadline = running
        item.config.hook.pytest_timeout_cancel_timer(item=item)
        try:
            yield
        finally:
            rest = settings._replace(timeout=max(_LEAST_SECONDS, round(deadline - start, 3)))
            item.config.hook.pytest_timeout_set_timer(item=item, settings=rest)
