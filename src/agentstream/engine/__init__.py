"""The agent loop and what it calls."""
