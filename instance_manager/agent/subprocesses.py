"""Starting and ending the agent's own helper programs and threads, and waiting on descriptors."""

import asyncio
import contextlib
import errno
import os
import signal
import sys
import threading
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Final

# A process stuck in the driver cannot be killed, and must not hold up the agent's exit.
_EXIT_SECONDS: Final = 2
# Runs its arguments, and kills their whole process group when its standard input closes.
_TETHER: Final = 'exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" 3<&-'
_JOIN_GROUP: Final = 'echo $$ > "$0/cgroup.procs" && exec "$@"'


async def start_module(
    name: str,
    variables: Mapping[str, str] | None = None,
    arguments: Iterable[str] = (),
    group: Path | None = None,
    **streams: Any,
) -> Process:
    """Run a module of this package, out of reach of the terminal's Ctrl-C. With `group`, the
    process joins that cgroup first."""
    prefix = ("/bin/sh", "-c", _JOIN_GROUP, str(group)) if group else ()
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    try:
        return await asyncio.create_subprocess_exec(
            *(*prefix, sys.executable, "-P", "-m", f"{__package__}.{name}", *arguments),
            env={**os.environ, **(variables or {}), "PYTHONPATH": search_path},
            cwd="/",
            start_new_session=True,
            **streams,
        )
    except RuntimeError as error:  # Python 3.11 needs a new thread to wait for each child.
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from error


@contextlib.asynccontextmanager
async def tethered(command: Sequence[str], **options: Any) -> AsyncIterator[Process]:
    """Run a program that, with its children, outlives neither this block nor a killed agent."""
    theirs, ours = os.pipe()
    try:
        process = await asyncio.create_subprocess_exec(
            "/bin/sh",
            "-c",
            _TETHER,
            "sh",
            *command,
            stdin=theirs,
            start_new_session=True,
            **options,
        )
    except BaseException:
        os.close(ours)
        raise
    finally:
        os.close(theirs)
    try:
        yield process
    finally:
        os.close(ours)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                await process.wait()


def start_threads() -> None:
    """Start all the threads of `asyncio.to_thread` now. By default they start on demand, which
    would raise RuntimeError at any call while the machine is out of PIDs."""
    count = min(32, (os.cpu_count() or 1) + 4)
    threads, all_started = ThreadPoolExecutor(count), threading.Event()
    try:
        with contextlib.suppress(RuntimeError):
            for _ in range(count):
                threads.submit(all_started.wait)
    finally:
        all_started.set()
    asyncio.get_running_loop().set_default_executor(threads)


async def end(process: Process) -> None:
    if process.returncode is None:
        # `process.kill` would reap a child that has just exited, and asyncio would warn of that.
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_EXIT_SECONDS):
            await process.wait()


async def until_readable(descriptor: int) -> None:
    """Wait until the descriptor is readable or, for a pipe's writing end, has lost its reader."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
