"""A request as the model received it."""

import time
from collections.abc import Mapping
from typing import Any

from agentstream.wire.json import Json, as_blocks, text_of


class ModelRequest(dict[str, Any]):
    """The body of a request, such as `request["model"]`, with what tests often want to know as attributes."""

    def __init__(self, body: Json, headers: Mapping[str, str], path: str, connection: int) -> None:
        super().__init__(body)
        self.headers = headers
        """With lower-case names."""
        self.path = path
        self.connection = connection
        """The client's port: equal for requests that shared a connection."""
        self.at = time.time()
        self.abandoned = False
        """Whether the client hung up before the reply was complete."""

    @property
    def messages(self) -> list[Json]:
        messages: list[Json] = self["messages"]
        return messages

    @property
    def system(self) -> str:
        return text_of(self.get("system", ""), "\n")

    @property
    def tool_names(self) -> list[str]:
        return [tool["name"] for tool in self.get("tools", ())]

    @property
    def prompts(self) -> list[str]:
        """The text of each user message that has any, oldest first. Tool results do not count."""
        texts = (text_of(message["content"], "\n") for message in self.messages if message["role"] == "user")
        return [text for text in texts if text]

    @property
    def tool_results(self) -> list[Json]:
        """The `tool_result` blocks that answer the model's last reply."""
        results: list[Json] = []
        for message in reversed(self.messages):
            if message["role"] == "assistant":
                break
            results[:0] = [block for block in as_blocks(message["content"]) if block["type"] == "tool_result"]
        return results

    @property
    def turn(self) -> int:
        """How many replies the conversation already holds."""
        return sum(message["role"] == "assistant" for message in self.messages)
