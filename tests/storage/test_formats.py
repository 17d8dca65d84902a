"""The format is read here as an older release reads it, from outside the store's tables."""

import sqlite3
from contextlib import closing

import pytest

from gim_storage import SqliteStorage, StoreAt, UnusableStore, open_storage
from gim_storage.backup import restore_backup, write_backup
from gim_storage.formats import raise_format


@pytest.fixture(params=["sqlite", "redis"])
def store_and_format(request, tmp_path):
    """A new store, and a function that reads its format."""
    if request.param == "redis":
        server = request.getfixturevalue("start_redis")()
        with open_storage(server.url) as store:
            yield store, lambda: int(server.client.hget("{gim}:head", "format"))
        return
    path = tmp_path / "store.db"
    with SqliteStorage(path) as store, closing(sqlite3.connect(path)) as db:
        yield store, lambda: db.execute("PRAGMA user_version").fetchone()[0]


def test_the_format_rises_only_with_a_commit_that_lands_and_never_falls(store_and_format):
    store, stored_format = store_and_format
    store.update("t", "k", "")
    assert not store.commit([raise_format(2)], [StoreAt(0)]).success
    assert stored_format() == 1

    for number in (2, 2, 1):
        assert store.commit([("t", "k", ""), raise_format(number)]).success
        assert stored_format() == 2


@pytest.mark.parametrize("number", [1, 2])
def test_a_backup_carries_the_format(store_and_format, number, tmp_path):
    store, stored_format = store_and_format
    with open_storage("memory://") as source:
        source.commit([("t", "k", ""), *[raise_format(2)] * (number == 2)])
        write_backup(source, file := tmp_path / "backup")

    restore_backup(file, store)
    assert int.from_bytes(file.read_bytes()[11:15]) == stored_format() == number


def test_an_older_release_that_has_the_file_open_can_no_longer_commit(tmp_path, monkeypatch):
    with SqliteStorage(tmp_path / "store.db") as older:
        older.update("t", "k", "before")
        monkeypatch.setattr("gim_storage._sqlite_file.NEWEST_FORMAT", 99)
        with SqliteStorage(tmp_path / "store.db") as newer:
            newer.commit([raise_format(99)])

            with pytest.raises(UnusableStore, match="has format 99"):
                older.update("t", "k", "after")
            assert newer.get_all("t")[0]["k"].value == "before"
