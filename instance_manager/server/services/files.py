"""FileService: moving trees to and from the file store."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from typing import Final, TypeVar

from instance_manager import syscalls
from instance_manager.common.errors import InvalidInput, Unavailable
from instance_manager.common.tasks import WriteBehind
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.auth import Caller
from instance_manager.server.files.access import Access, access_of
from instance_manager.server.files.keys import Owner, owner_named
from instance_manager.server.files.pruning import prune
from instance_manager.server.files.trees import Trees
from instance_manager.server.lanes import Lanes, Traffic, in_lane
from instance_manager.state.limits.check import within_limits
from instance_manager.v1 import file_service_pb2 as api
from instance_manager.v1.files_pb2 import FileTree

T = TypeVar("T")

# A stream's chunks are written or read in batches of about this much.
_BATCH_BYTES: Final = 4 * 2**20
_BATCH_CHUNKS: Final = 64
# How many streams move data at once in each direction. The others wait for their turn.
_STREAMS_OF_ONE_OWNER: Final = 4
_STREAMS: Final = 16
# A sender that waits has already filled its window, which takes the server's memory.
_SENDERS_OF_ONE_OWNER: Final = 16
_SILENT_SECONDS: Final = 120


class _Turns:
    """Bounds the memory that streams take, and keeps one owner from having every turn."""

    def __init__(self, most_of_one_owner: float = float("inf")) -> None:
        self._all, self._most = asyncio.Semaphore(_STREAMS), most_of_one_owner
        self._own = defaultdict[Owner, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_STREAMS_OF_ONE_OWNER)
        )
        self._open = defaultdict[Owner, int](int)

    @contextlib.asynccontextmanager
    async def take(self, owner: Owner) -> AsyncIterator[None]:
        if self._open[owner] >= self._most:
            raise Unavailable("too many of this user's files are being sent at once; try again")
        self._open[owner] += 1
        try:
            async with self._own[owner], self._all:
                yield
        finally:
            self._open[owner] -= 1


class FileService:
    """Answers the calls that store and fetch uploads and kept files."""

    def __init__(self, cluster: Cluster, trees: Trees) -> None:
        self._cluster, self._trees, self._lanes = cluster, trees, Lanes()
        self._senders, self._readers = _Turns(_SENDERS_OF_ONE_OWNER), _Turns()

    async def GetFileLimits(
        self, request: api.GetFileLimitsRequest, caller: Caller
    ) -> api.FileLimits:
        owner, limits = (await self._access(request.scope, caller)).owner, self._trees.limits
        return api.FileLimits(
            upload_bytes=limits.max_upload,
            upload_entries=limits.max_upload_files,
            keep_bytes=limits.max_keep,
            keep_entries=limits.max_keep_files,
            total_bytes=limits.max_per_user,
            used_bytes=await self._for(owner, self._trees.used_bytes),
        )

    async def FindMissingChunks(
        self, request: api.TreeRequest, caller: Caller
    ) -> api.FindMissingChunksReply:
        owner = await self._writer(request.scope, caller)
        missing = await self._for(owner, self._trees.find_missing, request.tree, caller.is_agent)
        return api.FindMissingChunksReply(indexes=missing)

    async def PutChunks(
        self, messages: AsyncIterator[api.PutChunksRequest], caller: Caller
    ) -> api.PutChunksReply:
        messages = aiter(messages)
        if (message := await anext(messages, None)) is None:
            return api.PutChunksReply()
        owner = await self._writer(within_limits(message.scope), caller)
        syscalls.reuse_large_buffers()
        async with self._senders.take(owner), WriteBehind() as writes:
            batch: dict[bytes, bytes] = {}
            while message is not None:
                if chunk := message.chunk:
                    batch[message.sha256] = chunk
                if len(batch) >= _BATCH_CHUNKS or sum(map(len, batch.values())) >= _BATCH_BYTES:
                    await writes.start(self._for, owner, self._trees.put_chunks, batch)
                    batch = {}
                message = await _next_soon(messages)
            await writes.start(self._for, owner, self._trees.put_chunks, batch)
        return api.PutChunksReply()

    async def PutTree(self, request: api.TreeRequest, caller: Caller) -> api.PutTreeReply:
        owner = await self._writer(request.scope, caller)
        tree_id = await self._for(owner, self._trees.put_tree, request.tree, caller.is_agent)
        return api.PutTreeReply(tree_id=tree_id)

    async def GetTree(self, request: api.GetTreeRequest, caller: Caller) -> FileTree:
        access = await self._access(request.scope, caller)
        access.check_read(request.tree_id)
        return await self._for(access.owner, self._trees.get_tree, request.tree_id)

    async def GetChunks(
        self, request: api.GetChunksRequest, caller: Caller
    ) -> AsyncGenerator[api.GetChunksReply]:
        access = await self._access(request.scope, caller)
        access.check_read(request.tree_id)
        syscalls.reuse_large_buffers()
        async with self._readers.take(access.owner):
            tree = await self._for(access.owner, self._trees.get_tree, request.tree_id)
            for hashes in _batches(tree, request.indexes or range(len(tree.chunks))):
                for chunk in await self._for(access.owner, self._trees.get_chunks, hashes):
                    yield api.GetChunksReply(chunk=chunk)

    async def PruneFiles(
        self, request: api.PruneFilesRequest, caller: Caller
    ) -> api.PruneFilesReply:
        owner, trees = owner_named(caller.name, caller.is_admin), self._trees
        age = request.older_than_seconds
        return api.PruneFilesReply(
            freed_bytes=await self._for(owner, prune, self._cluster, trees, caller.name, age),
            used_bytes=await self._for(owner, trees.used_bytes),
            total_bytes=trees.limits.max_per_user,
        )

    async def _access(self, scope: api.FileScope, caller: Caller) -> Access:
        return await in_lane(access_of, self._cluster, scope, caller)

    async def _writer(self, scope: api.FileScope, caller: Caller) -> Owner:
        access = await self._access(scope, caller)
        access.check_write()
        return access.owner

    async def _for(self, owner: Owner, work: Callable[..., T], *arguments: object) -> T:
        """Run `work(owner, *arguments)` in the threads for that owner's files, whoever calls."""
        with self._lanes.use(Traffic.FILES, owner):
            return await in_lane(work, owner, *arguments)


async def _next_soon(messages: AsyncIterator[T]) -> T | None:
    try:
        async with asyncio.timeout(_SILENT_SECONDS):
            return await anext(messages, None)
    except TimeoutError:
        raise Unavailable(f"no chunk arrived for {_SILENT_SECONDS} seconds; try again") from None


def _batches(tree: FileTree, indexes: Sequence[int]) -> Iterator[list[bytes]]:
    """Yield the hashes of these chunks, a batch at a time."""
    hashes: list[bytes] = []
    size = 0
    for index in indexes:
        if index >= len(tree.chunks):
            raise InvalidInput(f"the tree has no chunk {index}; they are counted from 0")
        hashes.append(tree.chunks[index].sha256)
        size += tree.chunks[index].size
        if size >= _BATCH_BYTES or len(hashes) >= _BATCH_CHUNKS:
            yield hashes
            hashes, size = [], 0
    yield hashes
