"""Skill: load a skill's instructions into the conversation."""

import os

from agentstream.config.resolved import Config, Prompt
from agentstream.tools.base import BuiltinTool, Input, Output, ToolError
from agentstream.tools.workspace import Call, Workspace


def usable_skills(config: Config) -> dict[str, Prompt]:
    """The skills that the model is told of and may call."""
    chosen = config.options.skills
    return {
        name: skill
        for name, skill in config.skills.items()
        if skill.model_may_invoke and (not isinstance(chosen, list) or name in chosen)
    }


def with_folder(skill: Prompt, body: str) -> str:
    return f"The files of the skill {skill.name} are in {os.path.dirname(skill.path)}\n\n{body}"


class SkillInput(Input):
    skill: str
    args: str = ""


class Skill(BuiltinTool[SkillInput]):
    name = "Skill"
    description = "Load one of the listed skills by name. When a skill fits the task, load it before you start."
    arguments = SkillInput

    def _find(self, arguments: SkillInput, workspace: Workspace) -> Prompt:
        skills = usable_skills(workspace.config)
        if skill := skills.get(arguments.skill.removeprefix("/")):
            return skill
        raise ToolError(f"There is no such skill. Available: {', '.join(skills) or 'none'}.")

    async def check(self, arguments: SkillInput, workspace: Workspace) -> None:
        self._find(arguments, workspace)

    async def run(self, arguments: SkillInput, call: Call) -> Output:
        skill = self._find(arguments, call.workspace)
        body = await call.services.expand(skill, arguments.args)
        detail = {"success": True, "commandName": skill.name}
        return Output(f"Loaded the skill {skill.name}.", detail, message=with_folder(skill, body))


SKILL = Skill()
