"""Tell the main agent's messages from a subagent's, which name the call that started it."""

import asyncio

from agentstream import AgentDefinition, AssistantMessage, ClaudeAgentOptions, TextBlock, query

REVIEWER = AgentDefinition(
    description="Reviews code for bugs", prompt="Report bugs, not style.", tools=["Read", "Grep"]
)


async def main():
    options = ClaudeAgentOptions(agents={"reviewer": REVIEWER}, forward_subagent_text=True)
    async for message in query(prompt="Have the reviewer look at this project.", options=options):
        match message:
            case AssistantMessage(content=[TextBlock(text=text)], parent_tool_use_id=None):
                print(f"main: {text}")
            case AssistantMessage(content=[TextBlock(text=text)]):
                print(f"  subagent: {text}")


asyncio.run(main())
