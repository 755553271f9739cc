"""What `query()`, the client and the command line need of the place where a conversation runs."""

from typing import Protocol

from agentstream.runtime.outbox import Outbox
from agentstream.wire.json import Json


class Backend(Protocol):
    """One conversation. Frames come out of `outbox`, which the backend closes, with an error if it failed."""

    outbox: Outbox

    async def start(self) -> None:
        """Get ready for prompts, or raise. If this raises or is cancelled, the caller calls `abort()`."""

    async def send(self, frame: Json) -> None:
        """Queue a `user` frame."""

    async def end_input(self) -> None:
        """No more prompts will come: close the outbox once the queued ones and their tasks are done."""

    async def control(self, request: Json) -> Json:
        """Answer a control request such as `{"subtype": "interrupt"}`, or raise `ControlError`.

        `initialize` is not passed on after `start()`: it returns the server info, any number of times.
        """

    async def idle(self) -> bool:
        """Asked after each result: whether the reader has no more to hear of background subagents."""

    async def close(self) -> None:
        """Stop whatever is running, and wait until the session is saved and its children are gone."""

    def abort(self) -> None:
        """Stop at once, without waiting. Safe to call twice, and after `close()`."""
