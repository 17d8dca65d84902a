"""The patterns in the name of an `--output` or `--error` file. The letters are Slurm's."""

import re
from collections.abc import Callable, Mapping
from typing import Final

from instance_manager.common.errors import InvalidInput
from instance_manager.v1.workload_pb2 import Replica, Workload

# Each takes the workload, the attempt, and the rank of the part.
_LETTERS: Final[Mapping[str, Callable[[Workload, Replica, int], object]]] = {
    "j": lambda workload, *_: workload.id,
    "A": lambda workload, *_: workload.array_id or workload.id,
    "a": lambda workload, *_: workload.array_index,
    "x": lambda workload, *_: workload.spec.name,
    "u": lambda workload, *_: workload.owner,
    "t": lambda _, replica, rank: replica.index,
    "r": lambda _, replica, rank: replica.restarts,
    "n": lambda _, replica, rank: rank,
    "N": lambda _, replica, rank: replica.parts[rank].node,
}
_PATTERN: Final = re.compile(r"%([0-9]{0,2})(.?)", re.DOTALL)


def check_output_pattern(pattern: str, key: str = "output") -> None:
    if "\0" in pattern or pattern.endswith("/"):
        raise InvalidInput(f"`{key}` must be the path of a file, such as logs/%j.out")
    for found in _PATTERN.finditer(pattern):
        if found[2] not in _LETTERS and found[0] != "%%":
            known = ", ".join(f"%{letter}" for letter in _LETTERS)
            raise InvalidInput(f"`{key}` has the unknown pattern {found[0]!r}; use {known} or %%")


def output_path(pattern: str, workload: Workload, replica: Replica, rank: int) -> str:
    """Fill in a pattern that has been checked. A width, as in %4a, pads a number with zeros."""

    def value(found: re.Match[str]) -> str:
        if found[2] == "%":
            return "%"
        text = str(_LETTERS[found[2]](workload, replica, rank)).replace("/", "_")
        return text.zfill(int(found[1] or 0)) if text.isdecimal() else text

    return _PATTERN.sub(value, pattern)
