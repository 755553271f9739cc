"""The seam for a conversation that runs elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any


class Transport(ABC):
    """Carries stream-json to an engine and back. The control protocol on top of it is agentstream's business."""

    @abstractmethod
    async def connect(self) -> None:
        """Start or reach the engine."""

    @abstractmethod
    async def write(self, data: str) -> None:
        """Send one line of JSON, with its newline. Calls never overlap."""

    @abstractmethod
    def read_messages(self) -> AsyncIterator[dict[str, Any]]:
        """The engine's frames, until it ends. An exception raised here reaches the reader of the stream."""

    @abstractmethod
    async def close(self) -> None:
        """Stop the engine and release everything. It is called once, and is not cancelled, so it must not hang."""

    @abstractmethod
    def is_ready(self) -> bool:
        """Whether `write` can be called."""

    @abstractmethod
    async def end_input(self) -> None:
        """Tell the engine that nothing more will be written."""
