import pytest

from instance_manager.agent.containers.mounts import hides_image
from instance_manager.agent.containers.variables import container_variables
from instance_manager.common.errors import InvalidInput
from instance_manager.common.workloads.variables import OWN_VARIABLES, listing


@pytest.mark.parametrize(
    ("name", "value", "is_passed"),
    [
        ("HF_TOKEN", "secret", True),
        ("URL_PREFIX", "/v1", True),
        ("OUTPUT", "/var/project/out", True),
        ("SSL_CERT_FILE", "/etc/ssl/cert.pem", False),
        ("VIRTUAL_ENV", "/var/project/.venv", False),
        ("LD_PRELOAD", "libjemalloc.so", False),
        ("CONDA_DEFAULT_ENV", "base", False),
        ("SINGULARITY_BIND", "x", False),
        ("BASH_FUNC_module%%", "() { :; }", False),
    ],
)
def test_only_inherited_variables_that_make_sense_in_an_image_are_passed(name, value, is_passed):
    assert (name in container_variables({name: value}, (), {}, ["/var/project"])) == is_passed


def test_an_image_overrides_gims_defaults_but_not_what_gim_assigned():
    own = {"PORT": "40000", "CUDA_VISIBLE_DEVICES": "", "HOME": "/home/ann"}
    job = own | {OWN_VARIABLES: listing(own.items()), "PATH": "/mine"}
    image = {"PORT": "80", "CUDA_VISIBLE_DEVICES": "all", "HOME": "/app", "PATH": "/bin"}

    variables = container_variables(job, ["PATH"], image, [])

    assert [variables[name] for name in image] == ["40000", "", "/app", "/mine"]


@pytest.mark.parametrize("name", ["a.b", "UID"])
def test_a_named_variable_that_apptainer_would_lose_is_refused(name):
    with pytest.raises(InvalidInput, match="env NAME=VALUE"):
        container_variables({name: "1"}, [name], {}, [])


def test_a_folder_hides_the_image_if_it_holds_its_software():
    folders = ["/", "/usr", "/usr/local", "/root", "/opt/conda", "/opt/mine", "/usr/src/x", "/home"]
    image = {"PATH": "/opt/conda/bin:/root/.local/bin:"}
    assert [folder for folder in folders if hides_image(folder, image)] == folders[:5]
