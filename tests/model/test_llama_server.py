"""A real model on a server that we did not write. docs/providers.md says how to run this."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import pytest
from support import collect, on_both_loops, only, turn

from agentstream import ClaudeAgentOptions, ClaudeSDKClient, StreamEvent

GGUF = os.environ.get("AGENTSTREAM_TEST_GGUF")
pytestmark = pytest.mark.skipif(
    not (GGUF and shutil.which("llama-server")), reason="needs llama-server, and a model in AGENTSTREAM_TEST_GGUF"
)


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", GGUF, "--port", str(port), "--jinja", "-c", "2048", "--temp", "0", "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            assert server.poll() is None, "llama-server did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def options(url, tmp_path):
    env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "local", "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "200"}
    return ClaudeAgentOptions(model="local", env=env, tools=[], cwd=tmp_path, include_partial_messages=True)


@on_both_loops
async def test_a_conversation(options):
    async with ClaudeSDKClient(options) as client:
        first = await turn(client, "What is the capital of France?")
        second = await turn(client, "And what is the capital of Italy?")
    streamed = "".join(message.event.get("delta", {}).get("text", "") for message in only(StreamEvent, first))
    assert "Paris" in first[-1].result and streamed.endswith(first[-1].result)
    assert "Rome" in second[-1].result and second[-1].usage["output_tokens"] > 0


async def test_a_prompt_beyond_the_window(options):
    assert (await collect("word " * 4000, options))[-1].terminal_reason == "prompt_too_long"
