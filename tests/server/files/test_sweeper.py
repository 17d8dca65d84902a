"""Deleting files from a real folder, beside the real control loop on a fake clock."""

import functools
import os
from pathlib import Path

import pytest

from gim_storage import InMemoryStorage, Write
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.election import FencedStorage, NotLeader
from instance_manager.server.config.files import FilesSection
from instance_manager.server.files import pruning, trees
from instance_manager.server.files.audit import file_findings, overdue
from instance_manager.server.files.keys import chunk_key, owner_named, tree_key
from instance_manager.server.files.references import ReferenceReader
from instance_manager.server.files.sharing import Sharing
from instance_manager.server.files.store import FileStore
from instance_manager.server.files.submits import check_files
from instance_manager.server.files.sweeper import Sweeper
from instance_manager.state.restore_pause import restoring_writes, resume
from instance_manager.state.tables import FINISHED, LEADER, TERM_KEY, WORKLOADS
from instance_manager.v1.agent_pb2 import CollectStatus
from instance_manager.v1.cluster_service_pb2 import Finding
from tests.support.trees import tree_of
from tests.support.world import ADMIN, World, submission

WAIT = 800
OWNER = owner_named(ADMIN.name, is_admin=True)


class Rig(World):
    def __init__(self, folder, storage=None, clock=None):
        super().__init__(storage)
        self.clock = clock or self.clock
        self.files = FileStore(folder, self.loop.cluster.id, min_free=0)
        self.folder = Path(self.files.location)
        self.take_over()

    def take_over(self):
        self.restart()
        won = self.storage.commit([LEADER.put(TERM_KEY, "")]).version
        term = FencedStorage(self.storage, won, self.clock, self.clock.now, timeout=float("inf"))
        self.cluster, self.reader = Cluster(term, self.clock), ReferenceReader(term)
        limits = FilesSection(keep_unused=f"{WAIT}s")
        self.trees = trees.Trees(self.files, Sharing(term, self.files, "a"), limits)
        self.sweeper = Sweeper(self.cluster, self.trees, self.reader)
        self.loop.workloads.check_files = functools.partial(check_files, self.trees)

    def store(self, *contents, is_finished=True):
        tree, chunks = tree_of(*contents)
        missing = self.trees.find_missing(OWNER, tree, is_kept=False)
        self.trees.put_chunks(OWNER, {tree.chunks[n].sha256: chunks[n] for n in missing})
        return is_finished and self.trees.put_tree(OWNER, tree, is_kept=False)

    def queue(self, upload="", **options):
        spec, environment = submission(**options)
        spec.upload, environment.working_dir = upload, ""
        return self.loop.workloads.submit([(spec, environment)], ADMIN, True)[0].id

    def sweep_for(self, seconds):
        for _ in range(int(seconds / self.sweeper.period)):
            self.clock.now += self.sweeper.period
            self.sweeper.sweep()

    def sweep_until_due(self):
        """The next sweep deletes what was unreferenced before this call."""
        self.sweep_for(WAIT + self.sweeper.period)

    def counts(self):
        return tuple(len(list(self.folder.glob(f"{kind}/*/*"))) for kind in ("trees", "chunks"))

    def check(self):
        found = file_findings(self.cluster, self.files, self.reader, self.sweeper)
        return [(Finding.Kind.Name(one.kind), one.subject) for one in found]

    def before_first(self, method, action):
        real = getattr(self.files, method)

        def once(*arguments):
            setattr(self.files, method, real)
            action()
            return real(*arguments)

        setattr(self.files, method, once)

    def restored(self):
        storage = InMemoryStorage()
        storage._restore(*self.storage._read(None), restoring_writes())
        return Rig(self.folder.parent, storage, self.clock)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda file: None)
    rig = Rig(tmp_path)
    monkeypatch.setattr(trees, "time", rig.clock)
    monkeypatch.setattr(pruning, "time", rig.clock)
    return rig


def test_what_nothing_names_goes_after_the_wait_and_the_total_falls(rig):
    rig.store(b"one", b"two")
    rig.store(b"abandoned", is_finished=False)
    (draft := rig.folder / "drafts" / "half").write_text("written")
    os.utime(draft, (0, 0))

    rig.sweep_until_due()
    assert (rig.counts(), rig.trees.used_bytes(OWNER)) == ((1, 3), 4 * 4096)
    rig.sweep_for(100)
    assert (rig.counts(), rig.trees.used_bytes(OWNER), draft.exists()) == ((0, 0), 0, False)


