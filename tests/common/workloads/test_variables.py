import pytest

from instance_manager.common.workloads.variables import OWN_VARIABLES, listing, users_variables

USERS = {"GIM_CREDENTIALS": "/me.yaml", "PET_NPROC_PER_NODE": "8", "EDITOR": "\udcff"}
FIRST_RELEASE = {
    "GIM_ATTEMPT_ID": "a1",
    "GIM_ARRAY_INDEX": "3",
    "CUDA_VISIBLE_DEVICES": "0,1",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    "PORT": "41234",
    "NODE_RANK": "1",
    "PET_NODE_RANK": "1",
    "MASTER_PORT": "40000",
    "PET_MASTER_PORT": "40000",
}


def test_what_is_listed_is_left_out_unless_the_job_has_changed_it():
    own = {"GIM_ATTEMPT_ID": "a1", "ANY_NAME": "1", "NODE_RANK": "1"}
    changed = {"NODE_RANK": "0", "PORT": "41234"}

    in_job = {**USERS, **own, **changed, OWN_VARIABLES: listing(own.items())}

    assert users_variables(in_job) == USERS | changed


@pytest.mark.parametrize(
    "on_purpose",
    [
        {},
        {"MASTER_PORT": "29500", "PORT": "8080"},
        {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"},
    ],
)
def test_the_first_releases_variables_are_known_without_a_list(on_purpose):
    assert users_variables(USERS | FIRST_RELEASE | on_purpose) == USERS | on_purpose


def test_outside_a_job_everything_is_the_users():
    shell = {name: value for name, value in FIRST_RELEASE.items() if name != "GIM_ATTEMPT_ID"}

    assert users_variables(shell) == shell
