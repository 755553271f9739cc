"""A PostToolUse hook's `updatedToolOutput` is what the model reads, for every tool."""

import json

import pytest

from agentstream import HookMatcher
from agentstream.testing import tool_use

CALLS = [
    tool_use("Read", file_path="secret.txt"),
    tool_use("Read", file_path="n.ipynb"),
    tool_use("Bash", command="cat secret.txt"),
    tool_use("Grep", pattern="secret", output_mode="content"),
    tool_use("Grep", pattern="secret"),
    tool_use("Glob", pattern="*.txt"),
    tool_use("Edit", file_path="secret.txt", old_string="a ", new_string="the "),
    tool_use("Write", file_path="secret.md", content=""),
    tool_use("NotebookEdit", notebook_path="n.ipynb", cell_id="secret", new_source=""),
    tool_use("TaskCreate", subject="secret", description=""),
    tool_use("TaskGet", taskId="1"),
    tool_use("TaskList"),
]


def rewriting(rewrite):
    async def hook(given, *_):
        output = {"hookEventName": "PostToolUse", "updatedToolOutput": rewrite(given["tool_response"])}
        return {"hookSpecificOutput": output}

    return {"PostToolUse": [HookMatcher(hooks=[hook])]}


@pytest.fixture(autouse=True)
def files(plant):
    cell = {"cell_type": "raw", "id": "secret", "source": "secret"}
    plant({"secret.txt": "a secret", "n.ipynb": json.dumps({"cells": [cell]})})


async def test_a_redaction_reaches_the_model(use, model):
    await use(*CALLS, hooks=rewriting(lambda detail: json.loads(json.dumps(detail).replace("secret", "XXX"))))
    seen = [str(request.tool_results) for request in model.requests[1:]]
    assert [("XXX" in text, "secret" in text) for text in seen] == [(True, False)] * len(CALLS)


@pytest.mark.parametrize("wrong", [7, "text", {}, {"stdout": 1, "type": "text", "file": 1, "filenames": "ab"}])
async def test_another_shape_is_ignored(use, wrong):
    assert all("secret" in result.text for result in await use(*CALLS, hooks=rewriting(lambda _: wrong)))


async def test_a_broken_image_from_a_hook_stays_out_of_the_history(use):
    broken = {"type": "image", "file": {"type": "image/png", "base64": "AAAA"}}
    [result] = await use(CALLS[0], hooks=rewriting(lambda _: broken))
    assert isinstance(result.content, str) and "cannot be shown" in result.text
