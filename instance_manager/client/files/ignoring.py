"""Deciding what an upload leaves out, by .gitignore and .gimignore files."""

import contextlib
import os
import subprocess
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.client.files.patterns import IgnoreFile
from instance_manager.common.files import read_small_file

_LIST_TRACKED: Final = ("git", "ls-files", "-z", "--cached", "--ignored", "--exclude-standard")
_GIT_SECONDS: Final = 5


class _Placed(NamedTuple):
    """An ignore file, and how many bytes of an absolute path come before the part that it sees."""

    file: IgnoreFile
    skipped: int


class _Rules(NamedTuple):
    """What applies in one folder, with the files that take precedence first."""

    gim: tuple[_Placed, ...] = ()
    git: tuple[_Placed, ...] = ()
    # The folder is ignored, and is entered only for what a .gimignore brings back from it.
    is_shut: bool = False

    def ignores(self, path: bytes, is_folder: bool) -> bool:
        for file, skipped in self.gim if self.is_shut else self.gim + self.git:
            if (verdict := file.verdict(path[skipped:], is_folder)) is not None:
                return verdict
        return self.is_shut

    def inside(self, folder: Path) -> "_Rules":
        """The rules of a folder that is directly in this one."""
        path = os.fsencode(folder)
        gim, git, skipped = self.gim, self.git, len(path.rstrip(b"/")) + 1
        if os.path.lexists(folder / ".git"):  # No outer repository's rules reach into another.
            git = _read(_git_folder(folder) / "info" / "exclude", skipped)
        if not os.path.islink(own := folder / ".gitignore"):  # noqa: PTH114 (git skips a link)
            git = _read(own, skipped) + git
        return _Rules(_read(folder / ".gimignore", skipped) + gim, git, self.ignores(path, True))


class IgnoreRules:
    """The rules for one folder and all that is beneath it. It reads each file when it first needs
    it, so a scan must ask about a folder before its content."""

    def __init__(self, top: Path) -> None:
        """`top` is absolute, and has no links in it."""
        self._top, self._prefix = top, os.fsencode(top).rstrip(b"/") + b"/"
        self._rules = {b"": _rules_at(top)}

    def is_ignored(self, path: bytes, is_folder: bool) -> bool:
        parent, _, name = path.rpartition(b"/")
        if name == b".git":
            return True
        rules, whole = self._rules[parent], self._prefix + path
        if rules.ignores(whole, is_folder) and not (
            is_folder and any(file.brings_back_from(whole[skip:]) for file, skip in rules.gim)
        ):
            return True
        if is_folder:
            self._rules[path] = rules.inside(self._top / os.fsdecode(path))
        return False

    def tracked_but_left_out(self) -> list[bytes]:
        """After a scan: the files that git tracks and only its own rules leave out. Without git or
        a repository, there are none."""
        try:
            listed = subprocess.run(
                _LIST_TRACKED, cwd=self._top, capture_output=True, timeout=_GIT_SECONDS, check=False
            )
        except (OSError, subprocess.TimeoutExpired):
            return []
        paths = filter(None, listed.stdout.split(b"\0"))
        return [p for p in paths if os.path.lexists(self._prefix + p) and self._git_ignores(p)]

    def _git_ignores(self, path: bytes) -> bool:
        """Whether the scan left it out, with no .gimignore having a say."""
        parts = path.split(b"/")
        steps = [b"/".join(parts[:count]) for count in range(len(parts) + 1)]
        rules = next(self._rules[step] for step in reversed(steps[:-1]) if step in self._rules)
        is_named = any(
            file.verdict((self._prefix + step)[skipped:], step != path) is not None
            for step in steps[1:]
            for file, skipped in rules.gim
            if len(self._prefix + step) > skipped
        )
        was_entered = steps[-2] in self._rules
        return not is_named and (not was_entered or rules.ignores(self._prefix + path, False))


def _rules_at(top: Path) -> _Rules:
    """Files above `top` count within its repository, unless they ignore `top` itself: whoever
    names an ignored folder, such as a build's output, wants what is in it."""
    chain = [top, *top.parents]
    depth = next((n for n, folder in enumerate(chain) if os.path.lexists(folder / ".git")), 0)
    rules = _Rules()
    for folder in chain[depth::-1]:
        if (rules := rules.inside(folder)).is_shut:
            return _Rules().inside(top)
    return rules


def _read(file: Path, skipped: int) -> tuple[_Placed, ...]:
    return (_Placed(IgnoreFile(file), skipped),) if os.path.isfile(file) else ()  # noqa: PTH113


def _git_folder(checkout: Path) -> Path:
    """In a submodule or a linked worktree, `.git` is a file that says where the folder is."""
    folder = checkout / ".git"
    for pointer in ("", "commondir"):
        with contextlib.suppress(OSError, ValueError):
            if (file := folder / pointer).is_file():
                target = os.fsdecode(read_small_file(file))
                folder = file.parent / target.removeprefix("gitdir:").strip()
    return folder
