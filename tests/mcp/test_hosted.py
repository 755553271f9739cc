"""In-process servers, for an engine in another process."""

import sys
from pathlib import Path

import anyio
import pytest
from support import eventually, on_both_loops, result_text

from agentstream import ToolAnnotations, create_sdk_mcp_server, tool
from agentstream.mcp.hosted import HostedServers
from agentstream.testing import tool_use

GREETING = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def request(number, method, **params):
    return {"jsonrpc": "2.0", "id": number, "method": method, "params": params}


@pytest.fixture(params=["functions", "object"])
def server(request, build_server):
    """A configuration with the tools `repeat` and `hang`, and what `hang` has been through."""
    if request.param == "object":
        instance = build_server()
        return {"type": "sdk", "name": "real", "instance": instance}, instance.events
    events = []

    @tool("repeat", "Repeats", {"word": str, "times": int})
    async def repeat(arguments):
        return {"content": [{"type": "text", "text": arguments["word"] * arguments["times"]}]}

    @tool("hang", "Hangs", {})
    async def hang(_):
        events.append("started")
        try:
            await anyio.sleep_forever()
        finally:
            events.append("cancelled")

    return create_sdk_mcp_server("real", "4.2", [repeat, hang]), events


@on_both_loops
async def test_the_protocol(server):
    config, events = server
    hosted = HostedServers({"s": config})
    cancelled = []

    async def hang():
        cancelled.append(await hosted.handle("s", request("h", "tools/call", name="hang")))

    greeting = (await hosted.handle("s", request(0, "initialize", **GREETING)))["result"]
    acknowledged = await hosted.handle("s", {"jsonrpc": "2.0", "method": "notifications/initialized"})
    called = await hosted.handle("s", request(1, "tools/call", name="repeat", arguments={"word": "a", "times": 2}))
    unknown = [await hosted.handle("s", request(2, "nonsense")), await hosted.handle("other", request(3, "ping"))]
    async with anyio.create_task_group() as group:
        group.start_soon(hang)
        await eventually(lambda: events)
        await hosted.handle("s", {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": "h"}})
    await eventually(lambda: events == ["started", "cancelled"])
    hosted.close()
    await hosted.wait_closed()

    assert (greeting["protocolVersion"], greeting["serverInfo"]["version"]) == ("2025-06-18", "4.2")
    assert acknowledged == {"jsonrpc": "2.0", "result": {}}
    assert (called["id"], called["result"]["content"]) == (1, [{"type": "text", "text": "aa"}])
    assert [(answer["id"], answer["error"]["code"]) for answer in unknown] == [(2, -32601), (3, -32601)]
    assert "error" in cancelled[0]


async def test_the_result_limit_travels_as_metadata():
    hints = ToolAnnotations(readOnlyHint=True, maxResultSizeChars=9)
    hosted = HostedServers({"s": create_sdk_mcp_server("s", tools=[tool("act", "Acts", {}, hints)(None)])})

    (listed,) = (await hosted.handle("s", request(1, "tools/list")))["result"]["tools"]

    assert (listed["annotations"], listed["_meta"]) == ({"readOnlyHint": True}, {"anthropic/maxResultSizeChars": 9})


async def test_through_the_command_line(run, server):
    config, events = server
    calls = tool_use("mcp__s__hang"), tool_use("mcp__s__repeat", word="a", times=2)
    program = Path(sys.executable).with_name("agentstream")

    hung, repeated = await run({"s": config}, *calls, cli_path=program, env={"MCP_TOOL_TIMEOUT": "700"})

    assert (hung.is_error, result_text(repeated)) == (True, "aa")
    assert events == ["started", "cancelled"]
