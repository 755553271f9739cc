"""The `agentstream` command."""
