"""Telling the variables that gim set for a job from those of its user.

A job that submits work passes on its environment, and its own rank, ports and array index would
mislead that work. So the agent lists what gim set in one more variable, each name with a checksum
of its value. A variable that the job has changed since is the user's, and is passed on. A job
may add entries such as `PREFIX_*`, for variables that describe it and that it set itself.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Final

OWN_VARIABLES: Final = "GIM_OWN_VARIABLES"
# It is never passed on, even if the job has changed it or has dropped the list.
JOB_CREDENTIALS: Final = "GIM_JOB_CREDENTIALS"

_FIRST_RELEASE: Final = (
    "CUDA_VISIBLE_DEVICES",
    "GIM_ARRAY_ID",
    "GIM_ARRAY_INDEX",
    "GIM_ATTEMPT_ID",
    "GIM_GPU_COUNT",
    "GIM_GPU_LAYERS",
    "GIM_NODE",
    "GIM_REPLICA_INDEX",
    "GIM_WORKLOAD_ID",
    "GIM_WORKLOAD_NAME",
)
_RENDEZVOUS: Final = ("MASTER_ADDR", "MASTER_PORT", "NNODES", "NODE_RANK")
_FIRST_EPHEMERAL_PORT: Final = 32768


def listing(variables: Iterable[tuple[str, str]]) -> str:
    """The value of OWN_VARIABLES that lists these names and values."""
    return " ".join(_entry(name, value) for name, value in variables)


def users_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """These variables, less any that gim set for the job that they come from."""
    entries = set(variables.get(OWN_VARIABLES, "").split())
    own = {name for name in variables if entries and _entry(name, variables[name]) in entries}
    if prefixes := tuple(entry[:-1] for entry in entries if entry.endswith("*")):
        own |= {name for name in variables if name.startswith(prefixes)}
    if "GIM_ATTEMPT_ID" in variables and "GIM_ATTEMPT_ID" not in own:
        own |= _set_by_first_release(variables)
    own |= {OWN_VARIABLES, JOB_CREDENTIALS}
    return {name: value for name, value in variables.items() if name not in own}


def _entry(name: str, value: str) -> str:
    return f"{name}:{zlib.crc32(value.encode(errors='surrogateescape')):x}"


def _set_by_first_release(variables: Mapping[str, str]) -> set[str]:
    """Its servers and agents list nothing, so their variables are known by name and by value."""
    own = {*_FIRST_RELEASE, *(f"PET_{name}" for name in _RENDEZVOUS)}
    own |= {name for name in _RENDEZVOUS if variables.get(name) == variables.get(f"PET_{name}")}
    has_indexes = variables.get("CUDA_VISIBLE_DEVICES", "")[:1].isdecimal()
    if has_indexes and variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        own.add("CUDA_DEVICE_ORDER")
    port = variables.get("PORT", "")
    if len(port) == 5 and port.isdecimal() and int(port) >= _FIRST_EPHEMERAL_PORT:
        own.add("PORT")
    return own
