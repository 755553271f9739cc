"""Only the answer: of all messages, only the result has a `result`."""

import asyncio

from agentstream import query


async def main():
    async for message in query(prompt="In one sentence, what is this project?"):
        if hasattr(message, "result"):
            print(message.result)


asyncio.run(main())
