"""Ids and timestamps for frames and transcript entries.

`uuid4()` costs as much as the rest of a streamed delta, so ids are a random UUID whose last field counts up.
"""

import itertools
import os
import uuid
from datetime import UTC, datetime

_prefix = ""
_counter = itertools.count()


def _reseed() -> None:
    global _prefix
    _prefix = str(uuid.uuid4())[:24]


_reseed()
os.register_at_fork(after_in_child=_reseed)


def new_id() -> str:
    """A unique id in the form of a UUID. It is guessable: session ids come from `uuid4()`."""
    return f"{_prefix}{next(_counter):012x}"


def timestamp() -> str:
    """The time now, as in `2027-01-02T03:04:05.678Z`."""
    return datetime.now(UTC).isoformat("T", "milliseconds")[:-6] + "Z"
