import socket

import pytest

from instance_manager.common.credentials import Credentials
from tests.support.processes import assert_one_line_error


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["frobnicate"], ["frobnicate", "gim --help"]),
        (["run", "--gpsu", "1", "true"], ["--gpsu", "--gpus"]),
        (["run", "--gpus", "1"], ["COMMAND"]),
        (["submit", "--gpus", "1.5", "true"], ["1.5"]),
        (["submit", "--memory", "20", "true"], ["'20'", "20G"]),
        (["submit", "--name", "12", "true"], ["taken for an id"]),
        (["submit", "--strategy", "tetris", "true"], ["tetris", "spread"]),
        (["show", "999"], ["999", "gim queue"]),
        (["apply", "-f", "missing.yaml"], ["missing.yaml"]),
    ],
)
def test_a_wrong_command_line_gives_one_line_and_stores_nothing(shared_site, arguments, words):
    assert_one_line_error(shared_site.gim(*arguments), *words)
    assert shared_site.client().queue() == []


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ("command: [b]\ngpu_memroy: 8GiB", ["work.yaml", "gpu_memroy", "gpu_memory"]),
        ("kind: service\ncommand: [b]", ["workload 2 of 2", "needs a name"]),
    ],
)
def test_one_bad_document_keeps_the_whole_file_out(shared_site, second, words):
    (shared_site.folder / "work.yaml").write_text(f"command: [a]\nhold: true\n---\n{second}\n")

    assert_one_line_error(shared_site.gim("apply", "-f", "work.yaml"), *words)
    assert shared_site.client().queue() == []


def test_a_wrong_token_is_refused_for_clients_and_agents(shared_site, tmp_path):
    file = tmp_path / "wrong.yaml"
    file.write_text(Credentials((shared_site.address,), "gim_wrong").to_yaml())
    agent = ["agent", "--data-dir", tmp_path, "--credentials", file, "--fake-gpus", "none"]

    for done in (
        shared_site.gim("submit", "true", env={**shared_site.env, "GIM_CREDENTIALS": str(file)}),
        shared_site.gim(*agent),
    ):
        assert_one_line_error(done, "token", "new credentials")
        assert "gim_wrong" not in done.stderr


def test_a_second_machine_cannot_take_a_nodes_name(shared_site, tmp_path):
    joining = ["--credentials", shared_site.data / "agent.yaml", "--fake-gpus", "T4:1"]

    done = shared_site.gim("agent", "--data-dir", tmp_path, "--name", "a", *joining)

    assert_one_line_error(done, "another machine", "--name")
    assert "H100" in shared_site.out("nodes")


def test_a_port_in_use_is_named_before_a_store_is_made(shared_site, tmp_path):
    done = shared_site.gim("server", "--data-dir", tmp_path, "--listen", shared_site.address)

    assert_one_line_error(done, shared_site.address, "in use", "--listen")
    assert not list(tmp_path.glob("store*"))


def test_a_second_server_on_one_data_folder_is_refused(shared_site):
    before = shared_site.credentials.read_text()

    done = shared_site.gim("server", "--data-dir", shared_site.data, "--listen", "127.0.0.1:0")

    assert_one_line_error(done, "another server", "--data-dir")
    assert shared_site.credentials.read_text() == before


def test_an_unknown_config_key_stops_the_server_with_a_suggestion(site):
    (site.folder / "gim.yaml").write_text("lost_aftr: 5m\n")

    done = site.gim("server", "--data-dir", site.data, "--config", "gim.yaml")

    assert_one_line_error(done, "gim.yaml", "lost_aftr", "lost_after")
    assert not site.data.exists()


def test_with_no_server_the_next_step_is_named(site):
    assert_one_line_error(site.gim("queue"), "admin.yaml", "gim up")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        site.data.mkdir()
        site.credentials.write_text(Credentials((address,), "token").to_yaml())

        assert_one_line_error(site.gim("run", "true"), address, "gim up")
