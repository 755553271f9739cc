"""What the `mcp` package carries: HTTP, SSE, and server objects. It is slow to import, so that is done in a thread."""

import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

import anyio
import httpx2
import mcp_types
from mcp.client._memory import InMemoryTransport
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.server import Server
from mcp.shared.exceptions import SessionNotFoundError
from mcp.shared.inbound import encode_header_value
from mcp.shared.message import ClientMessageMetadata, SessionMessage

from agentstream.mcp.rpc import (
    MAX_MESSAGE_BYTES,
    VERSION_KEY,
    Channel,
    ServerError,
    SessionExpired,
    Unauthorized,
    describe,
)
from agentstream.model.http import Route, tls_context
from agentstream.tools.web_tls import system_tls
from agentstream.version import __version__
from agentstream.wire.json import Json, decode

# Without a handler, the package's complaints about a server go to stderr. We report them in the stream.
logging.getLogger("mcp.client").addHandler(logging.NullHandler())

_GOODBYE = 2.0
"""Seconds for ending an HTTP session, or for a server object's lifespan to finish."""
# With compression, the size of a message could not be checked before it is in memory.
_HEADERS = {"user-agent": f"agentstream/{__version__}", "accept-encoding": "identity"}
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)

Transport = AbstractAsyncContextManager[tuple[Any, Any]]


def build_server(name: str, version: str, listing: list[Json], call: Callable[[str, Json], Awaitable[Json]]) -> Any:
    async def list_tools(context: Any, params: Any) -> mcp_types.ListToolsResult:
        return mcp_types.ListToolsResult.model_validate({"tools": listing})

    async def call_tool(context: Any, params: mcp_types.CallToolRequestParams) -> mcp_types.CallToolResult:
        return mcp_types.CallToolResult.model_validate(await call(params.name, params.arguments or {}))

    return Server(name, version=version, on_list_tools=list_tools, on_call_tool=call_tool)


class PackageChannel(Channel):
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._closing: anyio.Event | None = None
        self._version: str | None = None
        super().__init__()

    def close(self) -> None:
        if self._closing is None:
            super().close()
        else:  # Not by cancellation, which on trio would keep the transport from saying goodbye.
            self._fail(ServerError("The connection was closed"))
            self._closing.set()

    async def _carry(self) -> None:
        with anyio.CancelScope() as scope:
            async with self._transport as (incoming, outgoing):
                self._closing = anyio.Event()
                async with anyio.create_task_group() as group:
                    group.start_soon(self._write, outgoing)
                    group.start_soon(self._read, incoming, self._closing)
                    await self._closing.wait()
                    group.cancel_scope.cancel()
                scope.deadline = anyio.current_time() + _GOODBYE

    async def _write(self, outgoing: Any) -> None:
        while True:
            message = await self._next()
            parsed = mcp_types.jsonrpc_message_adapter.validate_python(message, by_name=False)
            await outgoing.send(SessionMessage(parsed, self._metadata(message)))

    def _metadata(self, message: Json) -> ClientMessageMetadata | None:
        return None

    async def _read(self, incoming: Any, closing: anyio.Event) -> None:
        async for item in incoming:
            if isinstance(item, Exception):
                continue  # A line that was not a message.
            message = item.message.model_dump(mode="json", by_alias=True, exclude_unset=True)
            if getattr(item.metadata, "error_type", None) is SessionNotFoundError:
                self._settle(message["id"], SessionExpired("The server has ended the session"))
                continue
            if self._version is None and "result" in message:
                self._version = message["result"].get("protocolVersion")
            self._receive(message)
        closing.set()


def serve_object(instance: Any) -> Channel:
    return PackageChannel(InMemoryTransport(instance))


