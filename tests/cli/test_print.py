import json
import os
import pty
import signal
import sys
from contextlib import suppress
from subprocess import PIPE, check_output

import pytest
from support import eventually

from agentstream.testing import Hold, http_error, reply, text, tool_use

STREAM = ("--output-format", "stream-json")
UNKNOWN = "11111111-1111-4111-8111-111111111111"


def test_the_argument_and_stdin_make_the_prompt_and_the_answer_is_printed(model, cli):
    model.script(text("héllo\nworld"))
    assert cli("-p", "Review", stdin=b"\xef\xbb\xbfcaf\xe9") == (0, "héllo\nworld\n", "")
    assert "Review\ncaf\ufffd" in model.requests[0].prompts[0]


def test_json_is_the_result_and_continue_takes_up_its_session(model, cli):
    model.script(text("first"), text("second"))
    first = json.loads(cli("-p", "one", "--output-format", "json")[1])
    frames = json.loads(cli("-p", "two", "-c", "--output-format", "json", "--verbose")[1])
    assert (first["result"], frames[0]["subtype"], frames[-1]["result"]) == ("first", "init", "second")
    assert frames[-1]["session_id"] == first["session_id"]


def test_each_line_is_written_as_it_comes_and_holds_no_control_character(model, start):
    hold, words = Hold(), "a\x1b[2J\x9b\u2028b"
    model.script(reply(text(words), hold=hold))
    child = start("-p", "go", *STREAM)
    assert child.until("system")["subtype"] == "init"
    hold.release()
    output = child.stdout.read()
    assert output.isascii() and b"\x1b" not in output
    assert json.loads(output.splitlines()[-1])["result"] == words


def test_an_error_result_is_status_1_with_the_reason_on_stdout(model, cli):
    model.script(http_error(403, "Not for you"))
    status, output, errors = cli("-p", "go")
    assert (status, "Not for you" in output, errors) == (1, True, "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-p", "--allowedTools", "Read", "my prompt"], "--allowedTools takes the words"),
        (["-p", "hi", "--non\x1b[2Jsense"], "--nonsense"),
        (["-p", "--input-format", "stream-json"], "needs --output-format stream-json"),
        (["-p", "--debug", "my prompt"], "--debug takes the words"),
        (["-p", "hi", "--resume", ""], "an empty one"),
        (["docter"], "agentstream doctor"),
        (["-p", "hi", "--system-prompt-file", "absent.md"], "absent.md"),
        (["-p", "hi", "--resume", UNKNOWN], UNKNOWN),
    ],
)
def test_a_usage_error_names_its_cause_on_stderr(model, cli, arguments, cause):
    status, output, errors = cli(*arguments)
    assert (status, output, model.requests) == (1, "", [])
    assert cause in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    ("data", "cause"), [("Hi".encode("utf-16"), "UTF-16"), (b"x" * 32_000_001, "over 32 MB")], ids=["utf-16", "huge"]
)
def test_stdin_that_cannot_be_a_prompt_is_not_paid_for(model, cli, data, cause):
    status, _, errors = cli("-p", stdin=data)
    assert (status, cause in errors, model.requests) == (1, True, [])


def test_a_prompt_may_follow_any_flag_that_takes_one_value(model, cli):
    model.script(text("ok"))
    assert cli("-p", "--no-chrome", "--system-prompt", "-terse", "--plugin-dir", ".", "go") == (0, "ok\n", "")
    assert "-terse" in model.requests[0].system


def test_a_named_session_is_resumed_by_its_name(model, cli):
    model.script(text("first"), text("another"), text("second"))
    cli("-p", "one", "-n", "nightly run")
    cli("-p", "two")
    assert cli("-p", "three", "--resume", "nightly run") == (0, "second\n", "")
    assert "first" in json.dumps(model.requests[2].messages)


