"""The pytest plugin's options. pytest loads this in every run, and without `--vramscope` nothing else happens."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("vramscope", "memory that tests leave behind").addoption
    add("--vramscope", action="store_true", help="list the tests that leave memory behind, and the highest peaks")
    add("--vramscope-device", metavar="D", help="NVML's index, a UUID or cpu (default: every GPU, or else cpu)")
    add("--vramscope-max-leak", metavar="SIZE", help="fail a test that leaves more than this behind, as in 10MiB")
    add("--vramscope-max-peak", metavar="SIZE", help="fail a test that uses more than this at once, as in 4GiB")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "vramscope(max_leak=None, max_peak=None): this test's limits under --vramscope")
    if config.getoption("vramscope"):
        from .plugin import Plugin

        config.pluginmanager.register(Plugin(config))
