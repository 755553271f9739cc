from agentstream.client import *  # noqa: F403
