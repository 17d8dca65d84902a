"""Nothing that is accepted can grow past what the store, or a reply, can hold."""

import pytest

from gim_storage import MAX_VALUE_BYTES, MAX_WRITES
from instance_manager import Instance, InstanceUpdateEvent, InvalidInput, Workload, WrongState
from instance_manager.controller.commands import tokens
from instance_manager.state.events import SYSTEM, latest_events
from instance_manager.state.instances.lifecycle import HISTORY_LENGTH, apply_event
from instance_manager.state.limits import records
from instance_manager.state.limits.check import within_limits
from instance_manager.state.limits.maxima import MAX_GPUS_PER_WORKLOAD, MAX_PARTS
from instance_manager.state.tables import WORKLOADS, Record, copy_of
from instance_manager.state.workload_lifecycle import conclude, save
from instance_manager.v1.cluster_pb2 import Token
from instance_manager.v1.readings_pb2 import UsageSummary
from instance_manager.v1.workload_pb2 import Part, Replica, WorkloadSpec
from instance_manager.v1.workload_service_pb2 import UpdateWorkloadRequest
from tests.support.cloud import CloudWorld, pool
from tests.support.world import ADMIN

MIB = 2**20
WIDE = "\U00020000"  # a letter of four bytes
LONG_COMMAND = ["work", "x" * 254 * 2**10]
LARGEST_USAGE = UsageSummary(**dict.fromkeys(UsageSummary.DESCRIPTOR.fields_by_name, 2**50))


def actions(world):
    return [event.action for event in latest_events(world.storage, True)]


def test_a_service_is_not_applied_again_while_too_many_earlier_specs_still_run(world):
    world.add_node("a")
    world.obeys_stop = False

    def apply(count):  # Each apply adds a replica, which is never ready and never stops.
        command = ["never-ready", str(count), LONG_COMMAND[1]]
        return world.serve(command=command, replicas=count, min_replicas=1)

    with pytest.raises(InvalidInput, match="2 MiB of earlier specs"):
        for count in range(1, 66):
            service = apply(count)
    assert count == 10
    assert world.get(service).ByteSize() < 3 * MIB

    world.obeys_stop = True
    world.settle()
    assert world.get(apply(count)).spec.replicas == count


def test_a_service_cannot_be_scaled_to_more_gpus_than_its_record_can_name(world):
    service = world.serve(gpus=128)
    world.scale(service, 250)
    with pytest.raises(InvalidInput, match="32,000"):
        world.scale(service, 251)


