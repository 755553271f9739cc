"""Each official option has its effect, or is clearly refused, through the public API."""

import dataclasses
import io
import json
import os
import re
import sys
import uuid
from pathlib import Path

import anyio
import pytest
from support import collect, only, result_text, said, system_data, tool_results, turn

import agentstream as sdk
from agentstream.testing import Hold, http_error, reply, text, tool_use

DONE = text("done")
WRITE = tool_use("Write", file_path="new.txt", content="x")
HELPER = {"helper": sdk.AgentDefinition(description="Helps", prompt="You are the helper.")}


@pytest.fixture
def run(model):
    """Run a query in which the model takes these steps and then says "done"."""

    async def run(*steps, prompt="Go.", **options):
        model.script(*steps)
        return await collect(prompt, model.options(**{"model": "claude-sonnet-4-6", **options}))

    model.always(DONE)
    return run


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content)
    return name


def program(script):
    """Something to put at `cli_path`."""
    write("program", f"#!{sys.executable}\n{script}")
    os.chmod("program", 0o755)
    return os.path.abspath("program")


def command_line(before=""):
    return program(f"import sys\n{before}\nfrom agentstream.cli.main import main\nsys.exit(main())")


def init(messages):
    return system_data("init", messages)[0]


def sent(model):
    return json.dumps(model.requests[-1].messages)


def delegate(background=False):
    return tool_use("Agent", description="d", prompt="Errand.", subagent_type="helper", run_in_background=background)


def answering(name, answer):
    @sdk.tool(name, "Answers", {"type": "object", "properties": {}})
    async def handler(arguments):
        return {"content": [{"type": "text", "text": answer}]}

    return {"s": sdk.create_sdk_mcp_server("s", tools=[handler])}


async def allow(name, arguments, context):
    return sdk.PermissionResultAllow()


def test_no_option_is_missing_here_or_from_the_manual():
    official = json.loads(Path(__file__).with_name("official_api.json").read_text())["ClaudeAgentOptions"]
    assert len(official) == 52
    assert [field for field in official if f"test_{field.partition('=')[0]}" not in globals()] == []
    manual = (Path(__file__).parents[2] / "docs/options.md").read_text()
    fields = [field.name for field in dataclasses.fields(sdk.ClaudeAgentOptions)]
    assert re.findall(r"^\| `(\w+)`", manual, re.MULTILINE) == fields


async def test_tools(run, model):
    await run(tools=["Read", "Bash"])
    assert sorted(model.requests[0].tool_names) == ["Bash", "Read"]


async def test_allowed_tools(run):
    await run(WRITE)
    assert not os.path.exists("new.txt")
    await run(WRITE, allowed_tools=["Write"])
    assert os.path.exists("new.txt")


async def test_system_prompt(run, model):
    forms = [
        "Be TERSE.",
        {"type": "custom", "prompt": "Be TERSE."},
        {"type": "file", "path": write("p.md", "Be TERSE.")},
    ]
    for form in [*forms, {"type": "preset", "preset": "claude_code", "append": "Be TERSE."}]:
        await run(system_prompt=form)
    assert [request.system.count("Be TERSE.") for request in model.requests] == [1, 1, 1, 1]
    assert len(model.requests[3].system) > len(model.requests[0].system)


async def test_mcp_servers(run):
    messages = await run(tool_use("mcp__s__ask"), mcp_servers=answering("ask", "42"), allowed_tools=["mcp__s"])
    assert result_text(tool_results(messages)[0]) == "42"


async def test_strict_mcp_config(run):
    write(".mcp.json", json.dumps({"mcpServers": {"x": {"command": "false"}}}))
    assert [server["name"] for server in init(await run(setting_sources=["project"]))["mcp_servers"]] == ["x"]
    assert init(await run(setting_sources=["project"], strict_mcp_config=True))["mcp_servers"] == []


async def test_permission_mode(run):
    assert init(await run(WRITE, permission_mode="acceptEdits"))["permissionMode"] == "acceptEdits"
    assert os.path.exists("new.txt")


async def test_continue_conversation(run, model):
    first = await run(prompt="Alpha")
    assert (await run(continue_conversation=True))[-1].session_id == first[-1].session_id
    assert "Alpha" in sent(model)


