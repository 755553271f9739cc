from agentstream.testing import *  # noqa: F403
