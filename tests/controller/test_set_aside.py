"""One item that fails spoils only itself."""

import pytest

from gim_storage import MAX_VALUE_BYTES, Write
from instance_manager import StorageError, Workload
from instance_manager.controller import loop, plan_apply
from instance_manager.controller.agents import registration, reports
from instance_manager.controller.agents.registration import Join
from instance_manager.controller.audit import set_aside_findings
from instance_manager.reconciler import reconciler
from instance_manager.scheduler import scheduler
from instance_manager.scheduler.cycle.backfill import Backfill
from instance_manager.state.tables import ARRAYS, ENVIRONMENTS, USAGE, WORKLOADS
from instance_manager.state.transactions import Transaction, merged
from tests.support.world import KEY, inventory


@pytest.fixture
def world(world):
    world.may_set_aside = True
    world.add_node("a", 2)
    return world


@pytest.fixture
def fail(monkeypatch):
    """Make a function raise for some of its calls. Returns the list of those calls."""

    def fail(owner, name, is_affected):
        real, failed = getattr(owner, name), []

        def failing(*arguments):
            if is_affected(*arguments):
                failed.append(arguments)
                raise ValueError("planted")
            return real(*arguments)

        monkeypatch.setattr(owner, name, failing)
        return failed

    return fail


def named(world):
    return [finding.subject for finding in set_aside_findings(world.snapshot, world.loop.set_aside)]


def is_first(workload):
    return workload.id == "1"


@pytest.mark.parametrize(
    "fault",
    [
        (scheduler, "diff_replicas", lambda snapshot, workload, *_: is_first(workload)),
        (plan_apply, "save", lambda record, draft, now: is_first(draft)),
    ],
    ids=["deciding", "writing"],
)
def test_a_workload_that_cannot_be_placed_takes_no_room_and_recovers(
    world, fail, monkeypatch, fault
):
    failed = fail(*fault)
    bad, good = world.queue(gpus=2), world.queue(gpus=2)
    world.advance(2)
    assert (world.nodes_of(bad), world.nodes_of(good)) == ([], ["a"])
    world.exit(good)

    world.advance(100)
    assert named(world) == [f"workload {bad}"]
    assert 5 <= len(failed) <= 10  # It is tried ever less often.
    monkeypatch.undo()
    world.advance(35)
    assert (world.nodes_of(bad), named(world)) == (["a"], [])


def test_a_failure_to_hold_room_for_a_workload_does_not_stop_those_behind_it(world, fail):
    fail(Backfill, "estimate", lambda backfill, pending: True)
    world.submit(gpus=1)
    blocked, behind = world.submit(gpus=2), world.submit(gpus=1)

    assert (named(world), world.nodes_of(behind)) == ([f"workload {blocked}"], ["a"])


def test_a_transaction_that_the_store_refuses_holds_up_none_in_its_batch(world, monkeypatch):
    save, huge = plan_apply.save, Transaction((Write("t", "k", bytes(MAX_VALUE_BYTES + 1)),))
    monkeypatch.setattr(
        plan_apply,
        "save",
        lambda record, draft, now: merged([save(record, draft, now), *[huge] * (draft.id == "3")]),
    )
    jobs = [world.queue(gpus=0.25) for _ in range(8)]
    world.settle()

    assert [job for job in jobs if not world.nodes_of(job)] == ["3"]
    (finding,) = set_aside_findings(world.snapshot, world.loop.set_aside)
    assert finding.subject == "workload 3"
    assert "error in scheduling" in finding.detail and "LimitExceeded" in finding.detail


def test_a_report_that_cannot_be_applied_is_kept_and_spoils_no_other(world, fail, monkeypatch):
    bad, good = world.submit(gpus=1), world.submit(gpus=1)
    fail(reports, "_tails", lambda workload, ended: is_first(workload))
    world.exit(bad)
    world.exit(good)
    assert (world.get(bad).state, world.get(good).state) == (Workload.RUNNING, Workload.SUCCEEDED)
    assert named(world) == [f"workload {bad}"]

    monkeypatch.undo()
    world.silent.add("a")  # An agent does not repeat a report.
    world.advance(2)
    assert world.get(bad).state == Workload.SUCCEEDED


def test_a_damaged_environment_holds_up_only_its_workload(world):
    bad, good = world.queue(gpus=1), world.queue(gpus=1)
    world.storage.update(ENVIRONMENTS.name, f"{bad}/0", b"\xff")
    world.settle()
    assert (world.get(bad).state, world.get(good).state) == (Workload.STARTING, Workload.RUNNING)
    assert named(world) == [f"workload {bad}"]
    world.cancel(bad)
    assert world.get(bad).state == Workload.CANCELLED


def test_a_damaged_array_holds_up_only_its_dependants(world):
    array, job = world.submit(array="0-1"), world.submit()
    stuck, free = world.queue(after=array), world.queue(after=job)
    world.storage.update(ARRAYS.name, array, b"\xff")
    world.exit(job)
    assert (world.nodes_of(stuck), world.nodes_of(free)) == ([], ["a"])
    assert named(world) == [f"workload {stuck}"]


def test_damaged_records_are_named_and_keep_the_loop_from_no_rest(world):
    job, waiting = world.submit(gpus=1), world.submit(gpus=8)
    world.storage.update(USAGE.name, "root/", b"\xff")
    world.storage.update(WORKLOADS.name, waiting, b"\xff")
    world.advance(5)
    world.exit(job)
    assert sorted(named(world)) == ["usage/root/", f"workloads/{waiting}"]


def test_a_node_that_cannot_be_stored_keeps_no_other_from_joining(world, fail):
    fail(registration, "_quarantine_faults", lambda node, now: node.name == "bad")
    refusals = world.loop.join_all([Join(name, KEY, inventory(name)) for name in ("bad", "good")])
    assert [bool(refusal) for refusal in refusals] == [True, False]
    assert sorted(world.snapshot.nodes) == ["a", "good"]


def test_an_instance_that_cannot_be_reconciled_is_tried_again(world, fail, monkeypatch):
    fail(reconciler, "follow_node", lambda instance, node, now: node.name == "bad")
    world.add_node("bad")
    world.add_node("good")
    key = world.snapshot.nodes["bad"].value.instance_id
    assert (named(world), len(world.snapshot.instances)) == ([f"instance {key}"], 2)
    monkeypatch.undo()
    world.advance(2)
    assert key in world.snapshot.instances


def test_an_activity_that_fails_as_a_whole_stops_no_other(world, fail):
    fail(loop, "settle_charges", lambda *_: True)
    before = world.loop.progress
    assert world.nodes_of(world.submit(gpus=1)) == ["a"]
    assert named(world) == ["task charging usage"]
    assert world.loop.progress > before


def test_a_loop_that_cannot_schedule_at_all_makes_no_progress(world, fail):
    fail(loop, "plan_transactions", lambda *_: True)
    before = world.loop.progress
    world.advance(100)
    assert world.loop.progress == before


def test_an_outage_of_the_store_is_nobodys_fault(world, monkeypatch):
    def commit(*_):
        raise StorageError("down")

    world.queue(gpus=1)
    monkeypatch.setattr(world.storage, "commit", commit)
    with pytest.raises(StorageError):
        world.loop.run_once()
    assert named(world) == []
