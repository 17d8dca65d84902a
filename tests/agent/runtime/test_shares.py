import pytest

from instance_manager.agent.containers.variables import container_variables
from instance_manager.agent.runtime.shares import jax_variables
from instance_manager.common.units import GIB
from instance_manager.common.workloads.variables import OWN_VARIABLES, listing, users_variables

TOTALS = {"a": 80 * GIB, "b": 40 * GIB}


@pytest.mark.parametrize(
    ("claimed", "fraction"),
    [
        ({}, None),
        ({"a": 0}, None),
        ({"a": 21 * GIB}, "0.25"),
        ({"a": 21 * GIB, "b": 21 * GIB}, "0.25"),
        ({"b": GIB}, "0.0125"),
        ({"a": 1}, "0.0001"),
        ({"of-unknown-size": GIB}, None),
    ],
)
def test_jaxs_pool_leaves_room_for_the_context_within_the_share(claimed, fraction):
    expected = {"XLA_PYTHON_CLIENT_MEM_FRACTION": fraction} if fraction else {}
    assert jax_variables(claimed, TOTALS, ["PATH"]) == expected


@pytest.mark.parametrize("name", ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"])
def test_a_users_own_fraction_stands_alone(name):
    assert jax_variables({"a": GIB}, TOTALS, [name]) == {}


@pytest.mark.parametrize("name", ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"])
def test_an_images_fraction_is_replaced_under_its_own_name(name):
    own = jax_variables({"a": 21 * GIB}, TOTALS, [])
    job = own | {OWN_VARIABLES: listing(own.items())}
    found = container_variables(job, (), {name: "0.95"}, ())
    assert {key: value for key, value in found.items() if "XLA" in key} == {name: "0.25"}
    assert name not in users_variables(found)
