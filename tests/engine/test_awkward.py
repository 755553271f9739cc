"""Odd orders of events, callbacks that misbehave, and input that must not spoil a conversation."""

import asyncio
import json
import uuid

import anyio
import pytest
from support import collect, on_both_loops, only, result_text, system_data, tool_results, turn

import agentstream as sdk
from agentstream.testing import Hold, http_error, reply, text, tool_use

LS = tool_use("Bash", command="ls")
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}


def on(event, callback):
    return {event: [sdk.HookMatcher(hooks=[callback])]}


def answering(output):
    async def hook(*_):
        return output

    return hook


async def streamed(content, **fields):
    yield {"type": "user", "message": {"role": "user", "content": content}, **fields}


def last_sent(model):
    return json.dumps(model.requests[-1].messages)


class Odd(BaseException):
    pass


@on_both_loops
@pytest.mark.parametrize("error", [Odd(), BaseExceptionGroup("", [Odd()]), asyncio.CancelledError()])
async def test_a_guard_that_raises_anything_blocks_the_call_and_nothing_else(model, error):
    async def guard(*_):
        raise error

    model.script(LS, text("done"))
    messages = await collect("go", model.options(hooks=on("PreToolUse", guard)))
    assert (messages[-1].result, len(messages[-1].permission_denials)) == ("done", 1)


@on_both_loops
@pytest.mark.parametrize("event", ["SessionStart", "UserPromptSubmit", "PreToolUse", "Stop", "SessionEnd"])
async def test_a_hook_may_disconnect_the_client(model, event):
    async def leave(*_):
        await client.disconnect()

    model.script(LS, text("done"))
    with anyio.fail_after(10):
        async with sdk.ClaudeSDKClient(model.options(hooks=on(event, leave))) as client:
            messages = await turn(client, "go")
    assert ("done" in [result.result for result in only(sdk.ResultMessage, messages)]) == (event == "SessionEnd")


@on_both_loops
async def test_disconnect_does_not_wait_for_a_session_start_hook(model):
    async def hang(*_):
        begun.set()
        await anyio.sleep_forever()

    begun = anyio.Event()
    with anyio.fail_after(10):
        async with sdk.ClaudeSDKClient(model.options(hooks=on("SessionStart", hang))) as client:
            await client.query("go")
            await begun.wait()
    assert not model.requests


@on_both_loops
async def test_closing_while_a_session_loads_ends_it(model):
    class Slow(sdk.InMemorySessionStore):
        async def load(self, key):
            await close()
            return await super().load(key)

    model.always(text("hi"))
    session = (await collect("go", model.options(session_store=(store := Slow()))))[-1].session_id
    options = model.options(session_store=store, resume=session)
    close = (stream := sdk.query(prompt="again", options=options)).aclose
    assert [message async for message in stream] == []
    close = (client := sdk.ClaudeSDKClient(options)).disconnect
    with pytest.raises(sdk.CLIConnectionError):
        await client.connect()
    assert (await collect("again", model.options(resume=session)))[-1].result == "hi"


async def test_a_queued_prompt_survives_an_interrupt_during_its_hook(model):
    async def check(given, *_):
        seen.append(given["prompt"])
        if len(seen) == 2:
            await client.interrupt()
            await anyio.sleep_forever()

    seen = []
    model.script(reply(LS, hold=(hold := Hold())), text("answered"))
    async with sdk.ClaudeSDKClient(model.options(hooks=on("UserPromptSubmit", check))) as client:
        await client.query("first")
        await hold.reached()
        await client.query("second")
        hold.release()
        with anyio.fail_after(10):
            results = [[m async for m in client.receive_response()][-1].result for _ in range(2)]
    assert (results, last_sent(model).count("second")) == ([None, "answered"], 1)


async def test_a_prompt_with_a_used_uuid_is_skipped(model):
    model.always(text("hi"))
    same = str(uuid.uuid4())
    options = model.options(resume=(await collect(streamed("first", uuid=same), model.options()))[-1].session_id)
    assert same in system_data("informational", await collect(streamed("twin", uuid=same), options))[0]["content"]
    await collect("third", options)
    assert (len(model.requests), "first" in last_sent(model), "twin" in last_sent(model)) == (2, True, False)


