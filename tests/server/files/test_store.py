"""The file store on its own."""

import os
import socket
from pathlib import Path

import pytest

from instance_manager import Unavailable
from instance_manager.server.files.store import FileStore


def test_objects_are_listed_by_whole_prefix_and_deleted(tmp_path):
    store = FileStore(tmp_path, "cluster")
    store.put_many({"a/b/1": b"one", "a/b/2": b"", "a/bc/3": b"three"})
    store.delete(["a/b/2", "a/b/never"])

    assert [(item.key, item.size) for item in store.list("a/b")] == [("a/b/1", 3)]
    assert store.get_many(["a/b/1", "a/b/2"]) == [b"one", None]
    assert list(store.list("none")) == list(FileStore(tmp_path, "other").list("a")) == []


def test_an_object_takes_its_key_only_once_it_is_synced(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError

    (store := FileStore(tmp_path, "cluster")).put("a/1", b"old")
    monkeypatch.setattr(os, "fsync", fail)

    with pytest.raises(Unavailable):
        store.put("a/1", b"new")
    assert [item.key for item in store.list("")] == ["a/1"]
    assert store.get("a/1") == b"old"


def test_each_of_many_objects_is_whole_and_synced_before_it_takes_its_key(tmp_path, monkeypatch):
    def note(file):
        if not isinstance(file, int):  # A folder is synced by its descriptor.
            path = Path(f"/proc/self/fd/{file.fileno()}").readlink()
            synced[path.read_bytes()] = path.parent.name

    objects, synced = {f"a/{n % 3}/{n}": b"%d" % n for n in range(40)}, {}
    monkeypatch.setattr(os, "fsync", note)
    (store := FileStore(tmp_path, "cluster")).put_many(objects)

    assert synced == dict.fromkeys(objects.values(), "drafts")
    assert {item.key: store.get(item.key) for item in store.list("")} == objects


def test_only_abandoned_drafts_are_removed(tmp_path):
    (store := FileStore(tmp_path, "cluster")).put_many({"drafts/old": b"", "drafts/new": b""})
    os.utime(tmp_path / "cluster/drafts/old", (0, 0))
    store.remove_drafts(3_600)

    assert [item.key for item in store.list("")] == ["drafts/new"]


def test_an_unreachable_bucket_is_logged_without_credentials(monkeypatch, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "hush-id")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush-secret")
        with pytest.raises(Unavailable):
            FileStore("s3://bucket", "cluster").get("a")

    assert "s3://bucket/cluster failed" in caplog.text and "hush" not in caplog.text
