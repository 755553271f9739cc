"""The caller's in-process servers, as an engine in another process reaches them."""

from collections.abc import Mapping
from typing import Any

import anyio

from agentstream.mcp.rpc import (
    CANCELLED,
    HANDSHAKE_VERSIONS,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    Link,
    answer,
    describe,
    refusal,
)
from agentstream.mcp.sdk import ToolServer, is_direct
from agentstream.wire.json import Json, clean


class HostedServers:
    __slots__ = ("_calls", "_closed", "_configs", "_links")

    def __init__(self, mcp_servers: Any) -> None:
        self._configs: Mapping[str, Any] = mcp_servers if isinstance(mcp_servers, Mapping) else {}
        self._links: dict[str, Link] = {}
        self._calls: dict[tuple[str, Any], anyio.CancelScope] = {}
        self._closed = False

    async def handle(self, server_name: str, message: Json) -> Json:
        """The response to a request, an error included. A notification gets an empty result."""
        instance = self._configs.get(server_name, {}).get("instance")
        if instance is None or self._closed:
            return refusal(message, METHOD_NOT_FOUND, f"This program is not running a server named {server_name!r}")
        is_request = "id" in message and "method" in message
        try:
            if is_direct(instance) and server_name not in self._links:
                if is_request:
                    return await self._answer(server_name, instance, message)
                if message.get("method") == CANCELLED and (
                    call := self._calls.get((server_name, message["params"]["requestId"]))
                ):
                    call.cancel()
            else:
                link = await self._link(server_name, instance, restart=message.get("method") == "initialize")
                if is_request:
                    return await link.request(message)
                await link.notify(message)
        except Exception as error:
            return refusal(message, INTERNAL_ERROR, describe(error))
        return {"jsonrpc": "2.0", "result": {}}

    async def _answer(self, name: str, server: ToolServer, request: Json) -> Json:
        params = request.get("params") or {}
        match request["method"]:
            case "initialize":
                wanted = params.get("protocolVersion")
                result = {
                    "protocolVersion": wanted if wanted in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[-1],
                    "capabilities": {"tools": {"listChanged": False}},
                    "serverInfo": {"name": server.name, "version": server.version},
                }
                return answer(request, result)
            case "ping":
                return answer(request, {})
            case "tools/list":
                return answer(request, {"tools": clean(server.listing)})
            case "tools/call":
                arguments = params.get("arguments") or {}
                if not isinstance(params.get("name"), str) or not isinstance(arguments, dict):
                    return refusal(request, INVALID_PARAMS, "tools/call needs a name, and arguments that are an object")
                key = (name, request["id"])
                try:
                    with self._calls.setdefault(key, anyio.CancelScope()):
                        return answer(request, await server.call(params["name"], arguments))
                finally:
                    self._calls.pop(key, None)
                return refusal(request, INTERNAL_ERROR, "The request was cancelled")
        return refusal(request, METHOD_NOT_FOUND, f"Method not found: {request['method']}")

    async def _link(self, name: str, instance: Any, *, restart: bool) -> Link:
        known = self._links.get(name)
        if known is None or (restart and known.failure):
            from agentstream.mcp.links import open_object

            opened = await open_object(instance)
            if self._closed or self._links.get(name) is not known:  # Overtaken while the package was loading.
                opened.close()
                return self._links.get(name, opened)
            self._links[name] = opened
        return self._links[name]

    def close(self) -> None:
        self._closed = True
        for call in self._calls.values():
            call.cancel()
        for link in self._links.values():
            link.close()

    async def wait_closed(self) -> None:
        """After `close`, wait for the lifespans of server objects to end. That is limited to a few seconds."""
        for link in list(self._links.values()):
            await link.wait_closed()
