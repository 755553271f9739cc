"""Print text as the model writes it, and stop paying as soon as there is enough."""

import asyncio

from agentstream import ClaudeAgentOptions, StreamEvent, query


async def main():
    written = 0
    async for message in query(prompt="Tell a long story.", options=ClaudeAgentOptions(include_partial_messages=True)):
        if isinstance(message, StreamEvent) and (text := message.event.get("delta", {}).get("text")):
            print(text, end="", flush=True)
            written += len(text)
            if written >= 400:
                break  # This hangs up on the model at once.
    print()


asyncio.run(main())
