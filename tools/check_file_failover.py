"""Kill, and then freeze, the leader of two servers on Redis while a client uploads and an agent
stores kept files in a bucket of SeaweedFS. Then back it all up, and restore it to another prefix.

It needs `weed` and `redis-server`, and stays on loopback.
"""

import contextlib
import hashlib
import json
import tempfile
import time
from pathlib import Path

from instance_manager.server.files.keys import owner_named
from tests.support.processes import Site, address_of, health
from tests.support.redis import DURABLE, RedisServer
from tests.support.waiting import wait_until
from tools.check_bucket import URL, seaweedfs
from tools.fault_run.files import Files, data_of, kept_files_problem, unowned_problems
from tools.fault_run.jobs import WITNESS, read_ledger

_BYTES = 32 * 2**20
_PATIENCE_SECONDS = 60
_KEEP_UNUSED = "4s"
_BEGAN = time.monotonic()


def say(text):
    print(f"{time.monotonic() - _BEGAN:5.1f} s  {text}", flush=True)


def config_flags(file, **files):
    file.write_text(json.dumps({"files": files}))
    return ["--config", file]


class Check:
    def __init__(self, site, store_url):
        self._site, self._store = site, ["--store", store_url]
        config = config_flags(site.folder / "gim.yaml", store=URL, keep_unused=_KEEP_UNUSED)
        self._flags = [*self._store, *config]
        self._servers = {site.data: site.server(*self._flags)}
        self._servers[site.folder / "standby"] = site.standby(*self._flags)
        site.agent("node")
        self._files, self._client = Files(store_url, URL), site.client()
        self._tokens = {name: site.token(name, "admin") for name in ("keeper", "uploader")}
        self._jobs = []

    def strike(self, fault):
        """One user's kept files and another's upload are both half sent when it comes."""
        keeper = self._submit("keeper", f"collected-{fault}", "--hold")
        assert keeper.wait(_PATIENCE_SECONDS) == 0, keeper.log.read_text()
        trees = self._files.keys("trees")
        uploader = self._submit("uploader", f"uploaded-{fault}")
        self._await_chunk_of("uploader")
        uploader.freeze()
        self._client.release(self._find(f"collected-{fault}").id)
        data = next(data for data in self._servers if health(address_of(data)))
        self._await_chunk_of("keeper")
        getattr(self._servers[data], fault)()
        assert self._files.keys("trees") == trees, "a transfer ended before the fault"
        say(f"{fault} of the leader, during an upload and a collect")
        uploader.thaw()

        assert uploader.wait(_PATIENCE_SECONDS) == 0, uploader.log.read_text()
        wait_until(lambda: not self._client.queue(), _PATIENCE_SECONDS, 0.2)
        say("both jobs have finished under the other server")
        if fault == "freeze":
            self._servers[data].thaw()
        else:
            listen = ["--data-dir", data, "--listen", address_of(data)]
            self._servers[data] = self._site.start("server", *listen, *self._flags)
            self._servers[data].wait_for("listening")

    def abandon_an_upload(self):
        doomed = self._submit("uploader", "abandoned")
        self._jobs.pop()
        self._await_chunk_of("uploader")
        doomed.crash()
        assert self._files.unowned()

    def back_up_and_restore(self):
        site, elsewhere = self._site, f"{URL}-restored"
        site.out("backup", "backup", *self._store)
        with contextlib.closing(Site(site.folder / "restored")) as restored:
            restored.folder.mkdir()
            file = site.folder / "backup"
            restored.out("restore", file, "--data-dir", restored.data, "--files", elsewhere)
            restored.server(*config_flags(restored.folder / "gim.yaml", store=elsewhere))
            self._verify_jobs(restored.client())
        say("a backup, restored to another prefix, has every kept file")

    def verify(self):
        assert not (problems := unowned_problems(self._files, _PATIENCE_SECONDS)), problems
        self._verify_jobs(self._client)
        self._site.out("check")
        say("every job saw its snapshot and kept its file, and nothing is unowned")

    def _verify_jobs(self, client):
        ledger = read_ledger(self._site.folder)
        for name in self._jobs:
            record = self._find(name)
            assert record.state == record.SUCCEEDED, record
            assert [line.what for line in ledger[name]] == ["started", "finished"], ledger[name]
            problem = kept_files_problem(client, name, record, self._site.folder / "got", _BYTES)
            assert not problem, f"{name}: {problem}"

    def _find(self, name):
        every = [*self._client.queue(), *self._client.history()]
        return next(workload for workload in every if workload.spec.name == name)

    def _submit(self, user, name, *flags):
        site = self._site
        (code := site.folder / name).mkdir()
        (code / "data").write_bytes(data := data_of(name, _BYTES))
        self._jobs.append(name)
        options = ["--name", name, "--gpus", 1, "--upload", code, "--keep", "out", *flags]
        command = [*WITNESS, site.folder, 0.5, hashlib.sha256(data).hexdigest()]
        admins, site.env = site.env, {**site.env, "GIM_CREDENTIALS": str(self._tokens[user])}
        try:
            return site.start("submit", *options, "--", *command)
        finally:
            site.env = admins

    def _await_chunk_of(self, user):
        assert self._files.await_transfer(_PATIENCE_SECONDS, f"chunks/{owner_named(user, True)}")


def main():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "weed").mkdir()
        stack.enter_context(seaweedfs(folder / "weed"))
        redis = RedisServer(folder / "redis", *DURABLE)
        stack.callback(redis.kill)
        say("SeaweedFS and Redis are ready")
        check = Check(stack.enter_context(contextlib.closing(Site(folder))), redis.url)
        try:
            check.strike("crash")
            check.strike("freeze")
            check.abandon_an_upload()
            check.back_up_and_restore()
            check.verify()
        except Exception:
            for log in sorted(folder.glob("*.log")):
                print(f"== {log.name}\n{log.read_text()[-1_500:]}")
            raise


if __name__ == "__main__":
    main()
