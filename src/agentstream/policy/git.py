"""Git commands that only read, and repositories in which they really do.

Even `git status` runs programs if the repository's configuration names some, and a folder from elsewhere may bring
its own `.git`. The user's global configuration is trusted.
"""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from agentstream.policy.effects import Access, Use, mentions, using
from agentstream.policy.flags import read_flags
from agentstream.policy.words import Word

MAX_INDEX_BYTES = 32 * 1024 * 1024
MAX_REPOSITORIES = 32

_SUMMARIES = "--stat --numstat --shortstat --name-only --name-status --summary --quiet -s --no-patch"
_PATCHES = "-p -u --patch -U --unified --word-diff --color-words --check -W"
_DIFF = (
    "puswbzRW U?M?C? --patch --no-patch --unified? --stat? --numstat --shortstat --name-only --name-status --summary "
    "--quiet --check --exit-code --color? --no-color --word-diff? --color-words --diff-filter? --ignore-all-space "
    "--ignore-space-change --no-ext-diff --no-textconv --no-renames --find-renames? --relative --minimal --patience"
)
_COMMITS = (
    "# iE n: --max-count: --skip: --since: --after: --until: --before: --author: --committer: --grep: --all "
    "--branches --tags --remotes --merges --no-merges --first-parent --reverse --left-right --topo-order --format? "
    "--pretty? --oneline --abbrev-commit --abbrev? --date? --graph --decorate? --no-decorate --parents"
)
_REFS = "l --list --contains? --merged? --no-merged? --sort? --format? --color? --no-color"
_SUBCOMMANDS = {
    "blame": "lwse L: --porcelain --line-porcelain --date?",
    "branch": f"arv {_REFS} --all --remotes --verbose --show-current",
    "describe": "--tags --always --long --abbrev?",
    "diff": f"{_DIFF} --cached --staged --merge-base",
    "grep": "EFPiIlLnvwchq e:A:B:C: --cached --count --line-number --ignore-case --name-only --files-with-matches",
    "log": f"{_COMMITS} {_DIFF} S:G: --follow",
    "ls-files": "cdmostz --cached --deleted --modified --others --stage --exclude-standard --full-name",
    "ls-tree": "dlrtz --name-only --long",
    "merge-base": "--is-ancestor --all",
    "remote": "v --verbose",
    "rev-list": f"{_COMMITS} --count",
    "rev-parse": "q --abbrev-ref --short? --verify --quiet --show-toplevel --show-prefix --is-inside-work-tree",
    "shortlog": "sne --summary --numbered --email --all --no-merges --since:",
    "show": f"{_COMMITS} {_DIFF}",
    "stash list": "",
    "status": "sbz u? --short --branch --porcelain? --untracked-files? --ignored? --long --show-stash",
    "tag": f"n? {_REFS}",
}
_HARMLESS_SECTIONS = (
    "core|remote|branch|user|author|committer|submodule|extensions|lfs|pull|push|fetch|init|gc|maintenance|color|"
    "commit|tag|rerere|rebase|merge|diff|status|log|alias|credential|http|url|gui|advice|index|pack|gpg|safe|feature"
)
_RUNS_PROGRAMS = re.compile(
    rf"(?:^|\])[^\w\n\[#;]*+(?:\[(?!(?:{_HARMLESS_SECTIONS})[\]\s.])"
    r"|(?:fsmonitor|external|textconv|\w*command|program|promisor|partialclone|showsignature|orderfile)\b)|%G",
    re.IGNORECASE | re.MULTILINE,
)
# An index entry of a submodule: its mode, then owner, size, hash and flags, then its path.
_GITLINK_MODE = b"\0\0\xe0\0"
_GITLINK = re.compile(
    b"(?=" + _GITLINK_MODE + rb".{8}\0{4}.{20}(?:[\x00-\x3f\x80-\xbf].|....)([^\0]{1,4096})\0)", re.DOTALL
)


class GitCall(NamedTuple):
    folder: Word
    accesses: list[Access]
    """From `folder`."""
    shows_content: bool
    shows_history: bool


