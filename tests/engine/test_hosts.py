"""Programs and machines that are out of the ordinary."""

import asyncio
import copy
import json
import os
import pickle
import subprocess
import sys

import pytest
from support import collect, only, system_data, tool_results, turn

import agentstream as sdk
from agentstream.testing import http_error, reply, text, tool_use

PRELUDE = """
import asyncio, multiprocessing, sys, agentstream
async def ask():
    assert [message async for message in agentstream.query(prompt="go")][-1].result == "done"
"""
FORKS_DURING_ITS_FIRST_QUERY = """
async def main():
    first = asyncio.create_task(ask())
    await asyncio.sleep(0.01)
    child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(ask()))
    child.start()
    await first
    child.join()
    sys.exit(child.exitcode)
asyncio.run(main())
"""
EXITS_DURING_ITS_FIRST_QUERY = """
async def main():
    first = asyncio.create_task(ask())
    await asyncio.sleep(0.01)
    sys.exit()
asyncio.run(main())
"""
# Loops that nest_asyncio has patched run without these hooks.
HAS_NO_GENERATOR_HOOKS = """
async def main():
    sys.set_asyncgen_hooks(None, None)
    await ask()
asyncio.new_event_loop().run_until_complete(main())
"""


@pytest.mark.parametrize(
    "program",
    [FORKS_DURING_ITS_FIRST_QUERY, EXITS_DURING_ITS_FIRST_QUERY, HAS_NO_GENERATOR_HOOKS],
    ids=["fork", "exit", "hooks"],
)
def test_an_unusual_program_ends_in_silence(model, program):
    model.script(text("done"), text("done"))
    command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", PRELUDE + program]
    done = subprocess.run(command, env=os.environ | model.env, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_options_can_be_copied_and_pickled(duplicate):
    for options in sdk.ClaudeAgentOptions(env={"A": "1"}), sdk.ClaudeAgentOptions(debug_stderr=None):
        assert duplicate(options) == options


async def test_changing_the_options_leaves_a_run_as_it_began(model):
    model.script(tool_use("Bash", command="ls"), text("done"))
    options, messages = model.options(), []
    async for message in sdk.query(prompt="go", options=options):
        options.max_budget_usd, options.include_partial_messages = 1e-9, True
        messages.append(message)
    assert messages[-1].result == "done"
    assert not only(sdk.StreamEvent, messages)


def test_a_query_that_is_read_from_a_second_loop_does_not_just_end(model):
    async def read():
        return await anext(stream)

    model.script(tool_use("Bash", command="ls"), text("done"))
    stream = sdk.query(prompt="go", options=model.options())
    with pytest.raises(sdk.CLIConnectionError, match="another event loop"):
        while True:
            asyncio.run(read())


async def test_a_run_whose_task_is_cancelled_from_outside_does_not_just_end(model):
    model.script(text("a"))
    others = asyncio.all_tasks()
    async with sdk.ClaudeSDKClient(model.options()) as client:
        await turn(client, "go")
        for task in asyncio.all_tasks() - others:
            task.cancel()
        with pytest.raises(sdk.CLIConnectionError, match="cancelled from outside"):
            await anext(client.receive_messages())


@pytest.mark.parametrize("fork", [False, True])
async def test_a_new_run_knows_the_files_that_its_session_has_seen(model, tmp_path, fork):
    for name in "read", "changed", "unread":
        (tmp_path / name).write_text("old")
    reads = [tool_use("Read", file_path=name) for name in ("read", "changed")]
    writes = [tool_use("Write", file_path=name, content="new") for name in ("written", "read", "changed", "unread")]
    model.script(reply(*reads, writes[0]), text("a"), reply(*writes), text("b"))
    options = model.options(permission_mode="acceptEdits")
    options.resume, options.fork_session = (await collect("go", options))[-1].session_id, fork
    (tmp_path / "changed").write_text("odd")
    results = tool_results(await collect("again", options))
    assert [bool(result.is_error) for result in results] == [False, False, True, True]


async def test_the_blocks_of_a_prompt_may_be_a_tuple(model):
    async def prompts():
        yield {"type": "user", "message": {"role": "user", "content": ({"type": "text", "text": "HELLO"},)}}

    model.script(text("done"))
    await collect(prompts(), model.options())
    assert "HELLO" in json.dumps(model.requests[0].messages)


@pytest.fixture
def unwritable_home(home, monkeypatch):
    monkeypatch.delenv("CLAUDE_CONFIG_DIR")
    (home / ".claude").write_text("a file")


async def test_a_run_with_an_unwritable_home_says_that_it_is_not_saved(model, unwritable_home):
    model.script(tool_use("Bash", command="ls"), text("done"))
    messages = await collect("go", model.options())
    assert messages[-1].result == "done"
    (notice,) = system_data("informational", messages)
    assert "not saved" in notice["content"]
    with pytest.raises(sdk.ProcessError, match="cannot be saved"):
        await collect("again", model.options(resume=messages[-1].session_id))


async def test_a_store_stands_in_for_an_unwritable_home(model, unwritable_home):
    model.script(text("FIRST"), text("second"))
    options = model.options(session_store=sdk.InMemorySessionStore())
    options.resume = (await collect("go", options))[-1].session_id
    assert (await collect("again", options))[-1].result == "second"
    assert "FIRST" in json.dumps(model.requests[-1].messages)


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS allows only UTF-8 in names")
async def test_a_working_directory_whose_name_is_not_utf8(model, tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    (folder / "a.txt").write_text("x")
    (folder / "CLAUDE.md").write_text("Be brief.")
    calls = [
        tool_use("Bash", command="ls"),
        tool_use("Glob", pattern="*"),
        tool_use("Grep", pattern="x"),
        tool_use("Read", file_path="a.txt"),
        tool_use("Edit", file_path="a.txt", old_string="x", new_string="y"),
        tool_use("Write", file_path="b.txt", content="z"),
    ]
    model.script(*calls, text("done"))
    messages = await collect("go", model.options(cwd=folder, permission_mode="acceptEdits"))
    assert messages[-1].result == "done"
    assert [result for result in tool_results(messages) if result.is_error] == []
    assert (folder / "a.txt").read_text() + (folder / "b.txt").read_text() == "yz"


@pytest.mark.parametrize("words", ["Could not process image", "A maximum of 100 PDF pages may be provided."])
async def test_media_that_is_refused_in_words_alone_does_not_spoil_the_session(model, words):
    model.script(http_error(400, message=words), text("fine"))
    async with sdk.ClaudeSDKClient(model.options()) as client:
        assert (await turn(client, "SPOILT"))[-1].terminal_reason == "image_error"
        await turn(client, "next")
    assert "SPOILT" not in json.dumps(model.requests[-1].messages)
