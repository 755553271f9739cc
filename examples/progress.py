"""Follow a long task: the session, each thing that the model says or does, and the bill."""

import asyncio

from agentstream import (
    AssistantMessage,
    ClaudeAgentOptions,
    RateLimitEvent,
    ResultMessage,
    SystemMessage,
    TextBlock,
    ThinkingBlock,
    ToolUseBlock,
    query,
)


async def main():
    options = ClaudeAgentOptions(tools=["Read", "Glob", "Grep"])
    async for message in query(prompt="Find the TODO comments, and rank them by risk.", options=options):
        match message:
            case SystemMessage(subtype="init"):
                print(f"session {message.session_id}, with {len(message.data['tools'])} tools")
            case AssistantMessage(content=[ThinkingBlock()]):
                print("(thinking)")
            case AssistantMessage(content=[TextBlock(text=text)]):
                print(text)
            case AssistantMessage(content=[ToolUseBlock(name=name, input=arguments)]):
                print(f"-> {name} {arguments}")
            case RateLimitEvent(rate_limit_info=limit) if limit.seconds_until_allowed is not None:
                print(f"rate limited for {limit.seconds_until_allowed:.0f} s")
            case ResultMessage():
                print(f"{message.num_turns} turns, {message.duration_ms} ms, ${message.total_cost_usd:.4f}")


asyncio.run(main())
