"""The agent's end of the launcher, the program that forks supervisors."""

import asyncio
import contextlib
import json
import os
import socket
from asyncio.subprocess import DEVNULL, Process
from collections.abc import Callable
from pathlib import Path

from instance_manager import syscalls
from instance_manager.agent import subprocesses
from instance_manager.agent.runtime.supervisor_protocol import BEGAN, AttemptFolder, ExecSpec


class Launcher:
    """Keeps the launcher process running, and sends it the ExecSpec of each new attempt."""

    def __init__(self, on_start: Callable[[int], None] = lambda _: None) -> None:
        """`on_start` is given the PID of each new launcher, before that forks any supervisor."""
        self._on_start = on_start
        self._running: tuple[Process, socket.socket] | None = None
        # Specs are sent one at a time, so that a dead launcher is replaced only once.
        self._send_lock = asyncio.Lock()

    async def start(self) -> socket.socket:
        if self._running is None:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            ours.setblocking(False)
            with theirs, contextlib.ExitStack() as on_failure:
                on_failure.enter_context(ours)
                process = await subprocesses.start_module(
                    "supervisor", stdin=theirs, stdout=DEVNULL
                )
                on_failure.pop_all()
            self._on_start(process.pid)
            self._running = process, ours
        return self._running[1]

    async def close(self) -> None:
        if self._running:
            (process, link), self._running = self._running, None
            link.close()
            await subprocesses.end(process)

    async def launch(self, spec: ExecSpec) -> bool:
        """Hand the spec to a new supervisor, and return whether its command began to run.

        Raises OSError if the node kept the command from starting.
        """
        started, started_end = os.pipe()
        try:
            with contextlib.ExitStack() as sent:
                sent.callback(os.close, started_end)
                async with self._send_lock:
                    await self._send(spec, started_end, sent)
            await subprocesses.until_readable(started)
            if (answer := os.read(started, 16)).isdigit():
                raise OSError(int(answer), os.strerror(int(answer)))
            return answer == BEGAN
        finally:
            os.close(started)

    async def _send(self, spec: ExecSpec, started_end: int, sent: contextlib.ExitStack) -> None:
        spec_file = sent.enter_context(os.fdopen(syscalls.memfd_create("exec-spec"), "w+b"))
        spec_file.write(json.dumps(spec._asdict()).encode())
        spec_file.seek(0)
        # Opened here, the FIFO has a reader even while the spec is on its way, so an agent that
        # restarts at that moment does not take the attempt for one that never started.
        control = os.open(AttemptFolder(Path(spec.folder)).control, os.O_RDWR)
        sent.callback(os.close, control)
        descriptors = [spec_file.fileno(), control, started_end]
        is_replaced = False
        while True:
            link = await self.start()  # Out of PIDs, this raises BlockingIOError too.
            try:
                socket.send_fds(link, [b"!"], descriptors)
                return
            except BlockingIOError:
                await asyncio.sleep(0.01)
            except ConnectionError:
                await self.close()  # It was killed; start another.
                if is_replaced:
                    raise OSError("its launcher exits as soon as it starts") from None
                is_replaced = True
