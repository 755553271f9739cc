from agentstream.query import *  # noqa: F403
