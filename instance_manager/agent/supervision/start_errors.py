"""Saying why a command cannot start, and what to do about it.

The kernel's error is seldom the cause: "no such file" is also its answer for a script whose
interpreter is missing. This runs as the job's account and in its folder, so it reads only what
the owner may.
"""

import contextlib
import errno
import os
import re
from pathlib import Path
from typing import Final

_HEAD_BYTES: Final = 256  # The kernel reads this much of a `#!` line.
_BYTE_ORDER_MARKS: Final = (b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")
_ELF: Final = b"\x7fELF"
_CRLF: Final = "it has Windows (CRLF) line ends; convert it with dos2unix"
# These interpreters do start, and then fail on the carriage return in their argument.
_FAILS_ON_CRLF: Final = re.compile(
    rb"#! *\S*/(env +[^-\s]\S*|((ba|da)?sh|python[\d.]*) +-[a-zA-Z]+) *\r\n"
)
_USE_A_SHELL: Final = "use `sh -c '...'` if it needs a shell"
# What a program's name may show of why there is no such file.
_MISTAKEN_NAMES: Final = (
    (re.compile(r"\w+="), "no shell reads the command, so set variables with --env"),
    (
        re.compile(r".*\S\s+\S", re.DOTALL),
        f"the whole command is one word, so remove the quotes around it, or {_USE_A_SHELL}",
    ),
    (re.compile(r"~|.*\$"), "no shell expands ~ or $ in the command, so write the path in full"),
    (
        re.compile(r"(\.|cd|exec|export|module|set|source|ulimit|umask)$"),
        "it is part of a shell, so use `bash -c '...'`",
    ),
)


def find_program(program: str, search_path: str) -> str | None:
    """The file that exec would run or, failing that, the one that it would refuse."""
    if "/" in program:
        return program if os.path.lexists(program) else None
    for mode in (os.X_OK, os.F_OK):
        for folder in search_path.split(os.pathsep):
            file = f"{folder}/{program}" if folder else program
            if os.access(file, mode) and not os.path.isdir(file):  # noqa: PTH112
                return file
    return None


def check_script(file: str | None) -> None:
    """Raise as exec would for a script that would start only to fail with an obscure message."""
    if file and _FAILS_ON_CRLF.match(_head(file)):
        raise FileNotFoundError(errno.ENOENT, _CRLF)


def explain(program: str, file: str | None, error: OSError) -> str:
    """Describe exec's error. `file` is what `find_program` gave."""
    shown = repr(program[:200])
    if file:
        return f"cannot start {shown}: {_fault_of(Path(file), error) or error.strerror}"
    if isinstance(error, PermissionError) and "/" in program:
        return f"cannot start {shown}: this job's account may not enter a folder on its path"
    return f"the program {shown} was not found; {_advice_on_name(program)}"


def _advice_on_name(program: str) -> str:
    if os.path.isfile(program):  # noqa: PTH113 (Path's method raises on a name that is too long)
        return f"it is not on PATH, so write ./{program}"
    for pattern, advice in _MISTAKEN_NAMES:
        if pattern.match(program):
            return advice
    return "check that this node has that file" if "/" in program else "check its name and PATH"


def _fault_of(file: Path, error: OSError) -> str | None:
    with contextlib.suppress(OSError):
        if not file.exists():
            return f"it is a link to {str(file.readlink())[:200]!r}, which this node lacks"
        if file.is_dir():
            return "it is a folder; name a program"
        if os.statvfs(file).f_flag & os.ST_NOEXEC:
            return "its file system is mounted noexec; move it, or name its interpreter first"
        if not os.access(file, os.X_OK):
            return "it has no execute permission; run `chmod +x` on it"
        return _fault_in(_head(file), error)
    return None


def _fault_in(head: bytes, error: OSError) -> str | None:
    if head.startswith(b"#!"):
        line = head[2:].partition(b"\n")[0]
        if line.endswith(b"\r"):
            return _CRLF
        interpreter = os.fsdecode(b"".join(line.split()[:1]))
        problem = "is not on this node" if error.errno == errno.ENOENT else "cannot be run"
        if error.errno in (errno.ENOENT, errno.EACCES, errno.ENOEXEC):
            return f"its interpreter {interpreter!r} {problem}; correct its #! line"
    elif error.errno == errno.ENOEXEC:
        if head.startswith(_BYTE_ORDER_MARKS):
            return "it starts with a byte order mark (BOM); save it as UTF-8 without one"
        if b"\0" in head:
            return "it is not a program for this kind of machine; build it for this node"
        return "its first line names no interpreter; add one such as #!/bin/sh"
    elif error.errno == errno.ENOENT and head.startswith(_ELF):
        return "this node lacks the dynamic loader that it was linked for; build it for this node"
    return None


def _head(file: str | Path) -> bytes:
    with contextlib.suppress(OSError):
        if os.path.isfile(file):  # noqa: PTH113 (opening a FIFO would block)
            with open(file, "rb", buffering=0) as opened:  # noqa: PTH123
                return opened.read(_HEAD_BYTES)
    return b""
