"""Keeps big jobs from stalling the event loop."""

import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import anyio.to_thread

T = TypeVar("T")

SMALL = 128 * 1024
"""Up to this many bytes, a job takes about as long as the hop to a thread would."""
BIG = SMALL + 1
PIECE = 1 << 20
"""A thread holds the GIL for the whole of a call such as `bytes.find`, so it works on this much at a time."""

_given_up: contextvars.ContextVar[list[bool] | None] = contextvars.ContextVar("given_up", default=None)


class Abandoned(Exception):
    """Ends a job for which nobody is waiting any more."""


async def offload(size: int, job: Callable[..., T], *arguments: Any) -> T:
    """Run a job over `size` bytes, in a thread unless it is small. If cancelled, it stops at its next `checkpoint`."""
    if size <= SMALL:
        return job(*arguments)
    given_up: list[bool] = []

    def run() -> T:
        _given_up.set(given_up)
        return job(*arguments)

    try:
        return await anyio.to_thread.run_sync(run, abandon_on_cancel=True)
    finally:
        given_up.append(True)


def checkpoint() -> None:
    if _given_up.get():
        raise Abandoned


def pieces(data: bytes, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    stop = len(data) if stop is None else stop
    for at in range(start, stop, PIECE):
        checkpoint()
        yield data[at : min(at + PIECE, stop)]
