"""Slurm's short forms of lists: `gpu[01-03,07],login` for nodes, and `4(x2),3` for counts."""

import itertools
import re
from collections.abc import Iterable
from typing import Final

from instance_manager import InvalidInput

_MAX_NAMES: Final = 65_536
_MAX_LENGTH: Final = 255
_MAX_FILE_BYTES: Final = 2**20


def read(path: str) -> str:
    """The node list in a file."""
    with open(path, "rb") as file:  # noqa: PTH123
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise InvalidInput(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, too large for a node list")
    return content.decode("utf-8-sig", errors="replace")


def expand(text: str) -> list[str]:
    """The names in a node list, in its order."""
    if not re.fullmatch(r"(?:[^\[\]]|\[[^\[\]]+\])*", text):
        raise InvalidInput(f"Invalid node list '{text[:200]}': its brackets do not match")
    names: list[str] = []
    for entry in re.findall(r"(?:[^,\s\[]|\[[^\]]*\])+", text):
        choices, count, length = [], 1, 0
        for at, piece in enumerate(re.split(r"\[(.*?)\]", entry)):
            choices.append(choice := _numbers(piece) if at % 2 else [piece])
            count, length = count * len(choice), length + max(map(len, choice))
            if len(names) + count > _MAX_NAMES or length > _MAX_LENGTH:
                raise InvalidInput(
                    f"a node list may have at most {_MAX_NAMES:,} names, "
                    f"of {_MAX_LENGTH} characters each"
                )
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        ends = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", span)
        each = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        if not ends or not 0 < len(each) <= _MAX_NAMES - len(numbers):
            raise InvalidInput(f"Invalid range '{span[:200]}' in a node list")
        numbers += (str(number).zfill(len(ends[1])) for number in each)
    return numbers


def compress(names: Iterable[str]) -> str:
    """The node list that expands to these names, in the same order."""
    groups: list[tuple[str, list[list[str]]]] = []
    for name in names:
        prefix = name.rstrip("0123456789")
        if not 0 < len(number := name[len(prefix) :]) <= 18:
            groups.append((name, []))
        elif not groups or groups[-1][0] != prefix or not (spans := groups[-1][1]):
            groups.append((prefix, [[number, number]]))
        elif number == str(int(spans[-1][1]) + 1).zfill(len(spans[-1][0])):
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ",".join(_group(prefix, spans) for prefix, spans in groups)


def _group(prefix: str, spans: list[list[str]]) -> str:
    text = ",".join(first if first == last else f"{first}-{last}" for first, last in spans)
    return prefix + (f"[{text}]" if "," in text or "-" in text else text)


def compress_counts(counts: Iterable[int]) -> str:
    """As in SLURM_TASKS_PER_NODE."""
    runs = ((count, len(list(run))) for count, run in itertools.groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
