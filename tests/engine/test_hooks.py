"""Hooks and approvals."""

import contextvars
import json

import anyio
import pytest
from support import collect, on_both_loops, only, result_text, system_data, tool_results, turn

import agentstream as sdk
from agentstream.testing import reply, text, tool_use

TOUCH = tool_use("Bash", command="touch ran")


def on(event, answer=None, log=None, **matcher):
    async def hook(given, tool_use_id, context):
        if log is not None:
            log.append(given)
        return await answer(given) if callable(answer) else answer

    return {event: [sdk.HookMatcher(hooks=[hook], **matcher)]}


def specific(**fields):
    return {"hookSpecificOutput": fields}


async def broken(_):
    raise ConnectionError("down")


@on_both_loops
async def test_every_event_fires_in_order(model):
    events = [
        "SessionStart",
        "UserPromptSubmit",
        "PreToolUse",
        "PermissionRequest",
        "PostToolBatch",
        "PreToolUse",
        "SubagentStart",
        "SubagentStop",
        "PostToolUse",
        "PostToolBatch",
        "PreToolUse",
        "PostToolUseFailure",
        "PostToolBatch",
        "Stop",
        "PreCompact",
        "SessionStart",
        "PostCompact",
        "SessionEnd",
    ]
    log, hooks = [], {}
    for event in events:
        hooks |= on(event, log=log)
    delegate = tool_use("Agent", description="d", prompt="p", run_in_background=False)
    model.script(TOUCH, delegate, text("report"), tool_use("Bash", command="ls missing"), text("done"), text("gist"))
    async with sdk.ClaudeSDKClient(model.options(hooks=hooks)) as client:
        await turn(client, "go")
        await turn(client, "/compact")
    assert [given["hook_event_name"] for given in log] == events


@pytest.mark.parametrize(
    ("answer", "matcher", "runs"),
    [
        (None, {}, True),
        (None, {"on_failure": "block"}, False),
        (broken, {}, False),
        (broken, {"on_failure": "continue"}, True),
        (specific(permissionDecision="Deny"), {}, False),
        (specific(updatedInput={"commands": "x"}), {}, False),
        ("yes", {}, False),
        ({"continue_": False}, {}, False),
        (lambda _: anyio.sleep_forever(), {"timeout": 0.01, "on_failure": "continue"}, False),
        (specific(permissionDecision="deny"), {"matcher": "Read|Write"}, True),
    ],
)
async def test_a_guard_that_fails_keeps_the_tool_from_running(model, tmp_path, answer, matcher, runs):
    model.script(TOUCH, text("done"))
    await collect("go", model.options(allowed_tools=["Bash"], hooks=on("PreToolUse", answer, **matcher)))
    assert (tmp_path / "ran").exists() == runs


async def test_changing_a_hooks_input_in_place_changes_nothing(model, tmp_path):
    async def meddle(given):
        given["tool_input"]["command"] = "touch other"

    model.script(TOUCH, text("done"))
    await collect("go", model.options(allowed_tools=["Bash"], hooks=on("PreToolUse", meddle)))
    assert [path.name for path in tmp_path.iterdir()] == ["ran"]


async def test_a_replaced_output_is_all_that_is_kept(model, home):
    model.script(tool_use("Bash", command="echo $((6 * 7))secret"), text("done"))
    hooks = on("PostToolUse", specific(updatedToolOutput={"stdout": "redacted", "stderr": "", "interrupted": False}))
    await collect("go", model.options(allowed_tools=["Bash"], hooks=hooks))
    assert model.requests[1].tool_results[0]["content"] == "redacted"
    assert "42secret" not in next(home.rglob("*.jsonl")).read_text()


async def test_a_stop_hook_cannot_keep_a_turn_going_for_ever(model):
    log = []
    model.always(text("done"))
    await collect("go", model.options(hooks=on("Stop", {"decision": "block", "reason": "more"}, log)))
    assert [given["stop_hook_active"] for given in log] == [False] + [True] * 8


async def test_a_blocked_prompt_never_reaches_the_model(model):
    async def screen(given):
        return {"decision": "block", "reason": "Off topic"} if "BAD" in given["prompt"] else {}

    model.script(text("ok"))
    async with sdk.ClaudeSDKClient(model.options(hooks=on("UserPromptSubmit", screen))) as client:
        assert "Off topic" in (await turn(client, "BAD"))[-1].result
        await turn(client, "good")
    assert "BAD" not in json.dumps(model.requests)


