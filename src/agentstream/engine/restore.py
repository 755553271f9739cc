"""Rebuilding a conversation from the entries of its transcript, whoever wrote them."""

import msgspec

from agentstream.engine.conversation import Conversation, estimate_tokens, reminder
from agentstream.engine.ledger import total_tokens
from agentstream.model.exchange import Prefix
from agentstream.tools import task_list
from agentstream.wire.json import Json, as_blocks, encode

SYNTHETIC_MODEL = "<synthetic>"


def restore(conversation: Conversation, entries: list[Json], tool_state: Json) -> Json | None:
    """Fill an empty conversation. Returns the call that a hook deferred, if it is still waiting."""
    messages: list[Json] = []
    replies: dict[str, Json] = {}
    deferred: str | None = None
    signed_from = 0

    for entry in entries:
        match entry["type"], entry.get("subtype"):
            case "user", _:
                messages.append({"role": "user", "content": as_blocks(entry["message"]["content"])})
            case "assistant", _ if entry["message"].get("model") != SYNTHETIC_MODEL:
                _add_reply(entry["message"], messages, replies)
            case "attachment", _:
                attachment = entry.get("attachment") or {}
                if attachment.get("type") == "hook_deferred_tool":
                    deferred = attachment.get("toolUseID")
                elif content := _attached(attachment, conversation):
                    messages.append({"role": "user", "content": content})
            case "system", "agentstream_prefix":
                conversation.prefix = Prefix(tuple(entry["system"]), tuple(map(encode, entry["tools"])))
                conversation.prefix_key, signed_from = entry["key"], len(messages)
            case "system", "agentstream_retraction":
                conversation.told.clear()
                while messages and messages[-1]["role"] == "user":
                    messages.pop()
                signed_from = min(signed_from, len(messages))
            case "system", "agentstream_task_list":
                tool_state[task_list.STATE] = msgspec.convert(entry["state"], task_list.Board)
            case "system", "agentstream_undeferred":
                deferred = None

    for index, message in enumerate(messages):
        conversation.history.add(message, thinking=index >= signed_from)
    for message in reversed(messages):
        counted = total_tokens(message.get("usage") or {})
        conversation.tokens += counted or estimate_tokens(message["content"])
        if counted:
            break
    return conversation.history.unanswered.get(deferred or "")


def _add_reply(message: Json, messages: list[Json], replies: dict[str, Json]) -> None:
    """A reply is stored a block at a time, and the results of its first calls may come between the blocks."""
    identity = message.get("id")
    reply = replies.get(identity) if identity else None
    if reply is None:
        # Only the newest reply can grow: some servers give every reply the same id.
        replies.clear()
    elif not _is_open(reply, messages, message):
        reply = None
    if reply is None:
        messages.append(reply := {"role": "assistant", "content": []})
        replies[identity or ""] = reply
    reply["content"] += as_blocks(message["content"])
    reply["usage"] = message.get("usage")


def _is_open(reply: Json, messages: list[Json], message: Json) -> bool:
    return messages[-1] is reply or all(block["type"] == "tool_use" for block in as_blocks(message["content"]))


def _attached(attachment: Json, conversation: Conversation) -> list[Json] | None:
    match attachment:
        case {"type": "agentstream_context", "text": str(text)}:
            if topic := attachment.get("key"):
                conversation.told[topic] = text
            return [reminder(text)]
        case {"type": "queued_command", "prompt": str() | list() as prompt}:
            return as_blocks(prompt)
    return None
