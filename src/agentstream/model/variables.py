"""Reading the environment variables that steer requests."""

from collections.abc import Mapping

from agentstream.errors import ConfigurationError
from agentstream.types import ClaudeAgentOptions
from agentstream.wire.json import Json, clean, decode

PROVIDER_SWITCHES = {
    "CLAUDE_CODE_USE_MANTLE": "mantle",
    "CLAUDE_CODE_USE_BEDROCK": "bedrock",
    "CLAUDE_CODE_USE_VERTEX": "vertex",
    "CLAUDE_CODE_USE_FOUNDRY": "foundry",
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": "anthropicAws",
}
_OUR_FIELDS = {"model", "messages", "system", "tools", "stream"}


def is_on(env: Mapping[str, str], name: str) -> bool:
    value = env.get(name)
    return value is not None and value.strip().lower() in ("1", "true", "yes", "on")


def whole_number(env: Mapping[str, str], name: str, least: int = 1) -> int | None:
    value = env.get(name, "").strip()
    if not value:
        return None
    if not value.isdecimal() or len(value) > 15 or int(value) < least:
        raise ConfigurationError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def provider_name(env: Mapping[str, str]) -> str:
    for switch, name in PROVIDER_SWITCHES.items():
        if is_on(env, switch):
            return name
    return "firstParty"


def extra_body(options: ClaudeAgentOptions, env: Mapping[str, str]) -> Json:
    """The fields that the caller adds to every request. One that is None is taken out."""
    fields: Json = {"thinking": None} if is_on(env, "CLAUDE_CODE_DISABLE_THINKING") else {}
    try:
        if text := env.get("CLAUDE_CODE_EXTRA_BODY"):
            fields.update(decode(text))
        if options.extra_body:
            fields |= clean(options.extra_body)
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"extra_body and CLAUDE_CODE_EXTRA_BODY must be JSON objects: {error}") from None
    if clashes := fields.keys() & _OUR_FIELDS:
        raise ConfigurationError(f"extra_body cannot set {', '.join(sorted(clashes))}: the engine writes that")
    return fields
