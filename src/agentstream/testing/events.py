"""A scripted reply as the events that the Messages API would stream for it."""

import json
import secrets
from collections.abc import Iterator

from agentstream.testing.replies import Reply
from agentstream.wire.json import Json

USAGE = {"input_tokens": 100, "output_tokens": 20, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}


def events_of(reply: Reply, model: str) -> Iterator[Json]:
    usage = {**USAGE, **reply.usage}
    message = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
    unfinished: Json = {
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {**usage, "output_tokens": 1},
    }
    yield {"type": "message_start", "message": message | unfinished}
    yield {"type": "ping"}
    for index, block in enumerate(reply.content):
        start, deltas = _split(block, reply.chunk)
        yield {"type": "content_block_start", "index": index, "content_block": start}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    calls = any(block["type"] == "tool_use" for block in reply.content)
    stop: Json = {"stop_reason": reply.stop_reason or ("tool_use" if calls else "end_turn"), "stop_sequence": None}
    if reply.stop_details:
        stop["stop_details"] = reply.stop_details
    yield {"type": "message_delta", "delta": stop, "usage": usage}
    yield {"type": "message_stop"}


def _split(block: Json, chunk: int) -> tuple[Json, list[Json]]:
    """The block as it starts, and the deltas that complete it."""

    def deltas(kind: str, key: str, whole: str) -> list[Json]:
        return [{"type": kind, key: whole[at : at + chunk]} for at in range(0, len(whole), chunk)]

    match block["type"]:
        case "text":
            return {**block, "text": ""}, deltas("text_delta", "text", block["text"])
        case "thinking":
            signature = {"type": "signature_delta", "signature": block["signature"]}
            start = {**block, "thinking": "", "signature": ""}
            return start, [*deltas("thinking_delta", "thinking", block["thinking"]), signature]
        case "tool_use" | "server_tool_use":
            whole = block["input"] if isinstance(block["input"], str) else json.dumps(block["input"], default=str)
            start = {"id": f"toolu_{secrets.token_hex(12)}", **block, "input": {}}
            return start, deltas("input_json_delta", "partial_json", whole)
    return block, []
