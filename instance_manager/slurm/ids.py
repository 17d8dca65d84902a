"""Job ids. Slurm's clients take them to be decimal, and gim's array members are ARRAY_INDEX.

A job keeps its id. A member's number is worked out from its array and index, so no table is kept.
Its last four digits differ within an array and from one array to the next, because Lightning takes
its port from them. It fits 32 bits, as a random seed must, for indexes below 10,000 in the first
300,000 workloads.
"""

import re
from typing import Final

from instance_manager import InvalidInput

_FIRST_MEMBER: Final = 10**9
_LOW: Final = 10**4
_HIGH: Final = 10**13
# Near the golden section of `_LOW`, which keeps neighbouring arrays far apart.
_STRIDE: Final = 3821


def job_id(workload_id: str) -> str:
    """The decimal id of a workload: SLURM_JOB_ID, `%j` and JobIdRaw."""
    array, is_member, index = workload_id.partition("_")
    if not is_member:
        return workload_id
    high, low = divmod(int(index), _LOW)
    last_digits = (low + int(array) * _STRIDE) % _LOW
    return str(high * _HIGH + _FIRST_MEMBER + int(array) * _LOW + last_digits)


def shell_job_id(array: str, index: str) -> str:
    """`job_id` of a member as shell arithmetic, over the variables with these names."""
    last_digits = f"(${index} + ${array} * {_STRIDE}) % {_LOW}"
    return f"$((${index} / {_LOW} * {_HIGH} + {_FIRST_MEMBER} + ${array} * {_LOW} + {last_digits}))"


def workload_id(text: str) -> str:
    """The workload that a decimal id, or ARRAY_INDEX, stands for."""
    if not (found := re.fullmatch(r"([0-9]{1,19})(?:_([0-9]{1,10}))?", text)):
        raise InvalidInput(f"Invalid job id specified: {text}")
    number = int(found[1])
    if found[2]:
        return f"{number}_{int(found[2])}"
    high, rest = divmod(number, _HIGH)
    if rest < _FIRST_MEMBER:
        return str(number)
    array, last_digits = divmod(rest - _FIRST_MEMBER, _LOW)
    return f"{array}_{high * _LOW + (last_digits - array * _STRIDE) % _LOW}"
