from agentstream.types import *  # noqa: F403
