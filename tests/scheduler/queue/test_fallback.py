"""What an unfinished roll-out does when old replicas go, or new ones fail."""

import pytest

OLD = {"gpus": 1, "command": ["old"], "env": {"VERSION": "old"}}


def running(world, service):
    """The index and revision of each replica that is not being stopped."""
    return sorted((r.index, r.revision) for r in world.get(service).replicas if not r.stop_cause)


def crash(world, service, revision, index=None):
    for replica in world.get(service).replicas:
        if replica.revision == revision and index in (None, replica.index):
            world.end_attempt(replica.attempt_id, 1)
    world.settle()


def fail_for(world, service, seconds, revision=1):
    for _ in range(seconds):
        crash(world, service, revision)
        world.advance(1)
    crash(world, service, revision)


def stable(world, nodes, replicas=1, **options):
    for name in nodes:
        world.add_node(name, 1)
    service = world.serve(**OLD | options, replicas=replicas)
    world.advance(5)
    return service


@pytest.mark.parametrize("new", [{"command": ["never-ready"], "gpus": 1}, {"gpus": 2}])
def test_the_last_old_replica_comes_back_with_its_own_spec_and_environment(world, new):
    service = stable(world, "ab")
    world.serve(**new, env={"VERSION": "new"})

    crash(world, service, 0)
    world.advance(10)

    start = world.starts[-1]
    assert (0, 0) in running(world, service)
    assert (start.command, start.environment.variables["VERSION"]) == (["old"], "old")
    assert len(start.claim.gpus) == 1


def test_an_old_replica_comes_back_under_a_quota_that_the_new_spec_exceeds(world):
    world.add_node("a", 4)
    world.configure(user_quotas={"root": {"gpus": 1}})
    service = stable(world, "")
    world.serve(gpus=2)

    crash(world, service, 0)
    world.advance(2)

    assert running(world, service) == [(0, 0)]


@pytest.mark.parametrize("how", ["lost", "drained"])
def test_an_old_replica_leaves_its_node_as_the_old_version(world, how):
    service = stable(world, "abc")
    (node,) = world.nodes_of(service)
    world.serve(gpus=1, command=["never-ready"])

    if how == "lost":
        world.silent.add(node)
    else:
        world.loop.fleet.drain(node, None)
    world.advance(130)

    ready = [r for r in world.get(service).replicas if r.ready_at]
    assert [(r.revision, r.parts[0].node == node) for r in ready] == [(0, False)]


def test_a_preempted_old_replica_comes_back_as_the_old_version(world):
    service = stable(world, "a", preemptible=True)
    world.serve(gpus=2, preemptible=True)
    job = world.submit(gpus=1, priority=5)
    assert running(world, service) == []

    world.exit(job)

    assert running(world, service) == [(0, 0)]


def test_a_replica_that_made_room_for_a_failure_comes_back_and_stays(world):
    service = stable(world, "ab", replicas=2)
    world.serve(gpus=1, replicas=2, command=["bad"])
    assert running(world, service) == [(0, 1), (1, 0)]

    crash(world, service, 1)
    assert running(world, service) == [(0, 0), (1, 0)]
    fail_for(world, service, 10)
    assert [start.command[0] for start in world.starts].count("bad") == 3
    restored = world.attempts_of(service)
    world.advance(100)

    assert (running(world, service), world.attempts_of(service)) == ([(0, 0), (1, 0)], restored)
    assert world.reason(service).startswith("roll-out stalled: replica 0 failed")
    world.add_node("c", 1)
    world.advance(10)
    assert (running(world, service), world.get(service).earlier_specs) == ([(0, 1), (1, 1)], {})


def test_a_version_that_fails_once_on_a_full_fleet_is_still_rolled_out(world):
    service = stable(world, "ab", replicas=2)
    world.serve(gpus=1, replicas=2, command=["unlucky"])

    crash(world, service, 1)
    world.advance(15)

    assert running(world, service) == [(0, 1), (1, 1)]


def test_each_version_backs_off_by_its_own_failures(world):
    service = stable(world, "ab")
    world.serve(gpus=1, command=["bad"])

    for _ in range(14):
        crash(world, service, 0)
        fail_for(world, service, 1)

    commands = [start.command[0] for start in world.starts]
    assert (commands.count("old"), commands.count("bad")) == (4, 4)  # at 0, 1, 3 and 7 s


def test_a_scale_up_gets_the_old_version_until_the_new_one_has_worked(world):
    service = stable(world, "abcd")
    world.serve(gpus=1, command=["never-ready"])

    world.scale(service, 3)

    assert running(world, service) == [(0, 0), (0, 1), (1, 0), (2, 0)]


def test_from_zero_the_new_version_is_tried_first_and_the_old_one_follows_its_failure(world):
    service = stable(world, "a")
    world.scale(service, 0)
    world.serve(gpus=1, command=["bad"])
    assert running(world, service) == [(0, 1)]

    crash(world, service, 1)

    assert running(world, service) == [(0, 0)]


def test_a_third_version_falls_back_to_the_first(world):
    service = stable(world, "ab")
    world.serve(gpus=1, command=["never-ready"])
    world.serve(gpus=1, command=["bad"])
    assert running(world, service) == [(0, 0), (0, 2)]

    crash(world, service, 0)
    fail_for(world, service, 3, revision=2)
    assert running(world, service) == [(0, 0)]
    world.serve(gpus=1, command=["good"])
    world.advance(5)
    assert running(world, service) == [(0, 3)]


def test_an_old_version_that_fits_nowhere_does_not_hold_up_the_new_one(world):
    service = stable(world, "a", node=["a"])
    world.serve(gpus=1, node=["b"])
    world.silent.add("a")
    world.advance(130)

    world.add_node("b", 1)

    assert running(world, service) == [(0, 1)]


def test_a_version_that_has_worked_restarts_as_itself_and_finishes_its_roll_out(world):
    service = stable(world, "abc", replicas=3)
    world.serve(gpus=1, replicas=3, command=["new"])
    world.advance(3)

    crash(world, service, 1, index=1)
    world.advance(15)

    assert [start.command[0] for start in world.starts[3:]] == ["new"] * 4
    assert running(world, service) == [(0, 1), (1, 1), (2, 1)]
