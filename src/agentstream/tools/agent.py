"""Agent: hand a piece of work to a subagent."""

from typing import Annotated

import msgspec

from agentstream.tools.base import BuiltinTool, Input, Output, described
from agentstream.tools.workspace import Call
from agentstream.types import EffortLevel
from agentstream.wire.json import text_block


class AgentInput(Input):
    description: Annotated[str, described("A title of a few words")]
    prompt: Annotated[str, described("The whole task, and what to report", min_length=1)]
    subagent_type: Annotated[str, described("One of the listed agent types")] = "general-purpose"
    model: Annotated[str | None, described("opus, sonnet or haiku; leave out for the usual one")] = None
    effort: EffortLevel | None = None
    run_in_background: Annotated[bool, described("Set false to wait here for the report")] = True


class AgentTool(BuiltinTool[AgentInput]):
    name = "Agent"
    description = (
        "Give a self-contained task to a subagent, which sees your prompt and nothing else of this conversation. "
        "Use it for broad searches and for independent work; several calls in one reply run at once. "
        "A background subagent's report comes to you later as a message, so do not poll for it or repeat its work. "
        "The user does not see reports."
    )
    arguments = AgentInput
    parallel = True

    async def run(self, arguments: AgentInput, call: Call) -> Output:
        text, detail = await call.services.delegate(call, msgspec.structs.asdict(arguments))
        return Output([text_block(text)], detail)


AGENT = AgentTool()
