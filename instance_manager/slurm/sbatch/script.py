"""A batch script: finding it, checking it, and reading its #! line and its directives."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Final

from instance_manager import InvalidInput

MAX_SCRIPT_BYTES: Final = 512 * 2**10
_PIECE: Final = re.compile(r"""\\(\S?)|(["'#]|\s|[^\\"'#\s]+)""", re.ASCII)


def find(name: str, work_dir: str) -> str:
    """Slurm looks in the job's folder, and then along PATH."""
    folders = [work_dir, ".", *([] if name.startswith(".") else os.get_exec_path())]
    paths = (Path(folder, name).absolute() for folder in folders)
    return str(next((path for path in paths if path.exists() and not path.is_dir()), name))


def read(path: str) -> str:
    """The script at this path, or with none, on standard input. Any bytes survive as text."""
    try:
        if path:
            with Path(path).open("rb") as file:
                content = file.read(MAX_SCRIPT_BYTES + 1)
        else:
            content = sys.stdin.buffer.read(MAX_SCRIPT_BYTES + 1) if sys.stdin else b""
    except OSError as error:
        raise InvalidInput(f"Unable to open file {path}: {error.strerror}") from None
    return content.decode(errors="surrogateescape")


def check(script: str) -> None:
    if not script.strip():
        raise InvalidInput("Batch script is empty!")
    if script.startswith("\ufeff"):
        raise InvalidInput("Batch script starts with a byte order mark; save it without one")
    if "\0" in script:
        raise InvalidInput("Batch script contains a NULL character; save it as plain UTF-8 text")
    if not re.match(r"#![ \t]*\S", script):
        raise InvalidInput(
            "This does not look like a batch script. The first line must start with #! followed "
            "by the path to an interpreter. For instance: #!/bin/sh"
        )
    if "\r\n" in script or "\r" in script.partition("\n")[0]:
        raise InvalidInput(
            r"Batch script contains DOS line breaks (\r\n) "
            r"instead of expected UNIX line breaks (\n)."
        )


def interpreter(script: str) -> list[str]:
    """The program on the #! line. As for the kernel, the rest of the line is one argument."""
    return re.split(r"[ \t]+", script.partition("\n")[0][2:].strip(" \t"), maxsplit=1)


def _header(script: str) -> Iterator[tuple[int, str]]:
    """The numbered lines before the first command."""
    for number, line in enumerate(script.split("\n"), 1):
        if line.lstrip(" \t\v\f\r")[:1] not in ("", "#"):
            return
        yield number, line


def directive_words(script: str) -> list[str]:
    """The words of all the directives, which Slurm reads as one command line."""
    return [
        word
        for number, line in _header(script)
        if (directive := re.match("#SBATCH|#SLURM", line))
        for word in _words(line[directive.end() :], number)
    ]


def _words(line: str, number: int) -> list[str]:
    """Quotes group, a backslash escapes anything but a space, and a bare # starts a comment."""
    words, quote = [""], ""
    for escaped, piece in _PIECE.findall(line):
        if piece in ("'", '"') and quote in ("", piece):
            quote = "" if quote else piece
        elif piece == "#" and not quote:
            break
        elif piece.isspace() and piece.isascii() and not quote:
            words.append("")
        else:
            words[-1] += escaped or piece
    if quote:
        raise InvalidInput(f"line {number}: Unmatched `{quote}` in [{line}]")
    return [word for word in words if word]


def check_other_directives(script: str, warn: Callable[[str], None]) -> None:
    """Slurm would also read the directives of PBS and LSF."""
    if other := next((line for _, line in _header(script) if re.match("#PBS|#BSUB", line)), ""):
        kind = other.split()[0]
        if not directive_words(script):
            raise InvalidInput(
                f"{kind} lines are not supported; write them as #SBATCH lines, or add --ignore-pbs"
            )
        warn(f"{kind} lines are ignored: only #SBATCH lines are read")
