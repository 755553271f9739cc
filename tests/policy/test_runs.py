"""Rules as a whole run meets them."""

from support import collect, result_text, tool_results

from agentstream import PermissionResultAllow
from agentstream.testing import text, tool_use


async def test_a_denied_file_never_reaches_the_model(project, model):
    calls = [tool_use("Bash", command=command) for command in ("grep -r WORD .", "cat .e*", "bash -c 'cat sub/alias'")]
    model.script(*calls, tool_use("Grep", pattern="WORD|two", output_mode="content"), text("done"))
    options = model.options(cwd=project.cwd, allowed_tools=["Bash"], disallowed_tools=["Read(./.env)"])

    messages = await collect("go", options)

    output = "".join(map(result_text, tool_results(messages)))
    assert "a.txt" in output and "swordfish" not in output
    assert len(messages[-1].permission_denials) == 3


async def test_accepted_suggestions_answer_later_calls(project, model):
    asked = []

    async def approve(name, arguments, context):
        asked.append(arguments["file_path"])
        return PermissionResultAllow(updated_permissions=context.suggestions)

    model.script(*(tool_use("Write", file_path=f"../outside/{name}", content="") for name in "ab"), text("done"))
    await collect("go", model.options(cwd=project.cwd, can_use_tool=approve))

    assert asked == [str(project.outside / "a")]
    assert (project.outside / "b").exists()
