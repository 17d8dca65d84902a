"""The resources of a node that are simply counted: CPU, memory, and named ones such as `fpga=2`.

GPUs are not among them, because a claim names the very GPUs that it takes. The code here spells out
CPU and memory, and skips the named resources where there are none, as it runs for every placement.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Final, NamedTuple

from instance_manager.common.errors import InvalidInput
from instance_manager.common.units import format_size
from instance_manager.v1.node_pb2 import Inventory
from instance_manager.v1.workload_pb2 import Claim, Resources

MAX_RESOURCE_NAME: Final = 63
MAX_RESOURCE_COUNT: Final = 10**15
MAX_RESOURCES_PER_NODE: Final = 64
# Each part's claim repeats the names, and all of a workload's parts share one record.
MAX_RESOURCES_PER_PART: Final = 8

_NAME: Final = re.compile(rf"[A-Za-z][A-Za-z0-9_./-]{{0,{MAX_RESOURCE_NAME - 1}}}")
# These would look like the real thing, and be counted apart from it.
_BUILT_IN: Final = frozenset({"cpu", "cpus", "gpu", "gpus", "mem", "memory"})


@dataclass(frozen=True, eq=False)
class ResourceKind:
    """One of the resources that every node has: where messages hold it, and how people read it."""

    field: str
    # Its name in a listing, as in "memory: 4 GiB".
    label: str
    # What follows an amount in a sentence, as in "4 GiB of memory free".
    noun: str
    format: Callable[[int], str]


CPU: Final = ResourceKind("cpu_milli", "cpus", "CPUs", lambda milli: f"{milli / 1000:g}")
MEMORY: Final = ResourceKind("memory_bytes", "memory", "of memory", format_size)
KINDS: Final = (CPU, MEMORY)

# Each named resource and how many of it, in order of name.
Named = tuple[tuple[str, int], ...]

# This skips the named tuple's own constructor, which is slow for code that runs at each placement.
_new: Final = tuple.__new__


class Amounts(NamedTuple):
    """So much of each: what a part asks for or claims, or what a node offers or has free."""

    cpu_milli: int = 0
    memory_bytes: int = 0
    named: Named = ()

    def items(self) -> Iterable[tuple[ResourceKind, int]]:
        """Those of `KINDS`."""
        return (CPU, self.cpu_milli), (MEMORY, self.memory_bytes)

    def covers(self, other: Amounts) -> bool:
        """Whether there is at least as much of everything as the other has."""
        if self.cpu_milli < other.cpu_milli or self.memory_bytes < other.memory_bytes:
            return False
        return not other.named or _covers(self.named, other.named)

    def minus(self, other: Amounts) -> Amounts:
        """What is left, but never less than nothing: a node may shrink under its claims."""
        cpu, memory = self.cpu_milli - other.cpu_milli, self.memory_bytes - other.memory_bytes
        named = _less(self.named, other.named) if other.named else self.named
        return _new(Amounts, (cpu if cpu > 0 else 0, memory if memory > 0 else 0, named))

    def capped_at(self, other: Amounts) -> Amounts:
        if other.covers(self):
            return self
        caps = dict(other.named)
        return Amounts(
            min(self.cpu_milli, other.cpu_milli),
            min(self.memory_bytes, other.memory_bytes),
            tuple([(name, min(count, caps.get(name, 0))) for name, count in self.named]),
        )

    def with_memory(self, memory_bytes: int) -> Amounts:
        return self._replace(memory_bytes=memory_bytes)

    def write_to(self, message: Resources | Claim | Inventory) -> None:
        message.cpu_milli, message.memory_bytes, named = self
        for name, count in named:
            message.named_resources[name] = count


NOTHING: Final = Amounts()

# Most claims repeat a few amounts, so a snapshot's claims share them.
_shared: Final = functools.lru_cache(maxsize=4096)(Amounts)


def amounts_of(message: Resources | Claim | Inventory) -> Amounts:
    if not (counts := message.named_resources):
        return _shared(message.cpu_milli, message.memory_bytes)
    # A server of the first release stores these unchecked, so one may be negative.
    named = tuple([(name, count) for name in sorted(counts) if (count := counts[name]) > 0])
    return _shared(message.cpu_milli, message.memory_bytes, named)


def total(amounts: Iterable[Amounts]) -> Amounts:
    cpu = memory = 0
    named: Named = ()
    for each in amounts:
        cpu += each.cpu_milli
        memory += each.memory_bytes
        if each.named:
            named = _sum_of(named, each.named) if named else each.named
    return _new(Amounts, (cpu, memory, named))


# Nodes pass through the same few amounts, and looking one up is quicker than working it out.
@functools.lru_cache(maxsize=4096)
def _covers(own: Named, other: Named) -> bool:
    counts = dict(own)
    return all(counts.get(name, 0) >= count for name, count in other)


@functools.lru_cache(maxsize=4096)
def _less(own: Named, other: Named) -> Named:
    taken = dict(other)
    return tuple([(name, max(0, count - taken.get(name, 0))) for name, count in own])


@functools.lru_cache(maxsize=4096)
def _sum_of(some: Named, more: Named) -> Named:
    counts = dict(some)
    for name, count in more:
        counts[name] = counts.get(name, 0) + count
    return tuple(sorted(counts.items()))


def check_resource_names(names: Iterable[str]) -> None:
    """Raises InvalidInput for a name that no named resource may have."""
    for name in sorted(names):
        if not _NAME.fullmatch(name):
            raise InvalidInput(
                f"{name[:100]!r} cannot name a resource; write NAME=N, where the name is a letter "
                f"and then up to {MAX_RESOURCE_NAME - 1} letters, digits or ._-/"
            )
        if name.lower() in _BUILT_IN:
            raise InvalidInput(
                f"{name!r} cannot name a resource; CPUs, GPUs and memory have options of their own"
            )


def parse_resources(given: object, most: int = MAX_RESOURCES_PER_NODE) -> dict[str, int]:
    """From a mapping, from `fpga=2,rdma=100`, or from a list of such texts."""
    if isinstance(given, Mapping):
        pairs = [(str(name), str(count)) for name, count in given.items()]
    else:
        entries = given if isinstance(given, list | tuple) else [given]
        words = (word for entry in entries for word in str(entry).split(","))
        pairs = [(name.strip(), count) for name, _, count in (w.partition("=") for w in words)]
    check_resource_names(name for name, _ in pairs)
    counts: dict[str, int] = {}
    for name, count in pairs:
        if (
            not re.fullmatch(r"[0-9]{1,16}", count := count.strip())
            or int(count) > MAX_RESOURCE_COUNT
        ):
            raise InvalidInput(
                f"resource {name} needs a whole number from 0 to 10^15, as in {name}=2"
            )
        if name in counts:
            raise InvalidInput(f"resource {name} is given twice; give it once")
        counts[name] = int(count)
    if len(counts) > most:
        raise InvalidInput(f"there are {len(counts)} named resources; at most {most} are allowed")
    return counts
