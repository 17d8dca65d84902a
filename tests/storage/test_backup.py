import hashlib
import signal
import stat
import threading
import time

import pytest

from gim_storage import (
    EntryAt,
    InMemoryStorage,
    NoResetSince,
    StorageError,
    StoreAt,
    TableUnchanged,
    TooFarBehind,
    UnusableStore,
    Write,
    open_storage,
)
from gim_storage.backup import restore_backup, write_backup
from tests.storage.workers import BATCH_KEYS, worker

MANY = {str(number): (b"\0", 1) for number in range(1200)}
CONTENT = {"a": MANY, "b": {"ü": ("text", 2)}, "emptied": {}}


def filled(store):
    store.commit([*(Write("a", key, b"\0") for key in MANY), Write("emptied", "k", b"")])
    store.commit([Write("b", "ü", "text"), Write("emptied", "k", None)])
    return store


@pytest.fixture
def backup(tmp_path):
    path = tmp_path / "backup"
    write_backup(filled(InMemoryStorage()), path)
    return path


def test_a_backup_of_any_back_end_restores_into_another(storage, tmp_path):
    assert write_backup(filled(storage), tmp_path / "backup") == (2, 2, 1201)
    target = InMemoryStorage()
    restore_backup(tmp_path / "backup", target)
    assert target.read(dict.fromkeys(CONTENT))[0] == CONTENT


def test_a_restore_keeps_entry_versions_and_lands_the_extra_writes(storage, backup):
    version, *counts = restore_backup(backup, storage, extra=[Write("meta", "restored", b"1")])
    assert counts == [2, 1201]
    assert storage.read(dict.fromkeys(CONTENT)) == (CONTENT, version)
    assert storage.get_all("meta")[0] == {"restored": (b"1", version)}
    assert storage.update("b", "ü", "new", expected_entry_version=2) == (True, version + 1)


def test_decisions_from_before_a_restore_fail(storage, backup):
    version = restore_backup(backup, storage).version
    stale = (NoResetSince(3), TableUnchanged("b", 3), StoreAt(2), EntryAt("b", "ü", 3))
    assert storage.commit([], stale).failed == stale
    assert storage.commit([], [NoResetSince(version), TableUnchanged("b", version)]).success


def test_a_restore_ends_a_watch_of_the_empty_store(storage, backup):
    restore = threading.Timer(0.05, restore_backup, (backup, storage))
    restore.start()
    with pytest.raises(TooFarBehind):
        storage.changes(0, timeout=60)
    restore.join()


@pytest.mark.parametrize("hours_ahead", [0, 24], ids=["same clock", "source clock ahead"])
def test_a_restore_passes_versions_that_the_source_issued_after_the_backup(
    storage, backup, tmp_path, monkeypatch, hours_ahead
):
    source, now = InMemoryStorage(), time.time_ns()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: now + hours_ahead * 3600 * 10**9)
        restore_backup(backup, source)
    write_backup(source, tmp_path / "second")
    for _ in range(1000):
        source.commit([])
    assert restore_backup(tmp_path / "second", storage).version > source.get_version()


def test_a_store_with_entries_is_not_restored_into(storage, backup):
    storage.update("t", "k", b"")
    with pytest.raises(UnusableStore, match="already holds entries"):
        restore_backup(backup, storage)
    assert storage.read({"a": None, "t": None}) == ({"a": {}, "t": {"k": (b"", 1)}}, 1)

    storage.batch_update("t", deletion=["k"])
    assert restore_backup(backup, storage).entries == 1201


def sealed(data):
    return data + hashlib.sha256(data).digest()


DAMAGE = {
    "empty": (lambda data: b"", "not a gim backup"),
    "another file": (lambda data: b"name,node,gpus\n" * 9, "not a gim backup"),
    "only the header": (lambda data: data[:23], "cut short or damaged"),
    "cut short": (lambda data: data[:-1], "cut short or damaged"),
    "added to": (lambda data: data + b"\n", "cut short or damaged"),
    "version changed": (lambda data: data[:20] + b"!" + data[21:], "cut short or damaged"),
    "entry changed": (lambda data: data.replace(b"text", b"test"), "cut short or damaged"),
    "cut before it was hashed": (lambda data: sealed(data[:30]), "cut short or damaged"),
    "no text, and hashed": (lambda data: sealed(data[:-33] + b"\xff"), "cut short or damaged"),
    "newer": (lambda data: data[:14] + b"c" + data[15:], "has format 99"),
}


@pytest.mark.parametrize("case", DAMAGE)
def test_a_bad_file_is_refused_before_anything_is_written(backup, case):
    damage, message = DAMAGE[case]
    backup.write_bytes(damage(backup.read_bytes()))
    store = InMemoryStorage()
    with pytest.raises(UnusableStore, match=message):
        restore_backup(backup, store)
    assert store.get_all("a") == ({}, 0)


def test_a_missing_file_or_folder_is_named(tmp_path):
    with pytest.raises(StorageError, match=r"nowhere.*cannot be read"):
        restore_backup(tmp_path / "nowhere", InMemoryStorage())
    with pytest.raises(StorageError, match=r"nowhere.*cannot be written"):
        write_backup(InMemoryStorage(), tmp_path / "nowhere" / "backup")


def test_a_backup_is_private(backup):
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600


def test_a_backup_replaces_no_file_and_leaves_none_behind(backup):
    before = backup.read_bytes()
    with pytest.raises(StorageError, match="already exists"):
        write_backup(InMemoryStorage(), backup)
    assert backup.read_bytes() == before
    assert list(backup.parent.iterdir()) == [backup]


def test_a_backup_taken_while_serving_is_of_one_version(shared_url, tmp_path):
    with open_storage(shared_url) as store:
        store.batch_update("a", {f"still-{number}": b"" for number in range(2000)})
        with worker("commit_until_stopped", shared_url) as writer:
            writer.stdout.readline()
            versions = {n: write_backup(store, tmp_path / n).version for n in "12345"}
    for name, version in versions.items():
        copy = InMemoryStorage()
        restore_backup(tmp_path / name, copy)
        found, _ = copy.read({"a": BATCH_KEYS, "b": None})
        assert {found[table][key].version for table in "ab" for key in BATCH_KEYS} == {version}


def test_a_killed_restore_leaves_an_empty_store_and_can_be_run_again(shared_url, backup):
    with worker("restore_and_die", backup, shared_url) as process:
        assert process.wait() == -signal.SIGKILL
    with open_storage(shared_url) as store:
        assert store.read({"a": None, "b": None}) == ({"a": {}, "b": {}}, 0)
        restore_backup(backup, store)
        assert store.read(dict.fromkeys(CONTENT))[0] == CONTENT


def test_a_restore_removes_what_a_killed_one_left_in_redis(start_redis, backup):
    server = start_redis()
    with worker("restore_and_die", backup, server.url) as process:
        process.wait()
    assert server.client.keys("*staged*")
    with open_storage(server.url) as store:
        restore_backup(backup, store)
    assert not server.client.keys("*staged*")
