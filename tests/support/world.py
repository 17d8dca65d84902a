"""The real control loop and store on a fake clock, with agents that do as they are told."""

import math
from collections import Counter, defaultdict
from functools import partial

from gim_storage import InMemoryStorage
from instance_manager.client.request import submission_of
from instance_manager.common.units import GIB
from instance_manager.common.yaml_files.models import validated
from instance_manager.controller.agents.assignments import assignments_for
from instance_manager.controller.agents.delivery import STARTING_ATTEMPTS
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.loop import ControlLoop
from instance_manager.controller.plan_apply import plan_transactions
from instance_manager.reconciler.autoscaler.scale_up import launchable_nodes
from instance_manager.scheduler.scheduler import Scheduler, set_launchable, set_policy
from instance_manager.server.config.schema import Config
from instance_manager.state.history import search_finished
from instance_manager.state.snapshot import reservations_of
from instance_manager.state.specs import spec_at
from instance_manager.state.transactions import commit_transactions
from instance_manager.state.workload_lifecycle import is_lease
from instance_manager.v1.agent_pb2 import Assignment, AttemptStatus, Report
from instance_manager.v1.node_pb2 import Gpu, Inventory, Node
from instance_manager.v1.queue_service_pb2 import ListHistoryRequest
from instance_manager.v1.workload_pb2 import Exit, Part

ADMIN = Caller("root", is_admin=True)
KEY = "a key of enough length"


def latest_finished(storage, now, owner, project, labels=None):
    """The history, the latest first. An empty owner or project means any."""
    request = ListHistoryRequest(owner=owner, project=project, labels=labels)
    return (workload for workload, _ in search_finished(storage, now, request) if workload)


class FakeClock:
    def __init__(self):
        self.now = 1_000_000.0

    def time(self):
        return self.now

    monotonic = time


def inventory(name, gpus=0, *, model="H100", size=80 * GIB, cpus=64, memory=512 * GIB, **more):
    """`gpus` is a count, or a list with each GPU's own fields."""
    each = [{}] * gpus if isinstance(gpus, int) else gpus
    return Inventory(
        cpu_milli=cpus * 1000,
        memory_bytes=memory,
        gpus=[
            Gpu(**{"uuid": f"{name}-{i}", "index": i, "model": model, "memory_bytes": size, **own})
            for i, own in enumerate(each)
        ],
        **more,
    )


def submission(**options):
    entry = submission_of({"command": ["work"], "inherit_env": False, **options})
    return entry.spec, entry.environment


