"""The command line as the engine of another program, which here writes its lines by hand."""

import json
from subprocess import PIPE

from agentstream.testing import text, tool_use

BOTH_WAYS = ("--input-format", "stream-json", "--output-format", "stream-json")


def user(prompt):
    return {"type": "user", "message": {"role": "user", "content": prompt}}


def request(subtype, **fields):
    return {"type": "control_request", "request_id": subtype, "request": {"subtype": subtype, **fields}}


def answer(asked, response):
    return {
        "type": "control_response",
        "response": {"subtype": "success", "request_id": asked["request_id"], "response": response},
    }


def lines(*frames):
    return "".join(json.dumps(frame) + "\n" for frame in frames).encode()


def test_every_request_is_answered_and_takes_effect_in_order(model, cli):
    model.script(text("done"))
    frames = [
        request("initialize", systemPrompt=["Be brief.", "__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__", "Be kind."]),
        request("set_model", model="claude-haiku-4-5"),
        request("nonsense"),
        {"type": "keep_alive"},
        {"type": "control_request", "request_id": "bare"},
        user("go"),
    ]
    saved_on_windows = b"\xef\xbb\xbf" + lines(*frames).replace(b"\n", b"\r\n\r\n").rstrip()
    status, output, errors = cli(*BOTH_WAYS, stdin=saved_on_windows)
    responses = [frame["response"] for frame in map(json.loads, output.splitlines()) if "response" in frame]
    assert {response["request_id"]: response["subtype"] for response in responses} == {
        "initialize": "success",
        "set_model": "success",
        "nonsense": "error",
        "bare": "error",
    }
    assert (status, errors, model.requests[0]["model"]) == (0, "", "claude-haiku-4-5")
    assert "Be brief.\n\nBe kind." in model.requests[0].system


def test_an_interrupt_withdraws_the_open_question(model, start):
    model.script(tool_use("Bash", command="touch ran"))
    child = start(*BOTH_WAYS, "--permission-prompt-tool=stdio", stdin=PIPE)
    child.send(user("go"))
    asked = child.until("control_request")
    assert (asked["request"]["subtype"], asked["request"]["input"]) == ("can_use_tool", {"command": "touch ran"})
    child.send(request("interrupt"))
    assert child.until("control_cancel_request")["request_id"] == asked["request_id"]
    child.send(answer(asked, {"behavior": "allow"}))
    assert child.until("result")["terminal_reason"] == "aborted_tools"


def test_a_guard_that_nobody_is_left_to_answer_refuses(model, cli, tmp_path):
    model.script(tool_use("Bash", command="touch ran"), text("done"))
    hooks = {"PreToolUse": [{"matcher": None, "hookCallbackIds": ["guard"]}]}
    status, _, _ = cli(*BOTH_WAYS, "--allowedTools=Bash", stdin=lines(request("initialize", hooks=hooks), user("go")))
    assert (status, (tmp_path / "ran").exists()) == (0, False)


def test_hooks_that_come_too_late_are_refused(cli):
    late = request("initialize", hooks={"Stop": [{"hookCallbackIds": ["a"]}]})
    _, output, _ = cli(*BOTH_WAYS, stdin=lines({"type": "keep_alive"}, late))
    assert "first line" in json.loads(output)["response"]["error"]


def test_a_line_that_is_not_json_ends_the_run(cli):
    status, output, errors = cli(*BOTH_WAYS, stdin=b"hello\n")
    assert (status, output) == (1, "") and "'hello'" in errors


def test_a_prompt_without_a_message_ends_the_run(cli):
    status, output, errors = cli(*BOTH_WAYS, stdin=lines({"type": "user"}))
    assert (status, output) == (1, "") and "message" in errors and "Traceback" not in errors
