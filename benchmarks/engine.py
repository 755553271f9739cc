"""The cost of the agent loop itself, side by side with other libraries, against a server that takes no time.

    python benchmarks/engine.py LABEL=CONTENDER:PYTHON ... [--only cold,warm] [--rounds 5] [--json FILE]

CONTENDER is a function of contenders.py, and PYTHON an interpreter that has its library. Each figure is the median of
interleaved rounds, and every run's answer is checked. Linux only, since memory is read from /proc.
"""

import asyncio
import json
import os
import resource
import statistics
import sys
import time

import contenders

UNITS = {
    "cold": "ms from a new process to the answer of a three-turn run",
    "warm": "ms for a one-turn query in a running process",
    "turn": "ms for each of 200 tool turns",
    "delta": "µs for each of 20,000 streamed deltas",
    "fleet_cpu": "ms of CPU for each five-turn agent, many at once",
    "fleet_mem": "MB for each agent, many at once",
}
DELTAS, TURNS = 20_000, 200


def megabytes(pid):
    """The proportional set size of a process and its descendants."""
    try:
        with open(f"/proc/{pid}/smaps_rollup") as rollup:
            total = int(rollup.read().split("Pss:")[1].split()[0]) / 1024
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children") as children:
                total += sum(map(megabytes, children.read().split()))
    except (OSError, IndexError):
        return 0
    return total


def cpu_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


async def work(contender, workload):
    run = contenders.load(contender)

    async def timed(turns=0, deltas=1, delay=0):
        start = time.perf_counter()
        got = await run(f"go [[{contenders.tool_name(contender)}/{turns}/{deltas}/{delay}]]")
        assert got == (deltas, "word" * deltas), f"wrong answer or number of deltas: {got!r:.80}"
        return (time.perf_counter() - start) * 1e3

    await timed(turns=2)
    if workload == "cold":
        return {}
    warm = statistics.median([await timed() for _ in range(5)])
    if workload == "warm":
        return {"warm": warm}
    if workload == "turn":
        return {"turn": (await timed(turns=TURNS) - warm) / TURNS}
    if workload == "delta":
        return {"delta": (await timed(deltas=DELTAS) - warm) * 1e3 / DELTAS}
    agents = 20 if warm > 100 else 200  # With a process for each agent, 200 would not fit in memory.
    before, start, peak = megabytes(os.getpid()), cpu_seconds(), 0
    fleet = asyncio.gather(*(timed(turns=4, delay=3) for _ in range(agents)))
    while not fleet.done():
        peak = max(peak, megabytes(os.getpid()))
        await asyncio.wait([fleet], timeout=0.7)
    await fleet
    return {"fleet_cpu": (cpu_seconds() - start) * 1e3 / agents, "fleet_mem": (peak - before) / agents}


def measure(contender, python, workload, env):
    import subprocess

    if (contender, workload) == ("mantis", "delta"):
        return {}
    start = time.perf_counter()
    worker = subprocess.run([python, __file__, "--work", contender, workload], capture_output=True, text=True, env=env)
    elapsed = (time.perf_counter() - start) * 1e3
    if worker.returncode:
        sys.exit(f"{contender} failed on {workload}:\n{worker.stderr[-2000:]}")
    return json.loads(worker.stdout.splitlines()[-1]) or {"cold": elapsed}


def main():
    # Imported here, so that the workers' cold start does not pay for them.
    import argparse
    import subprocess
    import tempfile
    from pathlib import Path

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("entries", nargs="+")
    parser.add_argument("--only", default="cold,warm,turn,delta,fleet")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()

    samples = {}
    command = [sys.executable, Path(__file__).with_name("server.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server, tempfile.TemporaryDirectory() as home:
        env = {
            "PATH": os.environ["PATH"],
            "HOME": home,
            "ANTHROPIC_BASE_URL": server.stdout.readline().strip(),
            "ANTHROPIC_API_KEY": "benchmark",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        for workload in arguments.only.split(",") * arguments.rounds:
            for entry in arguments.entries:
                label, _, rest = entry.partition("=")
                for figure, value in measure(*rest.split(":", 1), workload, env).items():
                    samples.setdefault(figure, {}).setdefault(label, []).append(value)

    medians = {figure: {label: statistics.median(row[label]) for label in row} for figure, row in samples.items()}
    for figure, row in medians.items():
        print(f"{figure:10}", *(f"{label} {value:<9.4g}" for label, value in row.items()), f"({UNITS[figure]})")
    if arguments.json:
        arguments.json.write_text(json.dumps(medians, indent=2) + "\n")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        print(json.dumps(asyncio.run(work(*sys.argv[2:]))))
    else:
        main()
