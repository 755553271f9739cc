"""The installed `agentstream` program, run against the scripted model."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from subprocess import DEVNULL, PIPE

import pytest

PROGRAM = str(Path(sys.executable).with_name("agentstream"))


class Running(subprocess.Popen):
    def send(self, *frames):
        self.stdin.write(b"".join(json.dumps(frame).encode() + b"\n" for frame in frames))
        self.stdin.flush()

    def until(self, kind):
        """The next frame of that type."""
        return next(frame for frame in map(json.loads, self.stdout) if frame["type"] == kind)


@pytest.fixture
def cli(model):
    def run(*arguments, stdin=b"", env=None):
        environment = {**os.environ, **model.env, **(env or {})}
        done = subprocess.run([PROGRAM, *arguments], input=stdin, capture_output=True, env=environment, timeout=60)
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return run


@pytest.fixture
def start(model):
    with ExitStack() as stack:

        def launch(*arguments, stdin=DEVNULL, stdout=PIPE):
            environment = {**os.environ, **model.env}
            child = Running([PROGRAM, *arguments], stdin=stdin, stdout=stdout, stderr=PIPE, env=environment)
            stack.enter_context(child)
            stack.callback(child.kill)
            return child

        yield launch
