"""Where each attempt's group lies in the tree, and what each group's limits are.

    ID                                 claims both memory and CPUs
    spare-cpus/ID                      claims memory alone
    spare-memory/ID                    claims CPUs alone
    spare-memory/spare-cpus/ID         claims neither

The groups named `spare-` are pools: each limits its attempts together to what nobody has claimed.
Supervisors load this module, so it uses only the standard library.
"""

from collections.abc import Collection
from pathlib import PurePath
from typing import Final, NamedTuple

from instance_manager.common.units import MIB

SPARE_MEMORY: Final = "spare-memory"
_SPARE_CPUS: Final = "spare-cpus"
POOLS: Final = (SPARE_MEMORY, _SPARE_CPUS)
# An attempt's id may be any plain name, such as that of a pool or of a group's own files.
_ATTEMPT_PREFIX: Final = "attempt-"
# Unclaimed work leaves this much of the machine's memory to the system and the agent, and a little
# more to each supervisor.
_RESERVE_BYTES: Final = 256 * MIB
_RESERVE_PERCENT: Final = 2
_SUPERVISOR_BYTES: Final = 4 * MIB
# What a pool keeps on a node that is claimed in full, where the scheduler still places such work.
_LEAST_SPARE_BYTES: Final = 64 * MIB
_LEAST_SPARE_CPU_PERCENT: Final = 10
# The kernel's bounds. It takes no quota under a millisecond, so a tiny one needs a longer period.
_PERIOD_MICROSECONDS: Final = 100_000
_LEAST_QUOTA_MICROSECONDS: Final = 1000
_LEAST_WEIGHT, _MOST_WEIGHT = 1, 10_000

Limits = dict[str, int | str]


class Claimed(NamedTuple):
    """What one attempt or lease has claimed. Zero is no claim."""

    cpu_milli: int = 0
    memory_bytes: int = 0


class NodeSize(NamedTuple):
    """What the node offers to work, and what its machine has."""

    cpu_milli: int
    memory_bytes: int
    machine_memory_bytes: int
    # How many processes and threads the machine can hold.
    tasks: int
    # Whether the kernel counts a group's use of swap.
    counts_swap: bool = True


def place(kinds: Collection[str], attempt_id: str, claim: Claimed) -> PurePath:
    """Return the attempt's group, relative to the tree."""
    pools = [SPARE_MEMORY] * ("memory" in kinds and not claim.memory_bytes)
    pools += [_SPARE_CPUS] * ("cpus" in kinds and not claim.cpu_milli)
    return PurePath(*pools, _ATTEMPT_PREFIX + attempt_id)


def attempt_limits(kinds: Collection[str], claim: Claimed, capacity: NodeSize) -> Limits:
    limits: Limits = {}
    if "memory" in kinds:
        limits |= {"memory.oom.group": 1, "memory.max": claim.memory_bytes or "max"}
        if capacity.counts_swap:
            limits["memory.swap.max"] = 0
    if "cpus" in kinds and claim.cpu_milli:
        limits |= {"cpu.max": _cpu_max(claim.cpu_milli), "cpu.weight": _weight(claim.cpu_milli)}
    if {"memory", "cpus"} & {*kinds}:
        limits["pids.max"] = capacity.tasks // 4
    return limits


def pool_limits(
    kinds: Collection[str], claims: Collection[Claimed], capacity: NodeSize
) -> dict[PurePath, Limits]:
    """Return the limits of the tree itself and of its pools, with each parent before its child."""
    pools: dict[PurePath, Limits] = {PurePath(): {}}
    if "memory" in kinds:
        pools[PurePath(SPARE_MEMORY)] = {"memory.max": _spare_memory(claims, capacity)}
    if "cpus" in kinds:
        spare = capacity.cpu_milli - sum(claim.cpu_milli for claim in claims)
        least = max(1, capacity.cpu_milli * _LEAST_SPARE_CPU_PERCENT // 100)
        # Two pools cannot share one quota, so it is the weight that keeps them from claimed work.
        for parent in list(pools):
            pools[parent / _SPARE_CPUS] = {
                "cpu.max": _cpu_max(max(spare, least)),
                "cpu.weight": _LEAST_WEIGHT,
            }
        if "memory" in kinds:
            inside = sum(claim.cpu_milli for claim in claims if not claim.memory_bytes)
            pools[PurePath(SPARE_MEMORY)]["cpu.weight"] = _weight(inside)
    if len(pools) > 1:
        pools[PurePath()]["pids.max"] = capacity.tasks * 3 // 4
        pools[place(kinds, "", Claimed()).parent]["pids.max"] = capacity.tasks // 2
    return pools


def _spare_memory(claims: Collection[Claimed], capacity: NodeSize) -> int:
    machine = capacity.machine_memory_bytes
    reserve = _RESERVE_BYTES + machine * _RESERVE_PERCENT // 100 + len(claims) * _SUPERVISOR_BYTES
    claimed = sum(claim.memory_bytes for claim in claims)
    return max(min(capacity.memory_bytes, machine - reserve) - claimed, _LEAST_SPARE_BYTES)


def _cpu_max(cpu_milli: int) -> str:
    period = max(_PERIOD_MICROSECONDS, -(-_LEAST_QUOTA_MICROSECONDS * 1000 // cpu_milli))
    return f"{period * cpu_milli // 1000} {period}"


def _weight(cpu_milli: int) -> int:
    """One CPU weighs 100, as a process of normal priority does."""
    return min(_LEAST_WEIGHT + cpu_milli // 10, _MOST_WEIGHT)
