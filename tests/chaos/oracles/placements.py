"""The rules that each new claim must keep, checked against the store as it is committed."""

import math
from collections import Counter

from instance_manager.v1.workload_pb2 import Workload
from tests.chaos.config import PROJECT_QUOTAS, USER_QUOTAS
from tests.chaos.records import claims_of, quarantined
from tests.chaos.timeline import MOST_SKEW


class Placements:
    def __init__(self, world):
        self._world, self._records = world, world.records
        self._timeline, self._fail = world.timeline, world.timeline.fail

    def committed(self, before):
        for workload, replica in self._records.placed:
            name = workload.spec.name
            for part in replica.parts:
                self._check_open(name, part)
                self._check_alone(name, part.node)
                self._check_named(workload.spec, part.node)
                for gpu in part.claim.gpus:
                    self._check_reservations(workload, replica, gpu.uuid)
            self._check_quotas(workload)
            self._check_dependencies(workload)
            if workload.spec.singleton:
                self._check_turn(workload)

    def _check_open(self, name, part):
        node = self._records.nodes.get(part.node)
        if not node or node.cordoned or node.inventory.trouble:
            self._fail(f"{name} was placed on {part.node}, which is closed")
        elif faulty := quarantined(node):
            self._timeline.note("placed beside a quarantined GPU", name)
            if uuids := sorted(faulty.intersection(gpu.uuid for gpu in part.claim.gpus)):
                self._fail(f"{name} was placed on {uuids[0]}, which is quarantined")

    def _check_alone(self, name, node):
        everyone = (w for w in self._records.workloads.values() if w.replicas)
        there = [w for w in everyone for _, its_node in claims_of(w) if its_node == node]
        if any(workload.spec.exclusive for workload in there):
            self._timeline.note("placed on a node of its own", name)
            if len(there) > 1:
                self._fail(f"{name} was placed on {node} with exclusive work and more")

    def _check_named(self, spec, node):
        if spec.node_names or spec.excluded_nodes:
            kind = "on a node that it names" if spec.node_names else "away from excluded nodes"
            self._timeline.note(f"placed {kind}", spec.name)
            if node in spec.excluded_nodes or node not in (spec.node_names or [node]):
                self._fail(f"{spec.name} was placed on {node}, which it does not allow")

    def _check_turn(self, job):
        for other in self._records.workloads.values():
            is_namesake = (other.owner, other.spec.name) == (job.owner, job.spec.name)
            if is_namesake and int(other.id) < int(job.id):
                self._timeline.note("singleton placed in its turn", job.id)
                if not other.finished_at:
                    self._fail(f"the singleton {job.id} was placed before {other.id} had finished")

    def _check_reservations(self, workload, replica, uuid):
        spec = workload.spec
        held_until = replica.placed_at + (spec.time_limit_seconds or math.inf) + spec.grace_seconds
        for key, reservation in sorted(self._records.reservations.items()):
            is_over = reservation.end <= self._timeline.now + MOST_SKEW
            if is_over or not any(uuid in gpus.uuids for gpus in reservation.gpus):
                continue
            if (reservation.user or reservation.project) in (workload.owner, spec.project):
                self._timeline.note("placed in its own reservation", spec.name, key)
            elif held_until <= reservation.start:
                self._timeline.note("placed ahead of a reservation", spec.name, key)
            else:
                self._fail(f"{spec.name} was placed on {uuid}, which {key} reserves for another")

    def _check_quotas(self, workload):
        everyone = self._records.workloads.values()
        for account, quota in self._quotas_of(workload).items():
            its_work = [other for other in everyone if account in self._quotas_of(other)]
            used = sum(map(self._usage, its_work), Counter())
            for what, most in quota.items():
                if used[what] > most + 1e-9:
                    self._fail(f"{workload.spec.name} took {account} over its quota of {what}")
                elif used[what] == most and any(w.state == Workload.QUEUED for w in its_work):
                    self._timeline.note(f"{account.split()[0]} quota reached", account)

    def _quotas_of(self, workload):
        quotas = {}
        if workload.array_limit:
            quotas[f"array {workload.array_id}"] = {"running_jobs": workload.array_limit}
        if self._world.scenario.has_quotas:
            quotas[f"user {workload.owner}"] = USER_QUOTAS.get(workload.owner, {})
            quotas[f"project {workload.spec.project}"] = PROJECT_QUOTAS.get(
                workload.spec.project, {}
            )
        return quotas

    def _usage(self, workload):
        """Services have no quota here, so all of a workload's parts are of one size."""
        parts = len(claims_of(workload).keys() - self._records.once_lost)
        need = workload.spec.resources
        gpus = parts * need.gpus * (need.gpu_share_milli or 1000) / 1000
        return Counter(gpus=gpus, running_jobs=min(parts, 1))

    def _check_dependencies(self, workload):
        for needed in workload.spec.dependencies:
            self._timeline.note("dependant placed", workload.spec.name)
            if needed.failure:
                self._timeline.note("placed after a failure", workload.spec.name)
            is_any = needed.any_end or needed.failure
            ends = {Workload.SUCCEEDED, *[Workload.FAILED, Workload.CANCELLED] * is_any}
            members = self._records.members(needed.workload)
            if needed.failure and members and all(m.state == Workload.SUCCEEDED for m in members):
                self._fail(f"{workload.spec.name} was placed though {needed.workload} succeeded")
            for other in members:
                if other.state not in ends:
                    state = Workload.State.Name(other.state)
                    self._fail(
                        f"{workload.spec.name} was placed after {other.id}, which is {state}"
                    )
