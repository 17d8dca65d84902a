"""One pull of an image, from its registry into the cache."""

import asyncio
import errno
import math
import time
from collections.abc import Callable
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Final

from instance_manager.agent import subprocesses
from instance_manager.agent.images.cache import IMAGE_FILE, ImageCache
from instance_manager.agent.images.download import Manifest, download, find_manifest
from instance_manager.agent.images.errors import UnusableHere
from instance_manager.agent.images.registry import Repository
from instance_manager.agent.images.unpack import LAYOUT, unpack
from instance_manager.common.images.reference import ImageReference
from instance_manager.common.units import format_size

# Each new detail is a commit on the server, for each attempt that waits.
_PROGRESS_SECONDS: Final = 10
_DISK_CHECK_SECONDS: Final = 0.5
# The room to make for a pull, as a multiple of its download: layers, files, and the SIF twice.
_USUAL_GROWTH: Final = 6


async def pull(
    image: ImageReference,
    repository: Repository,
    cache: ImageCache,
    apptainer: Path,
    tell: Callable[[str], None],
) -> None:
    """Add the image to the cache. However this ends, it leaves no process or temporary file.

    A lack of room is the node's fault only if something else filled the disk. Otherwise one huge
    image would close node after node.
    """
    async with repository:
        manifest = await find_manifest(repository, image.digest)
        _check_size(manifest.size, cache)
        folders = [cache.new_work_folder()]
        try:
            folders.append(cache.new_work_folder())
            work, result = folders
            await cache.make_room(_USUAL_GROWTH * manifest.size)
            if (room := cache.spare_bytes()) <= 0:
                raise cache.found_full()
            if room < manifest.size:
                raise _too_large(manifest, room)

            async def build() -> None:
                await download(repository, manifest, work / LAYOUT, _progress(manifest, tell))
                tell("unpacking")
                await unpack(apptainer, work, result / IMAGE_FILE)

            if not await _fits(asyncio.create_task(build()), cache):
                # Apptainer may have deleted what it failed to write, so spare room counts as taken.
                is_own_doing = await _disk_usage(work) + cache.spare_bytes() > room / 2
                raise _too_large(manifest, room) if is_own_doing else cache.found_full()
            _check_size((result / IMAGE_FILE).stat().st_size, cache)
            cache.add(image.key, result)
            folders.remove(result)
        finally:
            for folder in folders:
                cache.delete(folder)


def _check_size(size: int, cache: ImageCache) -> None:
    if size > cache.limit:
        raise UnusableHere(
            f"it takes {format_size(size)}, and this node's whole cache holds "
            f"{format_size(cache.limit)}; ask an operator to raise --image-cache"
        )


def _too_large(manifest: Manifest, room: int) -> UnusableHere:
    return UnusableHere(
        f"it does not fit in the {format_size(room)} that is free on this node's disk (its "
        f"download is {format_size(manifest.size)}, and unpacking takes several times that)"
    )


def _progress(manifest: Manifest, tell: Callable[[str], None]) -> Callable[[int], None]:
    done, told_at = 0, -math.inf

    def add(count: int) -> None:
        nonlocal done, told_at
        done += count
        if time.monotonic() >= told_at + _PROGRESS_SECONDS:
            told_at = time.monotonic()
            tell(f"{100 * done // max(manifest.size, 1)}% of {format_size(manifest.size)}")

    add(0)
    return add


async def _fits(build: asyncio.Task[None], cache: ImageCache) -> bool:
    """Wait for the build, but stop it before it takes the room that running attempts need."""
    try:
        while not build.done() and cache.spare_bytes() > 0:
            await asyncio.wait([build], timeout=_DISK_CHECK_SECONDS)
    finally:
        build.cancel()
        await asyncio.wait([build])
    error = None if build.cancelled() else build.exception()
    is_out_of_room = isinstance(error, OSError) and error.errno == errno.ENOSPC
    if build.cancelled() or is_out_of_room or (error and cache.spare_bytes() <= 0):
        return False
    build.result()
    return True


async def _disk_usage(folder: Path) -> int:
    command = ["du", "-sk", str(folder)]
    async with subprocesses.tethered(command, stdout=PIPE, stderr=DEVNULL) as process:
        assert process.stdout
        return 1024 * int((await process.stdout.read()).partition(b"\t")[0] or 0)
