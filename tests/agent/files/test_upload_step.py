"""The upload step with a real disk and account, and a file store that the test can spoil."""

import asyncio
import contextlib
import errno
import os
import time

import pytest

from instance_manager.agent.files import scratch
from instance_manager.agent.files.account import AccountThread
from instance_manager.agent.files.cache import ChunkCache
from instance_manager.agent.files.link import LeaderAddress
from instance_manager.agent.files.scratch import ScratchFolders
from instance_manager.agent.files.upload import UploadStep
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.errors import GimError, Unavailable
from instance_manager.common.trees import transfer
from instance_manager.common.trees.chunking import tree_id
from instance_manager.v1.agent_pb2 import Assignment
from tests.agent.small_disk import small_disk
from tests.support.trees import tree_of
from tests.support.waiting import wait_until


class Node:
    """It is also the link to the file store, and counts the chunks that it hands out."""

    scope = None

    def __init__(self, folder, cache_bytes=2**30):
        (data := folder / "data").mkdir(exist_ok=True)
        self.scratch, self.cache = folder / "scratch", data / "uploads"
        settings = AgentSettings(data, data / "none", scratch_dir=self.scratch)
        self.folders = ScratchFolders(settings)
        self.folders.load([])
        self.step = UploadStep(settings, self, ChunkCache(self.cache, cache_bytes), self.folders)
        self.served, self.before_chunk = 0, None

    async def prepare(self, attempt_id, *contents, owner="root"):
        self.tree, self.chunks = tree_of(*contents)
        wanted = Assignment(
            attempt_id=attempt_id, owner=owner, owner_is_admin=True, upload=tree_id(self.tree)
        )
        made = (await self.step.run(wanted, lambda _: None))["scratch_dir"]
        folder = self.scratch / made.rpartition("/")[2]
        assert tuple(file.read_bytes() for file in sorted(folder.iterdir())) == contents
        return folder

    async def sweep_until(self, check):
        watching = asyncio.create_task(self.folders.watch())
        async with asyncio.timeout(30):
            while not check():
                await asyncio.sleep(0.005)
        watching.cancel()

    def link(self, *_):
        self.made_at = time.monotonic()
        return contextlib.nullcontext(self)

    async def call(self, name, request):
        return self.tree

    async def get_chunks(self, request, take):
        for index in request.indexes:
            if self.before_chunk:
                await self.before_chunk(index)
            self.served += 1
            await take(self.chunks[index])

    async def wait_to_retry(self, error, stalled_seconds):
        pass


def test_an_array_fetches_once_and_a_changed_upload_only_its_change(tmp_path):
    async def main():
        await asyncio.gather(*(node.prepare(f"m{n}", b"a", b"b", b"c") for n in range(9)))
        assert node.served == 3
        await node.prepare("changed", b"a", b"B", b"c")
        assert node.served == 4
        await node.prepare("another", b"a", b"B", b"c", owner="no-such-account")
        assert node.served == 7

    node = Node(tmp_path)
    asyncio.run(main())


def test_the_cache_keeps_to_its_size_and_what_is_damaged_there_is_fetched_again(tmp_path):
    async def main():
        await node.prepare("first", *contents)
        assert 0 < sum(file.stat().st_size for file in node.cache.iterdir()) <= 50_000
        await node.prepare("small", b"x")
        for file in node.cache.iterdir():
            file.write_bytes(file.read_bytes().replace(b"x", b"y"))
        await node.prepare("second", b"x")

    node, contents = Node(tmp_path, 50_000), [bytes([n]) * 20_000 for n in range(5)]
    asyncio.run(main())


def test_a_broken_fetch_goes_on_where_it_stopped(tmp_path):
    async def break_once(index):
        if index not in broken:
            broken.add(index)
            raise Unavailable("gone")

    node, broken = Node(tmp_path), set()
    node.before_chunk = break_once
    asyncio.run(node.prepare("a", b"a", b"b", b"c"))
    assert (node.served, broken) == (3, {0, 1, 2})