def test_files_stay_until_the_wait_after_their_finished_workload_is_purged(rig):
    rig.configure(keep_finished="1h")
    rig.store(b"shared", b"unnamed")
    rig.submit(upload=rig.store(b"shared", b"live"))
    rig.cancel(rig.submit(upload=rig.store(b"shared", b"finished")))

    rig.sweep_for(2 * WAIT)
    assert (rig.counts(), rig.check()) == ((2, 3), [])
    rig.clock.now += 7_200
    rig.advance(120)
    rig.sweep_until_due()
    assert rig.counts() == (2, 3)
    rig.sweep_for(100)
    assert (rig.counts(), rig.check()) == ((1, 2), [])


def test_an_array_member_that_left_the_history_still_names_its_files(rig):
    array = rig.submit(upload=rig.store(b"code"), array="0-1")
    rig.cancel(array)
    tables, _ = rig.storage._read(None)
    listed = (table for table in tables if table.startswith("finished_in@"))
    rig.storage.commit([Write(table, key, None) for table in listed for key in tables[table]])

    rig.sweep_for(2 * WAIT)
    assert rig.counts() == (1, 1)


def test_a_checkpoint_waits_for_its_report_and_goes_once_it_is_superseded(rig):
    rig.add_node("a", 1, capabilities=["keep"])
    job = rig.submit(keep=["out"], retries=2)

    def report(tree):
        (owed,) = rig.get(job).owed
        stored = CollectStatus(state=CollectStatus.STORED, tree_id=tree)
        rig.attempts["a"][owed.attempt_id].collect.CopyFrom(stored)
        rig.advance(120)

    rig.exit(job, 1)
    first = rig.store(b"step 1")
    deadline = rig.get(job).owed[0].deadline
    assert not list(overdue(rig.snapshot, deadline))
    assert [one.kind for one in overdue(rig.snapshot, deadline + 60)] == [Finding.OVERDUE_FILES]
    began = rig.clock.now
    rig.sweep_for(2 * WAIT)
    assert rig.counts() == (1, 1)
    rig.clock.now = began  # The control loop has yet to see the deadline pass.
    report(first)
    rig.exit(job, 1)
    report(second := rig.store(b"step 2"))
    rig.take_over()
    rig.sweep_for(2 * WAIT)
    assert (rig.counts(), rig.trees.get_tree(OWNER, second)) == ((1, 1), tree_of(b"step 2")[0])


def test_a_server_that_restarts_often_deletes_in_the_end(rig):
    rig.store(b"old")
    for _ in range(9):
        assert rig.counts() == (1, 1)
        rig.take_over()
        rig.sweep_for(200)
    assert rig.counts() == (0, 0)


def test_time_in_which_no_server_watched_does_not_count(rig):
    rig.store(b"old")
    for interruption in (rig.take_over, lambda: None, rig.take_over):
        rig.sweeper.sweep()
        rig.clock.now += 365 * 86_400
        interruption()
    rig.sweeper.sweep()
    assert rig.counts() == (1, 1)


def test_storing_a_tree_again_restarts_its_wait_even_for_the_next_leader(rig):
    os.utime(rig.folder / tree_key(OWNER, rig.store(b"old")), (1, 1))
    rig.sweep_until_due()
    rig.store(b"old")
    rig.take_over()
    rig.sweep_until_due()
    assert rig.counts() == (1, 1)


def test_a_submit_that_races_the_sweep_keeps_its_files(rig):
    tree = rig.store(b"old")
    rig.sweep_until_due()
    rig.before_first("get_many", lambda: rig.submit(upload=tree))
    rig.sweep_for(2 * WAIT)
    assert (rig.counts(), rig.check()) == ((1, 1), [])


def test_an_upload_under_way_keeps_the_old_chunk_that_it_relies_on(rig):
    rig.store(b"old")
    rig.sweep_until_due()
    rig.store(b"old", b"new", is_finished=False)
    rig.sweep_for(WAIT / 2)
    assert rig.counts() == (0, 2)


def test_a_replaced_leader_deletes_nothing(rig):
    rig.store(b"old")
    rig.sweep_until_due()
    rig.before_first("get_many", rig.take_over)
    with pytest.raises(NotLeader):
        rig.sweep_for(100)
    assert rig.counts() == (1, 1)


