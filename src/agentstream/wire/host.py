"""The calls that an engine makes back to whoever started it."""

from collections.abc import Mapping
from typing import Protocol

from agentstream.wire.json import Json


class Host(Protocol):
    """The caller's side of a run. Arguments and answers have the shapes of the control protocol.

    The library implements this with the caller's functions, and the command line with control requests.
    A method raises whatever the callback raised; cancelling it withdraws the request.
    """

    @property
    def hooks(self) -> Mapping[str, list[Json]]:
        """For each event: `matcher`, `hookCallbackIds`, and optionally `timeout` and `onFailure`."""

    @property
    def can_ask(self) -> bool:
        """Whether anybody answers `can_use_tool`."""

    async def can_use_tool(self, request: Json) -> Json: ...

    async def hook_callback(self, callback_id: str, hook_input: Json, tool_use_id: str | None) -> Json: ...

    async def mcp_message(self, server_name: str, message: Json) -> Json:
        """Hand a JSON-RPC message to one of the caller's in-process servers, and return its response."""
