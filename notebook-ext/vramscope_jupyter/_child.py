"""The `vramscope serve` behind the extension. It listens on loopback, with a token that no browser sees."""

from __future__ import annotations

import asyncio
import json
import os
import re
import secrets
import time
from importlib.util import find_spec
from logging import Logger
from pathlib import Path

from tornado.web import HTTPError

# The probe's package. It is not imported, since Jupyter's own process has no use for a probe.
PACKAGE = Path(getattr(find_spec("vramscope"), "origin", None) or __file__).parent
# A server that keeps failing is started again no more often than this.
_RETRY_SECONDS = 2.0
_START_SECONDS = 30.0


class Child:
    def __init__(self, log: Logger) -> None:
        self.log = log
        self.token = secrets.token_hex(24)
        self.process: asyncio.subprocess.Process | None = None
        self.host: str | None = None
        self.next_try = 0.0
        self.kernel_names: dict[str, str] = {}
        self.starting = asyncio.Lock()

    async def start(self) -> None:
        """Start the server, unless it runs."""
        async with self.starting:
            if (self.process and self.process.returncode is None) or time.monotonic() < self.next_try:
                return
            self.host, self.next_try = None, time.monotonic() + _RETRY_SECONDS
            try:
                self.host = await asyncio.wait_for(self.launch(), _START_SECONDS)
            except (OSError, asyncio.TimeoutError) as error:
                self.log.warning("vramscope did not start (%r). Run `vramscope doctor`.", error)
                await self.end()

    async def launch(self) -> str:
        places = (folder / "bin/vramscope" for folder in PACKAGE.parents)
        self.process = await asyncio.create_subprocess_exec(
            next(filter(Path.is_file, places), "vramscope"),
            *("serve", "--port", "0", "--supervised"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | {"VRAMSCOPE_TOKEN": self.token},
            # Ctrl-C in Jupyter's terminal only asks whether to stop.
            start_new_session=True,
        )
        self.name_kernels(self.kernel_names)
        assert self.process.stdout is not None
        if address := re.search(rb"http://([^/]+)/", await self.process.stdout.readline()):
            return address[1].decode()
        raise OSError("it exited")

    def name_kernels(self, names: dict[str, str]) -> None:
        self.kernel_names = names
        if self.process and self.process.stdin and not self.process.stdin.is_closing():
            self.process.stdin.write(f"{json.dumps(names)}\n".encode())

    async def address(self) -> str:
        await self.start()
        if self.host is None:
            raise HTTPError(503, "vramscope's server did not start. See Jupyter's log for the cause.")
        return self.host

    async def end(self) -> None:
        if self.process and self.process.returncode is None:
            self.process.terminate()
            await self.process.wait()

    async def stop(self) -> None:
        self.next_try = float("inf")
        async with self.starting:
            await self.end()
