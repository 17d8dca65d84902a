"""Copying attempts' output to the server's file store."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Final

from grpc.aio import AioRpcError

from instance_manager.agent import subprocesses
from instance_manager.agent.attempts.manager import AttemptManager
from instance_manager.agent.runtime import log_files
from instance_manager.v1.agent_pb2 import Assignments, Report, StoreLogsReply, StoreLogsRequest
from instance_manager.v1.workload_pb2 import Part

_log: Final = logging.getLogger(__name__)

_Piece = StoreLogsRequest.Piece
_Store = Callable[[StoreLogsRequest], Awaitable[StoreLogsReply]]

_RUNNING_SECONDS: Final = 4.0
# Logs that end within this time of a call share the next one.
_BATCH_SECONDS: Final = 0.5
_RETRY_SECONDS: Final = 2.0
_CALL_BYTES: Final = 2**20
_CALL_PIECES: Final = 256
# The first piece on a connection may be one that the server has already.
_FIRST_PIECE_BYTES: Final = 16 * 2**10


@dataclass
class _Log:
    workload_id: str = ""
    # Where the server has said that its copy ends.
    stored: int | None = None
    # When to look at it next, on the monotonic clock.
    due: float = 0.0
    has_ended: bool = False


class LogShipper:
    """Sends the node's logs to one server, for as long as a connection lasts.

    It reads the files that supervisors write, so it serves those of any release. The server knows
    how much it has, so the node records only which ended attempts' logs are unsent.
    """

    def __init__(self, attempts: AttemptManager, on_change: Callable[[], None]) -> None:
        self._attempts, self._state_dir = attempts, attempts.state_dir
        self._on_change = on_change
        self._logs: dict[str, _Log] = {}
        self._reported_ends: set[str] = set()
        self._assignments: Assignments | None = None
        self._cap_bytes = 2**62
        self._news = asyncio.Event()

    async def load(self) -> None:
        with contextlib.suppress(OSError):
            unsent = await asyncio.to_thread(self._state_dir.unsent)
            self._logs = {key: _Log(has_ended=not self._attempts.end_of(key)) for key in unsent}

    def assign(self, assignments: Assignments) -> None:
        """The records of an earlier release's agent do not name their workloads. These do."""
        if self._assignments is None:
            self._assignments = assignments
            self._news.set()

    def notice(self, report: Report) -> bool:
        """Take on the attempts in a report that is about to be sent. Return whether any that has
        ended still has output to send."""
        ends = set()
        for status in report.attempts[:]:
            key, state = status.attempt_id, status.state
            if state == Part.RUNNING and key not in self._logs:
                if not self._logs:
                    self._news.set()
                self._logs[key] = _Log(due=time.monotonic() + _RUNNING_SECONDS)
            elif state == Part.ENDED:
                ends.add(key)
                if key in self._reported_ends:
                    continue
                if status.log_tail:
                    log = self._logs.setdefault(key, _Log())
                    log.due, log.has_ended = 0, True
                    self._news.set()
                elif key in self._logs and not self._logs[key].has_ended:
                    del self._logs[key]
        self._reported_ends = ends
        return any(log.has_ended for log in self._logs.values())

    async def run(self, store: _Store) -> None:
        has_warned = False
        while True:
            self._news.clear()
            began = time.monotonic()
            if not self._logs or self._assignments is None:
                await self._news.wait()
            elif (wait := min(log.due for log in self._logs.values()) - began) > 0:
                await subprocesses.wait_at_most(wait, self._news)
            else:
                try:
                    is_behind = await self._send_due(store)
                except Exception as error:  # No trouble with logs may end the agent.
                    if not has_warned:
                        cause = error.details() if isinstance(error, AioRpcError) else repr(error)
                        _log.warning("cannot store logs, and will keep trying: %s", cause)
                    has_warned = True
                    await asyncio.sleep(_RETRY_SECONDS)
                else:
                    has_warned = False
                    # A chatty job gets at most half of the link's time, and of the server's.
                    await asyncio.sleep(time.monotonic() - began if is_behind else _BATCH_SECONDS)

    async def _send_due(self, store: _Store) -> bool:
        """Make one call, and return whether more is waiting."""
        now = time.monotonic()
        # Running logs that are nearly due go too, so that they come to share their calls.
        soon = sorted(self._logs, key=lambda key: self._logs[key].due)[:_CALL_PIECES]
        due = {key: log for key in soon if (log := self._logs[key]).due <= now + 1}
        for key, log in due.items():
            # Asked before reading: what is written just before the end must not be missed.
            log.has_ended = self._attempts.end_of(key) is None
            log.due = now + _RUNNING_SECONDS * (not log.has_ended)
        ended = {key for key, log in due.items() if log.has_ended}
        pieces = await asyncio.to_thread(self._read, due, ended)
        done = ended - {piece.attempt_id for piece, _ in pieces}
        if pieces:
            reply = await store(StoreLogsRequest(pieces=[piece for piece, _ in pieces]))
            self._cap_bytes = reply.cap_bytes
            for (piece, size), stored in zip(pieces, reply.stored, strict=True):
                log = due[piece.attempt_id]
                log.stored = stored
                if stored < 0 and piece.attempt_id not in ended:
                    continue
                # An empty piece that changes nothing means that the node has deleted the rest.
                is_all = stored >= size or (not piece.data and stored == piece.stored)
                if stored < 0 or (piece.last and is_all):
                    done.add(piece.attempt_id)
                elif not is_all:
                    log.due = now
        if done:
            await asyncio.to_thread(self._state_dir.mark_sent, done)
            for key in done:
                self._logs.pop(key, None)
            self._on_change()
        return any(log.due == now for log in self._logs.values()) or len(due) == _CALL_PIECES

    def _read(self, logs: Mapping[str, _Log], ended: set[str]) -> list[tuple[_Piece, int]]:
        """A piece of each log that has news, with the log's size. Those that have least to send go
        first, and the rest share what is left of the call."""
        waiting = []
        for key, log in logs.items():
            with contextlib.suppress(OSError):  # A log that cannot be read must not stop the rest.
                size, stored = log_files.size(self._state_dir.folder(key).path), log.stored or 0
                has_news = size > stored or (size and key in ended)
                if has_news and stored >= 0 and self._find_workload(key, log):
                    waiting.append((size - stored, key, size))
        pieces, room = [], _CALL_BYTES
        for position, (_, key, size) in enumerate(sorted(waiting)):
            log, share = logs[key], room // (len(waiting) - position)
            share = min(share, _FIRST_PIECE_BYTES) if log.stored is None else share
            stored, folder = log.stored or 0, self._state_dir.folder(key).path
            with contextlib.suppress(OSError):
                offset, data = log_files.read(folder, max(stored, size - self._cap_bytes), share)
                room -= len(data)
                piece = _Piece(workload_id=log.workload_id, attempt_id=key, stored=stored)
                piece.offset, piece.data = offset, data
                piece.last = key in ended and (not data or offset + len(data) >= size)
                pieces.append((piece, size))
        return pieces

    def _find_workload(self, key: str, log: _Log) -> str:
        if not log.workload_id:
            log.workload_id = self._state_dir.workload_of(key)
        if not log.workload_id and self._assignments:
            named = (each for each in self._assignments.assignments if each.attempt_id == key)
            log.workload_id = next((each.workload_id for each in named), "")
            if log.workload_id:
                self._state_dir.mark_unsent(key, log.workload_id)
        return log.workload_id
