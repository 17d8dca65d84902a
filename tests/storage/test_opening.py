"""URLs, and files that are not what they should be."""

import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from gim_storage import (
    InMemoryStorage,
    SqliteStorage,
    StoreUnavailable,
    UnusableStore,
    open_storage,
)
from gim_storage.backup import restore_backup
from gim_storage.formats import FIRST_FORMAT, NEWEST_FORMAT
from tests.support.redis import free_port


@pytest.mark.parametrize(
    "url",
    [
        "sqlite://{folder}/a%20b.db",
        "sqlite:///{folder}/a b.db",
        "sqlite://./a b.db",
        " SQLite://{folder}/a b.db?timeout=1\n",
    ],
)
def test_each_way_to_write_a_path_opens_the_same_private_file(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_storage(url.format(folder=tmp_path)) as store:
        store.update("t", "k", b"1")
        assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}
    with SqliteStorage(tmp_path / "a b.db") as store:
        assert store.get_all("t") == ({"k": (b"1", 1)}, 1)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("store.db", "no scheme"),
        (":hunter2@127.0.0.1", "no scheme"),
        ("etcd://:hunter2@127.0.0.1", "etcd://"),
        ("memory://name", "no name"),
        ("memory://?prefix=a", "no option 'prefix'"),
        ("memory://?feed_bytes=-1", "'feed_bytes' is not valid"),
        ("memory://?feed_bytes=1&feed_bytes=2", "given twice"),
        ("sqlite://store.db", "no clear path"),
        ("sqlite://", "no clear path"),
        ("redis://", "malformed"),
        ("valkeys://127.0.0.1:1?ssl_keyfile=/dev/null", "without ssl_certfile"),
        ("valkey+sentinel://:hunter2@127.0.0.1:1", "/NAME"),
        ("redis+cluster://:hunter2@127.0.0.1:1", "Redis Cluster"),
        ("unix://:hunter2@redis.sock", "ABSOLUTE"),
        ("unix:///nowhere/a@/b.sock", "%40"),
        ("unix:///nowhere/a%00", "ABSOLUTE"),
        ("unix:///nowhere?db=one", "'db' is not valid"),
        ("redis://127.0.0..1", "malformed"),
        ("rediss://127.0.0.1:1?ssl_keyfile=/dev/null", "without ssl_certfile"),
        ("redis://user:hunter2", "malformed"),
        ("redis://:hunter2@127.0.0.1:99999", "malformed"),
        ("redis://:hunter2@127.0.0.1:1/zero", "malformed"),
        ("redis://:a?hunter2@127.0.0.1:1", "%3F"),
        ("redis://127.0.0.1:1?password=hunter2", "no option 'password'"),
        ("redis://127.0.0.1:1?ssl_ca_certs=ca.pem", "no option 'ssl_ca_certs'"),
        ("redis://127.0.0.1:1?password_file=hunter2", "readable text file"),
        ("redis://127.0.0.1:1?prefix={a}", "'prefix' is not valid"),
        ("redis://127.0.0.1:1?timeout=nan", "'timeout' is not valid"),
        ("redis+sentinel://:hunter2@127.0.0.1:1", "/NAME"),
    ],
)
def test_a_bad_url_is_refused_by_name_without_its_password(url, message):
    with pytest.raises(UnusableStore, match=message) as refusal:
        open_storage(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("form", ["redis://:hunter2@{}", "redis+sentinel://:hunter2@{}/main"])
def test_a_server_that_is_down_is_named_without_the_password(form):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(StoreUnavailable, match=address) as refusal:
        open_storage(form.format(address))
    assert "hunter2" not in str(refusal.value)


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def crashed_database(path):
    """Another program's database, with commits that are still only in its journal."""
    live = path.with_name("live")
    with closing(sqlite3.connect(live)) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE notes (text)")
        shutil.copy(live, path)
        shutil.copy(f"{live}-wal", f"{path}-wal")


def overwrite_a_page(path):
    data = path.read_bytes()
    path.write_bytes(data[:12288] + b"\xff" * 4096 + data[16384:])


FILES = {
    "text": (lambda path: path.write_text("name,node,gpus\n" * 20), "not a gim store"),
    "foreign": (lambda path: run_sql(path, "PRAGMA application_id = 0"), "another program's"),
    "foreign, crashed": (crashed_database, "another program's"),
    "newer": (lambda path: run_sql(path, "PRAGMA user_version = 99"), "has format 99"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:10000]), "damaged"),
    "overwritten": (overwrite_a_page, "damaged"),
    "table dropped": (lambda path: run_sql(path, "DROP TABLE feed"), "damaged"),
}


@pytest.mark.parametrize("case", FILES)
def test_a_wrong_file_is_refused_by_name_and_left_untouched(tmp_path, case):
    spoil, message = FILES[case]
    path = tmp_path / "store.db"
    with SqliteStorage(path) as store:
        store.update("t", "k", b"1")
    spoil(path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(UnusableStore, match=f"store.db.*{message}"):
        SqliteStorage(path)
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.parametrize("name", ["missing/store.db", "."])
def test_a_path_that_cannot_be_a_file_is_refused(tmp_path, name):
    with pytest.raises(UnusableStore, match="cannot be"):
        SqliteStorage(tmp_path / name)


def test_a_locked_file_refuses_commits_but_can_be_read(tmp_path):
    path = tmp_path / "store.db"
    with SqliteStorage(path, timeout=0.05) as store, closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailable, match="locked by another process"):
            store.update("t", "k", b"")
        assert store.get_all("t") == ({}, 0)


@pytest.mark.parametrize("kind", ["sqlite", "redis", "backup"])
@pytest.mark.parametrize("number", range(FIRST_FORMAT, NEWEST_FORMAT + 1))
def test_each_format_still_opens(kind, number, tmp_path, request):
    """These files must never be made again: users have stores just like them."""
    samples = Path(__file__).with_name(f"format_{number}")
    if kind == "sqlite":
        store = SqliteStorage(shutil.copy(samples / "store.db", tmp_path))
        assert store.changes(1)[0][:2] == [(2, "b", "ü", "text"), (2, "a", "gone", None)]
    elif kind == "redis":
        server = request.getfixturevalue("start_redis")()
        server.kill()
        shutil.copy(samples / "dump.rdb", server.folder)
        server.start()
        store = open_storage(server.url)
    else:
        store = InMemoryStorage()
        restore_backup(samples / "store.backup", store)
    with store:
        found, version = store.read({"a": None, "b": None})
        assert found == {"a": {"k": (b"\0\xff", 1)}, "b": {"ü": ("text", 2)}}
        assert store.update("a", "k", b"", expected_entry_version=1) == (True, version + 1)
