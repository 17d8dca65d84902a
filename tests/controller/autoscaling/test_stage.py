import pytest

from instance_manager.common.errors import InvalidInput
from instance_manager.controller.commands.rollback import roll_back
from instance_manager.scheduler.demand import PendingDemand
from instance_manager.server.metrics import autoscaling_gauges
from instance_manager.state.events import latest_events
from instance_manager.v1.gateway_service_pb2 import GatewayReport, ServiceLoad
from instance_manager.v1.workload_pb2 import Workload
from tests.support.world import ADMIN

POLICY = {"min": 0, "max": 8, "target": 2, "idle_after": "20s"}


def serve(world, policy=(), **options):
    return world.serve(**{"port": True, "gpus": 1, "autoscale": POLICY | dict(policy), **options})


def report(world, service, in_flight=0, waiting=0, gateway="one"):
    load = ServiceLoad(
        in_flight=in_flight, mean_in_flight=in_flight, waiting=waiting, mean_waiting=waiting
    )
    services = {service: load} if in_flight or waiting else {}
    gateways = world.loop.gateways
    gateways.note_table(world.snapshot.version)
    gateways.report(gateways.join(gateway), GatewayReport(version=1, services=services))


def run(world, service, seconds, gateways=("one",), **load):
    """Returns the count after so many seconds in which each gateway reports this load."""
    for _ in range(seconds):
        for gateway in gateways:
            report(world, service, gateway=gateway, **load)
        world.advance(1)
    return world.get(service).spec.replicas


def test_load_is_summed_over_gateways_and_a_steady_one_commits_nothing(world):
    world.add_node("a", 8)
    service = serve(world)
    assert run(world, service, 12, ("one", "two"), in_flight=2, waiting=1) == 3
    assert world.get(service).last_scaling.reason == "the load rose to 6.0, with a target of 2"
    version = world.snapshot.version
    run(world, service, 10, ("one", "two"), in_flight=3)
    assert world.snapshot.version == version


def test_a_waiting_request_wakes_a_service_with_no_time_passing(world):
    world.add_node("a", 1)
    service = serve(world)
    assert (run(world, service, 25), world.get(service).state) == (0, Workload.IDLE)
    report(world, service, waiting=1)
    world.settle()
    assert world.get(service).ready_replicas == 1


@pytest.mark.parametrize("gpus", [1, 3])
def test_a_request_waits_for_the_last_replica_to_stop_only_if_there_is_no_other_room(world, gpus):
    world.add_node("a", gpus)
    service = serve(world)
    world.obeys_stop = False
    assert run(world, service, 25) == 0

    run(world, service, 1, waiting=1)

    assert world.get(service).ready_replicas == (gpus > 1)
    demand, asked = PendingDemand(world.scheduler()), []
    demand.update(world.snapshot, world.clock.now)
    demand.offer(asked.append)
    assert not asked
    run(world, service, 25)
    run(world, service, 1, waiting=1)
    assert len(world.get(service).replicas) == min(gpus, 2)
    world.obeys_stop = True
    run(world, service, 3, waiting=1)
    assert (len(world.get(service).replicas), world.get(service).ready_replicas) == (1, 1)


def test_the_count_is_held_while_no_gateway_reports(world):
    world.add_node("a", 4)
    service = serve(world, replicas=3)
    run(world, service, 1)
    world.advance(700)
    assert (run(world, service, 15), run(world, service, 10)) == (3, 0)


def test_the_count_rises_but_does_not_fall_while_one_gateway_is_silent(world):
    world.add_node("a", 4)
    service = serve(world, {"idle_after": "8s"})
    run(world, service, 1, ("one", "two"))
    assert run(world, service, 25) == 1
    assert run(world, service, 3, in_flight=8) == 2


def test_a_new_leader_begins_the_quiet_time_again(world):
    world.add_node("a", 4)
    service = serve(world, replicas=3)
    run(world, service, 15)
    world.restart()
    assert (run(world, service, 15), run(world, service, 10)) == (3, 0)


def test_a_service_with_room_for_only_some_replicas_runs_those(world):
    world.add_node("a", 3)
    found = world.get(serve(world, replicas=8))
    assert (found.state, found.ready_replicas) == (Workload.RUNNING, 3)


def test_min_replicas_still_start_together(world):
    world.add_node("a", 3)
    found = world.get(serve(world, replicas=8, min_replicas=4))
    assert (found.state, len(found.replicas)) == (Workload.QUEUED, 0)


