"""agentstream, under the official SDK's import name. Where that package is installed too, it hides this file."""

from typing import TYPE_CHECKING

from agentstream.compat import override_sdk

if TYPE_CHECKING:
    from agentstream import *  # noqa: F403

override_sdk()
