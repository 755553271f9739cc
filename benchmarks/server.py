"""A Messages API that costs next to nothing: replies are rendered beforehand, and requests are never parsed.

It prints its URL, and serves until its stdin closes. A prompt names its script as `[[tool/turns/deltas/delay]]`:
that many calls of the tool, and then, after the delay in seconds, an answer in that many deltas.
"""

import asyncio
import json
import re
import sys
from functools import cache

SCRIPT = re.compile(rb"\[\[(\w+)/(\d+)/(\d+)/(\d+)\]\]")
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
NOT_FOUND = b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"


def render(step, block, deltas, stop_reason):
    usage = {"input_tokens": 100, "output_tokens": 20, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    message = {"id": f"msg_{step}", "type": "message", "role": "assistant", "model": "claude-sonnet-4-6", "content": []}
    events = [
        {"type": "message_start", "message": {**message, "stop_reason": None, "stop_sequence": None, "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop_reason, "stop_sequence": None}, "usage": usage},
        {"type": "message_stop"},
    ]
    pieces = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode() for event in events)
    return b"".join([HEAD, *(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces), b"0\r\n\r\n"])


@cache
def call(tool, step):
    block = {"type": "tool_use", "id": f"toolu_{step}", "name": tool.decode(), "input": {}}
    delta = {"type": "input_json_delta", "partial_json": json.dumps({"key": f"k{step}"})}
    return render(step, block, [delta], "tool_use")


@cache
def answer(deltas):
    return render("last", {"type": "text", "text": ""}, [{"type": "text_delta", "text": "word"}] * deltas, "end_turn")


async def serve(reader, writer):
    try:
        while head := await reader.readuntil(b"\r\n\r\n"):
            length = LENGTH.search(head)
            body = await reader.readexactly(int(length[1])) if length else b""
            if (script := SCRIPT.search(body)) is None:
                writer.write(NOT_FOUND)
                continue
            turns, deltas, delay = map(int, script.groups()[1:])
            step = body.count(b'"tool_result"', script.end())
            if step < turns:
                writer.write(call(script[1], step))
            else:
                await asyncio.sleep(delay)
                writer.write(answer(deltas))
    except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
        writer.close()


async def main():
    answer(20_000)
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=4096, limit=1 << 22)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
