"""The files of a batch script's standard streams, and the patterns in their names."""

import re
import shlex
from collections.abc import Mapping
from typing import Final, NamedTuple

from instance_manager import InvalidInput

# What Slurm writes for %a outside an array.
_NO_INDEX: Final = "4294967294"
_MAX_WIDTH: Final = 10
_VARIABLES: Final = {
    "j": "SLURM_JOB_ID",
    "A": "SLURM_ARRAY_JOB_ID",
    "a": "SLURM_ARRAY_TASK_ID",
    "N": "SLURMD_NODENAME",
}
_PATTERN: Final = re.compile(r"%([0-9]*)(.?)", re.DOTALL)


class StreamPaths(NamedTuple):
    """Absolute paths with patterns. `stderr` is empty if it goes with `stdout`."""

    stdin: str
    stdout: str
    stderr: str
    append: bool


def stream_paths(options: Mapping[str, str], work_dir: str) -> StreamPaths:
    def absolute(pattern: str) -> str:
        if pattern.lower() == "none":
            return "/dev/null"
        if "\\" in pattern:  # It turns the patterns off.
            pattern = pattern.replace("\\", "").replace("%", "%%")
        folder = "" if pattern.startswith("/") else work_dir.rstrip("/").replace("%", "%%") + "/"
        return pattern and folder + pattern

    mode = options.get("open-mode", "truncate")
    if mode[:1].lower() not in ("a", "t"):
        raise InvalidInput("Invalid --open-mode specification; write append or truncate")
    default = "slurm-%A_%a.out" if options.get("array") else "slurm-%j.out"
    stdout, stderr = absolute(options.get("output") or default), absolute(options.get("error", ""))
    stdin = absolute(options.get("input", ""))
    return StreamPaths(stdin, stdout, "" if stderr == stdout else stderr, mode[0].lower() == "a")


def settled(pattern: str, name: str, user: str, is_array: bool) -> str:
    """Fill in what is known at submit. That leaves %j, %A, %a, %N and %%, which gim also has."""
    known = {"x": name, "u": user, "s": "batch"}
    numbers = {"t": "0", "n": "0"} | ({} if is_array else {"a": _NO_INDEX})
    later = {"j": "j", "J": "j", "A": "A" if is_array else "j", "a": "a"}

    def fill(found: re.Match[str]) -> str:
        width, letter = min(int(found[1][:9] or 0), _MAX_WIDTH), found[2]
        if letter in numbers:
            return numbers[letter].zfill(width)
        if letter in later:
            return f"%{width or ''}{later[letter]}"
        if letter in ("N", "%"):
            return f"%{letter}"
        return known.get(letter, found[0]).replace("%", "%%")

    return _PATTERN.sub(fill, pattern)


def has_job_id(pattern: str) -> bool:
    return any(letter == "j" for _, letter in _PATTERN.findall(pattern))


def shell_word(pattern: str) -> str:
    """A settled pattern as one word of the shell, which fills it in from the job's variables."""
    pieces = _PATTERN.split(pattern)
    word = shlex.quote(pieces[0])
    for width, letter, text in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        value = "%" if letter == "%" else f'"${_VARIABLES[letter]}"'
        word += (f'"$(printf %0{width}d {value})"' if width else value) + shlex.quote(text)
    return word