class World:
    def __init__(self, storage=None, **loop_options):
        self.storage, self.clock = storage or InMemoryStorage(), FakeClock()
        self._loop_options = loop_options
        self.restart()
        self.attempts = {}  # by node, then by attempt id
        self.starts = []  # every assignment that an agent has started
        self.silent = set()
        self.obeys_stop = True
        self.owing_logs = set()  # of nodes
        self.may_set_aside = False
        self.may_shrink = False  # whether a node may come to offer less than is claimed

    def configure(self, **queue):
        self.loop.configure(validated(Config, {"queue": queue}).fleet())

    def scheduler(self):
        """A fresh one, with the loop's policy."""
        set_policy(scheduler := Scheduler(), self.loop.workloads.policy)
        set_launchable(scheduler, partial(launchable_nodes, self.loop.config))
        return scheduler

    def restart(self):
        """A new server on the same store."""
        self.loop = ControlLoop(self.storage, clock=self.clock, **self._loop_options)
        self.loop.workloads.check_files = lambda specs, caller: None

    @property
    def snapshot(self):
        return self.loop.cluster.snapshots.get()

    def add_node(self, name, gpus=0, **options):
        self.loop.join(name, KEY, inventory(name, gpus, **options))
        self.attempts.setdefault(name, {})
        self.settle()

    def queue(self, caller=ADMIN, **options):
        """Submit without running a pass."""
        return self.loop.workloads.submit([submission(**options)], caller, True)[0].id

    def submit(self, **options):
        workload_id = self.queue(**options)
        self.settle()
        return workload_id

    def serve(self, name="web", **options):
        return self.submit(kind="service", name=name, **options)

    def cancel(self, workload_id):
        self.loop.workloads.cancel(workload_id, ADMIN)
        self.settle()

    def scale(self, workload_id, replicas):
        self.loop.workloads.scale(workload_id, replicas, ADMIN)
        self.settle()

    def get(self, workload_id):
        return self.loop.workloads.find(self.snapshot, workload_id, ADMIN)

    def reason(self, workload_id):
        return self.scheduler().explain(self.snapshot, [self.get(workload_id)], self.clock.now)[0]

    def nodes_of(self, workload_id):
        return [part.node for replica in self.get(workload_id).replicas for part in replica.parts]

    def gpus_of(self, workload_id):
        parts = (part for replica in self.get(workload_id).replicas for part in replica.parts)
        return [gpu.uuid for part in parts for gpu in part.claim.gpus]

    def attempts_of(self, workload_id):
        return {replica.attempt_id for replica in self.get(workload_id).replicas}

    def exit(self, workload_id, code=0, replica=0, part=0):
        attempt = next(r for r in self.get(workload_id).replicas if r.index == replica)
        self._end(self.attempts[attempt.parts[part].node][attempt.attempt_id], code)
        self.settle()

    def end_attempt(self, attempt_id, code):
        for known in self.attempts.values():
            if attempt_id in known:
                self._end(known[attempt_id], code)

    def advance(self, seconds):
        """Let whole seconds pass, running the loop at each second in which it has work to do."""
        step = 1  # The test may have changed something that the loop has not seen yet.
        while seconds > 0:
            self.clock.now += step
            seconds -= step
            self.settle()
            step = max(1, math.ceil(min(seconds, self._seconds_to_next_timer())))

    def _seconds_to_next_timer(self):
        snapshot = self.snapshot
        silent = (record.value for name, record in snapshot.nodes.items() if name in self.silent)
        # The loop's sweep checks these deadlines once a second, and does not say when they are.
        if (
            any(node.state != Node.LOST for node in silent)
            or any(is_lease(record.value) for record in snapshot.workloads.values())
            or reservations_of(snapshot)
            or self.loop.set_aside
        ):
            return 1
        # After a gap of four heartbeats, the loop would conclude that it had been frozen.
        return min(self.loop._wake_at - self.clock.now, 2 * self.loop.heartbeat_seconds(snapshot))

    def settle(self):
        for _ in range(200):
            for node, report in self.reports().items():
                self.loop.report(node, report)
            for node in self.attempts.keys() - self.silent:
                self.loop.heard(node)
            busy = self.loop.run_once()
            if not self.may_shrink:
                check_nothing_overcommitted(self.snapshot)
            assert self.may_set_aside or not self.loop.set_aside.reasons()
            if not busy:
                return
        raise AssertionError("the loop never came to rest")

    def decide(self):
        """A second scheduler's plan, as a function that commits it."""
        snapshot, now = self.snapshot, self.clock.now
        transactions = plan_transactions(snapshot, self.scheduler().plan(snapshot, now), now)
        return lambda: commit_transactions(self.storage, snapshot, transactions)

    def reports(self):
        """What the agents answer to their present assignments."""
        answering, reports = sorted(self.attempts.keys() - self.silent), {}
        isolate = self.loop.set_aside.during(STARTING_ATTEMPTS)
        sets = assignments_for(self.storage, self.snapshot, answering, self.loop.config, isolate)
        for node, wanted in sets.items():
            known = self.attempts[node]
            for order in wanted.assignments:
                status = known.setdefault(
                    order.attempt_id, AttemptStatus(attempt_id=order.attempt_id)
                )
                status.prepared = bool(order.keep)
                if order.action == Assignment.START and status.state == Part.ASSIGNED:
                    self._start(status, order)
                elif order.action == Assignment.STOP and self.obeys_stop:
                    self._end(status, 143)
            listed = [known[order.attempt_id] for order in wanted.assignments]
            reports[node] = Report(
                applied_version=wanted.version, attempts=listed, owes_logs=node in self.owing_logs
            )
        return reports

    def _start(self, status, order):
        self.starts.append(order)
        status.state, status.ready = Part.RUNNING, order.command[:1] != ["never-ready"]
        status.started_at = self.clock.now
        status.ports.extend(range(9000, 9000 + len(order.port_variables)))

    def _end(self, status, code):
        if status.state != Part.ENDED:
            status.state = Part.ENDED
            status.exit.CopyFrom(Exit(code=code, at=self.clock.now))


def check_nothing_overcommitted(snapshot):
    """Adds up the stored records itself, sharing nothing with the scheduler's node table."""
    used, whole, claims = Counter(), set(), Counter()
    named, parts_on, taken = defaultdict(Counter), Counter(), set()
    for record in snapshot.workloads.values():
        for part in (p for r in record.value.replicas for p in r.parts if p.state != Part.ENDED):
            used[part.node, "cpu"] += part.claim.cpu_milli
            used[part.node, "memory"] += part.claim.memory_bytes
            for resource, count in part.claim.named_resources.items():
                named[part.node][resource] += count
            for gpu in part.claim.gpus:
                used[gpu.uuid] += gpu.memory_bytes
                claims[gpu.uuid] += 1
                if not gpu.memory_bytes:
                    whole.add(gpu.uuid)
        for replica in record.value.replicas:
            nodes = [part.node for part in replica.parts if part.state != Part.ENDED]
            parts_on.update(nodes)
            taken.update(nodes if spec_at(record.value, replica.revision).exclusive else ())
    assert all(parts_on[node] == 1 for node in taken)
    assert all(claims[uuid] == 1 for uuid in whole)
    for name, record in snapshot.nodes.items():
        offered = record.value.inventory
        assert used[name, "cpu"] <= offered.cpu_milli
        assert used[name, "memory"] <= offered.memory_bytes
        assert all(n <= offered.named_resources.get(key, 0) for key, n in named[name].items())
        assert all(used[gpu.uuid] <= gpu.memory_bytes for gpu in offered.gpus)
