"""Passes logged-in callers' requests on to the child server.

None is an APIHandler, which would count as activity: an open sidebar must not keep an idle Jupyter from being culled.
"""

from __future__ import annotations

import asyncio
from http.client import responses
from typing import Any

from jupyter_server.base.handlers import JupyterHandler
from jupyter_server.utils import ensure_async
from tornado import web, websocket
from tornado.httpclient import HTTPClientError, HTTPRequest
from tornado.httputil import url_concat
from tornado.iostream import IOStream
from tornado.simple_httpclient import SimpleAsyncHTTPClient
from tornado.tcpclient import TCPClient

from ._child import Child

_ASKED = ("Accept-Encoding", "Content-Type", "If-None-Match")
_ANSWERED = (
    "Cache-Control",
    "Content-Disposition",
    "Content-Encoding",
    "Content-Security-Policy",
    "Content-Type",
    "ETag",
)
# Longer than the child waits for a probe or an action.
_SECONDS = 600
_MAX_BYTES = 1 << 30
# As the child allows: viewers have nothing to say.
_MAX_INCOMING_BYTES = 4096


class _Connection(TCPClient):
    """Tornado's HTTP client cannot cancel a request, so the request's connection is closed instead."""

    stream: IOStream | None = None
    is_cancelled = False

    async def connect(self, *arguments: Any, **keywords: Any) -> IOStream:
        self.stream = await super().connect(*arguments, **keywords)
        if self.is_cancelled:
            self.stream.close()
        return self.stream

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.stream is not None:
            self.stream.close()


class _Relay(JupyterHandler):
    def initialize(self, child: Child) -> None:
        self.child = child
        self.onward_connection = _Connection()

    def on_connection_close(self) -> None:
        """The child stops waiting for a step when its caller leaves."""
        self.onward_connection.cancel()
        super().on_connection_close()

    async def admit(self, action: str) -> None:
        """Holders tell what is in a kernel, and actions change that, so they take the same rights as kernels do."""
        if self.current_user is None:
            raise web.HTTPError(403, "Log in to Jupyter first.")
        if not await ensure_async(self.authorizer.is_authorized(self, self.current_user, action, "kernels")):
            raise web.HTTPError(403, "Jupyter does not let you %s kernels. Ask its administrator.", action)

    async def onward(self, scheme: str, **options: Any) -> HTTPRequest:
        # From the raw path, so that what was escaped stays escaped.
        path = "/".join(self.request.path.split("/")[self.base_url.count("/") + 1 :])
        names = [name for name in self.request.query_arguments if name not in ("token", "_xsrf")]
        url = url_concat(
            f"{scheme}://{await self.child.address()}/{path}", {n: self.get_query_argument(n) for n in names}
        )
        headers = {name: self.request.headers[name] for name in _ASKED if name in self.request.headers}
        headers["Authorization"] = f"Bearer {self.child.token}"
        return HTTPRequest(url, headers=headers, request_timeout=_SECONDS, follow_redirects=False, **options)

    async def relay(self, action: str) -> None:
        await self.admit(action)
        body = self.request.body if self.request.method == "POST" else None
        request = await self.onward("http", method=self.request.method, body=body, decompress_response=False)
        # Its own client: Jupyter's may be set to use a proxy, and has room for only ten requests at a time.
        client = SimpleAsyncHTTPClient(force_instance=True, max_body_size=_MAX_BYTES, max_buffer_size=_MAX_BYTES)
        client.tcp_client = self.onward_connection
        try:
            answer = await client.fetch(request, raise_error=False)
        except (OSError, HTTPClientError) as error:
            if self.onward_connection.is_cancelled:
                return
            raise web.HTTPError(503, "vramscope's server did not answer (%s). Try again.", error) from None
        finally:
            client.close()
        self.set_status(answer.code)
        for name in filter(answer.headers.__contains__, _ANSWERED):
            self.set_header(name, answer.headers[name])
        await self.finish(answer.body or None)

    def write_error(self, status_code: int, **details: Any) -> None:
        error, title = details.get("exc_info", (None, None))[1], responses.get(status_code, "Error")
        said = error.log_message % error.args if isinstance(error, web.HTTPError) and error.log_message else title
        self.write({"status": status_code, "title": title, "detail": said})
        self.set_header("Content-Type", "application/problem+json")


class ApiHandler(_Relay):
    def get_login_url(self) -> str:
        raise web.HTTPError(403, "Log in to Jupyter first.")

    @web.authenticated
    async def get(self, _: str) -> None:
        await self.relay("read")

    @web.authenticated
    async def post(self, _: str) -> None:
        await self.relay("execute")

    delete = post


class PageHandler(_Relay):
    def check_xsrf_cookie(self) -> None:
        """JupyterHub asks for this even of a GET, which the import of a module cannot give. No file here has data."""

    @web.authenticated
    async def get(self, path: str) -> None:
        if path:
            await self.relay("read")
        else:
            self.redirect(self.request.path + "/")


class StreamHandler(_Relay, websocket.WebSocketHandler):
    upstream: websocket.WebSocketClientConnection | None = None
    max_message_size = _MAX_INCOMING_BYTES
    get_login_url = ApiHandler.get_login_url

    @web.authenticated
    async def get(self, _: str) -> None:  # type: ignore[override]
        await self.admit("read")
        self.onward_request = await self.onward("ws")
        await websocket.WebSocketHandler.get(self)

    async def open(self, *arguments: str, **keywords: str) -> None:
        self.set_nodelay(True)
        self.pumping = asyncio.ensure_future(self.pump())

    async def pump(self) -> None:
        """It waits for each write, so a slow viewer is skipped ahead by the child, and nothing piles up in Jupyter."""
        try:
            self.upstream = await websocket.websocket_connect(self.onward_request, max_message_size=_MAX_BYTES)
            while (message := await self.upstream.read_message()) is not None:
                await self.write_message(message)
        except (OSError, HTTPClientError, websocket.WebSocketError):
            pass  # The viewer sees the socket close, and connects again.
        finally:
            self.close()
            self.on_close()

    def on_message(self, message: str | bytes) -> None:
        """Ignored."""

    def on_close(self) -> None:
        if self.upstream is not None:
            self.upstream.close()
