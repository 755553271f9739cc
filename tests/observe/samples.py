"""Small logs, written by hand in the shapes that the two programs use."""

import json

SESSION = "11111111-2222-4333-8444-555555555555"
MODEL = "claude-sonnet-4-6"


def at(second):
    return f"2026-01-01T{second // 3600:02}:{second // 60 % 60:02}:{second % 60:02}.000Z"


def frame(kind, **fields):
    return {"type": kind, **fields, "session_id": SESSION, "uuid": "u"}


def system(subtype, **fields):
    return frame("system", subtype=subtype, **fields)


def assistant(message_id, block, second=0, parent=None, stop_reason=None):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 20 if stop_reason else 1}
    message = {"id": message_id, "model": MODEL, "content": [block], "usage": usage, "stop_reason": stop_reason}
    return frame("assistant", message=message, parent_tool_use_id=parent, timestamp=at(second))


def says(message_id, words, *rest, **more):
    return assistant(message_id, {"type": "text", "text": words}, *rest, **more)


def calls(message_id, call_id, name, given, *rest, **more):
    return assistant(message_id, {"type": "tool_use", "id": call_id, "name": name, "input": given}, *rest, **more)


def returns(call_id, content, second=0, parent=None, is_error=None, **fields):
    block = {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}
    return frame("user", message={"content": [block]}, parent_tool_use_id=parent, timestamp=at(second), **fields)


def result(answer, **fields):
    figures = {"duration_ms": 9000, "duration_api_ms": 5000, "num_turns": 4, "total_cost_usd": 0.25}
    return frame("result", **{"subtype": "success", "is_error": False, "result": answer, **figures, **fields})


def foreign_stream():
    """An edit, a subagent and a refused command. As in Claude Code's stream, no request has a cost or a true count."""
    patch = [{"oldStart": 1, "oldLines": 1, "newStart": 1, "newLines": 1, "lines": ["-x = 1", "+x = 2"]}]
    task = {"task_id": "a1", "tool_use_id": "t2"}
    denial = {"tool_name": "Bash", "tool_use_id": "t4", "tool_input": {"command": "make deploy"}}
    return [
        system("init", cwd="/app", model=MODEL),
        says("m1", "Fixing the café’s till.", 1),
        calls("m1", "t1", "Edit", {"file_path": "a.py", "old_string": "1", "new_string": "2"}, 1),
        returns("t1", "edited", 2, tool_use_result={"filePath": "/app/a.py", "structuredPatch": patch}),
        calls("m2", "t2", "Agent", {"description": "Check it", "prompt": "check"}, 3),
        system("task_started", **task, description="Check it", subagent_type="reviewer", task_type="local_agent"),
        calls("m3", "t3", "Write", {"file_path": "notes.md", "content": "fine\n"}, 4, "t2"),
        returns("t3", "written", 5, "t2"),
        system("task_notification", **task, status="completed", output_file="", summary="fine"),
        returns("t2", [{"type": "text", "text": "fine"}], 6),
        calls("m4", "t4", "Bash", denial["tool_input"], 7),
        system("permission_denied", tool_name="Bash", tool_use_id="t4", message="no"),
        returns("t4", "not allowed", 8, is_error=True),
        says("m5", "Fixed.", 9),
        result("Fixed.", permission_denials=[denial]),
    ]


def lines(frames):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in frames)


def write(path, content):
    """Save frames, text or bytes, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = lines(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
