import importlib
import random
from collections import Counter

import grpc
import pytest

import instance_manager as gim
from instance_manager.common.channels import call_metadata
from instance_manager.common.credentials import load_credentials
from instance_manager.state.instances.lifecycle import TRANSITIONS
from instance_manager.v1 import instance_pb2, instance_service_pb2
from tests.support.slow import slow_on_redis

pytestmark = pytest.mark.ray


def rays(module):
    prefix = "core.generated" if "pb2" in module else "autoscaler.v2.instance_manager"
    return importlib.import_module(f"ray.{prefix}.{module}")


def statuses(manager):
    state = manager.get_instance_manager_state(None).state
    return Counter(instance.status for instance in state.instances)


def test_the_transition_table_is_rays():
    assert rays("common").InstanceUtil.get_valid_transitions() == TRANSITIONS


def test_every_field_and_enum_value_of_rays_has_the_same_name_number_and_type():
    def layout(message):
        fields = {(f.name, f.number, f.type, f.has_presence) for f in message.fields}
        values = {
            (f.name, v.name, v.number)
            for f in message.fields
            if f.enum_type
            for v in f.enum_type.values
        }
        inner = {(m.name, entry) for m in message.nested_types for entry in layout(m)}
        return fields | values | inner

    files = (instance_pb2.DESCRIPTOR, instance_service_pb2.DESCRIPTOR)
    ours = {name: message for file in files for name, message in file.message_types_by_name.items()}
    theirs = dict(rays("instance_manager_pb2").DESCRIPTOR.message_types_by_name)
    del theirs["LaunchRequest"]  # No call carries it.

    for name, message in theirs.items():
        assert layout(message) <= layout(ours[name]), name


def test_our_own_fields_survive_a_trip_through_ray():
    ours = gim.Instance(instance_id="a", registered=True)

    theirs = rays("instance_manager_pb2").Instance.FromString(ours.SerializeToString())

    assert gim.Instance.FromString(theirs.SerializeToString()) == ours


def test_reads_return_the_callers_class_with_our_own_fields_kept(storage):
    message = rays("instance_manager_pb2").Instance
    ours, theirs = gim.InstanceStorage("c", storage), gim.InstanceStorage("c", storage, message)
    version = ours.upsert_instance(gim.Instance(instance_id="a", registered=True)).version

    read = [theirs.get_instances(ids)[0]["a"] for ids in ([], ["a"])]
    theirs.upsert_instance(read[1])

    assert [(type(instance), instance.version) for instance in read] == [(message, version)] * 2
    assert ours.get_instances()[0]["a"].registered


@slow_on_redis
def test_random_operations_give_the_same_results_as_rays_instance_storage(storage):
    ours = gim.InstanceStorage("c", storage)
    theirs = rays("instance_storage").InstanceStorage("c", rays("storage").InMemoryStorage())
    sides = ((ours, gim.Instance), (theirs, rays("instance_manager_pb2").Instance))
    outcomes = Counter()

    def operation(draw, store, message):
        found, version = store.get_instances()
        ids = draw.sample("abcde", draw.randrange(4))
        made = [message(instance_id=i, status=draw.randrange(4), version=7) for i in ids or "a"]
        expected = draw.choice([None, version, version, version - 1, 0])
        held = found.get(made[0].instance_id)
        entry = draw.choice([None, -1, 0, held.version if held else 1])
        match draw.randrange(4):
            case 0:
                return tuple(store.batch_upsert_instances(made[: len(ids)], expected))
            case 1:
                return tuple(store.upsert_instance(made[0], entry, expected))
            case 2:
                return tuple(store.batch_delete_instances(ids, expected))
        found, version = store.get_instances(ids, set(draw.sample(range(4), draw.randrange(3))))
        return "read", version, {key: i.SerializeToString() for key, i in found.items()}

    for seed in range(600):
        mine, rays_result = (operation(random.Random(seed), *side) for side in sides)
        assert mine == rays_result, seed
        outcomes[mine[0]] += 1
    assert min(outcomes[kind] for kind in (True, False, "read")) > 50


@pytest.mark.parametrize("whose_manager", ["rays", "rays over our instances", "ours"])
def test_rays_reconciler_scales_a_fleet_and_survives_a_restart(storage, whose_manager):
    from ray.autoscaler.v2.instance_manager.subscribers import cloud_instance_updater

    from tests.support.ray import Cloud, config, reconcile

    def start():
        launcher = [cloud_instance_updater.CloudInstanceUpdater(cloud)]
        if whose_manager == "ours":
            return gim.InstanceManager(gim.InstanceStorage("c", storage), launcher, replay=False)
        if whose_manager == "rays":
            instances = rays("instance_storage").InstanceStorage("c", storage)
        else:
            instances = gim.InstanceStorage("c", storage, rays("instance_manager_pb2").Instance)
        return rays("instance_manager").InstanceManager(instances, launcher)

    cloud = Cloud()
    manager = start()
    for _ in range(4):
        reconcile(manager, cloud, config(3))
    assert statuses(manager) == {gim.Instance.RUNNING: 4}

    manager = start()
    assert statuses(manager) == {gim.Instance.RUNNING: 4}
    del cloud.machines["machine-1"]
    for _ in range(4):
        reconcile(manager, cloud, config(3))
    assert statuses(manager) == {gim.Instance.RUNNING: 4, gim.Instance.TERMINATED: 1}
    assert cloud.launched == 4


@pytest.mark.parametrize(("replay", "launched"), [(False, 1), (True, 2)])
def test_rays_subscriber_launches_again_after_a_restart_unless_replay_is_off(replay, launched):
    from ray.autoscaler.v2.instance_manager.subscribers import cloud_instance_updater

    from tests.support.ray import Cloud, config, reconcile

    storage, cloud = gim.InMemoryStorage(), Cloud()
    launcher = [cloud_instance_updater.CloudInstanceUpdater(cloud)]
    for _ in range(2):
        manager = gim.InstanceManager(gim.InstanceStorage("c", storage), launcher, replay=replay)
        assert statuses(manager)[gim.Instance.REQUESTED] == min(cloud.launched, 1)
        while not cloud.launched:
            reconcile(manager, cloud, config(1))

    assert cloud.launched == launched


def test_rays_own_stub_calls_the_server_with_a_token(shared_site):
    messages = rays("instance_manager_pb2")
    token = call_metadata(load_credentials(shared_site.credentials))
    metadata = (*token, ("gim-cluster-id", "ray-1"))
    event = messages.InstanceUpdateEvent(instance_id="a", new_instance_status="QUEUED", upsert=True)

    with grpc.insecure_channel(shared_site.address) as channel:
        stub = rays("instance_manager_pb2_grpc").InstanceManagerServiceStub(channel)
        get = messages.GetInstanceManagerStateRequest()
        seen = stub.GetInstanceManagerState(get, metadata=metadata).state.version
        update = messages.UpdateInstanceManagerStateRequest(expected_version=seen, updates=[event])
        codes = [
            stub.UpdateInstanceManagerState(update, metadata=metadata).status.code for _ in "12"
        ]
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            stub.GetInstanceManagerState(get)

    assert codes == [messages.OK, messages.VERSION_MISMATCH]
    assert [i.instance_id for i in shared_site.client().instances(cluster="ray-1")] == ["a"]