async def test_resume(run, model):
    first = await run(prompt="Alpha")
    await run(prompt="Bravo")
    await run(resume=first[-1].session_id)
    assert ("Alpha" in sent(model), "Bravo" in sent(model)) == (True, False)


async def test_session_id(run):
    chosen = str(uuid.uuid4())
    assert (await run(session_id=chosen))[-1].session_id == chosen


async def test_max_turns(run, model):
    messages = await run(*[tool_use("Bash", command="true")] * 3, max_turns=2)
    assert (messages[-1].subtype, len(model.requests)) == ("error_max_turns", 2)


async def test_max_budget_usd(run, model):
    messages = await run(WRITE, max_budget_usd=1e-9)
    assert (messages[-1].subtype, len(model.requests)) == ("error_max_budget_usd", 1)


async def test_disallowed_tools(run, model):
    await run(WRITE, disallowed_tools=["Write"], permission_mode="bypassPermissions")
    assert "Write" not in model.requests[0].tool_names
    assert not os.path.exists("new.txt")


async def test_model(run, model):
    await run(model="claude-haiku-4-5")
    assert model.requests[0]["model"] == "claude-haiku-4-5"


async def test_fallback_model(run, model):
    assert (await run(http_error(404), fallback_model="claude-haiku-4-5"))[-1].result == "done"
    assert model.requests[-1]["model"] == "claude-haiku-4-5"


async def test_betas(run, model):
    await run(betas=["context-1m-2025-08-07"])
    assert "context-1m-2025-08-07" in model.requests[0].headers["anthropic-beta"]


async def test_permission_prompt_tool_name(run):
    servers = answering("ask", json.dumps({"behavior": "allow", "updatedInput": WRITE["input"]}))
    await run(WRITE, mcp_servers=servers, permission_prompt_tool_name="mcp__s__ask")
    assert os.path.exists("new.txt")


async def test_cwd(run):
    os.mkdir("sub")
    assert init(await run(WRITE, cwd="sub", allowed_tools=["Write"]))["cwd"] == os.path.realpath("sub")
    assert os.path.exists("sub/new.txt")


async def test_cli_path(run):
    assert (await run(cli_path=command_line("open('started', 'w').close()")))[-1].result == "done"
    assert os.path.exists("started")


async def test_settings(run):
    await run(WRITE, settings=write("extra.json", '{"permissions": {"allow": ["Write"]}}'))
    assert os.path.exists("new.txt")


async def test_add_dirs(run, home):
    read = tool_use("Read", file_path=write(str(home / "docs/a.txt"), "far away"))
    assert tool_results(await run(read))[0].is_error
    assert "far away" in result_text(tool_results(await run(read, add_dirs=[home / "docs"]))[0])


async def test_env(run):
    echo = tool_use("Bash", command='echo "$GIVEN[$ANTHROPIC_API_KEY]"')
    assert result_text(tool_results(await run(echo, env={"GIVEN": "yes"}, allowed_tools=["Bash"]))[0]) == "yes[]"
    assert "GIVEN" not in os.environ


async def test_extra_args(run, model):
    messages = await run(extra_args={"replay-user-messages": None, "model": "claude-haiku-4-5"})
    assert (len(only(sdk.UserMessage, messages)), model.requests[0]["model"]) == (1, "claude-haiku-4-5")
    with pytest.raises(sdk.ConfigurationError, match="--nonsense"):
        await run(extra_args={"nonsense": None})


async def test_max_buffer_size(run):
    assert (await run(text("x" * 5000), max_buffer_size=1000))[-1].result == "x" * 5000
    with pytest.raises(sdk.CLIJSONDecodeError, match="max_buffer_size"):
        await run(max_buffer_size=1000, cli_path=program("print('{' + ' ' * 5000 + '}', flush=True)\ninput()"))


async def test_debug_stderr(run):
    """It is accepted and unused, as in the official SDK."""
    stream = io.StringIO()
    assert ((await run(debug_stderr=stream))[-1].result, stream.getvalue()) == ("done", "")


async def test_stderr(run):
    lines = []
    with pytest.raises(sdk.ProcessError):
        await run(stderr=lines.append, cli_path=program("raise SystemExit('a diagnostic')"))
    assert lines == ["a diagnostic"]


async def test_can_use_tool(run):
    await run(WRITE, can_use_tool=allow)
    assert os.path.exists("new.txt")