class HttpChannel(PackageChannel):
    def __init__(self, kind: str, url: str, headers: dict[str, str], route: Route) -> None:
        super().__init__(self._open(kind, url, headers, route))

    @asynccontextmanager
    async def _open(self, kind: str, url: str, headers: dict[str, str], route: Route) -> AsyncIterator[tuple[Any, Any]]:
        client = httpx2.AsyncClient(
            headers=_HEADERS,
            timeout=httpx2.Timeout(
                30, read=None, pool=None
            ),  # Calls have their own limit, and an idle stream has none.
            event_hooks={"response": [self._inspect]},
            proxy=route.proxy,
            verify=await tls_context(route.certificates) if route.certificates else await system_tls(),
            trust_env=False,  # The route comes from the session's environment.
        )
        client.headers.update(headers)
        transport: Transport
        if kind == "sse":
            factory: Any = lambda **_: nullcontext(client)  # noqa: E731
            transport = sse_client(url, httpx_client_factory=factory, max_sse_event_size=MAX_MESSAGE_BYTES)
        else:
            transport = streamable_http_client(
                url, http_client=client, max_sse_event_size=MAX_MESSAGE_BYTES, keep_open_on_network_error=True
            )
        try:
            async with client, transport as streams:
                yield streams
        except* httpx2.HTTPError as errors:
            raise ServerError(_network_failure(errors)) from None

    async def _inspect(self, response: httpx2.Response) -> None:
        """The package hides the status of a refusal, and reads a JSON body however long it is."""
        status, request = response.status_code, response.request
        if status == 401 and (request.method == "POST" or self._closing is None):
            self._fail(Unauthorized("The server answered with HTTP 401; give it credentials in 'headers'"))
            self.close()
        elif status > 401 and status != 404:  # The package explains a 400 and a 404 by itself.
            self._refuse(request, ServerError(f"The server answered with HTTP {status}"))
        if response.headers.get("content-encoding", "identity") == "identity":
            response.stream = _CheckedBody(response, lambda error: self._refuse(request, error))

    def _refuse(self, request: httpx2.Request, error: ServerError) -> None:
        if request.method == "POST":
            self._settle(decode(request.content).get("id"), error)

    def _metadata(self, message: Json) -> ClientMessageMetadata:
        params = message.get("params", {})
        headers = {"mcp-protocol-version": self._version} if self._version else {}
        if version := params.get("_meta", {}).get(VERSION_KEY):
            headers = {"mcp-protocol-version": version, "mcp-method": message["method"]}
            if "name" in params:
                headers["mcp-name"] = encode_header_value(params["name"])
        return ClientMessageMetadata(headers=headers)


def _network_failure(error: BaseException) -> str:
    """Without the URL or headers, which may hold secrets."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, httpx2.HTTPStatusError):
        return f"The server answered with HTTP {error.response.status_code}"
    return f"HTTP request failed: {describe(error) if isinstance(error, httpx2.NetworkError) else type(error).__name__}"


class _CheckedBody(httpx2.AsyncByteStream):
    """A body in whole lines, of bounded size, and without lone surrogates, for which pydantic refuses a message."""

    def __init__(self, response: httpx2.Response, refuse: Callable[[ServerError], None]) -> None:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        self._stream, self._refuse = response.stream, refuse
        self._endless = "event-stream" in response.headers.get("content-type", "")

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held = bytearray()
        async for data in self._stream:
            held += data
            if len(held) > MAX_MESSAGE_BYTES:
                self._refuse(ServerError(f"The server sent a message of more than {MAX_MESSAGE_BYTES >> 20} MiB"))
                raise httpx2.ReadError("The message is too long")
            if self._endless and (b"\n" in data or b"\r" in data):
                end = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
                yield _repaired(bytes(held[:end]))
                del held[:end]
        yield _repaired(bytes(held))

    async def aclose(self) -> None:
        await self._stream.aclose()


def _repaired(text: bytes) -> bytes:
    if b"\\ud" not in text and b"\\uD" not in text:
        return text
    return _ESCAPES.sub(lambda found: b"\\ufffd" if found[1] else found[0], text)
