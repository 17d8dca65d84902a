import dataclasses
import shutil
from contextlib import ExitStack, closing

import pytest

from instance_manager.common.credentials import load_credentials
from tests.support.network import two_hosts
from tests.support.processes import Site, assert_one_line_error


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    """The first has a server, which listens on every interface."""
    with ExitStack() as stack:
        head, worker = (
            stack.enter_context(closing(Site(tmp_path_factory.mktemp("host"), host.prefix)))
            for host in stack.enter_context(two_hosts())
        )
        head.start("server", "--data-dir", head.data, "--listen", "0.0.0.0:7171").wait_for("TLS")
        yield head, worker


def test_a_second_machine_joins_by_one_file_and_one_command_and_runs_a_job(machines):
    head, worker = machines

    copied = shutil.copy(head.data / "agent.yaml", worker.folder)
    joining = ["--credentials", copied, "--fake-gpus", "H100:1"]
    worker.start("agent", "--data-dir", worker.folder / "agent", *joining).wait_for("is ready")

    assert load_credentials(copied).addresses == ("192.0.2.1:7171",)
    assert "192.0.2.2/24" in head.out("run", "--gpus", "1", "--", "ip", "address")


def test_a_machine_without_the_clusters_authority_does_not_trust_the_server(machines):
    head, worker = machines
    stripped = dataclasses.replace(load_credentials(head.credentials), ca="")
    (file := worker.folder / "stripped.yaml").touch(mode=0o600)
    file.write_text(stripped.to_yaml())

    done = worker.gim("nodes", env={**worker.env, "GIM_CREDENTIALS": str(file)})

    assert_one_line_error(done, "TLS with 192.0.2.1:7171 failed")
