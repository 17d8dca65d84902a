import shutil
from pathlib import Path

import psutil

from instance_manager import Workload
from tests.support.processes import assert_one_line_error, until_exists


def test_a_running_fleet_moves_from_sqlite_to_redis_through_a_backup(site, redis_url):
    server = site.server()
    site.agent("a")
    client = site.client()
    running = client.submit(until_exists(site.folder / "go"), gpus=2)
    process = psutil.Process(int(next(client.logs(running, follow=True))))
    waiting = client.submit(["printenv", "KEPT"], gpus=1, env={"KEPT": "yes"})

    site.out("backup", "fleet.backup", "--data-dir", site.data)
    server.crash()
    site.out("restore", "fleet.backup", "--store", redis_url)
    site.server("--store", redis_url).crash()
    site.server().wait_for("gim resume")  # The folder remembers its store.

    assert process.is_running()
    (site.folder / "go").touch()
    assert client.wait(running).state == client.wait(waiting).state == Workload.SUCCEEDED
    assert site.out("logs", waiting.id) == "yes\n"
    assert "resumed" in site.gim("resume").stderr
    assert "not paused" in site.gim("resume").stderr


def test_a_backup_of_a_store_that_is_not_there_makes_nothing(site):
    done = site.gim("backup", "out", "--store", f"sqlite://{site.folder}/typo.db")

    assert_one_line_error(done, "typo.db")
    assert list(site.folder.iterdir()) == []


def test_a_restore_never_touches_a_store_that_is_in_use_or_holds_records(site):
    server = site.server()
    site.out("backup", "old.backup", "--data-dir", site.data)
    kept = site.out("submit", "true").strip()

    assert_one_line_error(
        site.gim("restore", "old.backup", "--data-dir", site.data), "another server"
    )
    server.crash()
    assert_one_line_error(site.gim("restore", "old.backup", "--data-dir", site.data), "empty")

    site.server()
    assert [workload.id for workload in site.client().queue()] == [kept]


def test_a_store_of_format_1_opens_whole(site):
    """The fixture was written by a real server and agent. It must never be written again."""
    site.data.mkdir()
    shutil.copy(Path(__file__).with_name("format_1.db"), site.data / "store.db")

    site.server()

    client = site.client()
    service, waiting = client.queue()
    assert (service.spec.name, len(service.replicas), service.spec.replicas) == ("chat", 2, 2)
    assert (waiting.id, waiting.spec.resources.gpu_models) == ("3", ["B200"])
    assert (client.show("1").exit_code, site.out("logs", "1")) == (3, "hello\n")
    assert [(s.node.name, len(s.holders)) for s in client.nodes()] == [("old-node", 2)]
    assert [instance.node_id for instance in client.instances()] == ["old-node"]
    assert client.submit(["true"]).id == "4"
