"""Time resuming a session, reading its messages and listing sessions, beside another SDK on the same files.

    python benchmarks/sessions.py [--peer PYTHON]

PYTHON is an interpreter that has claude-agent-sdk. Its program calls home, so run this without a network.
Each figure is the median of several runs in a warm process. The model is a local script.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid

MODEL = "claude-sonnet-4-6"
SIZES = ((1_000, 500), (10_000, 5_000))


def write_session(folder, cwd, turns):
    """A conversation of short prompts and answers, with the fields that Claude Code always writes."""
    session, parent = str(uuid.uuid4()), None
    with open(f"{folder}/{session}.jsonl", "w") as file:
        for number in range(2 * turns):
            role = "assistant" if number % 2 else "user"
            message = {"role": role, "content": f"Question {number}: what does this part of the program do?"}
            if role == "assistant":
                content = [{"type": "text", "text": f"Answer {number}: it reads the file and checks each line."}]
                usage = {"input_tokens": 100, "output_tokens": 20}
                message |= {"id": f"msg_{number}", "model": MODEL, "content": content, "usage": usage}
            entry = {"parentUuid": parent, "isSidechain": False, "type": role, "message": message}
            entry |= {"uuid": (parent := str(uuid.uuid4())), "timestamp": "2026-01-01T00:00:00.000Z", "cwd": cwd}
            entry |= {"sessionId": session, "version": "2.1.358", "gitBranch": "main"}
            print(json.dumps(entry, separators=(",", ":")), file=file)
    return session


def measure(session, long_dir, many_dir):
    """Runs in each interpreter, with whichever `claude_agent_sdk` it has."""
    import claude_agent_sdk as sdk

    async def resume():
        options = sdk.ClaudeAgentOptions(resume=session, cwd=long_dir, model=MODEL, env={"DISABLE_AUTO_COMPACT": "1"})
        result = [message async for message in sdk.query(prompt="Go on.", options=options)][-1]
        return int(result.result)

    def timed(function, runs):
        count, times = function(), []
        for _ in range(runs):
            start = time.perf_counter()
            function()
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1000, count

    figures = {
        "read": timed(lambda: len(sdk.get_session_messages(session, long_dir)), 21),
        "list": timed(lambda: len(sdk.list_sessions(many_dir)), 11),
        "resume": timed(lambda: asyncio.run(resume()), 5),
    }
    print(json.dumps(figures))


def run_in(python, model, turns, sessions):
    from agentstream import project_key_for_directory

    with tempfile.TemporaryDirectory() as scratch:
        home, places = os.path.realpath(scratch), []
        for name, count, length in (("long", 1, turns), ("many", sessions, 10)):
            os.mkdir(cwd := f"{home}/{name}")
            os.makedirs(folder := f"{home}/.claude/projects/{project_key_for_directory(cwd)}")
            places.append((cwd, [write_session(folder, cwd, length) for _ in range(count)]))
        (long_dir, [session]), (many_dir, _) = places
        env = {**os.environ, **model.env, "HOME": home, "CLAUDE_CONFIG_DIR": f"{home}/.claude"}
        output = subprocess.check_output([python, __file__, "--measure", session, long_dir, many_dir], env=env)
    model.requests.clear()
    figures = json.loads(output)
    counts = {name: count for name, (_, count) in figures.items()}
    assert counts == {"read": 2 * turns, "list": sessions, "resume": turns}, counts
    return {name: milliseconds for name, (milliseconds, _) in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", metavar="PYTHON")
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(*arguments.measure)
    from agentstream.testing import ScriptedModel, text

    print(f"{'':32}{'agentstream':>14}" + (f"{'peer':>14}{'ratio':>9}" if arguments.peer else ""))
    with ScriptedModel() as model:
        model.always(lambda request: text(str(request.turn)))
        for turns, sessions in SIZES:
            ours = run_in(sys.executable, model, turns, sessions)
            theirs = arguments.peer and run_in(arguments.peer, model, turns, sessions)
            labels = {"resume": f"{turns:,} turns", "read": f"{turns:,} turns", "list": f"{sessions:,} sessions"}
            for name, size in labels.items():
                peer = f"{theirs[name]:11.1f} ms{theirs[name] / ours[name]:8.1f}x" if theirs else ""
                print(f"{name + ' ' + size:32}{ours[name]:11.1f} ms{peer}", flush=True)
    return None


if __name__ == "__main__":
    main()
