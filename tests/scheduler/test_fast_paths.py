"""The scheduler's fast paths restate its general code, and must never change a plan."""

import contextlib
import random

import pytest

from instance_manager import Filter
from instance_manager.common.errors import GimError
from instance_manager.common.units import GIB
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.reservations import reserve
from instance_manager.scheduler.cycle import start_estimate
from instance_manager.scheduler.scheduler import (
    Scheduler,
    scheduler_without_fast_paths,
    set_policy,
)
from instance_manager.v1.queue_service_pb2 import CreateReservationRequest
from tests.support.slow import seeds
from tests.support.world import ADMIN, KEY, World, inventory

NODES = 4
STEPS = 60
ODD_GPUS = [
    {"model": "T4", "memory_bytes": 15 * GIB + 7},
    {"memory_bytes": None},
    {"foreign_bytes": 30 * GIB},
    {"foreign_pids": [1]},
    {"unified_memory": True},
    {"mig_parent": "card"},
    {"exclusive": True},
    {"mig_parent": "card", "model": "T4 MIG 1g.5gb", "memory_bytes": 5 * GIB},
    {"unavailable": "fell off the bus"},
]
DECLARED = [{}, {"fpga": 1}, {"fpga": 2, "rdma": 50}, {"fpga": 4, "rdma": 100}]
GPU_REQUESTS = [
    *({"gpus": gpus} for gpus in (0, 1, 1, 1, 2, 2, 4, 0.3, 0.5, "t4:1")),
    {"gpus": "h100:1"},
    {"gpus": "t4|mig:1"},
    {"min_gpu_memory": "24G"},
    {"gpus": 2, "gpu_memory": "40GiB"},
    {"gpu_memory": "70GiB", "layers": 6, "min_gpu_layers": 1},
]
OPTIONS = [
    {"cpus": 6},
    {"memory": "50GiB"},
    {"resources": "fpga=1"},
    {"resources": "fpga=1,rdma=40"},
    {"nodes": 2},
    {"replicas": 3},
    {"replicas": 3, "min_replicas": 1},
    {"priority": 1},
    {"priority": 2},
    {"retries": 1},
    {"time": "20s"},
    {"time": "10m"},
    {"node_labels": {"rack": "1"}},
    {"node": "n1,n2"},
    {"exclude": "n3"},
    {"caller": Caller("ada", is_admin=False)},
    {"strategy": "binpack"},
    {"strategy": "spread"},
    {"artifact": "model"},
]


class ComparingScheduler(Scheduler):
    """Makes every plan a second time, with no fast path."""

    def __init__(self, filters):
        super().__init__(filters=filters)
        self.reference, self.placed, self.differences = scheduler_without_fast_paths(filters), 0, []

    def plan(self, snapshot, now):
        plan, expected = super().plan(snapshot, now), self.reference.plan(snapshot, now)
        self.placed += sum(len(decision.place) for decision in plan.decisions)
        # The control loop survives a scheduler that raises, so an assertion here would be lost.
        if plan != expected or plan.problems:
            self.differences.append((plan, expected))
        return plan