async def test_a_prompt_waits_while_a_paused_reply_is_continued(model):
    found = {"type": "web_search_tool_result", "tool_use_id": SEARCH["id"], "content": []}
    model.script(reply(SEARCH, stop_reason="pause_turn", hold=(hold := Hold())), reply(found, text("a")), text("b"))
    async with sdk.ClaudeSDKClient(model.options()) as client:
        await client.query("first")
        await hold.reached()
        await client.query("second")
        hold.release()
        results = [[m async for m in client.receive_response()][-1].result for _ in range(2)]
    assert results == ["a", "b"]
    assert model.requests[1].messages[-1] == {"role": "assistant", "content": [SEARCH]}


async def test_an_open_server_call_is_not_sent_with_a_prompt_after_it(model):
    model.script(reply(text("looking"), SEARCH, stop_reason="pause_turn"), http_error(403), text("a"), text("b"))
    async with sdk.ClaudeSDKClient(model.options()) as client:
        await turn(client, "first")
        session = (await turn(client, "second"))[-1].session_id
    assert ("looking" in last_sent(model), "server_tool_use" in last_sent(model)) == (True, False)
    await collect("third", model.options(resume=session))
    assert model.requests[-1].messages[1] == model.requests[-2].messages[1]


@pytest.mark.parametrize(
    "refusal", [http_error(413), http_error(400, "messages.0.content.3.image.source: Field required")]
)
@pytest.mark.parametrize("resumed", [False, True])
async def test_a_refused_prompt_is_taken_back_and_the_summary_stays(model, refusal, resumed):
    model.script(text("a"), text("THE SUMMARY"), refusal, text("b"), text("c"))
    async with sdk.ClaudeSDKClient(options := model.options()) as client:
        await turn(client, "first")
        options.resume = (await turn(client, "/compact"))[-1].session_id
        if resumed:
            await client.connect()
        assert (await turn(client, "SPOILT"))[-1].is_error
        await turn(client, "next")
    await collect("last", options)
    for request in model.requests[-2:]:
        assert [json.dumps(request.messages).count(words) for words in ("THE SUMMARY", "SPOILT")] == [1, 0]


async def test_a_resume_keeps_replies_apart_that_share_an_id(model, home):
    model.script(LS, LS, text("a"), text("b"))
    session = (await collect("go", model.options()))[-1].session_id
    (path,) = home.rglob(f"{session}.jsonl")
    entries = list(map(json.loads, path.read_text().splitlines()))
    for entry in entries:
        if entry["type"] == "assistant":
            entry["message"]["id"] = "msg_same"
    path.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
    await collect("again", model.options(resume=session))
    assert [len(message["content"]) for message in model.requests[-1].messages[1:]] == [1] * 6


async def test_words_of_hooks_and_callbacks_are_bounded(model):
    async def refuse(*_):
        return sdk.PermissionResultDeny(message="n" * 2_000_000)

    hooks = on("UserPromptSubmit", answering({"hookSpecificOutput": {"additionalContext": "c" * 2_000_000}}))
    hooks |= on("PostToolUse", answering({"decision": "block", "reason": "r" * 2_000_000}))
    model.script(LS, tool_use("Bash", command="touch x"), text("done"))
    messages = await collect("go", model.options(hooks=hooks, can_use_tool=refuse))
    assert (messages[-1].result, len(last_sent(model)) < 20_000) == ("done", True)
    assert "tool-results" in result_text(tool_results(messages)[-1])


@pytest.mark.parametrize("depth", [100, 400, 900, 950, 980, 1200, 100_000])
async def test_a_deeply_nested_input_costs_only_its_call(model, depth):
    model.script({**LS, "input": f'{{"command": {"[" * depth}{"]" * depth}}}'}, text("a"), text("b"))
    messages = await collect("go", model.options())
    assert (tool_results(messages)[0].is_error, messages[-1].result) == (True, "a")
    assert (await collect("again", model.options(resume=messages[-1].session_id)))[-1].result == "b"


async def test_a_pre_compact_hook_can_block(model):
    model.script(text("a"), text("b"))
    hooks = on("PreCompact", answering({"decision": "block", "reason": "Not now"}))
    async with sdk.ClaudeSDKClient(model.options(hooks=hooks)) as client:
        results = [(await turn(client, prompt))[-1].result for prompt in ("first", "/compact", "second")]
    assert ("Not now" in results[1], results[2], "first" in last_sent(model)) == (True, "b", True)


async def test_a_post_tool_batch_block_ends_the_turn(model):
    model.script(LS)
    messages = await collect("go", model.options(hooks=on("PostToolBatch", answering({"decision": "block"}))))
    assert (messages[-1].terminal_reason, len(model.requests)) == ("hook_stopped", 1)
