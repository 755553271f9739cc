"""`claude_agent_sdk` is agentstream. Each test needs an interpreter that has imported neither."""

import subprocess
import sys

SAME_OBJECTS = """
import claude_agent_sdk, claude_agent_sdk.query, claude_agent_sdk.client, agentstream, sys
from claude_agent_sdk.query import query
from claude_agent_sdk.types import TextBlock
assert claude_agent_sdk.query is agentstream.query is query and TextBlock is agentstream.TextBlock
assert claude_agent_sdk.client.ClaudeSDKClient is agentstream.ClaudeSDKClient
assert "agentstream.testing" not in sys.modules
import claude_agent_sdk.testing.replies
assert sys.modules["claude_agent_sdk.testing.replies"] is sys.modules["agentstream.testing.replies"]
assert agentstream.testing.__spec__.name == "agentstream.testing"
"""


def python(program, cwd):
    return subprocess.run([sys.executable, "-B", "-c", program], cwd=cwd, capture_output=True, text=True).stderr


def test_the_old_name_gives_the_same_objects(tmp_path):
    assert python(SAME_OBJECTS, tmp_path) == ""


def test_a_private_module_is_said_to_be_missing(tmp_path):
    assert "only the public modules" in python("import claude_agent_sdk._internal.client", tmp_path)


def test_override_takes_the_name_from_an_installed_package_and_says_if_it_is_late(tmp_path):
    (tmp_path / "claude_agent_sdk").mkdir()
    for name in "__init__", "types":
        (tmp_path / f"claude_agent_sdk/{name}.py").touch()
    override = "import agentstream; agentstream.override_sdk(); agentstream.override_sdk()"
    assert python(override + SAME_OBJECTS, tmp_path) == ""
    late = python(f"import claude_agent_sdk.types; {override}{SAME_OBJECTS}", tmp_path)
    assert "RuntimeWarning" in late and "Traceback" not in late
