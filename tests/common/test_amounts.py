import pytest

from instance_manager import InvalidInput
from instance_manager.common.amounts import NOTHING, Amounts, amounts_of, parse_resources, total
from instance_manager.v1.node_pb2 import Inventory
from instance_manager.v1.workload_pb2 import Claim, Resources


@pytest.mark.parametrize("message_type", [Resources, Claim, Inventory])
def test_every_kind_survives_a_trip_through_each_message(message_type):
    amounts, message = Amounts(1, 2, (("fpga", 3), ("rdma", 4))), message_type()

    amounts.write_to(message)

    assert amounts_of(message) == amounts


@pytest.mark.parametrize(
    "make",
    [Amounts, lambda n: Amounts(0, n), lambda n: Amounts(named=(("fpga", n),))],
    ids=["cpus", "memory", "named"],
)
def test_arithmetic_counts_every_kind(make):
    two, three, five = map(make, (2, 3, 5))

    assert total([two, three]) == five
    assert five.minus(two) == three
    assert two.minus(five) == make(0)
    assert five.capped_at(two) == two.capped_at(five) == two
    assert five.capped_at(NOTHING) == make(0)
    assert five.covers(five)
    assert not two.covers(five)
    assert not NOTHING.covers(two)


@pytest.mark.parametrize("given", ["a=1\x1c, b/c.d=0", ["a=1", "b/c.d=0"], {"a": 1, "b/c.d": "0"}])
def test_named_resources_are_text_a_list_or_a_mapping(given):
    assert parse_resources(given) == {"a": 1, "b/c.d": 0}


@pytest.mark.parametrize(
    "given",
    [
        *("", "fpga", "fpga=", "=1", "fpga=-1", "fpga=0.5", "fpga=2G", "fpga=1,fpga=1", "fpga=1,"),
        *("fpga:2", "1a=1", "Memory=1", f"{'a' * 64}=1", f"a={10**15 + 1}", {"a": True}, 3),
    ],
)
def test_a_bad_named_resource_is_refused(given):
    with pytest.raises(InvalidInput, match="resource"):
        parse_resources(given)
