import io
import json
import random
import tracemalloc

import pytest
from observe.samples import SESSION, at, calls, foreign_stream, lines, returns, says, write

from agentstream import LogError, parse_message, read_log, render_html, summarize

FRAMES = foreign_stream()
CLEAN = lines(FRAMES)
NOISE = 'Warning: slow disk\n[debug] {a: 1}\n{\n  code: \'EPIPE\'\n}\n{"level": "info"}\n12\n'
SAVED_AS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n \n\n"),
    "no last newline": CLEAN.rstrip(),
    "stderr between lines": NOISE + CLEAN.replace("\n", "\n" + NOISE),
    "stderr with no newline": "".join(f"loading...{line}\n" for line in CLEAN.splitlines()),
    "stderr that is not UTF-8": b"caf\xe9\n" + CLEAN.encode(),
    "two files joined": "\ufeff" + lines(FRAMES[:4]).rstrip() + "\ufeff" + lines(FRAMES[4:]),
    "array": json.dumps(FRAMES),
    "array after stderr": NOISE + json.dumps(FRAMES) + "\n",
    "array by lines": "[\n" + ",\n".join(CLEAN.splitlines()) + "\n]\n",
    "pretty array": json.dumps(FRAMES, indent=2),
    "pretty objects": "\n".join(json.dumps(frame, indent="\t") for frame in FRAMES),
    "unknown types": lines([{"type": "control_response"}, *FRAMES]),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, form):
    assert list(read_log(write(tmp_path / "log", SAVED_AS[form]))) == [parse_message(frame) for frame in FRAMES]


def test_open_files_are_read_and_left_open():
    for file in (io.StringIO("\ufeff" + CLEAN), io.BytesIO(CLEAN.encode("utf-8-sig"))):
        assert len(list(read_log(file))) == len(FRAMES)
        assert not file.closed


def test_a_line_torn_anywhere_is_reported_with_its_number():
    first, second, *rest = CLEAN.splitlines(keepends=True)
    heads = [second[:cut] + "\n" for cut in range(1, len(second) - 1)]
    tails = [second[cut:] for cut in range(1, second.rindex('"uuid"'))]
    for torn in heads + tails:
        errors = []
        messages = list(read_log(io.StringIO("".join([first, "\n", torn, *rest])), on_error=errors.append))
        assert [error.line for error in errors] == [3], torn
        assert len(messages) == len(FRAMES) - 1


def test_without_on_error_a_torn_line_raises_after_the_lines_before_it(tmp_path):
    messages = []
    with pytest.raises(LogError, match=r"Line 15 of .*log is cut off"):
        messages.extend(read_log(write(tmp_path / "log", CLEAN[:-20])))
    assert len(messages) == 14


def test_a_frame_that_lacks_a_field_is_reported_with_its_number():
    with pytest.raises(LogError, match=r"Line 16 .* no field 'message'"):
        list(read_log(io.StringIO(CLEAN + '{"type": "assistant"}\n')))


def test_another_encoding_is_refused_and_not_misread(tmp_path):
    with pytest.raises(LogError, match=r"Line 2 .* not UTF-8"):
        list(read_log(write(tmp_path / "log", CLEAN.encode("cp1252"))))
    with pytest.raises(LogError, match="not a stream-json log or a transcript in UTF-8"):
        summarize(write(tmp_path / "log", CLEAN.encode("utf-16")))


def test_half_a_surrogate_pair_is_replaced():
    (message,) = read_log(io.StringIO(json.dumps(says("m", "cut \ud83d"))))
    assert message.content[0].text == "cut \ufffd"


@pytest.mark.parametrize("form", [lines, json.dumps])
def test_long_lines_and_arrays_are_read_in_constant_memory(tmp_path, form):
    frames = [returns(f"t{n}", "x" * (1_500_000 if n == 7 else 99_991)) for n in range(400)]
    path = write(tmp_path / "log", form(frames))
    tracemalloc.start()
    try:
        sizes = [len(message.content[0].content) for message in read_log(path)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sizes == [len(frame["message"]["content"][0]["content"]) for frame in frames]
    assert peak < path.stat().st_size / 2


def entry(frame, **fields):
    kept = {key: frame[key] for key in ("type", "uuid", "message", "timestamp")}
    return {**kept, "parentUuid": "p", "sessionId": SESSION, "cwd": "/app", **fields}


def test_a_foreign_transcript_is_read_with_its_subagents(tmp_path):
    prompt = {"type": "user", "uuid": "u", "message": {"content": "Go"}, "timestamp": at(0)}
    main = [
        {"type": "queue-operation", "sessionId": SESSION},
        entry(prompt, parentUuid=None),
        {"type": "attachment", "parentUuid": "u", "sessionId": SESSION, "attachment": {"type": "date"}},
        entry(calls("m1", "t1", "Agent", {"description": "Look"}, 1, stop_reason="tool_use")),
        entry(returns("t1", "started", 2)),
        entry(calls("m2", "t2", "Bash", {"command": "make"}, 4, stop_reason="tool_use")),
        entry(returns("t2", "no", 6, is_error=True), toolDenialKind="user-rejected"),
        entry(says("m3", "Done.", 8, stop_reason="end_turn")),
        {"type": "cost-state", "sessionId": SESSION, "totalCostUSD": 0.5},
    ]
    sub = [
        entry(calls("m4", "t3", "Write", {"file_path": "b.txt", "content": "b"}, 3, stop_reason="tool_use")),
        entry(returns("t3", "ok", 5)),
        entry(says("m5", "Seen.", 7, stop_reason="end_turn")),
    ]
    path = write(tmp_path / f"{SESSION}.jsonl", main)
    write(tmp_path / SESSION / "subagents/agent-a1.jsonl", sub)
    write(tmp_path / SESSION / "subagents/agent-a1.meta.json", '{"agentType": "scout", "toolUseId": "t1"}')

    assert [m.timestamp for m in read_log(path) if hasattr(m, "timestamp")] == [at(second) for second in range(9)]
    summary = summarize(path)
    assert (summary.answer, summary.total_cost_usd, summary.totals.output_tokens) == ("Done.", 0.5, 100)
    assert [(call.name, call.status) for call in summary.calls] == [
        ("Agent", "ok"),
        ("Write", "ok"),
        ("Bash", "denied"),
    ]
    assert [(agent.name, agent.status) for agent in summary.subagents] == [("scout", "completed")]
    assert (summary.main.status, len(summary.missing)) == ("completed", 1)
    assert summary.files_changed == ["/app/b.txt"]


def test_the_least_that_a_transcript_can_be():
    entry = {"type": "assistant", "uuid": "a", "parentUuid": None, "message": {"role": "assistant", "content": "Hi"}}
    assert summarize(io.StringIO(lines([entry]))).answer == "Hi"


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("seed", range(4))
def test_a_log_with_values_of_any_type_still_gives_a_summary_and_a_page(seed):
    chance = random.Random(seed)
    for _ in range(150):
        frames = foreign_stream()
        for holder, key in chance.sample(list(places(frames)), 4):
            holder[key] = chance.choice([None, 5, -1.5, "", "x", [], [3], {}, {"a": []}, True])
        summary = summarize(io.StringIO(lines(frames)))
        assert "Outcome" in str(summary) and repr(summary) and json.loads(summary.to_json())
        assert render_html(io.StringIO(lines(frames))).startswith("<!doctype html>")
