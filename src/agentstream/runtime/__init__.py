"""Tasks and child processes, on asyncio and trio."""
