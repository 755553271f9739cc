"""The two facts that sessions need of git, read from its files (see gitrepository-layout) to spare a process."""

import os
import unicodedata


def branch(directory: str) -> str:
    """The branch that is checked out: "HEAD", as Claude Code has it, if there is none."""
    folder = _git_folder(directory)
    head = _read(f"{folder}/HEAD") if folder else ""
    return head.removeprefix("ref: refs/heads/") if head.startswith("ref: ") else "HEAD"


def worktrees(directory: str) -> list[str]:
    """Every working tree of the repository, if it has more than one."""
    folder = _git_folder(directory)
    if folder is None:
        return []
    common = os.path.join(folder, _read(f"{folder}/commondir"))
    try:
        linked = [entry.path for entry in os.scandir(f"{common}/worktrees")]
    except OSError:
        return []
    links = [common, *(os.path.join(tree, link) for tree in linked if (link := _read(f"{tree}/gitdir")))]
    return [unicodedata.normalize("NFC", os.path.realpath(link).removesuffix("/.git")) for link in links]


def _git_folder(directory: str) -> str | None:
    while not os.access(marker := f"{directory}/.git", os.F_OK):
        if not directory:
            return None
        directory = directory.rpartition("/")[0]
    if os.path.isdir(marker):
        return marker
    return os.path.join(directory, _read(marker).removeprefix("gitdir: "))


def _read(path: str) -> str:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, 4096).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return ""
