"""Test an agent with no key: a scripted or recorded model behind the real loop, tools and HTTP client.

Names are imported on first use, because pytest loads this package for its plugin in every project that has it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentstream.testing.recording import Drift, Recorder, Replay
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
    from agentstream.testing.scripted import ScriptedModel
    from agentstream.testing.session_store_conformance import run_session_store_conformance

__all__ = [
    "Drift",
    "Hold",
    "ModelRequest",
    "Recorder",
    "Replay",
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
_MODULES = {
    **dict.fromkeys(__all__, "replies"),
    **dict.fromkeys(("Drift", "Recorder", "Replay"), "recording"),
    "ModelRequest": "request",
    "ScriptedModel": "scripted",
    "run_session_store_conformance": "session_store_conformance",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
