"""Every field has a limit, and what is past one is refused or mended."""

import math
import random

import pytest
from google.protobuf.message_factory import GetMessageClass

from instance_manager import InvalidInput
from instance_manager.state.limits.check import is_quick_to_check, within_limits
from instance_manager.state.limits.fields import LIMITS
from instance_manager.state.limits.rules import FLAG, NESTED, Many
from instance_manager.state.specs import check_environment, checked_spec
from instance_manager.v1.agent_pb2 import AttemptStatus, Heartbeat, Report
from instance_manager.v1.instance_service_pb2 import DeleteInstancesRequest
from instance_manager.v1.workload_pb2 import Environment, WorkloadSpec
from instance_manager.v1.workload_service_pb2 import SubmitRequest
from tests.support.protos import request_fields, services
from tools.fuzz_rpcs.hostile import add_unknown_field, is_map, is_repeated, spoil

FIELDS = {
    name: field
    for name, field in request_fields(services()).items()
    if not field.containing_type.GetOptions().map_entry
}
RULES = {
    f"{kind.DESCRIPTOR.full_name}.{name}": rule
    for kind, rules in LIMITS.items()
    for name, rule in rules.items()
}


def test_every_field_of_every_request_has_a_rule_and_every_rule_a_field():
    assert sorted(FIELDS.keys() - RULES.keys()) == [], "add these to state/limits/fields/"
    assert sorted(RULES.keys() - FIELDS.keys()) == []


def test_each_rule_suits_the_type_of_its_field():
    for name, field in FIELDS.items():
        rule, message = RULES[name], GetMessageClass(field.containing_type)()
        each = rule.each if isinstance(rule, Many) else rule
        if isinstance(rule, Many):
            assert (is_map(field), is_repeated(message, field)) == (bool(rule.keys), not rule.keys)
        assert (each is FLAG) == (field.type == field.TYPE_BOOL), name
        assert each is not NESTED or field.message_type, name
        if field.type in (field.TYPE_DOUBLE, field.TYPE_FLOAT):
            assert not any(map(each.holds, (math.nan, math.inf, -math.inf))), name


def test_a_hostile_message_is_refused_or_comes_out_within_its_limits():
    rng, outcomes = random.Random(1), set()
    for kind in LIMITS:
        for _ in range(15):
            spoil(message := kind(), rng, 300)
            before = message.SerializeToString(deterministic=True)
            try:
                mended = within_limits(message)
            except InvalidInput as error:
                assert len(str(error)) < 200
                assert kind not in (Report, Heartbeat, AttemptStatus)
                outcomes.add("refused")
                continue
            assert within_limits(mended) is mended
            assert message.SerializeToString(deterministic=True) == before
            outcomes.add("kept" if mended is message else "mended")
    assert outcomes == {"refused", "kept", "mended"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"lease_seconds": math.nan}, "1 second to 1 day"),  # A job does not use it.
        ({"start_at": math.inf}, "start time"),
        ({"kind": 7}, "kind is unknown"),
        ({"kind": "SERVICE", "name": "a", "replicas": 0, "nodes": 2**32 - 1}, "at most 2,000"),
        ({"replicas": 2_000, "resources": {"gpus": 17}}, "GPUs may be at most 32,000"),
        ({"pool": "secret" * 200}, "`pool` must be at most 1,024 characters long$"),
        ({"node_labels": {"secret" * 200: ""}}, "each key of `node_labels` must be at most 1,024"),
        ({"resources": {"gpu_models": ["a"] * 257}}, "`resources.gpu_models` may have at most 256"),
        ({"dependencies": [{}, {"workload": "secret" * 999}]}, r"`dependencies\[1\].workload`"),
    ],
)
def test_a_refusal_names_the_field_and_its_limit_but_not_its_value(fields, words):
    with pytest.raises(InvalidInput, match=words) as refusal:
        checked_spec(WorkloadSpec(command=["work"], **fields))
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"kind": "LEASE", "error": "err"}, "a lease runs nothing"),
        ({"command": ["work"], "project": "a\0"}, "holds a NUL"),
        ({"command": ["work"], "drain_seconds": 0}, "are for a service with a port"),
        ({"command": ["work"], "readiness": {}}, "only a service has a readiness check"),
    ],
)
def test_a_rule_applies_if_any_of_its_fields_is_set_even_to_nothing(fields, words):
    with pytest.raises(InvalidInput, match=words):
        checked_spec(WorkloadSpec(**fields))


def test_unknown_fields_are_kept_and_count_towards_sizes():
    add_unknown_field(spec := WorkloadSpec(command=["work"]), 200_000)
    assert checked_spec(spec).ByteSize() > 200_000
    add_unknown_field(spec.resources, 200_000)
    add_unknown_field(environment := Environment(), 2**20)

    with pytest.raises(InvalidInput, match="256 KiB"):
        checked_spec(spec)
    with pytest.raises(InvalidInput, match="1 MiB"):
        check_environment(environment)


def test_only_requests_with_many_entries_to_read_are_slow_to_check():
    assert is_quick_to_check(SubmitRequest(submissions=[{}] * 10_000))
    assert is_quick_to_check(DeleteInstancesRequest(instance_ids=["a"] * 10))
    assert not is_quick_to_check(DeleteInstancesRequest(instance_ids=["a"] * 10_000))
