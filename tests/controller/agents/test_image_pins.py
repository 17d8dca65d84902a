import pytest

from instance_manager.common.capabilities import CONTAINERS
from instance_manager.common.errors import InvalidInput
from instance_manager.common.images.reference import parse_image
from instance_manager.controller.agents.assignments import assignments_for
from instance_manager.state.purge import purge_finished
from instance_manager.state.snapshot import claims_on
from instance_manager.state.tables import IMAGE_PINS
from instance_manager.state.transactions import commit_transactions
from instance_manager.v1.agent_pb2 import Assignment
from instance_manager.v1.workload_pb2 import Part, Workload
from tests.support.world import ADMIN, World

IMAGE = "localhost/app:1"
OLD, NEW = (f"sha256:{digit * 64}" for digit in "12")


class PullingWorld(World):
    """Its agents resolve tags, each to its own digest, and start nothing while they are `slow`."""

    def __init__(self, *nodes):
        super().__init__()
        self.resolves_to, self.slow = dict.fromkeys(nodes, OLD), set()
        for node in nodes:
            self.add_node(node, 2, capabilities=[CONTAINERS])

    def orders(self, node):
        return assignments_for(self.storage, self.snapshot, [node])[node].assignments

    def reports(self):
        reports = super().reports()
        for node, report in reports.items():
            for order, status in zip(self.orders(node), report.attempts, strict=True):
                if order.image and status.state == Part.ASSIGNED:
                    status.image_digest = "" if order.image_digest else self.resolves_to[node]
                    status.prepared = bool(order.image_digest) and node not in self.slow
        return reports

    def _start(self, status, order):
        node = order.environment.variables["GIM_NODE"]
        if order.image_digest and node not in self.slow:
            super()._start(status, order)

    def move_tag(self):
        self.resolves_to = dict.fromkeys(self.resolves_to, NEW)

    def started(self):
        return [order.image_digest for order in self.starts]

    def pins(self):
        return self.storage.get_all(IMAGE_PINS.name)[0]


@pytest.mark.parametrize("shape", [{"array": "0-3"}, {"replicas": 4}, {"nodes": 2, "replicas": 2}])
def test_nodes_that_resolve_a_tag_differently_run_one_image(shape):
    world = PullingWorld("a", "b")
    world.resolves_to["b"] = NEW
    world.submit(image=IMAGE, gpus=1, **shape)
    assert world.started() in ([OLD] * 4, [NEW] * 4)


def test_a_retry_keeps_the_digest_and_a_resubmit_resolves_again():
    world = PullingWorld("a")
    job = world.submit(image=IMAGE, retries=1)
    world.move_tag()
    world.restart()
    world.exit(job, 1)
    world.advance(30)
    world.exit(job, 1)
    assert world.get(job).ended[0].image_digest == OLD
    world.loop.workloads.resubmit(job, ADMIN, "")
    world.settle()
    assert world.started() == [OLD, OLD, NEW]


def test_a_service_keeps_its_digest_until_it_is_restarted():
    world = PullingWorld("a")
    service = world.serve(image=IMAGE)
    world.move_tag()
    world.serve(image=IMAGE, replicas=2)
    assert world.started() == [OLD, OLD]
    world.loop.workloads.restart(service, ADMIN)
    world.advance(120)
    assert [replica.image_digest for replica in world.get(service).replicas] == [NEW, NEW]
    assert len(world.pins()) == 2  # The first is kept for a roll-back.


def test_going_back_to_a_version_keeps_the_digest_that_its_replicas_run():
    world = PullingWorld("a")
    service = world.serve(image=IMAGE)
    world.move_tag()
    world.serve(image=IMAGE, command=["never-ready"])
    world.serve(image=IMAGE, replicas=2)
    world.advance(120)
    assert [replica.image_digest for replica in world.get(service).replicas] == [OLD, OLD]


def test_a_malformed_digest_is_not_stored():
    world = PullingWorld("a")
    world.resolves_to["a"] = "sha256:../../etc"
    world.submit(image=IMAGE)
    assert not world.pins()
    assert not world.starts


def test_a_digest_in_the_name_needs_no_resolving():
    world = PullingWorld("a")
    world.submit(image=f"{IMAGE}@{NEW}")
    assert world.started() == [NEW]
    assert not world.pins()


def test_a_malformed_name_is_refused_at_submit():
    with pytest.raises(InvalidInput, match="not an image's name"):
        PullingWorld("a").submit(image="localhost/App")


@pytest.mark.parametrize("shape", [{}, {"array": "0-1"}])
def test_a_digest_is_deleted_with_its_workload(shape):
    world = PullingWorld("a")
    world.cancel(world.submit(image=IMAGE, **shape))
    assert world.pins()
    while transactions := purge_finished(world.storage, world.clock.now + 1, 0):
        commit_transactions(world.storage, world.snapshot, transactions)
    assert not world.pins()


def test_a_gangs_parts_pull_side_by_side_and_its_lead_waits_for_them():
    world = PullingWorld("a", "b")
    world.slow = {"a", "b"}
    lead, follower = world.nodes_of(job := world.submit(image=IMAGE, nodes=2))
    world.slow = {follower}
    world.settle()
    for node in (lead, follower):
        (order,) = world.orders(node)
        assert (order.action, order.image, order.image_digest) == (Assignment.WAIT, IMAGE, OLD)
    world.slow = set()
    world.settle()
    assert world.get(job).state == Workload.RUNNING


def test_backfill_counts_a_time_limit_from_the_end_of_the_pull():
    world = PullingWorld("a")
    world.slow = {"a"}
    world.submit(image=IMAGE, time="60s", grace="0s")
    world.advance(100)
    world.slow = set()
    world.settle()
    assert claims_on(world.snapshot, "a")[0].ends_by == world.clock.now + 60


def test_a_long_pull_does_not_stall_a_rollout():
    world = PullingWorld("a")
    service = world.serve(image=IMAGE)
    world.slow = {"a"}
    world.serve(image=IMAGE, command=["never-ready"])
    world.advance(1_000)
    assert world.reason(service).startswith("rolling out")
    world.slow = set()
    world.advance(1_000)
    assert world.reason(service).startswith("roll-out stalled")


@pytest.mark.parametrize("holder", ["a", "b", "c"])
def test_a_node_that_holds_the_image_is_preferred(holder):
    world = World()
    for node in "abc":
        image = f"docker://{IMAGE}" if node == holder else "localhost/app:2"
        world.add_node(node, 2, capabilities=[CONTAINERS], image_keys=[parse_image(image).key])
    assert world.nodes_of(world.submit(image=IMAGE, gpus=1)) == [holder]
