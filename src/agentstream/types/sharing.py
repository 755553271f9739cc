"""What the engine needs of the things that many runs share. `Budget` and `RateLimiter` are the usual ones."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol


@dataclass(eq=False, slots=True)
class Claim:
    """One request's worst case, in dollars, at three values of `max_tokens`."""

    least: float
    """With less, it is not worth sending."""
    enough: float
    """With less, it would rather wait for other requests to settle."""
    most: float
    granted: float | None = None


class SharedBudget(Protocol):
    async def reserve(self, claim: Claim) -> None:
        """Set `claim.granted`, or leave it None if `claim.least` will never be free."""

    def settle(self, claim: Claim, cost_usd: float) -> None:
        """Called once for each claim, however `reserve` or the request ended."""


class SharedLimiter(Protocol):
    """A key stands for one server, credential and model."""

    async def wait(self, key: Hashable) -> None:
        """Return when a request may be sent."""

    def accepted(self, key: Hashable, headers: Mapping[str, str]) -> None:
        """A reply has begun."""

    def refused(self, key: Hashable, seconds: float | None) -> None:
        """A request got a 429, which may have said how long to wait."""
