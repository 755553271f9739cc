"""The `sandbox` option."""

from typing import Literal, Required, TypedDict


class SandboxTlsTerminateConfig(TypedDict, total=False):
    caCertPath: str
    caKeyPath: str


class SandboxNetworkConfig(TypedDict, total=False):
    allowedDomains: list[str]
    deniedDomains: list[str]
    strictAllowlist: bool
    allowManagedDomainsOnly: bool
    allowUnixSockets: list[str]
    allowAllUnixSockets: bool
    allowLocalBinding: bool
    allowMachLookup: list[str]
    httpProxyPort: int
    socksProxyPort: int
    tlsTerminate: SandboxTlsTerminateConfig


class SandboxFilesystemConfig(TypedDict, total=False):
    allowWrite: list[str]
    denyWrite: list[str]
    denyRead: list[str]
    allowRead: list[str]
    allowManagedReadPathsOnly: bool
    disabled: bool


class SandboxCredentialFileEntry(TypedDict, total=False):
    path: Required[str]
    mode: Required[Literal["deny", "mask"]]
    extract: str
    onExtractNoMatch: Literal["warn", "deny", "error"]
    decode: Literal["jwt"]
    maskClaims: list[str]
    maskDuplicates: bool
    injectHosts: list[str]


class SandboxCredentialEnvVarEntry(TypedDict, total=False):
    name: Required[str]
    mode: Required[Literal["deny", "mask"]]
    extract: str
    onExtractNoMatch: Literal["warn", "deny", "error"]
    decode: Literal["jwt"]
    maskClaims: list[str]
    injectHosts: list[str]


class SandboxAwsPair(TypedDict, total=False):
    accessKeyIdVar: Required[str]
    secretAccessKeyVar: Required[str]
    sessionTokenVar: str


class SandboxSigv4Config(TypedDict, total=False):
    streaming: Literal["deny", "passthrough"]
    presigned: Literal["deny", "passthrough"]
    sigv4a: Literal["deny", "passthrough"]


class SandboxCredentialsConfig(TypedDict, total=False):
    preset: Literal["standard", "none"]
    files: list[SandboxCredentialFileEntry]
    envVars: list[SandboxCredentialEnvVarEntry]
    allowPlaintextInject: bool
    awsPairs: list[SandboxAwsPair]
    sigv4: SandboxSigv4Config


class SandboxRipgrepConfig(TypedDict, total=False):
    command: Required[str]
    args: list[str]


SandboxIgnoreViolations = dict[str, list[str]]


class SandboxSettings(TypedDict, total=False):
    enabled: bool
    failIfUnavailable: bool
    autoAllowBashIfSandboxed: bool
    excludedCommands: list[str]
    allowUnsandboxedCommands: bool
    network: SandboxNetworkConfig
    filesystem: SandboxFilesystemConfig
    credentials: SandboxCredentialsConfig
    ignoreViolations: SandboxIgnoreViolations
    enableWeakerNestedSandbox: bool
    enableWeakerNetworkIsolation: bool
    allowAppleEvents: bool
    ripgrep: SandboxRipgrepConfig
