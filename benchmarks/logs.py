"""How fast logs are read, and in how much memory.

    python benchmarks/logs.py [--megabytes 1024] [--official PYTHON]

It writes a log of that size in a temporary folder and summarises it in a fresh process. With `--official`, an
interpreter that has `claude-agent-sdk`, it also times that package's parser on the same lines. Times are CPU time.
"""

import argparse
import gc
import json
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

SESSION = str(uuid.uuid4())
MODEL = "claude-sonnet-4-6"
USAGE = {"input_tokens": 12, "output_tokens": 80, "cache_creation_input_tokens": 400, "cache_read_input_tokens": 9000}
NUMBER = "#" * 12
PARSED_STEPS = 2000


def step(output_bytes: int, deltas: int) -> bytes:
    """The lines of one request and the tool call that it asked for. `NUMBER` makes their ids unique."""

    def frame(kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": kind, **fields, "parent_tool_use_id": None, "session_id": SESSION, "uuid": str(uuid.uuid4())}

    def said(block: dict[str, Any]) -> dict[str, Any]:
        reply = {"id": f"msg_{NUMBER}", "role": "assistant", "model": MODEL, "content": [block], "usage": USAGE}
        return frame("assistant", message={**reply, "stop_reason": "tool_use"}, timestamp="2026-01-01T00:00:00.000Z")

    delta = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "a few words "}}
    output = ("def handler(request):  # a line of code\n" * (output_bytes // 40 + 1))[:output_bytes]
    outcome = {"type": "tool_result", "tool_use_id": f"toolu_{NUMBER}", "content": output}
    charge = {"model": MODEL, "usage": USAGE, "cost_usd": 0.0054, "cost_basis": "list", "purpose": "turn"}
    timing = {"started_at": 1767225600.0, "duration_ms": 900, "message_id": f"msg_{NUMBER}", "stop_reason": "tool_use"}
    frames = [
        *(frame("stream_event", event=delta) for _ in range(deltas)),
        said({"type": "text", "text": "I will read the next module to see how it handles the request."}),
        said({"type": "tool_use", "id": f"toolu_{NUMBER}", "name": "Read", "input": {"file_path": f"/a/{NUMBER}.py"}}),
        frame("system", subtype="model_request", **charge, **timing, request_id=f"req_{NUMBER}"),
        frame("user", message={"role": "user", "content": [outcome]}, timestamp="2026-01-01T00:00:01.000Z"),
    ]
    return "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in frames).encode()


def write_log(path: Path, lines: bytes, steps: int) -> None:
    with path.open("wb") as file:
        for number in range(steps):
            file.write(lines.replace(NUMBER.encode(), b"%012d" % number))


def measure_summary(path: str) -> dict[str, float]:
    from agentstream import summarize

    started = time.process_time()
    summary = summarize(path)
    seconds = time.process_time() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": seconds, "peak_mb": peak / 2**20, "requests": summary.totals.requests}


def measure_ours(path: str) -> dict[str, float]:
    from agentstream import from_json, parse_message

    return time_parser(path, parse_message, from_json)


def measure_official(path: str) -> dict[str, float]:
    from claude_agent_sdk._internal.message_parser import parse_message

    return time_parser(path, parse_message, lambda line: parse_message(json.loads(line)))


def time_parser(path: str, from_frame: Callable[[Any], Any], from_bytes: Callable[[bytes], Any]) -> dict[str, float]:
    """Microseconds for each message, at the best of nine passes."""

    def one_pass(function: Callable[[Any], Any], items: list[Any]) -> float:
        started = time.process_time()
        for item in items:
            function(item)
        return (time.process_time() - started) / len(items) * 1e6

    lines = Path(path).read_bytes().splitlines()
    frames = [json.loads(line) for line in lines]
    gc.freeze()
    cases = {"frames": (from_frame, frames), "bytes": (from_bytes, lines)}
    return {name: min(one_pass(*case) for _ in range(9)) for name, case in cases.items()}


def in_child(python: str, name: str, path: Path) -> dict[str, float]:
    return json.loads(subprocess.check_output([python, __file__, "--measure", name, str(path)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--official", metavar="PYTHON")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        name, path = arguments.measure
        measures = {"summary": measure_summary, "ours": measure_ours, "official": measure_official}
        print(json.dumps(measures[name](path)))
        return
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        for label, lines in {"100 B tool results": step(100, 0), "10 KB tool results": step(10_000, 0)}.items():
            steps = (arguments.megabytes << 20) // len(lines)
            write_log(log, lines, steps)
            found = in_child(sys.executable, "summary", log)
            assert found["requests"] == steps
            messages = steps * lines.count(b"\n")
            rates = f"{arguments.megabytes / found['seconds']:.0f} MB/s, {messages / found['seconds']:,.0f} messages/s"
            print(f"summarize, {arguments.megabytes} MB with {label}: {rates}, peak {found['peak_mb']:.0f} MB")
        pythons = {"ours": sys.executable} | ({"official": arguments.official} if arguments.official else {})
        for label, lines in {"whole messages": step(1000, 0), "with partial messages": step(1000, 20)}.items():
            write_log(log, lines, PARSED_STEPS)
            for name, python in pythons.items():
                found = in_child(python, name, log)
                print(f"parse, {label}, {name}: {found['frames']:.2f} µs from a dict, {found['bytes']:.2f} from bytes")


if __name__ == "__main__":
    main()
