"""Measure fleets against a scripted model on loopback.

    python benchmarks/fleet.py [scale] [scale-1024] [budget] [rate] [--agents N]

scale       5,000 five-turn agents in one process, all in mid-request at once: answers, time and peak memory
scale-1024  the same under a limit of 1,024 open files, where requests queue for a connection
budget      200 agents share $1, over 20 seeds: what the server would bill
rate        1,000 agents against servers that allow 50 requests a second: the share refused

The model runs in this process, and each fleet in a child, so that the memory is the agents' alone.
"""

import argparse
import asyncio
import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime

from agentstream import Budget, ClaudeAgentOptions, RateLimiter, ResultError, ResultMessage, query
from agentstream.testing import Hold, ScriptedModel, http_error, reply, text, tool_use

TURNS = 5
FILES = 97
ALLOWED = 50


async def run_fleet(agents, files=None, budget=None, limited=False):
    """The child's part. Each agent's answer is the sum of the four numbers that it reads."""
    if files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    options = ClaudeAgentOptions(budget=budget and Budget(budget), rate_limiter=RateLimiter() if limited else None)

    async def agent(number):
        try:
            async for message in query(prompt=f"agent {number}", options=options):
                if isinstance(message, ResultMessage):
                    result = message
        except ResultError as error:
            return error.terminal_reason
        return "right" if result.result == str(sum((number + turn) % FILES for turn in range(TURNS - 1))) else "wrong"

    started = time.monotonic()
    endings = await asyncio.gather(*map(agent, range(agents)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    counts = {ending: endings.count(ending) for ending in sorted(set(endings))}
    times = {"seconds": round(time.monotonic() - started, 1), "cpu_seconds": round(time.process_time(), 1)}
    print(json.dumps({**counts, **times, "peak_mb": round(peak)}))


def next_step(request):
    if request.turn < TURNS - 1:
        number = int(re.search(r"agent (\d+)", request.prompts[0])[1])
        return tool_use("Read", file_path=f"{(number + request.turn) % FILES}.txt")
    return text(str(sum(map(int, re.findall(r"value=(\d+)", json.dumps(request.messages))))))


def measure(respond, **fleet):
    def forgetfully(request):
        model.requests.clear()
        return respond(request)

    with ScriptedModel() as model, tempfile.TemporaryDirectory() as folder:
        model.always(forgetfully)
        for number in range(FILES):
            with open(f"{folder}/{number}.txt", "w") as file:
                print(f"value={number}", file=file)
        env = {**os.environ, **model.env, "HOME": folder, "CLAUDE_CONFIG_DIR": f"{folder}/.claude"}
        command = [sys.executable, os.path.abspath(__file__), "--child", json.dumps(fleet)]
        return json.loads(subprocess.check_output(command, env=env, cwd=folder, timeout=900))


def scale(agents):
    hold, arrived = Hold(), 0

    def respond(request):
        nonlocal arrived
        arrived += 1
        if arrived == agents:
            hold.release()
        return reply(next_step(request), hold=hold)

    print(f"{agents} agents at once:", measure(respond, agents=agents))


def scale_1024(agents):
    print(
        f"{agents} agents, 1,024 files:", measure(lambda r: reply(next_step(r), delay=0.2), agents=agents, files=1024)
    )


def billed_with_one_dollar(agents, seed):
    """The server writes as much as it likes, up to max_tokens, and bills the default model's $4 and $20."""
    chance, billed = random.Random(seed), 0.0

    def respond(request):
        nonlocal billed
        prompt, wanted = len(json.dumps(request)) // 3, chance.choice([20, 20, 200, 200, 2000, 30_000])
        usage = {
            "input_tokens": 0,
            "cache_creation_input_tokens": prompt,
            "output_tokens": min(wanted, request["max_tokens"]),
        }
        billed += (prompt * 4 * 1.25 + usage["output_tokens"] * 20) / 1e6
        cut = "max_tokens" if wanted > request["max_tokens"] else None
        return reply(next_step(request), usage=usage, stop_reason=cut, delay=chance.random() / 50)

    outcome = measure(respond, agents=agents, budget=1.0)
    assert outcome.keys() <= {"right", "budget_exhausted", "seconds", "cpu_seconds", "peak_mb"}, outcome
    return billed


def budget(agents):
    bills = [billed_with_one_dollar(agents, seed) for seed in range(20)]
    print(f"{agents} agents sharing $1, 20 seeds: billed ${min(bills):.4f} to ${max(bills):.4f}")


class Limit:
    """A token bucket that sends the API's headers, or a count for each second that sends only retry-after."""

    def __init__(self, bucket):
        self.bucket, self.left, self.at, self.requests, self.refused = bucket, ALLOWED, time.time(), 0, 0

    def __call__(self, request):
        now = time.time()
        elapsed = now - self.at if self.bucket else int(now) - int(self.at)
        self.left, self.at = min(ALLOWED, self.left + elapsed * ALLOWED), now
        self.requests += 1
        if self.left < 1:
            self.refused += 1
            return http_error(429, headers={"retry-after": "1"})
        self.left -= 1
        reset = datetime.fromtimestamp(int(now + (ALLOWED - self.left) / ALLOWED) + 1, UTC).isoformat()
        facts = {"limit": ALLOWED, "remaining": int(self.left), "reset": reset}
        headers = {f"anthropic-ratelimit-requests-{name}": str(value) for name, value in facts.items()}
        return reply(next_step(request), headers=headers if self.bucket else {}, delay=0.05)


def rate(agents):
    for name, limit in ("a bucket with headers", Limit(True)), ("a count for each second", Limit(False)):
        outcome = measure(limit, agents=agents, limited=True)
        print(f"{agents} agents, {name}: {limit.refused} of {limit.requests} requests refused;", outcome)


BENCHMARKS = {"scale": (scale, 5000), "scale-1024": (scale_1024, 5000), "budget": (budget, 200), "rate": (rate, 1000)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS))
    parser.add_argument("--agents", type=int)
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (20_000 if most_files < 0 else min(most_files, 20_000), most_files))
    if arguments.child:
        asyncio.run(run_fleet(**arguments.child))
    else:
        for name in arguments.names:
            benchmark, agents = BENCHMARKS[name]
            benchmark(arguments.agents or agents)
