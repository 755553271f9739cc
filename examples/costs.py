"""Keep account of several queries, and of how much the prompt cache saves."""

import asyncio

from agentstream import ResultMessage, query


async def main():
    total = 0.0
    for prompt in "List the top-level folders.", "Which licence does this project have?":
        async for message in query(prompt=prompt):
            if isinstance(message, ResultMessage):
                result = message  # Its cost is the session's running total, so only the last one counts.
        usage = result.usage
        print(
            f"{usage['input_tokens']} in, {usage['cache_read_input_tokens']} from cache, {usage['output_tokens']} out"
        )
        total += result.total_cost_usd
    print(f"${total:.4f} in all")


asyncio.run(main())
