"""A workload as Slurm would describe it: its state, reason, times and size."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Final

from instance_manager import InvalidInput
from instance_manager.slurm import ids
from instance_manager.slurm.labels import JobFacts, facts_of
from instance_manager.v1.workload_pb2 import Replica, Workload

# Filters may name any of Slurm's states, though some never occur here.
STATE_CODES: Final = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "CANCELLED": "CA",
    "OUT_OF_MEMORY": "OOM",
    "NODE_FAIL": "NF",
    "REQUEUED": "RQ",
    "BOOT_FAIL": "BF",
    "CONFIGURING": "CF",
    "DEADLINE": "DL",
    "PREEMPTED": "PR",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
    "SUSPENDED": "S",
}
LIVE_STATES: Final = frozenset({"PENDING", "RUNNING", "COMPLETING"})
_END_REASONS: Final = {
    "FAILED": "NonZeroExitCode",
    "TIMEOUT": "TimeLimit",
    "OUT_OF_MEMORY": "OutOfMemory",
    "NODE_FAIL": "NodeDown",
}
# The server explains these waits only in words. The first pattern that matches decides.
_WAIT_REASONS: Final = (
    (r"the limit of array ", "JobArrayTaskLimit"),
    (r"the quota of (user|project) ", "AssociationResourceLimit"),
    (r"GPUs are reserved for ", "Reservation"),
    (r"room is held for workload ", "Priority"),
    (r"and will be restarted", "BeginTime"),
    (r"^(preempted)?$", "None"),
    (r"", "Resources"),
)

# Gives the pools of these nodes, or every pool for none.
PoolsOf = Callable[[Sequence[str]], Sequence[str]]


def parse_states(words: Iterable[str]) -> set[str]:
    """Long names, from long names or codes in any case."""
    names = {spelling: name for name, code in STATE_CODES.items() for spelling in (name, code)}
    states: set[str] = set()
    for word in words:
        if word.upper() not in (*names, "ALL"):
            raise InvalidInput(f"Invalid job state specified: {word}")
        states.update(STATE_CODES if word.upper() == "ALL" else [names[word.upper()]])
    return states


class Job:
    """One row of a listing: a workload, or an array's waiting members once `folded` joins them.

    A time that is not known is 0.
    """

    def __init__(self, workload: Workload, now: float, pools_of: PoolsOf) -> None:
        self.workload, self.spec, self.now, self._pools_of = workload, workload.spec, now, pools_of
        self.indexes: Sequence[int] = ()  # of a folded row
        self.raw_id = ids.job_id(workload.id)
        self.order = (int(workload.array_id or workload.id), workload.array_index)

    @property
    def id(self) -> str:
        return f"{self.workload.array_id}_[{self.task}]" if self.indexes else self.workload.id

    @property
    def task(self) -> str:
        """Its index in its array, or a folded row's ranges and limit."""
        if not self.indexes:
            return str(self.workload.array_index) if self.workload.array_id else ""
        limit = self.workload.array_limit
        return _ranges(self.indexes) + f"%{limit}" * bool(limit)

    @cached_property
    def facts(self) -> JobFacts:
        return facts_of(self.spec.labels) if self.spec.labels else JobFacts()

    @property
    def name(self) -> str:
        return self.facts.name or self.spec.name

    @property
    def is_batch(self) -> bool:
        """Whether `sbatch` submitted it, which always names an output file."""
        return bool(self.facts.stdout)

    @cached_property
    def attempts(self) -> list[Replica]:
        """Those of its present or last run. A job that waits to run again has none."""
        workload = self.workload
        if workload.state in (Workload.QUEUED, Workload.HELD, Workload.IDLE):
            return [r for r in workload.replicas if r.stop_cause != Replica.NODE_LOST]
        if not workload.HasField("outcome") and workload.replicas:
            active = [r for r in workload.replicas if r.stop_cause == Replica.NOT_STOPPED]
            return active or workload.replicas[:]
        placed = sorted(workload.ended[:] + workload.replicas[:], key=lambda r: r.placed_at)
        return list({replica.index: replica for replica in placed}.values())

    @cached_property
    def outcome(self) -> str:
        """The state in which it ends, or "" until that is decided."""
        workload = self.workload
        if not workload.HasField("outcome"):
            return ""
        if workload.outcome != Workload.FAILED:
            return "COMPLETED" if workload.outcome == Workload.SUCCEEDED else "CANCELLED"
        exits = [replica.exit for replica in self.attempts if replica.HasField("failed_part")]
        if any(exit.timed_out for exit in exits):
            return "TIMEOUT"
        if any("ran out of memory" in exit.reason for exit in exits):
            return "OUT_OF_MEMORY"
        is_lost = any(not exit.HasField("code") and not exit.permanent for exit in exits)
        return "NODE_FAIL" if is_lost else "FAILED"

    @cached_property
    def state(self) -> str:
        """As `squeue` has it. An attempt that is stopping is COMPLETING, whatever comes next."""
        workload = self.workload
        if self.outcome:
            return "COMPLETING" if workload.state == Workload.STOPPING else self.outcome
        if workload.state in (Workload.QUEUED, Workload.HELD, Workload.IDLE):
            return "COMPLETING" if self.attempts else "PENDING"
        return "RUNNING"

    @property
    def recorded_state(self) -> str:
        """As `sacct` has it, which knows no COMPLETING."""
        return self.outcome or ("REQUEUED" if self.state == "COMPLETING" else self.state)

    @cached_property
    def reason(self) -> str:
        workload = self.workload
        if self.state != "PENDING":
            return _END_REASONS.get(self.outcome, "None")
        if workload.held:
            return "JobHeldUser"
        if workload.awaits_dependencies:
            return "Dependency"
        if self.spec.start_at > self.now:
            return "BeginTime"
        return next(name for words, name in _WAIT_REASONS if re.search(words, workload.reason))

    @property
    def exit(self) -> tuple[int, int] | None:
        """The code and the signal, or None if a failure left no code.

        gim records signal N as the code 128 + N, which a script may also exit with. It is taken
        for a signal only where gim or the kernel is known to have stopped the job.
        """
        workload = self.workload
        codes = [r.exit.code for r in self.attempts if r.exit.HasField("code") and self.outcome]
        if workload.HasField("exit_code"):
            codes = [workload.exit_code]
        if not codes and workload.outcome == Workload.FAILED:
            return None
        code = max(codes, default=0)
        return (0, code - 128) if 128 < code <= 192 and self.outcome != "FAILED" else (code, 0)

    @cached_property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(part.node for each in self.attempts for part in each.parts))

    @property
    def partition(self) -> str:
        """A job that names no pool may use any, until it is placed."""
        return self.spec.pool or ",".join(self._pools_of(self.nodes))

    @cached_property
    def start(self) -> float:
        parts = (part.started_at for replica in self.attempts for part in replica.parts)
        return min(filter(None, parts), default=0)

    @property
    def expected_end(self) -> float:
        limit = self.time_limit
        return self.workload.finished_at or (self.start + limit if self.start and limit else 0)

    @property
    def elapsed(self) -> float:
        if not self.start:
            return 0
        ends = [replica.exit.at or replica.lost_at or self.now for replica in self.attempts]
        return max(0, min(max(ends), self.workload.finished_at or self.now) - self.start)

    @property
    def time_limit(self) -> float:
        return self.spec.time_limit_seconds

    @property
    def restarts(self) -> int:
        placed = self.workload.ended[:] + self.workload.replicas[:]
        return max((r.restarts + (self.state == "PENDING") for r in placed), default=0)

    @property
    def node_count(self) -> int:
        return len(self.nodes) or self._parts

    @property
    def _parts(self) -> int:
        return self.spec.replicas * (self.spec.nodes or 1)

    @property
    def requested(self) -> tuple[int, int, int]:
        """CPUs, bytes of memory and GPUs, over the whole job."""
        asked, parts = self.spec.resources, self._parts
        return -(-asked.cpu_milli * parts // 1000), asked.memory_bytes * parts, asked.gpus * parts

    @property
    def allocated(self) -> tuple[int, int, int]:
        """As `requested`. It is more for a job that takes whole nodes."""
        claims = [part.claim for replica in self.attempts for part in replica.parts]
        cpus = -(-sum(claim.cpu_milli for claim in claims) // 1000)
        return cpus, sum(c.memory_bytes for c in claims), sum(len(c.gpus) for c in claims)

    @property
    def size(self) -> tuple[int, int, int]:
        return self.allocated if self.attempts else self.requested


def folded(jobs: Iterable[Job]) -> list[Job]:
    """The rows in order of id, with one for each array's members that wait alike."""
    rows, groups = [], dict[object, list[int]]()
    for job in sorted(jobs, key=lambda job: job.order):
        workload = job.workload
        if workload.array_id and job.state == "PENDING" and not workload.ended:
            key = workload.array_id, job.reason, job.time_limit, job.spec.priority
            (indexes := groups.setdefault(key, [])).append(workload.array_index)
            if len(indexes) > 1:
                continue
            job.indexes, job.raw_id = indexes, workload.array_id
        rows.append(job)
    return rows


def _ranges(indexes: Sequence[int]) -> str:
    groups = itertools.groupby(enumerate(indexes), lambda pair: pair[1] - pair[0])
    runs = ([index for _, index in run] for _, run in groups)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