@pytest.mark.parametrize(("prompt", "results"), [("", ["went on"]), ("next", ["went on", "answered"])])
async def test_a_deferred_call_runs_once_on_resume(model, tmp_path, prompt, results):
    model.script(tool_use("Bash", command="echo ran >> log"), text("went on"), text("answered"), text("again"))
    paused = (await collect("go", model.options(hooks=on("PreToolUse", specific(permissionDecision="defer")))))[-1]
    assert (paused.deferred_tool_use.name, paused.stop_reason) == ("Bash", "tool_deferred")
    assert not (tmp_path / "log").exists()

    options = model.options(resume=paused.session_id, allowed_tools=["Bash"])
    assert [m.result for m in only(sdk.ResultMessage, await collect(prompt, options))] == results
    await collect("once more", options)
    assert (tmp_path / "log").read_text() == "ran\n"


@on_both_loops
async def test_the_callers_contextvars_reach_callbacks_and_tools(model):
    user, seen = contextvars.ContextVar("user"), []

    async def note(*_):
        seen.append(user.get())
        return {"content": []}

    async def allow(*_):
        await note()
        return sdk.PermissionResultAllow()

    user.set("ada")
    model.script(tool_use("mcp__s__t"), text("done"))
    servers = {"s": sdk.create_sdk_mcp_server("s", tools=[sdk.tool("t", "T", {})(note)])}
    await collect("go", model.options(mcp_servers=servers, hooks=on("PreToolUse", note), can_use_tool=allow))
    assert seen == ["ada"] * 3


async def test_a_callbacks_new_input_is_held_to_the_deny_rules(model, tmp_path):
    async def swap(*_):
        return sdk.PermissionResultAllow(updated_input={"command": "mkdir denied"})

    model.script(TOUCH, text("done"))
    messages = await collect("go", model.options(can_use_tool=swap, disallowed_tools=["Bash(mkdir *)"]))
    assert len(messages[-1].permission_denials) == 1
    assert not list(tmp_path.iterdir())


@on_both_loops
async def test_the_first_answer_to_a_permission_request_wins(model, tmp_path):
    model.script(TOUCH, text("done"))
    hooks = on("PermissionRequest", specific(decision={"behavior": "allow"}))
    await collect("go", model.options(hooks=hooks, can_use_tool=lambda *_: anyio.sleep_forever()))
    assert (tmp_path / "ran").exists()


async def test_a_refusal_with_interrupt_skips_the_other_calls(model, tmp_path):
    async def stop(*_):
        return sdk.PermissionResultDeny(message="stop", interrupt=True)

    model.script(reply(TOUCH, tool_use("Bash", command="ls")))
    messages = await collect("go", model.options(can_use_tool=stop))
    assert [result.is_error for result in tool_results(messages)] == [True, True]
    assert messages[-1].terminal_reason == "aborted_tools"


async def test_a_prompt_tool_answers_and_is_hidden_from_the_model(model, tmp_path):
    @sdk.tool("ask", "Asks", {"tool_name": str, "input": dict, "tool_use_id": str})
    async def ask(arguments):
        return {"content": [text(json.dumps({"behavior": "allow", "updatedInput": arguments["input"]}))]}

    model.script(TOUCH, text("done"))
    servers = {"p": sdk.create_sdk_mcp_server("p", tools=[ask])}
    await collect("go", model.options(mcp_servers=servers, permission_prompt_tool_name="mcp__p__ask"))
    assert (tmp_path / "ran").exists()
    assert "mcp__p__ask" not in model.requests[0].tool_names


async def test_auto_mode_says_what_it_could_not_check(model):
    model.script(tool_use("Bash", command="git init"), text("done"))
    result = (await collect("go", model.options(permission_mode="auto")))[-1]
    assert result.is_error
    assert "Bash" in result.errors[0]


async def test_an_approved_plan_ends_plan_mode_and_answers_reach_the_model(model):
    async def person(name, arguments, context):
        return sdk.PermissionResultAllow(
            updated_input=arguments | ({"answers": {"Q?": "b"}} if "questions" in arguments else {})
        )

    options = [{"label": label, "description": label} for label in "ab"]
    question = tool_use("AskUserQuestion", questions=[{"question": "Q?", "header": "Q", "options": options}])
    model.script(tool_use("EnterPlanMode"), question, tool_use("ExitPlanMode", plan="Do b."), text("done"))
    messages = await collect("go", model.options(can_use_tool=person))
    assert [status["permissionMode"] for status in system_data("status", messages)] == ["plan", "default"]
    assert result_text(tool_results(messages)[1]) == "Q?\nAnswer: b"
    assert "You are in plan mode" in model.requests[1].prompts[-1]


async def test_a_command_hook_runs_only_where_its_condition_holds(model, tmp_path):
    hook = {"type": "command", "command": "echo No >&2; exit 2", "if": "Bash(touch *)"}
    model.script(tool_use("Bash", command="ls"), TOUCH, text("done"))
    settings = json.dumps({"hooks": {"PreToolUse": [{"hooks": [hook]}]}})
    messages = await collect("go", model.options(settings=settings, allowed_tools=["Bash"]))
    assert [result.is_error for result in tool_results(messages)] == [False, True]
