"""Only work whose GPUs have all been idle is flagged, with one event for each spell."""

import math
from collections import defaultdict

from instance_manager.state.tables import EVENTS
from instance_manager.v1.cluster_pb2 import Event
from instance_manager.v1.workload_pb2 import Part, WorkloadSpec
from tests.chaos.config import FLAG_IDLE_AFTER
from tests.chaos.readings import BLIP, BUSY_AGES, idle_seconds


class IdleGpus:
    def __init__(self, world):
        self._world, self._timeline, self._fail = world, world.timeline, world.timeline.fail
        self._long_idle = set()  # the parts of which a heartbeat has said so
        # By workload: each attempt's first spell, and each spell of a part that followed real use.
        self._spells = defaultdict(set)

    def sampled(self, machine, process, readings):
        if readings.gpu_idle_seconds >= FLAG_IDLE_AFTER:
            self._long_idle.add(part := (process.attempt_id, machine.name))
            has_been_used = self._timeline.now - process.began_at > process.busy_ages[1] > 0
            is_new_spell = has_been_used and BLIP not in process.command
            self._spells[process.workload_id].add(process.attempt_id)
            self._spells[process.workload_id].update([part] * is_new_spell)

    def committed(self, before):
        for workload in self._world.records.changed:
            old = before.workloads.get(workload.id)
            if old and workload.gpus_idle_since and not old.gpus_idle_since:
                self._check_flag(workload)
                self._check_events(old, workload)
            elif old and old.gpus_idle_since and not workload.gpus_idle_since:
                self._timeline.note("idle flag taken down", workload.spec.name)
            if workload.gpus_idle_since and workload.HasField("outcome"):
                self._fail(f"{workload.spec.name} has ended, and is still flagged")

    def is_rightly_flagged(self, job):
        """Whether an endless job's use has stopped changing, and its flag has followed."""
        now, machines = self._timeline.now, self._world.machines
        processes = [p for m in machines for p in m.running() if p.workload_id == job.id]
        last_change = max(age for ages in BUSY_AGES.values() for age in ages if age < math.inf)
        if not processes or any(now - p.began_at < last_change for p in processes):
            return False
        if all(idle_seconds(process, now) for process in processes):
            return bool(job.gpus_idle_since)
        return not job.gpus_idle_since and not job.gpus_idle_announced

    def _check_flag(self, workload):
        name = workload.spec.name
        self._timeline.note("flagged idle", name)
        if workload.spec.kind == WorkloadSpec.SERVICE:
            self._fail(f"the service {name} was flagged as idle")
        for replica in workload.replicas:
            for part in replica.parts:
                is_counted = not replica.stop_cause and part.state != Part.ENDED
                if is_counted and (replica.attempt_id, part.node) not in self._long_idle:
                    self._fail(f"{name} was flagged, though it is not idle on {part.node}")

    def _check_events(self, old, workload):
        stored = (Event.FromString(e.value) for e in self._world.store.tables[EVENTS.name].values())
        events = sum(event.action == "idle" and event.name == workload.id for event in stored)
        name, spells = workload.spec.name, len(self._spells[workload.id])
        if old.gpus_idle_announced:
            self._timeline.note("flagged again in one spell", name)
        elif events > 1:
            self._timeline.note("second idle spell", name)
        # Two loops with no election have each missed readings, and undo each other's flags.
        if not events or (events > spells and self._world.has_election):
            self._fail(f"{name} has had {events} events for {spells} idle spells")