def largest_attempts(count, state, **fields):
    """With the most GPUs, and the longest names and texts, that the limits allow."""
    gpus = [{"uuid": "u" * 128, "memory_bytes": 2**50}] * (MAX_GPUS_PER_WORKLOAD // MAX_PARTS)
    claim = {"cpu_milli": 2**50, "memory_bytes": 2**50, "gpus": gpus}
    part = Part(node=WIDE * 128, claim=claim, state=state, detail=WIDE * 500, ports=[65_535] * 2)
    attempt = Replica(parts=[part], scores={f"scorer {n}": 1 for n in range(10)}, **fields)
    if state == Part.ENDED:
        attempt.exit.reason = attempt.parts[0].exit.reason = WIDE * 500
        attempt.parts[0].usage.CopyFrom(LARGEST_USAGE)
    for index in range(count):
        attempt.index, attempt.attempt_id = index, f"{state}{fields.get('placed_at')}-{index:012}"
        yield attempt


def saved(record, draft):
    write = next(w for w in save(record, draft, 1).writes if w.key == draft.id and w.value)
    assert len(write.value) < MAX_VALUE_BYTES - 3 * MIB  # The rest is for specs and victims.
    return Record(WORKLOADS.decode(write.value, 1).value, 1)


def test_the_largest_service_fits_with_successors_and_ended_attempts_and_can_end():
    spec = WorkloadSpec(kind="SERVICE", name="web", replicas=MAX_PARTS, nodes=1)
    record = Record(Workload(id="1", spec=spec), 1)
    draft = copy_of(record.value)
    draft.ended.extend(largest_attempts(MAX_PARTS, Part.ENDED, stop_cause="FAILURE"))
    draft.replicas.extend(largest_attempts(MAX_PARTS, Part.RUNNING, placed_at=1))
    draft.replicas.extend(largest_attempts(500, Part.RUNNING, placed_at=2))
    assert draft.ByteSize() > MAX_VALUE_BYTES
    record = saved(record, draft)
    assert all(len(replica.parts[0].claim.gpus) == 16 for replica in record.value.replicas)

    draft = copy_of(record.value)
    draft.replicas.extend(largest_attempts(MAX_PARTS, Part.ASSIGNED, placed_at=3))
    with pytest.raises(WrongState, match="no room for more attempts"):
        save(record, draft, 1)

    conclude(draft := copy_of(record.value), Workload.CANCELLED, "")
    for replica in draft.replicas:
        replica.parts[0].state, replica.parts[0].exit.reason = Part.ENDED, WIDE * 500
        replica.parts[0].usage.CopyFrom(LARGEST_USAGE)
    ended = saved(record, draft).value
    assert ended.state == Workload.CANCELLED and ended.ByteSize() < 4 * MIB


def test_long_details_of_many_replicas_are_shortened_once_and_the_loop_rests(world):
    world.add_node("a")
    job = world.submit(replicas=MAX_PARTS)
    for status in world.attempts["a"].values():
        status.detail = WIDE * 500
    world.settle()

    assert world.get(job).ByteSize() < MIB
    assert world.get(job).replicas[0].parts[0].detail == WIDE * 32


def test_ended_attempts_of_earlier_revisions_keep_only_their_lead_if_they_are_too_many():
    workload = Workload(revision=9)
    for index, revision in enumerate((1, 2, 3, 9)):
        workload.ended.add(index=index, revision=revision, parts=[{"node": WIDE * 128}] * 2_000)
    records.shrink(workload)
    assert [len(replica.parts) for replica in workload.ended] == [1, 1, 1, 2_000]


@pytest.fixture
def small_commits(monkeypatch):
    """A commit holds 9 MiB, so that a test need not fill 64."""
    monkeypatch.setattr("gim_storage._limits.MAX_COMMIT_BYTES", 9 * MIB)


@pytest.mark.usefixtures("small_commits")
def test_an_array_that_has_outgrown_a_commit_can_be_updated_and_cancelled(world):
    array = world.submit(array="1-50", gpus=1)
    members = world.get(array).members
    for member in members:
        (grown := copy_of(world.get(member))).ended.add(stop_cause="EVICTED")
        grown.ended[0].exit.reason = LONG_COMMAND[1]
        world.storage.commit([WORKLOADS.put(member, grown)])

    world.loop.workloads.update(UpdateWorkloadRequest(workload=array, held=True), ADMIN)
    assert {world.get(member).state for member in members} == {Workload.HELD}
    world.cancel(array)
    assert {world.get(member).state for member in members} == {Workload.CANCELLED}
    assert actions(world) == ["cancelled", "held set to True", "submitted"]


def test_an_array_can_be_cancelled_while_its_members_keep_changing(world, monkeypatch):
    array = world.submit(array="1-5", gpus=1)

    commit = world.storage.commit

    def commit_after_a_member_has_changed(*arguments):
        live = world.snapshot.workloads
        if len(live) > 1:
            commit([WORKLOADS.put(min(live), live[min(live)].value)])
        return commit(*arguments)

    monkeypatch.setattr(world.storage, "commit", commit_after_a_member_has_changed)
    assert world.loop.workloads.cancel(array, ADMIN).state == Workload.CANCELLED
    assert not world.snapshot.workloads
    assert actions(world) == ["cancelled", "submitted"]


@pytest.mark.usefixtures("small_commits")
def test_a_node_with_more_work_than_a_commit_holds_can_be_removed(world):
    world.add_node("a")
    jobs = [world.queue(command=LONG_COMMAND) for _ in range(40)]
    world.settle()
    world.silent.add("a")
    world.advance(30)

    world.loop.fleet.remove("a")

    assert not world.snapshot.nodes
    assert {world.get(job).state for job in jobs} == {Workload.QUEUED}


@pytest.mark.usefixtures("small_commits")
def test_a_machine_with_more_work_than_a_commit_holds_can_vanish():
    world = CloudWorld(pool())
    first = world.submit(gpus=1)
    jobs = [world.queue(command=LONG_COMMAND) for _ in range(40)]
    world.settle()
    (node,) = {name for job in jobs for name in world.nodes_of(job)}

    del world.cloud.machines[world.machine_of(first)]
    world.skip(400, step=40)

    assert world.snapshot.instances[node].value.status == Instance.TERMINATED
    assert node not in {name for job in jobs for name in world.nodes_of(job)}


@pytest.mark.usefixtures("small_commits")
def test_more_work_than_a_commit_holds_can_be_preempted(world):
    world.add_node("a", 1)
    jobs = [world.queue(command=LONG_COMMAND, gpus=0.025, preemptible=True) for _ in range(40)]
    world.settle()

    assert world.nodes_of(world.submit(gpus=1, priority=1)) == ["a"]
    assert len(world.starts) == len(jobs) + 1  # None started again in between.


def test_an_outside_autoscalers_record_fits_a_reply_however_long_its_history():
    event = InstanceUpdateEvent(instance_id="i", upsert=True, details=WIDE * 100_000)
    event.instance_type = event.launch_request_id = event.cloud_instance_id = WIDE * 4_096
    event, instance = within_limits(event), None
    for turn in range(HISTORY_LENGTH + 1):
        event.new_instance_status = (Instance.QUEUED, Instance.REQUESTED)[turn % 2]
        instance = apply_event(instance, event, 0)
    assert 3 * MIB < instance.ByteSize() < 4 * MIB


def test_there_are_never_more_tokens_than_one_commit_can_revoke(world, monkeypatch):
    assert 2 * tokens.MAX_TOKENS < MAX_WRITES  # a deletion and an event for each
    monkeypatch.setattr(tokens, "MAX_TOKENS", 2)

    def create(actor):
        tokens.create_token(world.loop.cluster, Token(name="ada", role=Token.USER), actor)

    create("root")
    create("root")
    with pytest.raises(InvalidInput, match="2 tokens already"):
        create("root")
    create(SYSTEM)
