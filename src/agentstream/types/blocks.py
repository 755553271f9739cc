"""The blocks that a message's content is made of."""

from dataclasses import dataclass
from typing import Any, Literal


@dataclass
class TextBlock:
    """Text written by the model or the user."""

    text: str


@dataclass
class ThinkingBlock:
    """The model's reasoning. The text may be empty; the signature proves where it came from."""

    thinking: str
    signature: str


@dataclass
class ToolUseBlock:
    """A call that the model asks the engine to make."""

    id: str
    name: str
    input: dict[str, Any]


@dataclass
class ToolResultBlock:
    """The outcome of the `ToolUseBlock` with the same id."""

    tool_use_id: str
    content: str | list[dict[str, Any]] | None = None
    is_error: bool | None = None


ServerToolName = Literal[
    "advisor",
    "web_search",
    "web_fetch",
    "code_execution",
    "bash_code_execution",
    "text_editor_code_execution",
    "tool_search_tool_regex",
    "tool_search_tool_bm25",
]


@dataclass
class ServerToolUseBlock:
    """A call that the API makes on its own side."""

    id: str
    name: ServerToolName
    input: dict[str, Any]


@dataclass
class ServerToolResultBlock:
    """The outcome of a server tool. Content that the API sends as a list is under the key `results`."""

    tool_use_id: str
    content: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | ServerToolUseBlock | ServerToolResultBlock
