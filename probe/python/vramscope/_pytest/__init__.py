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
        return
    # A limit in the configuration's `addopts` may wait for the runs that have `--vramscope`.
    typed = [str(word).partition("=")[0] for word in config.invocation_params.args]
    if flag := next((flag for flag in ("--vramscope-max-leak", "--vramscope-max-peak") if flag in typed), None):
        raise pytest.UsageError(f"{flag} is checked only with --vramscope. Add --vramscope, or leave the limit out.")