def read_git_call(arguments: list[Word]) -> GitCall | None:
    """None unless the arguments make git only read."""
    folder = Word(".")
    while arguments and arguments[0].text in ("--no-pager", "-P", "--no-optional-locks", "-C"):
        if arguments[0].text == "-C":
            if folder.text != "." or len(arguments) < 2 or not arguments[1].literal:
                return None
            folder, arguments = arguments[1], arguments[1:]
        arguments = arguments[1:]
    length = 2 if arguments and arguments[0].text == "stash" else 1
    name = " ".join(word.text for word in arguments[:length])
    given = read_flags(arguments[length:], _SUBCOMMANDS[name]) if name in _SUBCOMMANDS else None
    # These formats have signatures checked, by another program.
    if given is None or any(re.search(r"%[-+ ]?G|%\(\*?signature", word.text) for word in arguments):
        return None
    if given.operands and name in ("branch", "tag", "remote", "stash list") and not given.has("-l --list"):
        return None
    paths = given.operands[1:] if name == "grep" and not given.has("-e") else given.operands
    if any(word.glob for word in given.operands[: len(given.operands) - len(paths)]):
        return None
    content = given.has(_PATCHES) or name == "grep" or (name in ("diff", "show") and not given.has(_SUMMARIES))
    content = content or (name == "show" and any(re.search(r":|^[0-9a-f]{4,}$", word.text) for word in paths))
    history = content and (name != "diff" or bool(paths) or given.has("--cached --staged"))
    # Given a path outside the repository, `git diff` compares plain files.
    accesses = using(Use.READ if content or name == "blame" else Use.LIST, paths)
    return GitCall(folder, accesses + mentions([word for word in paths if ":" in word.text]), content, history)


class Repository(NamedTuple):
    root: str
    listing: bytes
    """Its index file."""

    @property
    def tracks(self) -> Callable[[str], bool]:
        """Whether a path from the root may be tracked."""
        if not _lists_paths(self.listing) or _GITLINK.search(self.listing):
            return lambda path: True
        return lambda path: os.fsencode(path) + b"\0" in self.listing


def inert_repository(folder: str) -> Repository | None:
    """The repository around a folder, or None if reading it might run a program. Outside any, its root is empty."""
    try:
        while not os.path.lexists(os.path.join(folder, ".git")):
            if os.path.lexists(os.path.join(folder, "HEAD")):
                return None  # It may be a bare repository, which can be planted without writing to any `.git`.
            if folder == "/":
                return Repository("", b"")
            folder = os.path.dirname(folder)
        pending = [folder]
        indexes = []
        for root in pending:
            indexes.append(index := _checked_index(root))
            submodules = (os.path.join(root, os.fsdecode(match[1])) for match in _GITLINK.finditer(index))
            pending += [path for path in submodules if os.path.lexists(os.path.join(path, ".git"))]
            if len(pending) > MAX_REPOSITORIES:
                return None
    except (OSError, ValueError):
        return None
    return Repository(folder, indexes[0])


def _checked_index(root: str) -> bytes:
    """The index of the work tree at `root`. Raises ValueError unless its configuration is harmless."""
    private = os.path.join(root, ".git")
    if not os.path.isdir(private):
        private = os.path.join(root, _text(private).removeprefix("gitdir: ").rstrip("\r\n"))
    common = os.path.join(private, _text(os.path.join(private, "commondir")).rstrip("\r\n"))
    # Git passes over a `.git` that is no repository, and then uses one that has not been checked.
    valid = all(os.path.isdir(os.path.join(common, name)) for name in ("objects", "refs"))
    if not valid or not re.match(r"ref: refs/|[0-9a-f]{40}", _text(os.path.join(private, "HEAD"))):
        raise ValueError
    config = _text(os.path.join(common, "config")) + "\n" + _text(os.path.join(private, "config.worktree"))
    if _RUNS_PROGRAMS.search(config):
        raise ValueError
    if any(
        os.path.realpath(os.path.join(private, tree)) != os.path.realpath(root) for tree in _values("worktree", config)
    ):
        raise ValueError
    hooks = [os.path.join(common, "hooks"), *(os.path.join(root, path) for path in _values("hookspath", config))]
    if any(os.path.lexists(os.path.join(folder, "post-index-change")) for folder in hooks):
        raise ValueError
    index = _bytes(os.path.join(private, "index"), MAX_INDEX_BYTES)
    unusual = not _lists_paths(index) or "objectformat" in config.lower()
    if (unusual and _GITLINK_MODE in index) or any(name.startswith("sharedindex.") for name in os.listdir(private)):
        raise ValueError  # There may be submodules that cannot be found.
    return index


def _lists_paths(index: bytes) -> bool:
    """Version 4 abbreviates them."""
    return index[4:8] != b"\0\0\0\4"


def _values(key: str, config: str) -> list[str]:
    values = re.findall(rf"(?:^|\])\s*+{key}\s*=[ \t]*(.*)", config, re.IGNORECASE | re.MULTILINE)
    if not all(re.fullmatch(r"[\w./@+-]+", value) for value in values):
        raise ValueError
    return values


def _text(path: str) -> str:
    return os.fsdecode(_bytes(path, 256 * 1024))


def _bytes(path: str, limit: int) -> bytes:
    if not os.path.lexists(path):
        return b""
    if not os.path.isfile(path) or os.path.getsize(path) > limit:
        raise ValueError
    with open(path, "rb") as file:
        return file.read(limit)