async def test_hooks(run):
    async def block(given, tool_use_id, context):
        return {"decision": "block", "reason": f"No {given['tool_name']}."}

    messages = await run(WRITE, allowed_tools=["Write"], hooks={"PreToolUse": [sdk.HookMatcher(hooks=[block])]})
    assert "No Write." in result_text(tool_results(messages)[0])
    assert not os.path.exists("new.txt")


async def test_user(run, model):
    with pytest.raises(sdk.ConfigurationError, match="user cannot be honoured"):
        await run(user="nobody")
    assert not model.requests


async def test_include_partial_messages(run):
    assert not only(sdk.StreamEvent, await run())
    assert only(sdk.StreamEvent, await run(include_partial_messages=True))[0].event["type"] == "message_start"


async def test_settings_narrow_a_hook_and_forbid_a_mode(model):
    guard = {"type": "command", "command": "exit 2", "if": "Bash(touch *)"}
    settings = {"hooks": {"PreToolUse": [{"hooks": [guard]}]}, "disableAutoMode": "disable"}
    model.script(tool_use("Bash", command="touch a"), tool_use("Bash", command="mkdir b"), DONE)
    async with sdk.ClaudeSDKClient(model.options(settings=json.dumps(settings), allowed_tools=["Bash"])) as client:
        await turn(client, "Go.")
        with pytest.raises(sdk.ControlError, match="auto"):
            await client.set_permission_mode("auto")
    assert os.listdir() == ["b"]


async def test_include_hook_events(run):
    settings = json.dumps({"hooks": {"Stop": [{"hooks": [{"type": "command", "command": "true"}]}]}})
    assert not only(sdk.HookEventMessage, await run(settings=settings))
    events = only(sdk.HookEventMessage, await run(settings=settings, include_hook_events=True))
    assert [event.subtype for event in events] == ["hook_started", "hook_response"]


async def test_forward_subagent_text(run):
    assert said(await run(delegate(), text("inner"), agents=HELPER)) == ["done"]
    assert said(await run(delegate(), text("inner"), agents=HELPER, forward_subagent_text=True)) == ["inner", "done"]


async def test_verbatim_prompts(run, model):
    write("notes.txt", "Included text")
    await run(prompt="See @notes.txt")
    assert "Included text" in sent(model)
    await run(prompt="See @notes.txt", verbatim_prompts=True)
    assert "Included text" not in sent(model)


async def test_wait_for_background_agents(model):
    hold, results = Hold(), []
    model.script(delegate(background=True), text("started"), text("reported"))
    model.script(reply(DONE, hold=hold), when="Errand.")
    async with sdk.ClaudeSDKClient(model.options(agents=HELPER, wait_for_background_agents=True)) as client:
        await client.query("Go.")
        async for message in client.receive_response():
            if isinstance(message, sdk.ResultMessage):
                results.append(message.result)
                hold.release()
    assert results == ["started", "reported"]


async def test_fork_session(run, model):
    first = (await run(prompt="Alpha"))[-1].session_id
    assert (await run(resume=first, fork_session=True))[-1].session_id != first
    assert "Alpha" in sent(model)
    assert len(sdk.get_session_messages(first)) == 2


async def two_turns(run):
    """A session's id, and the UUIDs of its two prompts and two replies."""
    session = (await run(prompt="Alpha"))[-1].session_id
    await run(prompt="Bravo", resume=session)
    return session, [message.uuid for message in sdk.get_session_messages(session)]


async def test_resume_session_at(run, model):
    session, ids = await two_turns(run)
    await run(resume=session, resume_session_at=ids[1])
    assert ("Alpha" in sent(model), "Bravo" in sent(model)) == (True, False)


async def test_resume_drops_turn(run, model):
    session, ids = await two_turns(run)
    cut = {"resume": session, "resume_session_at": ids[1]}
    with pytest.raises(sdk.ProcessError, match="resume-drops-turn"):
        [message async for message in sdk.query(prompt="Go.", options=model.options(**cut, resume_drops_turn=ids[0]))]
    assert (await run(**cut, resume_drops_turn=ids[2]))[-1].result == "done"


async def test_agents(run, model):
    assert "helper" in init(await run(delegate(), agents=HELPER))["agents"]
    assert "You are the helper." in model.requests[1].system


