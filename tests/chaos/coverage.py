"""What must have occurred for a run of many seeds to mean anything."""

_POINTS = ("before a commit", "after a commit", "before a provider call", "after a provider call")

# Even the quick set of seeds must meet all of these.
COMMON = (
    *("server crash before a commit", "server crash after a commit", "server stopped"),
    *("server frozen before a commit", "old leader refused", "term ended", "loop with no election"),
    *("conflict", "agent crash at an agent's step", "attempts recovered", "supervisor crash"),
    *("machine rebooted", "own machine lost", "partition", "node lost", "message duplicated"),
    *("message late", "old set received", "reply lost", "store failover"),
    *("outcome unknown, applied", "provider error, dropped"),
    *(f"{kind} acknowledged" for kind in ("job", "gang", "array", "service", "cancel", "drain")),
    *("job succeeded", "job failed", "replica stopped, replaced", "machine launched"),
    *("instance terminated", "placement overtaken", "work settled", "fleet emptied"),
    *("lease renewed", "lease expired", "release acknowledged", "user quota reached"),
    *("project quota reached", "array quota reached", "dependant placed", "impossible job refused"),
    *("placed in its own reservation", "reservation ended", "GPU quarantined", "GPU cleared"),
    *("clock jumped ahead", "workload purged", "history emptied", "item set aside"),
    *("node closed itself", "node reopened", "job placed again after its node's fault"),
    *("process exited 0 on SIGTERM", "named resource used up"),
    *("pinned image run again", "checkpoint put back", "upload fetched"),
    *("usage reported", "usage reported from merged pages"),
)
ALL = (
    *COMMON,
    *("listing lagged", "call throttled", "machine stopped", "machine terminating"),
    *("machine written off", "work taken from a machine that is shutting down"),
    *(f"server {fault} {point}" for fault in ("crash", "frozen") for point in _POINTS),
    *(f"outcome unknown, {fate}" for fate in ("dropped", "applied late")),
    *(f"provider error, {fate}" for fate in ("applied", "applied late", "refused")),
    *(f"replica stopped, {why}" for why in ("preempted", "evicted", "node_lost", "scaled_down")),
    *(f"instance {end}" for end in ("allocation_failed", "allocation_timeout")),
    *("store outage", "answer lost in a failover", "start held back by an agent"),
    *("launched machine hung", "launched machine vanished", "machine without a record"),
    *("instance termination_failed", "pool edited", "scale acknowledged", "job cancelled"),
    *("placed ahead of a reservation", "placed beside a quarantined GPU", "clock jumped back"),
    "array outlived a failed member's history",
    *("killed by max_grace", "job succeeded before its stop"),
    *("FPGAs taken away", "kept files late", "kept files overdue"),
    *("replica drained fully", "replica drained until its deadline", "old version restarted"),
    *("roll-back acknowledged", "requeue acknowledged", "placed on a node of its own"),
    *("upload missing", "fetch failed", "fetch given up", "fetch begun again after a restart"),
    *(f"gateway {fate}" for fate in ("joined", "left", "died", "cut off")),
    *(f"scaled {how}" for how in ("from zero", "up", "down", "to zero", "by a later leader")),
    *("count held with no gateway", "job ended with its lead", "singleton placed in its turn"),
    *(
        "placed after a failure",
        "placed on a node that it names",
        "placed away from excluded nodes",
    ),
    *(
        f"part told that its {what}"
        for what in ("time limit changed", "lead started", "lead ended")
    ),
    *("change of a time limit acknowledged", "time limit reached", "warned", "warned again"),
    *("flagged idle", "idle flag taken down", "flagged again in one spell", "second idle spell"),
    *("charge lost in a failover", "deleted machine reported"),
    *("server cut off from the store", "killed by a forced cancel"),
)


def missing(counts, expected=ALL):
    return [kind for kind in dict.fromkeys(expected) if not counts[kind]]
