"""The environment of a session, and the part of it that commands, hooks and servers may see."""

import os
from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType

_SECRET_ENDINGS = ("_KEY", "_TOKEN", "_TOKEN_FILE", "_SECRET", "_CUSTOM_HEADERS")
_CREDENTIALS = {
    "AWS_BEARER_TOKEN_BEDROCK",
    "CLAUDE_CODE_CLIENT_KEY",
    "CLAUDE_CODE_CLIENT_KEY_PASSPHRASE",
    "CLAUDE_CODE_OAUTH_REFRESH_TOKEN",
    "CLAUDE_CODE_OAUTH_TOKEN",
}
_AWS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SECURITY_TOKEN",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
)
# A cloud's credentials are API credentials only while the model is reached through that cloud.
_CLOUD_CREDENTIALS = {
    "CLAUDE_CODE_USE_BEDROCK": _AWS,
    "CLAUDE_CODE_USE_MANTLE": _AWS,
    "CLAUDE_CODE_USE_ANTHROPIC_AWS": _AWS,
    "CLAUDE_CODE_USE_VERTEX": ("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_AUTH_ACCESS_TOKEN"),
    "CLAUDE_CODE_USE_FOUNDRY": (
        "AZURE_CLIENT_SECRET",
        "AZURE_CLIENT_CERTIFICATE_PATH",
        "AZURE_CLIENT_CERTIFICATE_PASSWORD",
        "AZURE_FEDERATED_TOKEN_FILE",
        "AZURE_PASSWORD",
    ),
}


def _stored() -> Mapping[object, object]:
    # Comparing the mapping behind os.environ takes a microsecond; decoding it takes fifty.
    return getattr(os.environ, "_data", os.environ)  # type: ignore[arg-type]


class HostEnvironment:
    """`os.environ` at one moment."""

    _latest: "HostEnvironment | None" = None

    def __init__(self) -> None:
        self._stored = dict(_stored())
        self.variables = dict(os.environ)
        self.variables.pop("CLAUDECODE", None)

    @classmethod
    def now(cls) -> "HostEnvironment":
        """The same object for as long as the environment stays the same."""
        latest = cls._latest
        if latest is None or latest._stored != _stored():
            latest = cls._latest = cls()
        return latest


@lru_cache(maxsize=32)
def environments(
    host: HostEnvironment, cwd: str, overrides: tuple[tuple[str, str], ...], expose_credentials: bool
) -> tuple[Mapping[str, str], Mapping[str, str]]:
    """The whole environment, and the one for child processes. Sessions that agree share them."""
    env = host.variables | dict(overrides) | {"PWD": cwd}
    child_env = env.copy()
    if not expose_credentials:
        hidden = [name for name in env if name.startswith("ANTHROPIC_") and name.endswith(_SECRET_ENDINGS)]
        for switch, names in _CLOUD_CREDENTIALS.items():
            if env.get(switch, "").strip().lower() not in ("", "0", "false", "no", "off"):
                hidden += names
        for name in (*hidden, *_CREDENTIALS):
            child_env.pop(name, None)
    return MappingProxyType(env), MappingProxyType(child_env)


def variable_problem(name: object, value: object) -> str | None:
    """Why no process could be given this variable. The value is never quoted: it may be a secret."""
    if not isinstance(name, str) or not name or "=" in name or "\0" in name:
        return f"{name!r} cannot be the name of a variable"
    if not isinstance(value, str) or "\0" in value:
        return f"the value of {name} must be a string with no NUL character"
    return None