async def test_setting_sources(run, model):
    write("CLAUDE.md", "House rules")
    write(".claude/settings.json", '{"permissions": {"allow": ["Write"]}}')
    await run(WRITE, setting_sources=[])
    assert "House rules" not in sent(model)
    notices = system_data("informational", await run(WRITE))
    assert "House rules" in sent(model)
    assert ["setting_sources" in notice["content"] for notice in notices] == [True]
    assert not os.path.exists("new.txt")
    await run(WRITE, setting_sources=["project"])
    assert os.path.exists("new.txt")


async def test_skills(run):
    for name in "pdf", "tax":
        write(f".claude/skills/{name}/SKILL.md", "Steps.")
    messages = await run(tool_use("Skill", skill="pdf"), tool_use("Skill", skill="tax"), skills=["pdf"])
    assert [bool(result.is_error) for result in tool_results(messages)] == [False, True]


async def test_sandbox(run, model):
    with pytest.raises(sdk.ConfigurationError, match="noSuchKey"):
        await run(sandbox={"enabled": True, "noSuchKey": True})
    assert not model.requests


async def test_plugins(run, model):
    write("kit/commands/go.md", "From the plugin: $ARGUMENTS")
    await run(prompt="/kit:go far", plugins=[{"type": "local", "path": "kit"}])
    assert "From the plugin: far" in sent(model)


async def test_max_thinking_tokens(run, model):
    await run(model="claude-haiku-4-5", max_thinking_tokens=2000)
    assert model.requests[0]["thinking"]["budget_tokens"] == 2000


async def test_thinking(run, model):
    await run(thinking={"type": "disabled"}, max_thinking_tokens=2000)
    assert model.requests[0]["thinking"] == {"type": "disabled"}


async def test_effort(run, model):
    await run(effort="low")
    assert model.requests[0]["output_config"]["effort"] == "low"


async def test_output_format(run):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    messages = await run(tool_use("StructuredOutput", n=1), output_format={"type": "json_schema", "schema": schema})
    assert messages[-1].structured_output == {"n": 1}


async def test_enable_file_checkpointing(model):
    model.script(WRITE, DONE)
    options = {"enable_file_checkpointing": True, "extra_args": {"replay-user-messages": None}}
    async with sdk.ClaudeSDKClient(model.options(allowed_tools=["Write"], **options)) as client:
        messages = await turn(client, "Go.")
        assert os.path.exists("new.txt")
        await client.rewind_files(only(sdk.UserMessage, messages)[0].uuid)
    assert not os.path.exists("new.txt")


async def test_session_store(run, model):
    store = sdk.InMemorySessionStore()
    session = (await run(prompt="Alpha", session_store=store))[-1].session_id
    sdk.delete_session(session)
    await run(resume=session, session_store=store)
    assert "Alpha" in sent(model)


@pytest.mark.parametrize(("mode", "early"), [("batched", False), ("eager", True)])
async def test_session_store_flush(run, mode, early):
    store, sizes = sdk.InMemorySessionStore(), []
    await run(lambda request: sizes.append(store.size) or DONE, session_store=store, session_store_flush=mode)
    assert (bool(sizes[0]), store.size) == (early, 1)


async def test_load_timeout_ms(model):
    class Stuck(sdk.InMemorySessionStore):
        async def load(self, key):
            await anyio.sleep_forever()

    options = model.options(resume=str(uuid.uuid4()), session_store=Stuck(), load_timeout_ms=10)
    with pytest.raises(sdk.ProcessError, match="load_timeout_ms"):
        [message async for message in sdk.query(prompt="Go.", options=options)]


async def test_task_budget(run, model):
    await run(model="opus", task_budget={"total": 50_000})
    assert model.requests[0]["output_config"]["task_budget"] == {"type": "tokens", "total": 50_000}


async def test_client_app(run, model):
    await run(client_app="my-app/1.0")
    assert "my-app/1.0" in model.requests[0].headers["user-agent"]


async def test_ask_when_auto_mode_cannot_check(run):
    step = tool_use("Bash", command=f"{sys.executable} -c \"open('ran', 'w')\"")
    await run(step, permission_mode="auto", can_use_tool=allow)
    assert not os.path.exists("ran")
    await run(step, permission_mode="auto", can_use_tool=allow, ask_when_auto_mode_cannot_check=True)
    assert os.path.exists("ran")


async def test_an_id_may_be_a_uuid_object(disk):
    given = uuid.uuid4()
    assert (await disk.load(session_id=given)).options.session_id == str(given)
