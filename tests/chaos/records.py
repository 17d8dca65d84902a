"""What the store holds, decoded for the checks. It shares no index with the product."""

from collections import defaultdict

from instance_manager.state.tables import FINISHED, NODES, WORKLOADS
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Part, Workload

WORK_TABLES = (WORKLOADS.name, FINISHED.name)
ENDED = (Instance.TERMINATED, Instance.ALLOCATION_FAILED)


def is_instance_table(table):
    return table.startswith("instance_table@")


def claims_of(workload):
    """By attempt and node: the bytes of each GPU."""
    return {
        (replica.attempt_id, part.node): {gpu.uuid: gpu.memory_bytes for gpu in part.claim.gpus}
        for replica in workload.replicas
        for part in replica.parts
        if part.state != Part.ENDED
    }


class Records:
    def __init__(self, tables):
        self._tables = tables
        self.workloads, self.nodes, self.instances = {}, {}, {}
        self.claims = {}  # of all workloads, as `claims_of` gives them
        self._claims_by_workload = {}
        # By workload: each name, command and number of replicas that it has had.
        self._specs = defaultdict(set)

    def refresh(self, table, key):
        if table in WORK_TABLES:
            entry = self._tables[WORKLOADS.name].get(key) or self._tables[FINISHED.name].get(key)
            self._follow(key, _put(self.workloads, key, Workload, entry))
        elif table == NODES.name:
            _put(self.nodes, key, Node, self._tables[table].get(key))
        elif is_instance_table(table):
            _put(self.instances, key, Instance, self._tables[table].get(key))

    def _follow(self, key, workload):
        for old in self._claims_by_workload.pop(key, ()):
            del self.claims[old]
        if workload is None:
            self._specs.pop(key, None)
            return
        claims = self._claims_by_workload[key] = claims_of(workload)
        self.claims |= claims
        spec = workload.spec
        self._specs[key].add((spec.name, tuple(spec.command), spec.replicas))

    def has_had(self, key, spec):
        return any(had[:2] == (spec.name, tuple(spec.command)) for had in self._specs.get(key, ()))

    def has_had_replicas(self, key, replicas):
        return any(had[2] == replicas for had in self._specs.get(key, ()))

    def has_outcome(self, key):
        members = [w for w in self.workloads.values() if key in (w.id, w.array_id)]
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
