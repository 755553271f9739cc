"""The permission mode, rules and working directories that a session starts with."""

import os
from functools import lru_cache
from typing import cast

from agentstream.config.settings import FILE_NAMES, Settings
from agentstream.config.survey import Survey
from agentstream.errors import ConfigurationError
from agentstream.policy.rules import BEHAVIORS, RuleText, rule_problem, split_rules
from agentstream.types import ClaudeAgentOptions, PermissionMode


def disabled_modes(settings: Settings) -> tuple[PermissionMode, ...]:
    modes: tuple[PermissionMode, ...] = ()
    if settings.get("disableBypassPermissionsMode", "permissions"):
        modes += ("bypassPermissions",)
    if settings.get("disableAutoMode", "permissions") or settings.get("disableAutoMode"):
        modes += ("auto",)
    return modes


def starting_mode(
    options: ClaudeAgentOptions, settings: Settings, survey: Survey, disabled: tuple[PermissionMode, ...]
) -> PermissionMode:
    if disabled:
        for mode in options.permission_mode, *(agent.permissionMode for agent in (options.agents or {}).values()):
            if mode in disabled:
                key = "disableAutoMode" if mode == "auto" else "disableBypassPermissionsMode"
                layer, _ = (settings.each(key) + settings.each(key, "permissions"))[-1]
                raise ConfigurationError(f"The permission mode {mode} is forbidden by {key} in {layer.label}.")
    if options.permission_mode:
        return options.permission_mode
    for layer, default in reversed(settings.each("defaultMode", "permissions")):
        if default in disabled:
            survey.warn(f"Ignored defaultMode in {layer.label}: {default} is disabled.")
        elif default == "bypassPermissions" and layer.source.name == "project":
            survey.warn(f"Ignored defaultMode in {layer.label}: a project's shared file cannot bypass permissions.")
        else:
            return cast(PermissionMode, default)
    return "default"


def collect_rules(
    options: ClaudeAgentOptions, settings: Settings, survey: Survey, managed_only: bool
) -> tuple[RuleText, ...]:
    skills = options.skills or ()
    allowed = (*options.allowed_tools, *(["Skill"] if skills == "all" else [f"Skill({name})" for name in skills]))
    rules = _option_rules("deny", "disallowed_tools", tuple(options.disallowed_tools), survey.cwd)
    if not managed_only:
        rules += _option_rules("allow", "allowed_tools", allowed, survey.cwd)
    elif allowed:
        survey.warn("Ignored allowed_tools: managed settings set allowManagedPermissionRulesOnly.")
    for layer in settings.layers:
        destination = f"{layer.source.name}Settings" if layer.source.name in FILE_NAMES else None
        for behavior in BEHAVIORS:
            texts = layer.values["permissions"].get(behavior)
            if texts and not (behavior == "allow" and managed_only and layer.source.name != "managed"):
                sound, problems = _sorted_out(behavior, tuple(texts), layer.root, destination)
                rules += sound
                for problem in problems:
                    survey.warn(f"In {layer.label}, skipped the allow rule {problem}")
    return rules


@lru_cache(maxsize=64)
def _option_rules(behavior: str, option: str, entries: tuple[str, ...], cwd: str) -> tuple[RuleText, ...]:
    rules, problems = _sorted_out(behavior, tuple(text for entry in entries for text in split_rules(entry)), cwd)
    if problems:
        raise ConfigurationError(f"{option} has the malformed rule {problems[0]}")
    return rules


@lru_cache(maxsize=64)
def _sorted_out(
    behavior: str, texts: tuple[str, ...], root: str, destination: str | None = None
) -> tuple[tuple[RuleText, ...], tuple[str, ...]]:
    """The sound rules, and what is wrong with the others."""
    problems = {text: rule_problem(text) for text in texts}
    rules = tuple(RuleText(behavior, text, root, destination) for text, problem in problems.items() if not problem)
    return rules, tuple(f"{text!r:.200}: {problem}." for text, problem in problems.items() if problem)


def working_directories(options: ClaudeAgentOptions, settings: Settings, survey: Survey) -> tuple[str, ...]:
    named = [*options.add_dirs, *settings.joined("additionalDirectories", "permissions")]
    return tuple({os.path.realpath(survey.absolute(path)): None for path in named if path}) if named else ()
