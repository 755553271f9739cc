"""Background subagents, and how they meet interrupts, later prompts, deferred calls and the budget."""

import json
from contextlib import aclosing
from functools import partial

import anyio
import pytest
from support import collect, eventually, on_both_loops, only, system_data, turn

import agentstream as sdk
from agentstream.testing import Hold, http_error, reply, text, tool_use

STATES = {"CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS": "1"}
delegate = partial(tool_use, "Agent", description="Help")


async def rest(client):
    with anyio.fail_after(10):
        return [message async for message in client.receive_response()]


def answers(messages):
    return [result.result for result in only(sdk.ResultMessage, messages)]


def states(messages):
    return [data["state"] for data in system_data("session_state_changed", messages)]


@pytest.fixture
def working(model):
    """The prompt MAIN starts a background subagent, whose reply is held."""
    model.script(delegate(prompt="TASK"), text("started"), text("second"), text("third"), when="MAIN")
    model.script(reply(text("report"), hold=(hold := Hold(after=2))), when="TASK")
    return hold


@on_both_loops
async def test_an_interrupt_between_turns_stops_subagents_and_ends_the_wait(model, working):
    async with sdk.ClaudeSDKClient(model.options(wait_for_background_agents=True, env=STATES)) as client:
        await client.query("MAIN")
        async with aclosing(client.receive_messages()) as stream:
            while not isinstance(await anext(stream), sdk.ResultMessage):
                pass
        await working.reached()
        await client.interrupt()
        left = await rest(client)
        assert [message.status for message in only(sdk.TaskNotificationMessage, left)] == ["stopped"]
        assert not answers(left)
        await anyio.wait_all_tasks_blocked()
        following = await turn(client, "next")
    assert answers(following) == ["second"]
    assert states(left + following) == ["idle", "running"]
    assert "were stopped" in json.dumps(model.requests[-1].messages)


@on_both_loops
async def test_a_later_prompt_ends_the_wait_and_gets_its_own_answer(model, working):
    async with sdk.ClaudeSDKClient(model.options(wait_for_background_agents=True)) as client:
        first = []

        async def read():
            async for message in client.receive_response():
                first.append(message)

        await client.query("MAIN")
        with anyio.fail_after(10):
            async with anyio.create_task_group() as group:
                group.start_soon(read)
                await eventually(lambda: answers(first))
                await client.query("next")
        await eventually(lambda: len(model.requests_with("next")) == 1)
        working.release()
        assert (answers(first), answers(await rest(client))) == (["started"], ["second", "third"])
    assert len(system_data("init", first)) == 1


async def test_an_unread_follow_up_is_not_taken_for_the_next_answer(model):
    command = tool_use("Bash", command="until [ -e go ]; do sleep 0.01; done", run_in_background=True)
    model.script(command, text("started"), reply(text("follow-up"), hold=(hold := Hold())), text("answer"))
    async with sdk.ClaudeSDKClient(model.options(wait_for_background_agents=True, allowed_tools=["Bash"])) as client:
        assert answers(await turn(client, "go")) == ["started"]
        await anyio.Path("go").touch()
        await hold.reached()
        await client.query("next")
        hold.release()
        assert answers(await rest(client)) == ["follow-up", "answer"]


@on_both_loops
async def test_an_interrupted_result_comes_after_all_that_its_subagents_did(model):
    model.script(delegate(prompt="OUTER", run_in_background=False), when="MAIN")
    model.script(delegate(prompt="INNER"), when="OUTER")
    model.script(reply(text("abcdef"), chunk=1, hold=(hold := Hold(after=3))), when="INNER")
    async with sdk.ClaudeSDKClient(model.options(wait_for_background_agents=True)) as client:
        await client.query("MAIN")
        await hold.reached()
        await anyio.sleep(0.05)
        await client.interrupt()
        messages = await rest(client)
    charges = system_data("model_request", messages)
    assert (len(charges), len(only(sdk.TaskNotificationMessage, messages))) == (3, 2)
    assert messages[-1].total_cost_usd == pytest.approx(sum(charge["cost_usd"] for charge in charges))


async def test_the_session_is_idle_after_a_subagents_question_is_interrupted(model):
    async def interrupt(*_):
        await client.interrupt()
        await anyio.sleep_forever()

    model.script(delegate(prompt="TASK", run_in_background=False), text("next"), when="MAIN")
    model.script(tool_use("Bash", command="touch x"), when="TASK")
    async with sdk.ClaudeSDKClient(model.options(can_use_tool=interrupt, env=STATES)) as client:
        first, second = await turn(client, "MAIN"), await turn(client, "again")
    assert states(first + second) == ["running", "requires_action", "running", "idle", "running"]
    assert (len(first[-1].permission_denials), second[-1].permission_denials) == (1, [])


async def test_a_report_leaves_a_deferred_call_waiting(model, tmp_path):
    async def defer(*_):
        return {"hookSpecificOutput": {"permissionDecision": "defer"}}

    model.script(delegate(prompt="TASK"), tool_use("Bash", command="touch ran"), text("done"), when="MAIN")
    model.script(reply(text("the report"), hold=(hold := Hold())), when="TASK")
    options = model.options(hooks={"PreToolUse": [sdk.HookMatcher("Read, Bash", [defer])]})
    async for message in sdk.query(prompt="MAIN", options=options):
        if isinstance(message, sdk.ResultMessage):
            hold.release()
    assert message.deferred_tool_use.name == "Bash"
    await collect("", model.options(resume=message.session_id, allowed_tools=["Bash"]))
    assert (tmp_path / "ran").exists()
    assert "the report" in json.dumps(model.requests[-1].messages)


async def test_prompt_hooks_see_reports(model, working):
    async def note(given, *_):
        prompts.append(given["prompt"])

    prompts = []
    working.release()
    await collect("MAIN", model.options(hooks={"UserPromptSubmit": [sdk.HookMatcher(hooks=[note])]}))
    assert ["report" in prompt for prompt in prompts] == [False, True]


async def test_a_retry_does_not_start_once_another_agent_has_spent_the_budget(model):
    calls = (delegate(prompt=prompt, run_in_background=False) for prompt in ("DEAR", "LATE"))
    model.script(reply(*calls), when="MAIN")
    model.script(reply(text("x"), usage={"input_tokens": 900_000}, hold=(hold := Hold())), when="DEAR")
    model.script(http_error(500, headers={"retry-after-ms": "300"}), text("never"), when="LATE")
    with pytest.raises(sdk.ResultError, match="budget"):
        async for message in sdk.query(prompt="MAIN", options=model.options(max_budget_usd=1)):
            if getattr(message, "subtype", None) == "api_retry":
                hold.release()
    assert len(model.requests) == 3