class RandomFleet:
    def __init__(self, seed, filters=()):
        self.draw, self.scheduler = random.Random(seed), ComparingScheduler(filters)
        self.world = World(scheduler=self.scheduler)
        self.chances = [(option, self.draw.choice([0, 0.1, 0.3])) for option in OPTIONS]
        self.chances.append(({"preemptible": True, "priority": 0}, 0.4 * (seed % 3 == 1)))
        # Only some fleets have preemption or quotas, as either turns some fast paths off.
        if seed % 4 == 0:
            self.world.configure(user_quotas={"*": {"running_jobs": 5, "gpus": 6}})
            set_policy(self.scheduler.reference, self.world.loop.workloads.policy)
        # Screening is for queues far longer than these.
        if seed % 2 == seed // 8:
            self.scheduler._cache.screens_above = 0
        # With few workloads the queue is mostly empty, and with many it is mostly blocked.
        self.most_workloads = self.draw.choice([3, 8, 14])
        self.inventories = {f"n{n}": self.random_inventory(f"n{n}") for n in range(NODES)}
        for name, offered in self.inventories.items():
            self.world.loop.join(name, KEY, offered)
            self.world.attempts[name] = {}

    def random_inventory(self, name):
        draw = self.draw
        gpus = [draw.choice(ODD_GPUS) if draw.random() < 0.15 else {} for _ in range(4)]
        return inventory(
            name,
            gpus[: draw.choice([2, 4, 4])],
            cpus=draw.choice([8, 64]),
            memory=draw.choice([64, 512]) * GIB,
            labels={"rack": draw.choice("12")},
            named_resources={"fpga": 2, "rdma": 100} if name == "n0" else draw.choice(DECLARED),
            artifacts=["model"] * draw.randrange(2),
        )

    def random_request(self):
        request = dict(self.draw.choice(GPU_REQUESTS))
        for option, chance in self.chances:
            request |= option if self.draw.random() < chance else {}
        is_shared = "gpu_memory" in request or isinstance(request.get("gpus"), float)
        if not (is_shared or "strategy" in request) and self.draw.random() < 0.15:
            request["exclusive"] = True
        return request

    def submit_jobs(self):
        requests = [self.random_request() for _ in range(3)]
        for request in self.draw.choices(requests, k=self.draw.choice([1, 2, 6])):
            self.world.queue(**request | self.draw.choice([{}, {"priority": 1}, {"time": "5s"}]))

    def apply_service(self):
        request = self.random_request()
        request.pop("caller", None)
        self.world.queue(kind="service", name="web", **request)

    def end_attempt(self):
        for order in self.draw.choices(self.world.starts[-12:], k=2) if self.world.starts else ():
            self.world.end_attempt(order.attempt_id, self.draw.choice([0, 0, 1]))

    def cancel_oldest(self):
        for workload_id in sorted(self.world.snapshot.workloads, key=int)[: -self.most_workloads]:
            self.world.loop.workloads.cancel(workload_id, ADMIN)

    def toggle_gpu_fault(self):
        name = self.draw.choice(sorted(self.inventories))
        offered = self.inventories[name]
        faulty = self.draw.choice([(offered, "probe_error"), (offered.gpus[0], "unavailable")])
        setattr(*faulty, "" if getattr(*faulty) else "a fault")
        self.world.loop.join(name, KEY, offered)

    def toggle_cordon(self):
        name = self.draw.choice(["n0", "n1"])
        self.world.loop.fleet.cordon(name, not self.world.snapshot.nodes[name].value.cordoned)

    def reserve_a_gpu(self):
        start = self.world.clock.now + self.draw.choice([1, 30])
        request = CreateReservationRequest(user="ada", gpus=1, start=start, duration_seconds=60)
        with contextlib.suppress(GimError):  # No GPU may be left to reserve.
            reserve(self.world.loop.cluster, request)

    def toggle_silence(self):
        self.world.silent ^= {"n0"}

    def wait(self):
        self.world.clock.now += self.draw.choice([1, 5, 400])

    def step(self):
        events = {
            self.submit_jobs: 8,
            self.end_attempt: 6,
            self.wait: 3,
            self.cancel_oldest: 4,
            self.apply_service: 1,
            self.toggle_gpu_fault: 1,
            self.toggle_silence: 1,
            self.toggle_cordon: 1,
            self.reserve_a_gpu: 0.3,
        }
        self.draw.choices(list(events), list(events.values()))[0]()
        self.world.settle()


def fussy(candidate):
    others = [holder for holder in candidate.holders if holder.owner != candidate.owner]
    is_barred = candidate.spec.time_limit_seconds and candidate.node.name == "n2"
    is_lonely = not (candidate.holders or candidate.spec.priority or candidate.node.name == "n0")
    return "no" if others or is_barred or is_lonely or len(candidate.holders) > 2 else None


# The quick seeds have quotas, preemption or neither, screening or none, and a filter.
@pytest.mark.parametrize("seed", seeds(18, quick={0, 3, 13, 17}))
def test_plans_are_the_same_without_the_fast_paths(seed):
    fleet = RandomFleet(seed) if seed < 16 else RandomFleet(seed - 16, [Filter("fussy", fussy)])
    for _ in range(STEPS):
        fleet.step()

        assert not fleet.scheduler.differences
    assert fleet.scheduler.placed > 5


def test_a_gang_that_waits_for_a_silent_node_does_not_preempt_one_job_without_end(monkeypatch):
    """In this fleet, the gang's nomination leaves its victim's GPU open."""
    # The random events lead there only if backfill holds a node's first GPUs.
    monkeypatch.setattr(start_estimate, "only_nearest_gpus", lambda *arguments: arguments[-1])
    fleet = RandomFleet(25)
    for _ in range(50):
        fleet.step()  # This raises if the loop never comes to rest.

    assert any(w.promised_nodes for w, _ in fleet.world.snapshot.workloads.values())