def test_an_array_gives_up_together_on_a_store_that_stays_away(tmp_path):
    async def away(index):
        raise Unavailable("gone")

    async def give_up(error, stalled_seconds):
        waits.append(error)
        while len(links) < 6:
            await asyncio.sleep(0.005)
        raise error

    async def main():
        members = (node.prepare(f"m{n}", b"a") for n in range(6))
        return await asyncio.gather(*members, return_exceptions=True)

    node, waits, links = Node(tmp_path), [], []
    link, node.before_chunk, node.wait_to_retry = node.link, away, give_up
    node.link = lambda *_: links.append(1) or link()
    assert list(map(str, asyncio.run(main()))) == ["cannot fetch its upload: gone"] * 6
    assert len(waits) == 1


def test_a_copy_that_an_agent_left_half_made_is_deleted_by_the_next(tmp_path):
    async def stop_midway(index):
        if index:
            await asyncio.to_thread(wait_until, lambda: list(node.scratch.glob("*/f0")))
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    node = Node(tmp_path)
    node.before_chunk = stop_midway
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(node.prepare("a", bytes(2**21), b"b"))
    assert list(node.scratch.glob("*/f0"))
    asyncio.run(Node(tmp_path).sweep_until(lambda: not any(node.scratch.iterdir())))


def test_results_stay_until_they_are_old_and_no_link_is_followed(tmp_path, monkeypatch):
    async def main():
        folder = await node.prepare("a", b"a")
        (folder / "link").symlink_to(precious.parent)
        (folder / "result").touch()
        deep = os.open(folder, os.O_RDONLY)
        for _ in range(1_100):  # Deeper than Python's stack, and than a path can be long.
            os.mkdir("deep", dir_fd=deep)
            os.dup2(inner := os.open("deep", os.O_RDONLY, dir_fd=deep), deep)
            os.close(inner)
        os.close(deep)
        node.step.release("a")
        await node.sweep_until(lambda: sorted(os.listdir(folder)) == ["link", "result"])  # noqa: PTH208
        monkeypatch.setattr(scratch, "_KEEP_RESULTS_SECONDS", 0)
        monkeypatch.setattr(scratch, "_SWEEP_SECONDS", 0.01)
        await Node(tmp_path).sweep_until(lambda: not folder.exists())

    node = Node(tmp_path)
    (precious := tmp_path / "home" / "precious").parent.mkdir()
    precious.touch()
    asyncio.run(main())
    assert precious.exists()


def test_an_upload_that_does_not_fit_is_the_jobs_fault_and_a_full_disk_the_nodes(tmp_path):
    with small_disk(tmp_path / "scratch") as disk:
        node = Node(tmp_path)
        for too_much in ([bytes(2**21)] * 11, [b""] * 600):
            with pytest.raises(GimError, match="does not fit"):
                asyncio.run(node.prepare("large", *too_much))
        with disk.full(), pytest.raises(OSError, match="is full") as raised:
            asyncio.run(node.prepare("small", b"a"))
        assert raised.value.errno == errno.ENOSPC
        assert not any(node.scratch.iterdir())


def test_an_unreachable_server_is_tried_for_the_stated_time():
    async def main():
        async with LeaderAddress("a", "key").link("1", "a", troubles.append, 0.05) as link:
            await transfer.fetch_tree(link, "0" * 64)

    troubles = []
    with pytest.raises(Unavailable, match="gave up after"):
        asyncio.run(main())
    assert troubles[0].endswith("trying again")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can take another account")
def test_an_accounts_thread_has_none_of_roots_rights(tmp_path):
    async def main():
        async with AccountThread((65_534, 65_534, [])) as thread:
            assert (await thread.run(os.geteuid), await thread.run(os.getgroups)) == (65_534, [])
            assert secret.read_bytes() == b""
            with pytest.raises(PermissionError):
                await thread.run(secret.read_bytes)

    (secret := tmp_path / "secret").touch(0o660)
    asyncio.run(main())
