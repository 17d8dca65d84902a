"""Logs in a real file store: appending, merging, capping and deleting."""

import os
import threading
import time

import pytest

from instance_manager.common.errors import Unavailable
from instance_manager.server.config.logs import LogsSection
from instance_manager.server.files.store import FileStore
from instance_manager.server.logs.archive import LogArchive
from instance_manager.server.logs.intake import LogIntake
from instance_manager.server.logs.retention import LogRetention
from instance_manager.server.logs.segments import DELETED, Segment, log_of, to_merge
from instance_manager.state.restore_pause import restoring_writes, resume
from instance_manager.v1.agent_pb2 import StoreLogsRequest

Piece = StoreLogsRequest.Piece
LOG = log_of("1", "a", 0)


def archive_in(folder, **limits):
    return LogArchive(FileStore(folder, "cluster", min_free=0), LogsSection(**limits))


def append(archive, offset, data, log=LOG, **fields):
    piece = Piece(**{"stored": offset, **fields}, offset=offset, data=data)
    return archive.append({log: piece})[log]


def content(archive, log=LOG):
    return b"".join(archive.store.get(segment.key) for segment in archive.segments(log))


def sweep(world, archive, keep=10**6):
    retention = LogRetention(world.storage, archive, world.clock, lambda: keep)
    retention.sweep(threading.Event())


def test_a_week_of_a_line_a_second_leaves_few_objects_and_is_rewritten_little():
    segments, end, written, most = [], 0, 0, 0
    for _ in range(7 * 86_400 // 4):
        new = Segment(LOG, end, end := end + 4 * 80)
        merged = to_merge(segments, new, 64 * 2**20)
        segments[len(segments) - len(merged) :] = [new._replace(start=(merged or [new])[0].start)]
        written, most = written + segments[-1].size, max(most, len(segments))
    assert most < 64 and written < 16 * end


def test_a_new_leader_takes_repeated_pieces_once_and_refuses_one_past_its_copy(tmp_path):
    first = archive_in(tmp_path)
    for offset in range(7):
        append(first, offset, b"%d" % offset)
    assert len(list(first.store.list("logs"))) == 3

    second = archive_in(tmp_path)
    assert append(second, 0, b"012") == 7
    assert append(second, 9, b"9") == 7
    assert append(second, 5, b"5678") == 9
    assert content(second) == b"012345678"


def test_the_cap_drops_the_start_of_a_log(tmp_path):
    archive, whole = archive_in(tmp_path, max_per_attempt="8000B"), os.urandom(20_000)
    for offset in range(0, len(whole), 500):
        append(archive, offset, whole[offset : offset + 500])
    assert 6_000 <= len(kept := content(archive)) <= 8_000 and whole.endswith(kept)
    assert sum(each.size for each in archive.store.list("logs")) == len(kept)


def test_the_oldest_log_makes_room_but_not_before_a_restored_store_is_resumed(tmp_path, world):
    archive = archive_in(tmp_path, max_total="100000B")
    logs = [log_of(world.submit(), "a", 0) for _ in range(3)]
    for age, log in zip((10, 30, 20), logs, strict=True):
        append(archive, 0, bytes(35_000), log, last=True)
        (segment,) = archive.segments(log)
        os.utime(f"{archive.store.location}/{segment.key}", (time.time() - age,) * 2)

    world.storage.commit(restoring_writes(), [])
    sweep(world, archive)
    with pytest.raises(Unavailable, match="no room"):
        append(archive, 0, b"x")

    resume(world.storage, "admin", 0)
    sweep(world, archive)
    assert [len(content(archive, log)) for log in logs] == [35_000, 0, 35_000]
    assert archive.segments(logs[1]) == [Segment(logs[1], 35_000, 35_000, DELETED)]


def test_logs_give_way_as_other_files_fill_the_disk(tmp_path, world, monkeypatch):
    archive, log = archive_in(tmp_path), log_of(world.submit(), "a", 0)
    append(archive, 0, bytes(10_000), log)
    monkeypatch.setattr(archive.store, "room", lambda: 20_000)
    sweep(world, archive)
    assert content(archive, log) == b""


def test_a_log_goes_without_a_trace_once_its_workload_has(tmp_path, world):
    archive, kept = archive_in(tmp_path), log_of(world.submit(), "a", 0)
    for log in (kept, log_of("999", "a", 0)):
        append(archive, 0, b"x", log)
    sweep(world, archive, keep=0)
    assert [f"logs/{path.name}" for path in (tmp_path / "cluster/logs").iterdir()] == [kept]


def test_a_node_stores_only_the_logs_of_its_own_attempts(tmp_path, world):
    world.add_node("a", 1)
    job = world.submit(gpus=1)
    world.settle()
    attempt = world.get(job).replicas[0].attempt_id
    intake = LogIntake(world.loop.cluster, archive_in(tmp_path), lambda: None)

    def stored(node, workload_id, attempt_id):
        piece = Piece(workload_id=workload_id, attempt_id=attempt_id, data=b"x")
        return intake.store(StoreLogsRequest(node_name=node, pieces=[piece])).stored[0]

    assert stored("b", job, attempt) == stored("a", job, "../x") == stored("a", "", attempt) == -1
    assert stored("a", job, attempt) == 1