def test_a_leader_that_froze_after_confirming_deletes_nothing(rig):
    rig.store(b"old")
    rig.sweep_until_due()
    rig.files.remove_drafts = lambda older_than: None
    rig.before_first("delete", lambda: setattr(rig.clock, "now", rig.clock.now + 5))
    rig.sweep_for(100)
    assert rig.counts() == (1, 1)


def test_a_restored_store_deletes_nothing_until_it_is_resumed(rig):
    rig.store(b"old")
    rig.sweep_until_due()
    copy = rig.restored()
    copy.sweep_for(3 * WAIT)
    assert copy.counts() == (1, 1)

    resume(copy.storage, "root", 0)
    copy.sweep_for(WAIT)
    assert (copy.counts(), copy.check()) == ((1, 1), [])
    copy.sweep_for(2 * WAIT)
    assert (copy.counts(), len(list(copy.folder.glob("ledgers/*")))) == ((0, 0), 1)


def test_a_restored_copy_and_its_original_leave_each_others_files(rig):
    copy = rig.restored()
    resume(copy.storage, "root", 0)
    rig.submit(upload=rig.store(b"the original's"))
    copy.submit(upload=copy.store(b"the copy's"))
    for _ in range(20):
        rig.sweep_for(100)
        for ledger in rig.folder.glob("ledgers/*"):  # Real sweeps are not a tick apart.
            if ledger.stat().st_mtime > rig.clock.now:
                os.utime(ledger, (rig.clock.now, rig.clock.now))
        copy.sweeper.sweep()

    assert rig.counts() == (2, 2)
    assert copy.check() == [("SET_ASIDE", "the file store")]


def test_another_clusters_files_are_left_alone(rig):
    other = Rig(rig.folder.parent, clock=rig.clock)
    other.store(b"theirs")
    rig.store(b"ours")
    rig.sweep_for(2 * WAIT)
    assert (rig.counts(), other.counts()) == ((0, 0), (1, 1))


@pytest.mark.parametrize("table", [WORKLOADS, FINISHED])
def test_a_damaged_record_stops_all_deleting(rig, table):
    job = rig.submit(upload=rig.store(b"code"))
    if table is FINISHED:
        rig.cancel(job)
    rig.storage.commit([Write(table.name, job, b"\xff")])
    rig.sweep_for(2 * WAIT)
    assert (rig.counts(), rig.check()) == ((1, 1), [("SET_ASIDE", "the file store")])


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("damaged")])
def test_a_tree_that_cannot_be_read_keeps_its_owners_chunks_and_is_reported(rig, harm):
    rig.cancel(job := rig.submit(upload=(tree := rig.store(b"code"))))
    harm(rig.folder / tree_key(OWNER, tree))
    rig.sweep_for(2 * WAIT)
    assert (rig.counts()[1], rig.check()) == (1, [("RECORD_WITHOUT_FILES", f"workload {job}")])


def test_a_pruned_tree_is_no_fault_and_holds_nothing_up(rig):
    rig.cancel(rig.submit(upload=(tree := rig.store(b"code"))))
    os.utime(rig.folder / tree_key(OWNER, tree), (1, 1))
    rig.clock.now += 100
    assert pruning.prune(OWNER, rig.cluster, rig.trees, "root", 0)
    rig.store(b"abandoned", is_finished=False)
    rig.sweep_for(2 * WAIT)
    assert (rig.counts(), rig.check()) == ((0, 0), [])


def test_check_finds_a_missing_chunk_and_cannot_verify_an_unreadable_store(rig):
    job = rig.submit(upload=rig.store(b"one", b"two"))
    chunk = rig.folder / chunk_key(OWNER, tree_of(b"one")[0].chunks[0].sha256)
    chunk.unlink()
    assert rig.check() == [("RECORD_WITHOUT_FILES", f"workload {job}")]

    rig.folder.rename(rig.folder.with_name("away"))
    rig.folder.write_text("not a folder")
    assert rig.check() == [("UNVERIFIED", "the file store")]


def test_a_full_disk_is_still_swept(rig):
    rig.store(b"old")
    rig.files._min_free = 2**62
    rig.sweep_for(2 * WAIT)
    assert rig.counts() == (0, 0)


def test_with_no_files_a_sweep_neither_reads_nor_writes(rig):
    rig.storage.close()
    rig.sweep_for(WAIT)
    assert not rig.folder.exists()
