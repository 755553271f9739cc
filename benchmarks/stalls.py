"""The longest stall of the event loop while one of 200 agents does something heavy.

    python benchmarks/stalls.py [--agents 200]

The other agents each go on calling a tool that takes about a second, with a model request in between. A stall is
how late a task wakes from a sleep of one millisecond, so it includes the system's scheduling: use an idle machine.
"""

import argparse
import asyncio
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agentstream import ClaudeAgentOptions, UserMessage, create_sdk_mcp_server, query, tool
from agentstream.testing import ScriptedModel, text, tool_use

TARGET_MS = 50
TICK = 0.001
LINE = "some ordinary line of source text, of 50 bytes...\n"
JOBS = {
    "Sleep, for comparison": tool_use("Bash", command="sleep 3"),
    "Edit a 50 MB file": tool_use("Edit", file_path="lf", old_string="old\nend", new_string="new\nend"),
    "Edit it with CRLF endings": tool_use("Edit", file_path="crlf", old_string="old\nend", new_string="new\nend"),
    "Replace a million matches": tool_use("Edit", file_path="lf", old_string="some", new_string="an", replace_all=True),
    "Read its last lines": tool_use("Read", file_path="lf", offset=999_000),
    "Grep 50,000 files that all match": tool_use("Grep", pattern="line", path="tree"),
    "Grep their million lines": tool_use("Grep", pattern="line", path="tree", output_mode="content"),
    "Glob them": tool_use("Glob", pattern="*.py", path="tree"),
    "Print 500 MB": tool_use("Bash", command="yes | head -c 500000000"),
}


@tool("lookup", "Look a key up.", {"key": str})
async def lookup(_):
    await asyncio.sleep(random.uniform(0.5, 1.5))
    return {"content": [text(LINE * 40)]}


def plant(root):
    for name, newline in ("lf", "\n"), ("crlf", "\r\n"):
        (root / name).write_text(LINE * 1_000_000 + "old\nend\n", newline=newline)
    for folder in range(1000):
        (root / f"tree/{folder}").mkdir(parents=True)
        for file in range(50):
            (root / f"tree/{folder}/{file}.py").write_text(LINE * 20)


async def run(prompt, options):
    """A query whose every call must succeed."""
    async for message in query(prompt=prompt, options=options):
        if isinstance(message, UserMessage):
            assert not message.content[0].is_error, message


async def keep_busy(options, head_start):
    await asyncio.sleep(head_start)
    await run("[[mcp__bench__lookup/1000/1/0]]", options)


async def watch(job):
    """How long the job takes, and the longest stall meanwhile, in seconds."""
    task, start, longest = asyncio.create_task(job), time.perf_counter(), 0
    while not task.done():
        before = time.perf_counter()
        await asyncio.sleep(TICK)
        longest = max(longest, time.perf_counter() - before - TICK)
    await task
    return time.perf_counter() - start, longest


async def measure(agents, root, model, url):
    options = model.options(cwd=root, allowed_tools=["Bash", "Edit"])
    busy = ClaudeAgentOptions(
        cwd=root,
        env={"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "benchmark"},
        allowed_tools=["mcp__bench"],
        mcp_servers={"bench": create_sdk_mcp_server("bench", tools=[lookup])},
    )
    async with asyncio.TaskGroup() as group:
        others = [group.create_task(keep_busy(busy, number / agents)) for number in range(1, agents)]
        await asyncio.sleep(3)
        print(f"| One of {agents} agents | Takes (s) | Longest stall (ms) | Within {TARGET_MS} ms |")
        print("|---|---:|---:|---|")
        for label, call in JOBS.items():
            model.script(call, text("done"))
            seconds, stall = await watch(run("Go", options))
            verdict = "Yes" if stall * 1e3 <= TARGET_MS else "No"
            print(f"| {label} | {seconds:.2f} | {stall * 1e3:.0f} | {verdict} |", flush=True)
        for other in others:
            other.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agents", type=int, default=200)
    agents = parser.parse_args().agents
    command = [sys.executable, Path(__file__).with_name("server.py")]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server,
        tempfile.TemporaryDirectory() as home,
        ScriptedModel() as model,
    ):
        os.environ["HOME"] = home
        (root := Path(home, "work")).mkdir()
        plant(root)
        os.sync()  # Or the disk would still be busy with these files.
        asyncio.run(measure(agents, root, model, server.stdout.readline().strip()))


if __name__ == "__main__":
    main()
