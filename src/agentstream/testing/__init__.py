"""Test an agent with no key: a scripted model behind the real loop, tools and HTTP client.

with ScriptedModel() as model:
    model.script(tool_use("Bash", command="ls"), text("done"))
    async for message in query(prompt="go", options=model.options(allowed_tools=["Bash"])):
        ...
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agentstream.testing.replies import (
    Hold,
    Reply,
    cut,
    error_event,
    http_error,
    malformed,
    raw,
    reply,
    stall,
    text,
    thinking,
    tool_use,
)
from agentstream.testing.request import ModelRequest

if TYPE_CHECKING:
    from agentstream.testing.scripted import ScriptedModel
    from agentstream.testing.session_store_conformance import run_session_store_conformance

_LAZY = {"ScriptedModel": "scripted", "run_session_store_conformance": "session_store_conformance"}

__all__ = [
    "Hold",
    "ModelRequest",
    "Reply",
    "ScriptedModel",
    "cut",
    "error_event",
    "http_error",
    "malformed",
    "raw",
    "reply",
    "run_session_store_conformance",
    "stall",
    "text",
    "thinking",
    "tool_use",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
