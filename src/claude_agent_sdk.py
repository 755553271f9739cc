"""agentstream, under the official SDK's import name. Where that package is installed too, it hides this file."""

from agentstream.compat import override_sdk

override_sdk()