@pytest.mark.parametrize(
    ("flag", "kept"),
    [("--verbose", ["MEMO", "COMMAND", "HOOK"]), ("--bare", []), ("--disable-slash-commands", ["MEMO", "HOOK"])],
)
def test_flags_that_leave_files_out_keep_the_deny_rules(model, cli, tmp_path, flag, kept):
    (tmp_path / ".claude/commands").mkdir(parents=True)
    (tmp_path / ".claude/commands/go.md").write_text("COMMAND-text")
    (tmp_path / "CLAUDE.md").write_text("MEMO-text")
    hooks = {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": "echo HOOK-text"}]}]}
    (tmp_path / ".claude/settings.json").write_text(json.dumps({"permissions": {"deny": ["Bash"]}, "hooks": hooks}))
    model.script(text("ok"))
    assert cli("-p", "/go", flag, "--setting-sources", "project")[0] == 0
    sent = json.dumps(model.requests[0].messages) + model.requests[0].system
    assert [word for word in ("MEMO", "COMMAND", "HOOK") if f"{word}-text" in sent] == kept
    assert "Bash" not in model.requests[0].tool_names


def test_debugging_copies_the_messages_and_leaves_stdout_alone(model, cli, tmp_path):
    model.always(text("ok"))
    status, output, errors = cli("-p", "go", "--debug=api,hooks")
    assert (status, output, json.loads(errors.splitlines()[-1])["result"]) == (0, "ok\n", "ok")
    assert cli("-p", "go", "--debug-file", "log") == (0, "ok\n", "")
    assert json.loads((tmp_path / "log").read_text().splitlines()[-1])["result"] == "ok"
    assert (tmp_path / "log").stat().st_mode & 0o077 == 0


def test_exit_handlers_and_threads_finish_before_the_process_does(model, tmp_path):
    model.script(text("ok"))
    program = """
import atexit, threading
from agentstream.cli.main import main
atexit.register(print, "handler")
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
main(["-p", "go"])
"""
    output = check_output([sys.executable, "-c", program], input=b"", env=os.environ | model.env, timeout=60)
    assert output.split() == [b"ok", b"thread", b"handler"]


def test_an_unknown_session_is_also_a_result_in_a_stream(cli):
    status, output, _ = cli("-p", "hi", "--resume", UNKNOWN, *STREAM)
    assert (status, json.loads(output)["subtype"]) == (1, "error_during_execution")


async def test_a_closed_pipe_ends_the_run_silently_before_a_tool_runs(model, start, tmp_path):
    hold = Hold()
    model.script(reply(tool_use("Bash", command="touch ran"), hold=hold))
    child = start("-p", "go", *STREAM, "--allowedTools", "Bash")
    await hold.reached()
    child.stdout.close()
    hold.release()
    assert (child.wait(), child.stderr.read(), len(model.requests)) == (0, b"", 1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("number", "status", "endings"), [(signal.SIGINT, 0, ["aborted_tools"]), (signal.SIGTERM, 143, [])]
)
async def test_a_signal_ends_the_running_command(model, start, tmp_path, number, status, endings):
    os.mkfifo(tmp_path / "alive")
    model.script(tool_use("Bash", command="sleep 60 > alive"))
    child = start("-p", "go", *STREAM, "--dangerously-skip-permissions")
    with open(tmp_path / "alive") as alive:
        child.send_signal(number)
        assert alive.read() == ""
    frames = list(map(json.loads, child.stdout))
    assert [frame["terminal_reason"] for frame in frames if frame["type"] == "result"] == endings
    assert (child.wait(), child.stderr.read()) == (status, b"")


async def test_a_stalled_reader_holds_the_run_back_but_not_its_controls(model, start, tmp_path, home):
    model.script(reply(text("x" * 500_000), tool_use("Bash", command="touch ran"), chunk=100_000))
    child = start("--input-format", "stream-json", *STREAM, "--allowedTools=Bash", stdin=PIPE)
    child.send({"type": "user", "message": {"role": "user", "content": "go"}})
    while b"xxx" not in child.stdout.read1(1000):
        pass
    child.send({"type": "control_request", "request_id": "stop", "request": {"subtype": "interrupt"}})
    await eventually(lambda: any(b"interrupt" in path.read_bytes().lower() for path in home.rglob("*.jsonl")))
    child.stdin.close()
    assert json.loads(child.stdout.read().splitlines()[-1])["terminal_reason"] == "aborted_tools"
    assert not (tmp_path / "ran").exists()


def test_a_terminal_shows_the_work_and_obeys_no_text(model, start):
    refused = tool_use("Write", file_path="new", content="")
    model.script(tool_use("Bash", command="echo from-the-shell"), refused, text("plain \x1b]0;title\x07\x1b[2Jwords"))
    ours, theirs = pty.openpty()
    child = start("-p", "go", stdout=theirs)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal with EIO.
        while chunk := terminal.read(4096):
            shown += chunk
    assert child.wait() == 0
    assert b"from-the-shell" in shown and b"plain words" in shown and b"$0." in shown
    assert b"\x1b[2J" not in shown and b"\x07" not in shown
    assert b"calls of Write were refused. --allowedTools" in child.stderr.read()


def test_help_lists_commands_and_flags(cli):
    status, output, _ = cli("--help")
    assert status == 0 and all(word in output for word in ("demo", "doctor", "--max-budget-usd USD", "examples:"))
    status, output, _ = cli("help")
    assert status == 0 and "demo" in output
