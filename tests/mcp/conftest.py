import runpy
import socket
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
import uvicorn
from support import collect, tool_results

from agentstream.testing import text

HERE = Path(__file__).parent


@pytest.fixture
def build_server():
    return runpy.run_path(str(HERE / "real_server.py"))["build"]


@pytest.fixture
def real_stdio():
    return {"command": sys.executable, "args": [str(HERE / "real_server.py")]}


@pytest.fixture
def unruly():
    return lambda mode: {"command": sys.executable, "args": ["-S", str(HERE / "unruly_server.py"), mode]}


@pytest.fixture
def serve():
    """Serves the ASGI application that a function makes, on a loopback port, and gives its URL."""

    def start(make_app):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(
            uvicorn.Config(make_app, factory=True, log_config=None, ws="none", timeout_graceful_shutdown=1)
        )
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        return url

    with ExitStack() as stack:
        yield start


@pytest.fixture
def run(model):
    """Runs a query in which the model takes these steps, with every server allowed. Gives its tool results."""

    async def run(servers, *steps, **options):
        model.script(*steps, text("done"))
        options = {"tools": [], "allowed_tools": [f"mcp__{name}" for name in servers], **options}
        run.messages = await collect("go", model.options(mcp_servers=servers, **options))
        assert run.messages[-1].result == "done"
        return tool_results(run.messages)

    return run
