"""The jobs with `--upload` and `--keep`, the clients that are killed, and the verdict on files."""

import contextlib
import hashlib
import random
import time

from gim_storage import open_storage
from instance_manager.common.errors import GimError, Unavailable
from instance_manager.controller.cluster import Cluster
from instance_manager.server.files.store import FileStore
from instance_manager.state.tables import FINISHED, WORKLOADS
from instance_manager.v1.files_pb2 import FileTree
from tests.support.waiting import wait_until
from tools.fault_run.jobs import WITNESS, Job

# Well above the commits that a Redis failover may lose here.
KEEP_UNUSED_SECONDS = 30
_BYTES = 6 * 2**20


class Files:
    """The file store, looked at directly."""

    def __init__(self, store_url, location):
        self._url = store_url
        with open_storage(store_url) as storage:
            self._store = FileStore(location, Cluster(storage).id)

    def keys(self, *prefixes):
        return {one.key for prefix in prefixes for one in self._store.list(prefix)}

    def await_transfer(self, seconds, prefix="chunks"):
        """Return as a new chunk arrives, or with False after this long."""
        known = self.keys(prefix)
        with contextlib.suppress(TimeoutError):
            return bool(wait_until(lambda: self.keys(prefix) - known, seconds, 0.02))
        return False

    def unowned(self):
        """It shares no code with the sweep."""
        with open_storage(self._url) as storage:
            tables, _ = storage.read({WORKLOADS.name: None, FINISHED.name: None})
        named = set()
        for entry in (entry for table in tables.values() for entry in table.values()):
            workload = WORKLOADS.decode(*entry).value
            named |= {workload.spec.upload, *(kept.tree_id for kept in workload.kept)}
        left = self.keys("trees", "chunks", "drafts")
        for key in [k for k in left if k.startswith("trees/") and k.split("/")[2] in named]:
            chunks = FileTree.FromString(self._store.get(key)).chunks
            left -= {key, *(f"chunks/{key.split('/')[1]}/{ref.sha256.hex()}" for ref in chunks)}
        return left


def data_of(name, size=_BYTES):
    return random.Random(name).randbytes(size)


def submit_with_files(rig, witnessed, seed, stop, faults):
    """One after another until `stop`. Before some, a client is killed while it uploads."""
    dice, jobs, client = random.Random(f"files {seed}"), {}, rig.site.client()
    (code := rig.site.folder / "code").mkdir()
    (code / "unchanging").write_bytes(data_of("all of them share this", 2**20))

    def prepare(name):
        (code / "data").write_bytes(data := data_of(name))
        return [*WITNESS, str(witnessed), "0.5", hashlib.sha256(data).hexdigest()]

    while not stop.is_set():
        name = f"files-{len(jobs)}"
        if dice.random() < 0.3:
            command = prepare(f"doomed-{name}")
            flags = ["--name", f"doomed-{name}", "--gpus", 1, "--upload", code]
            doomed = rig.site.start("submit", *flags, "--", *command)
            if rig.files.await_transfer(10) and doomed.poll() is None:
                faults.note("kill -9 a client during a transfer")
            doomed.crash()
        command, asked_at = prepare(name), time.time()
        options = {"name": name, "gpus": 1, "inherit_env": False, "upload": code, "keep": ["out"]}
        while name not in jobs and not stop.wait(dice.uniform(0.5, 3)):
            with contextlib.suppress(Unavailable):
                workload = client.submit(command, idempotency_key=name, **options)
                jobs[name] = Job(workload, asked_at, time.time())
    return jobs


def kept_files_problem(client, name, record, folder, size=_BYTES):
    """For a job that succeeded, and so must have kept its data backwards."""
    try:
        client.download(record, folder)
    except GimError as error:
        return f"its kept files cannot be downloaded: {error}"
    kept = (folder / "out").read_bytes()
    (folder / "out").unlink()
    return "" if kept == data_of(name, size)[::-1] else "its kept file is not what it wrote"


def unowned_problems(files, seconds):
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not files.unowned(), seconds, 1)
    return [f"nothing owns {key}, and it was not deleted" for key in sorted(files.unowned())[:10]]
