"""Tell failures apart. The cause is in the stream, and `ResultError` follows the result."""

import asyncio
import sys

from agentstream import AssistantMessage, ResultError, query

ADVICE = {
    "authentication_failed": "Check the API key.",
    "billing_error": "Check the account's credit.",
    "rate_limit": "Try again later.",
    "max_output_tokens": "Split the task.",
}


async def main():
    try:
        async for message in query(prompt="Summarise the README."):
            if isinstance(message, AssistantMessage) and message.error:
                print(ADVICE.get(message.error, f"The request failed: {message.error}"))
            elif hasattr(message, "result") and not message.is_error:
                print(message.result)
    except ResultError as error:
        sys.exit(f"{error.subtype} (HTTP {error.api_error_status}): {error.errors[0]}")


asyncio.run(main())
