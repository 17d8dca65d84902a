"""What a trace cannot hold of a real fleet. Each kind is counted, and told to the operator."""

import enum
from collections import Counter


class Loss(enum.Enum):
    """One kind of thing that an export leaves out or changes, and what becomes of it."""

    MIXED = "nodes with several kinds of GPU", "written as one node for each kind"
    CLOSED = "nodes that are closed, silent or have a faulty GPU", "written as if all were well"
    GONE = "nodes that ran work and have left the fleet", "left out, though their work is kept"
    UNFINISHED = "workloads that have not finished", "left out"
    NEVER_RAN = "workloads that never ran", "left out"
    FORGOTTEN = "early attempts that are no longer on record", "left out"
    SERVICE = "services and leases", "written as jobs that arrive when they were placed"
    GANG = "jobs of several parts", "written as a job for each part"
    RETRIED = "jobs that ran more than once", "written as a job for each attempt"
    HELD = "jobs that were held or could wait for others", "written to arrive when they were placed"
    BYTES = "workloads that claim bytes of a GPU", "written as shares"
    AS_PLACED = "exclusive or offloaded workloads", "written with the claims that they got"
    PINNED = "workloads that name nodes, labels, a pool or GPUs", "written to run anywhere"
    PRIORITY = "workloads that have a priority or are preemptible", "written as ordinary ones"
    STRATEGY = "workloads that name a strategy", "written without it"
    OWNERS = "owners", "written as one, with no fair share or quota"
    NO_NODE = "rows that fit none of these nodes", "written, but they start only if you add one"


def describe_losses(losses: Counter[Loss]) -> list[str]:
    return [f"{one.value[0]} ({losses[one]:,}): {one.value[1]}" for one in Loss if losses[one]]
