"""No named resource is overbooked, in the store or on a machine."""

from collections import Counter

from instance_manager.v1.workload_pb2 import Part


class NamedResources:
    """A node may come to declare fewer than it has given out, so only what is new is judged."""

    def __init__(self, world):
        self._records, self._timeline = world.records, world.timeline

    def committed(self, before):
        for workload, replica in self._records.placed:
            asked = dict(workload.spec.resources.named_resources)
            for part in replica.parts:
                if dict(part.claim.named_resources) != asked:
                    self._timeline.fail(f"{workload.spec.name} does not claim what it asked for")
                for name in sorted(asked):
                    self._check_booked(part.node, name)

    def _check_booked(self, node, name):
        booked = sum(
            part.claim.named_resources.get(name, 0)
            for workload in self._records.workloads.values()
            for replica in workload.replicas
            for part in replica.parts
            if part.node == node and part.state != Part.ENDED
        )
        declared = self._records.nodes[node].inventory.named_resources.get(name, 0)
        if booked > declared:
            self._timeline.fail(f"{name} is overbooked on {node}: {booked} of {declared}")
        elif booked == declared:
            self._timeline.note("named resource used up", node)

    def starting(self, machine, process):
        used = sum((each.named_resources for each in machine.processes), Counter())
        for name in sorted(process.named_resources):
            if used[name] > machine.inventory.named_resources.get(name, 0):
                self._timeline.fail(f"{name} is overused on {machine.name}")
