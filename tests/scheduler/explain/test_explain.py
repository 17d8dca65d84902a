from instance_manager.cli.output.render import _plain
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.reservations import reserve
from instance_manager.scheduler.explain.pressure import PressureGauge
from instance_manager.scheduler.scheduler import cycle_of, explainer_of
from instance_manager.v1.queue_service_pb2 import CreateReservationRequest

ALICE, BOB = Caller("alice", is_admin=False), Caller("bob", is_admin=False)


def why(world, job):
    return explainer_of(world.scheduler(), world.snapshot, world.clock.now).explanation(
        world.get(job)
    )


def pressure(world):
    cycle = cycle_of(world.scheduler(), world.snapshot, now := world.clock.now)
    return _plain(PressureGauge().report(world.snapshot, cycle.usage, now, cycle.cache.delayed))


def test_why_gives_the_place_who_is_ahead_and_who_is_in_the_way(world):
    world.add_node("a", 2)
    x, y = world.submit(gpus=2, caller=ALICE), world.submit(gpus=1, caller=BOB)

    answer = why(world, world.submit(gpus=2, caller=BOB))

    assert (answer.position, answer.causes) == (2, ["1 node: 0 GPUs free, 2 needed"])
    assert [(o.id, o.owner, o.gpus) for o in (*answer.holders, *answer.ahead)] == [
        (x, "alice", 2),
        (y, "bob", 1),
    ]
    assert not answer.HasField("estimated_start")


def test_only_work_that_holds_what_a_job_lacks_is_in_its_way(world):
    world.add_node("a", 2)
    cpus = world.snapshot.nodes["a"].value.inventory.cpu_milli // 1000
    on_gpus, on_cpus = world.submit(gpus=2), world.submit(cpus=cpus - 1)
    plain = world.submit(memory="1G")

    def in_the_way(**need):
        holders = why(world, job := world.submit(**need)).holders
        world.cancel(job)
        return {holder.id for holder in holders}

    assert in_the_way(gpus=1, cpus=1, memory="1G") == in_the_way(gpus=0.5) == {on_gpus}
    assert in_the_way(cpus=2) == {on_cpus}
    assert in_the_way(gpus=1, cpus=2) == {on_gpus, on_cpus}
    assert in_the_way(exclusive=True) == {on_gpus, on_cpus, plain}


def test_why_estimates_the_start_and_offers_the_largest_smaller_request(world):
    for name, limit in {"a": "1h", "b": "2h", "c": "3h"}.items():
        world.add_node(name, 8)
        world.submit(gpu_uuids=f"{name}-0,{name}-1", time=limit, grace="0")

    answer = why(world, world.submit(gpus=8, nodes=2))

    assert answer.estimated_start == world.clock.now + 7200
    assert (answer.smaller_gpus, answer.smaller_nodes) == (6, 2)


def test_a_placed_replica_keeps_the_scores_that_chose_its_node(world):
    world.add_node("a", 1)
    world.add_node("b", 1, artifacts=["model"])

    (replica,) = world.get(world.serve(gpus=1, artifact="model")).replicas

    assert (replica.parts[0].node, dict(replica.scores)) == ("b", {"placement": 100, "locality": 5})


def test_pressure_gives_gflows_own_example(world):
    world.add_node("a", 2)
    world.submit(gpus=1, caller=ALICE, project="vision")
    world.submit(gpus=2, caller=ALICE, project="vision")
    world.submit(caller=BOB, hold=True)

    def group(name, queued, running, requested):
        return {"name": name, "queued": queued, "running": running, "requested_gpus": requested}

    assert pressure(world) == {
        "generated_at": world.clock.now,
        "version": world.snapshot.version,
        "total_gpus": 2,
        "available_gpus": [{"node": "a", "index": 1, "reason": None}],
        "unavailable_gpus": [{"node": "a", "index": 0, "reason": None}],
        "running_jobs": 1,
        "queued_jobs": 1,
        "held_jobs": 1,
        "queued_requested_gpus": 2,
        "running_allocated_gpus": 1,
        "blocked_reasons": {"JobHeldUser": 1, "Resources": 1},
        "users": [group("alice", 1, 1, 2), group("bob", 1, 0, 0)],
        "projects": [group("vision", 1, 1, 2)],
        "reservations_total": 0,
        "reservations_active": 0,
    }


def test_pressure_labels_each_wait_and_keeps_the_top_ten(world):
    world.configure(user_quotas={"bob": {"gpus": 0}})
    held = world.submit(gpus=4, hold=True)
    world.submit(start="+1h", after=held)
    world.submit(after=held)
    world.submit(gpus=1, caller=BOB)
    for number in range(12):
        world.submit(gpus=number % 3, project=f"p{number:02}")

    report = pressure(world)

    labels = {"BeginTime": 1, "Dependency": 1, "JobHeldUser": 1, "Quota": 1, "Resources": 12}
    assert (report["blocked_reasons"], report["queued_requested_gpus"]) == (labels, 13)
    assert [int(g["name"][1:]) for g in report["projects"]] == [2, 5, 8, 11, 1, 4, 7, 10, 0, 3]


def test_pressure_says_why_each_gpu_is_unavailable(world):
    world.add_node("a", [{}, {"foreign_pids": [333, 222], "foreign_bytes": 1}])
    world.add_node("b", 1, probe_error="the driver hangs")
    world.add_node("c", 1)
    for _ in range(2):
        world.submit(gpus=0.5, gpu_uuids="a-0")
    request = CreateReservationRequest(user="bob", gpus=1, duration_seconds=60, node="c")
    reserve(world.loop.cluster, request)

    report = pressure(world)

    assert [(gpu["node"], gpu["index"]) for gpu in report["available_gpus"]] == [("a", 0)]
    reasons = ["unmanaged(pid=222,333)", "nvml_query_failed", "reserved(r1)"]
    assert [gpu["reason"] for gpu in report["unavailable_gpus"]] == reasons
    assert (report["running_allocated_gpus"], report["reservations_active"]) == (2, 1)
