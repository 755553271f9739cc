import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest


@pytest.fixture
def start(model):
    """Starts the `agentstream` program against the scripted model. It is killed when the test ends."""
    with ExitStack() as stack:

        def launch(*arguments, env=None, **how):
            how = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **how}
            command = [sys.executable, "-m", "agentstream", *arguments]
            child = stack.enter_context(
                subprocess.Popen(command, env={**os.environ, **model.env, **(env or {})}, **how)
            )
            stack.callback(child.kill)
            return child

        yield launch


@pytest.fixture
def write_jobs(model):
    def write(*jobs):
        Path("jobs.jsonl").write_text("".join(json.dumps(job) + "\n" for job in jobs))
        return "jobs.jsonl"

    return write


@pytest.fixture
def results():
    """The lines of a results file, each id once."""

    def read(folder="jobs-output"):
        lines = [json.loads(line) for line in Path(folder, "results.jsonl").read_text().splitlines()]
        assert len({line["id"] for line in lines}) == len(lines)
        return {line["id"]: line for line in lines}

    return read
