"""Helpers that many tests share."""

from contextlib import suppress

import anyio
import pytest

import agentstream
from agentstream.types import AssistantMessage, SystemMessage, TextBlock, ToolResultBlock, UserMessage
from agentstream.wire.json import text_of

on_both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


async def collect(prompt, options):
    """Every message of a query. An error result is the last of them, and is not raised."""
    messages = []
    with suppress(agentstream.ResultError):
        async for message in agentstream.query(prompt=prompt, options=options):
            messages.append(message)
    return messages


async def turn(client, prompt):
    """The messages of one turn of a ClaudeSDKClient."""
    await client.query(prompt)
    return [message async for message in client.receive_response()]


def only(kind, messages):
    return [message for message in messages if isinstance(message, kind)]


def system_data(subtype, messages):
    return [message.data for message in only(SystemMessage, messages) if message.subtype == subtype]


def said(messages):
    """The texts that the model wrote, without error notices."""
    replies = [message for message in only(AssistantMessage, messages) if not message.error]
    return [block.text for message in replies for block in only(TextBlock, message.content)]


def tool_results(messages):
    return [block for message in only(UserMessage, messages) for block in only(ToolResultBlock, message.content)]


def result_text(block):
    """The text of a ToolResultBlock, whichever form its content has."""
    return text_of(block.content or "", "\n")


async def eventually(condition, seconds=10):
    """Wait until `condition()` is true."""
    with anyio.fail_after(seconds):
        while not condition():
            await anyio.sleep(0.005)
