"""Real processes that race, crash and run out of room."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from gim_storage import open_storage
from tests.storage.workers import BATCH_KEYS, worker
from tests.support.redis import DURABLE
from tests.support.slow import slow


def last_whole_commit(url):
    """Check that the store holds exactly one of the worker's commits, and return its number."""
    with open_storage(url) as store:
        found, _ = store.read({"a": None, "b": None})
    [(value, _)] = {found[table][key] for table in "ab" for key in BATCH_KEYS}
    return int(value)


@pytest.mark.parametrize("shared_url", ["sqlite", slow("redis")], indirect=True)
def test_processes_that_create_a_store_together_and_race_lose_no_increment(shared_url):
    with ExitStack() as stack:
        racers = [stack.enter_context(worker("increment", shared_url, 50)) for _ in range(4)]
        for racer in racers:
            racer.stdout.readline()
        for racer in racers:
            racer.stdin.close()
        assert [racer.wait() for racer in racers] == [0] * 4
    with open_storage(shared_url) as store:
        assert store.get_all("t") == ({"n": ("200", 200)}, 200)


def test_a_watcher_sees_another_process_commit(shared_url):
    with open_storage(shared_url) as store, worker("increment", shared_url, 1) as writer:
        writer.stdin.close()
        assert store.changes(0, timeout=60) == ([(1, "t", "n", "1")], 1)


@pytest.mark.parametrize("commits", [slow(1), 30])
def test_a_killed_writer_loses_nothing_acknowledged_and_tears_nothing(shared_url, commits):
    with worker("commit_until_stopped", shared_url) as writer:
        printed = [writer.stdout.readline() for _ in range(commits)]
        writer.kill()
        acknowledged = int([*printed, *writer.stdout][-1])
    assert last_whole_commit(shared_url) in (acknowledged, acknowledged + 1)


def test_a_killed_redis_with_fsync_loses_nothing_acknowledged(start_redis):
    server = start_redis(*DURABLE)
    with worker("commit_until_stopped", f"{server.url}?timeout=1") as writer:
        printed = [writer.stdout.readline() for _ in range(30)]
        server.kill()
        acknowledged = int([*printed, *writer.stdout][-1])
    server.start()
    assert last_whole_commit(server.url) in (acknowledged, acknowledged + 1)


def test_a_forked_child_and_its_parent_can_both_commit_to_redis(redis_url):
    program = f"""if True:
        import os, storage
        store = storage.open_storage({redis_url!r})
        store.update("t", "before", b"")
        if os.fork():
            os.wait()
        store.update("t", str(os.getpid()), b"")
    """
    subprocess.run([sys.executable, "-c", program], check=True)
    with open_storage(redis_url) as store:
        assert len(store.get_all("t")[0]) == 3


def test_a_file_size_limit_gives_a_typed_error_and_no_torn_commit(tmp_path):
    with worker("fill_the_disk", tmp_path, "size limit") as process:
        assert process.wait() == os.EX_OK


def test_a_full_disk_gives_a_typed_error_and_no_torn_commit(tmp_path):
    launcher = ["unshare", "--map-root-user", "--mount"]
    probe = [*launcher, "mount", "-t", "tmpfs", "none", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs a mount namespace for a small file system")
    with worker("fill_the_disk", tmp_path, "file system", launcher=launcher) as process:
        assert process.wait() == os.EX_OK


def test_importing_the_store_loads_no_heavy_library():
    program = "import sys, storage, storage.backup; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"grpc", "numpy", "redis", "google.protobuf"} & set(loaded)
