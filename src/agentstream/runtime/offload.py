"""Keeps big jobs from stalling the event loop."""

import contextvars
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import anyio.to_thread
from msgspec import Struct

T = TypeVar("T")

SMALL = 128 * 1024
"""Up to this many bytes, a job takes about as long as the hop to a thread would."""
BIG = SMALL + 1
PIECE = 128 * 1024
"""A thread holds the GIL for the whole of a call such as `bytes.find`, so it works on this much at a time."""

_HEAD_START = 0.005
_SLICE = 0.0002


class _Progress(Struct):
    next_pause: float
    given_up: bool = False


_progress: contextvars.ContextVar[_Progress | None] = contextvars.ContextVar("progress", default=None)


class Abandoned(Exception):
    """Ends a job for which nobody is waiting any more."""


async def offload(size: int, job: Callable[..., T], *arguments: Any) -> T:
    """Run a job over `size` bytes, in a thread unless it is small. If cancelled, it stops at its next `checkpoint`."""
    if size <= SMALL:
        return job(*arguments)
    progress = _Progress(time.monotonic() + _HEAD_START)

    def run() -> T:
        _progress.set(progress)
        return job(*arguments)

    try:
        return await anyio.to_thread.run_sync(run, abandon_on_cancel=True)
    finally:
        progress.given_up = True


def checkpoint() -> None:
    """For a job to call often. It ends one that was given up, and lets the event loop have the GIL.

    The loop lets go of the GIL at each system call, and would get it back from a busy thread only after 5 ms.
    """
    if (progress := _progress.get()) is None:
        return
    if progress.given_up:
        raise Abandoned
    if time.monotonic() > progress.next_pause:
        time.sleep(1e-6)
        progress.next_pause = time.monotonic() + _SLICE


def pieces(data: bytes, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
    stop = len(data) if stop is None else stop
    for at in range(start, stop, PIECE):
        checkpoint()
        yield data[at : min(at + PIECE, stop)]
