# Type checkers ignore a single installed file such as claude_agent_sdk.py, so its types come as a stub package.
from agentstream import *  # noqa: F403
