"""What the store holds, decoded for the checks. It shares no index with the product."""

from collections import defaultdict
from typing import NamedTuple

from instance_manager.state.tables import FINISHED, NODES, RESERVATIONS, WORKLOADS
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.queue_pb2 import Reservation
from instance_manager.v1.workload_pb2 import Part, Workload

WORK_TABLES = (WORKLOADS.name, FINISHED.name)
ENDED = (Instance.TERMINATED, Instance.ALLOCATION_FAILED)


def is_instance_table(table):
    return table.startswith("instance_table@")


def claims_of(workload):
    """By attempt and node: the bytes of each GPU."""
    return {
        (replica.attempt_id, part.node): {gpu.uuid: gpu.memory_bytes for gpu in part.claim.gpus}
        for replica in workload.replicas[:]
        for part in replica.parts[:]
        if part.state != Part.ENDED
    }


def spec_of(workload, replica):
    return workload.earlier_specs.get(replica.revision, workload.spec)


def deciding_parts(job, replica):
    """Those whose exit codes decide the attempt, each by attempt and node."""
    parts = replica.parts[:1] if job.spec.lead_only else replica.parts
    return {(replica.attempt_id, part.node) for part in parts}


def quarantined(node):
    return {uuid for uuid, quarantine in node.quarantines.items() if not quarantine.cleared}


class Before(NamedTuple):
    """The records as they were before a commit."""

    workloads: dict
    nodes: dict
    instances: dict
    reservations: dict
    claims: dict


class Records:
    def __init__(self, tables):
        self._tables = tables
        self.workloads, self.nodes, self.instances = {}, {}, {}
        self.reservations = {}
        # What commits have deleted. Unlike what a failover loses, it still counts as stored.
        self._purged, self._ended_reservations = {}, {}
        # The claims that have been on a lost node. They count against no quota.
        self.once_lost = set()
        self.claims = {}  # of all workloads, as `claims_of` gives them
        self._claims_by_workload = {}
        # Of the last commit: the workloads that it wrote, and each new attempt with its workload.
        self.changed, self.placed = [], []
        # By workload: each name, command and number of replicas that it has had.
        self._specs = defaultdict(set)

    def before(self):
        return Before(*(getattr(self, field).copy() for field in Before._fields))

    def refresh(self, table, key, is_failover=False):
        if table in WORK_TABLES:
            entry = self._tables[WORKLOADS.name].get(key) or self._tables[FINISHED.name].get(key)
            if entry:
                self._purged.pop(key, None)
            elif key in self.workloads and not is_failover:
                self._purged[key] = self.workloads[key]
            self._follow(key, _put(self.workloads, key, Workload, entry))
        elif table == NODES.name:
            node = _put(self.nodes, key, Node, self._tables[table].get(key))
            if node and node.state == Node.LOST:
                self.once_lost.update(claim for claim in self.claims if claim[1] == key)
        elif table == RESERVATIONS.name:
            old = self.reservations.get(key)
            now = _put(self.reservations, key, Reservation, self._tables[table].get(key))
            if old and not now and not is_failover:
                self._ended_reservations[key] = old
        elif is_instance_table(table):
            _put(self.instances, key, Instance, self._tables[table].get(key))

    def _follow(self, key, workload):
        for old in self._claims_by_workload.pop(key, ()):
            del self.claims[old]
        if workload is None:
            if key not in self._purged:
                self._specs.pop(key, None)
            return
        claims = self._claims_by_workload[key] = claims_of(workload)
        self.claims |= claims
        spec = workload.spec
        self._specs[key].add((spec.name, tuple(spec.command), spec.replicas))

    def note_changes(self, before):
        """Work out once what every check asks of a commit."""
        self.changed = [
            w for key, w in self.workloads.items() if before.workloads.get(key) is not w
        ]
        self.placed = [
            (workload, replica)
            for workload in self.changed
            for replica in workload.replicas[:]
            if not any(
                (replica.attempt_id, part.node) in before.claims for part in replica.parts[:]
            )
        ]

    def attempt_of(self, process):
        """Its workload and its replica, or None for both if it has no claim."""
        workload = self.workloads.get(process.workload_id)
        same = (
            (r for r in workload.replicas if r.attempt_id == process.attempt_id) if workload else ()
        )
        return next(((workload, replica) for replica in same), (None, None))

    def members(self, key):
        """The workload with this id, or the members of the array, purged ones included."""
        return [w for w in (self.workloads | self._purged).values() if key in (w.id, w.array_id)]

    def has_had_reservation(self, made):
        return made in (self.reservations.get(made.id), self._ended_reservations.get(made.id))

    def has_had(self, key, spec):
        wanted = spec.name, tuple(spec.command[:])
        return any(had[:2] == wanted for had in self._specs.get(key, ()))

    def has_had_replicas(self, key, replicas):
        return any(had[2] == replicas for had in self._specs.get(key, ()))

    def has_outcome(self, key):
        members = self.members(key)
        return bool(members) and all(member.HasField("outcome") for member in members)

    def has_live_record(self, machine):
        return any(
            instance.status not in ENDED
            and instance.launch_request_id == machine.instance_id
            and instance.cloud_instance_id in ("", machine.id)
            for instance in self.instances.values()
        )


def _put(records, key, kind, entry):
    if entry is None:
        records.pop(key, None)
        return None
    records[key] = kind.FromString(entry.value)
    return records[key]
