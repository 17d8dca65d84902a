"""Two schedulers share one store, and commit their plans late and in any order."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from instance_manager.common.units import GIB
from instance_manager.controller.agents.reports import report_transactions
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.plan_apply import plan_transactions
from instance_manager.state.snapshot import SnapshotCache
from instance_manager.state.transactions import commit_transactions
from instance_manager.v1.workload_pb2 import WorkloadSpec
from tests.support.slow import slow
from tests.support.world import ADMIN, KEY, World, check_nothing_overcommitted, inventory

NODES = {
    "a": {"gpus": 4, "cpus": 8, "artifacts": ["model"], "named_resources": {"fpga": 2}},
    "b": {"gpus": 2, "cpus": 4, "size": 24 * GIB, "memory": 64 * GIB},
    "c": {
        "gpus": [{"model": "T4"}, {}, {"memory_bytes": None}],
        "cpus": 6,
        "named_resources": {"fpga": 3},
    },
}
GPUS = [
    {},
    *({"gpus": gpus} for gpus in (1, 2, 0.3, 0.5, 0.7, "T4:1")),
    {"gpus": 2, "gpu_memory": "20G"},
    {"gpu_memory": "60G", "layers": 6, "min_gpu_layers": 1},
]
requests = st.builds(
    lambda gpus, rest: gpus | rest,
    st.sampled_from(GPUS),
    st.fixed_dictionaries(
        {},
        optional={
            "cpus": st.integers(1, 4),
            "memory": st.just("30G"),
            "resources": st.sampled_from(["fpga=1", "fpga=2"]),
            "nodes": st.just(2),
            "replicas": st.integers(2, 3),
            "min_replicas": st.just(1),
            "max_replicas_per_node": st.just(1),
            "priority": st.integers(0, 2),
            "retries": st.just(1),
            "preemptible": st.just(True),
            "time": st.sampled_from(["5s", "1m"]),
            "project": st.just("limited"),
            "caller": st.just(Caller("ada", is_admin=False)),
            "artifact": st.just("model"),
            "strategy": st.sampled_from(["spread", "binpack"]),
        },
    ),
)
which = st.integers(0, 1)


class TwoSchedulers(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()
        self.world.configure(project_quotas={"limited": {"running_jobs": 2}})
        self.schedulers = [self.world.scheduler(), self.world.scheduler()]
        self.caches = [SnapshotCache(self.world.loop.cluster.id, self.world.storage) for _ in "12"]
        self.undelivered = []

    @initialize(first=st.lists(requests, min_size=2, max_size=6))
    def start(self, first):
        self.join("a")
        self.join("b")
        for request in first:
            self.submit(request)

    @rule(name=st.sampled_from(sorted(NODES)))
    def join(self, name):
        self.world.loop.join(name, KEY, inventory(name, **NODES[name]))
        self.world.attempts.setdefault(name, {})

    @rule(request=requests)
    def submit(self, request):
        self.world.queue(**request)

    @rule(request=requests)
    def apply_service(self, request):
        self.world.queue(kind="service", name="web", **(request | {"caller": ADMIN}))

    @precondition(lambda self: self.world.snapshot.workloads)
    @rule(data=st.data(), replicas=st.integers(0, 4))
    def cancel_or_scale(self, data, replicas):
        workload = self.world.get(data.draw(st.sampled_from(sorted(self.world.snapshot.workloads))))
        if workload.spec.kind == WorkloadSpec.SERVICE and not workload.HasField("outcome"):
            self.world.loop.workloads.scale(workload.id, replicas, ADMIN)
        else:
            self.world.loop.workloads.cancel(workload.id, ADMIN)

    @rule(which=which, at_once=st.booleans())
    def plan(self, which, at_once):
        snapshot, now = self.caches[which].get(), self.world.clock.now
        plan = self.schedulers[which].plan(snapshot, now)

        fresh = SnapshotCache(snapshot.cluster_id, self.world.storage).get()
        assert plan == self.world.scheduler().plan(fresh, now)
        assert not plan.problems
        self.undelivered.append((snapshot, plan_transactions(snapshot, plan, now)))
        if at_once:
            self.commit(-1)

    @precondition(lambda self: self.undelivered)
    @rule(position=st.sampled_from([0, -1]))
    def commit(self, position):
        commit_transactions(self.world.storage, *self.undelivered.pop(position))

    @rule(ending=st.integers(0, 5), code=st.integers(0, 1), seconds=st.integers(0, 4))
    def agents_report(self, ending, code, seconds):
        world = self.world
        for order in world.starts[::-1][ending : ending + 1]:
            world.end_attempt(order.attempt_id, code)
        world.clock.now += seconds
        steps, _ = report_transactions(world.snapshot, world.reports(), world.clock.now)
        commit_transactions(world.storage, world.snapshot, steps)

    @invariant()
    def nothing_is_overcommitted(self):
        check_nothing_overcommitted(self.world.snapshot)

    @invariant()
    def no_quota_is_passed(self):
        jobs = (r.value for r in self.world.snapshot.workloads.values() if not r.value.spec.kind)
        assert sum(bool(job.replicas) for job in jobs if job.spec.project) <= 2

    @invariant()
    def a_gang_is_whole_or_absent(self):
        for workload in (record.value for record in self.world.snapshot.workloads.values()):
            for replica in workload.replicas:
                spec = workload.earlier_specs.get(replica.revision, workload.spec)
                assert len({part.node for part in replica.parts}) == spec.nodes

    @invariant()
    def no_replica_runs_twice(self):
        for workload in (record.value for record in self.world.snapshot.workloads.values()):
            active = [(r.index, r.revision) for r in workload.replicas if not r.stop_cause]
            assert len(active) == len(set(active))


@pytest.mark.parametrize("examples", [8, slow(60)])
def test_two_schedulers_keep_every_invariant(examples):
    run_state_machine_as_test(
        TwoSchedulers,
        settings=settings(
            max_examples=examples,
            stateful_step_count=40,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
