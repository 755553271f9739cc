"""Where a conversation runs: in this process, or behind a transport."""