def test_apply_keeps_the_count_within_its_new_limits(world):
    world.add_node("a", 8)
    service = world.serve(port=True, gpus=1, replicas=5)
    attempts = world.attempts_of(service)
    assert world.get(serve(world)).spec.replicas == 5
    version = world.snapshot.version
    assert (world.get(serve(world, replicas=2)).spec.replicas, world.snapshot.version) == (
        5,
        version,
    )
    assert world.attempts_of(service) == attempts
    found = world.get(serve(world, {"max": 3}))
    assert (found.spec.replicas, found.last_scaling.reason) == (3, "its limits changed")
    assert world.get(serve(world, {"min": 4})).spec.replicas == 4
    found = world.get(world.serve(port=True, gpus=1, replicas=2))
    assert (found.spec.replicas, found.HasField("last_scaling")) == (2, False)


def test_a_count_set_by_hand_is_in_bounds_and_stands_for_a_while(world):
    world.add_node("a", 8)
    service = serve(world)
    run(world, service, 15)
    with pytest.raises(InvalidInput, match="from 0 to 8"):
        world.scale(service, 9)
    world.scale(service, 5)
    assert world.get(service).last_scaling.reason == "set by root"
    assert (run(world, service, 15), run(world, service, 10)) == (5, 0)


def test_a_crash_loop_does_not_raise_the_count(world):
    world.add_node("a", 8)
    service = serve(world)
    for _ in range(20):
        if world.get(service).replicas:
            world.exit(service, 1)
        assert run(world, service, 2, waiting=100) == 1
    # Once a replica has stayed ready for a minute, it is trusted again.
    assert run(world, service, 100, in_flight=100) == 8


def test_a_quick_ramp_makes_few_events(world):
    world.add_node("a", 32)
    service = serve(world, {"max": 32})
    counts = {run(world, service, 1, in_flight=2 * second) for second in range(40)}
    scaled = [e for e in latest_events(world.storage, True) if e.action.startswith("scaled")]
    assert (len(counts) > 25, len(scaled)) == (True, 5)


def test_a_burst_preempts_training_which_resumes_when_it_has_passed(world):
    world.add_node("a", 4)
    service = serve(world, {"min": 1}, priority=10)
    jobs = [world.submit(gpus=1, preemptible=True) for _ in range(3)]

    def running():
        return sum(world.get(job).state == Workload.RUNNING for job in jobs)

    assert running() == 3
    run(world, service, 12, in_flight=6)
    assert (world.get(service).ready_replicas, running()) == (3, 1)
    run(world, service, 30)
    assert (world.get(service).ready_replicas, running()) == (1, 3)
    assert not any(replica.failures for job in jobs for replica in world.get(job).replicas)


@pytest.mark.parametrize(("load", "quota", "victims"), [(6, 9, 2), (99, 9, 3), (99, 3, 2)])
def test_a_burst_preempts_for_all_its_replicas_within_one_grace_period(world, load, quota, victims):
    for name in "ab":
        world.add_node(name, 2)
    world.configure(project_quotas={"chat": {"gpus": quota}})
    service = serve(world, {"min": 1}, priority=10, project="chat")
    jobs = [world.submit(gpus=1, preemptible=True) for _ in range(3)]
    run(world, service, 10, in_flight=1)

    world.obeys_stop = False
    run(world, service, 10, in_flight=load)

    assert sum(bool(world.get(job).replicas[0].stop_cause) for job in jobs) == victims
    world.obeys_stop = True
    world.settle()
    assert world.get(service).ready_replicas == 1 + victims


def test_an_update_and_its_rollback_keep_the_count(world):
    world.add_node("a", 8)
    service = serve(world)
    assert run(world, service, 12, in_flight=6) == 3
    serve(world, command=["never-ready"])
    roll_back(world.loop.cluster, service, ADMIN)
    assert (list(world.get(service).spec.command), world.get(service).spec.replicas) == (
        ["work"],
        3,
    )


def test_the_metrics_give_the_count_and_the_load(world):
    world.add_node("a", 2)
    run(world, serve(world), 12, in_flight=5, waiting=1)
    gauges = autoscaling_gauges(world.snapshot, world.loop.autoscaler.services, world.loop.gateways)
    found = {sample.labels["state"]: sample.value for gauge in gauges for sample in gauge.samples}
    assert found == {"wanted": 3, "ready": 2, "max": 8, "in_flight": 5, "waiting": 1}
