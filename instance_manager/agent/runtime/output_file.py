"""Copying an attempt's output to the files that `--output` and `--error` name.

Each has a process of its own, the writer, which opens and writes it as the job's account. That is
outside the attempt's tree, so a file system that hangs holds up neither the supervisor nor the end.
The supervisor feeds it through a pipe. They also share a socket, the link, on which the command's
process names the job's folder and the writer says what went wrong.
"""

import _thread
import contextlib
import fcntl
import os
import select
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Final, NoReturn

from instance_manager.agent.runtime.log_files import OutputWriter
from instance_manager.agent.runtime.supervisor_protocol import ExecSpec

_PIPE_BYTES: Final = 2**20
_MESSAGE_BYTES: Final = 2**17
_OPEN_SECONDS: Final = 5.0
# The supervisor waits this long at each write for a file that is behind, which slows the job down.
_PAUSE_SECONDS: Final = 0.1
_BACKLOG_BYTES: Final = 32 * 2**20
# How long the attempt's end waits for the file, and how long the writer may go on after that.
_FLUSH_SECONDS: Final = 3.0
_LINGER_SECONDS: Final = 30.0
_OPENED: Final = b"!"


def start_writer(spec: ExecSpec) -> tuple[int, int]:
    """Start a writer, and return the supervisor's ends of the pipe and the link.
    The caller must not be a subreaper yet, or it would inherit the writer."""
    source, pipe = os.pipe()
    with contextlib.suppress(PermissionError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    os.set_blocking(pipe, False)
    link, theirs = (end.detach() for end in socket.socketpair(type=socket.SOCK_SEQPACKET))
    if not os.fork():  # The launcher ignores SIGCHLD, so this child needs no reaping.
        try:
            if not os.fork():
                _become_writer(spec, source, theirs)
        finally:
            os._exit(0)
    with contextlib.suppress(ChildProcessError):
        os.wait()
    os.close(source)
    os.close(theirs)
    return pipe, link


def open_in(folder: str, spec: ExecSpec) -> None:
    """Have the writers open their files, if there are any. Raises ValueError if one cannot."""
    for kind, name, ends in _files(spec):
        if ends:
            link, answer = ends[1], f"no answer in {_OPEN_SECONDS:.0f} s".encode()
            os.write(link, os.fsencode(path := str(Path(folder, name))))
            if select.select([link], [], [], _OPEN_SECONDS)[0]:
                answer = os.read(link, _MESSAGE_BYTES)
            if answer != _OPENED:
                raise ValueError(f"cannot open its {kind} file {path[-300:]!r} ({answer.decode()})")


def _files(spec: ExecSpec) -> list[tuple[str, str, Sequence[int]]]:
    return [
        ("output", spec.output_file, spec.output_ends),
        ("error", spec.error_file, spec.error_ends),
    ]


class Output:
    """Where the supervisor puts what the command writes: the log, and the files that it has."""

    def __init__(self, spec: ExecSpec) -> None:
        self._log = OutputWriter(Path(spec.folder), spec.log_cap_bytes)
        self._copies = [
            _Copy(kind, ends, self._log) if ends else None for kind, _, ends in _files(spec)
        ]

    def write(self, data: bytes, pipe: int) -> None:
        """`pipe` is 1 for standard error where that is kept apart, and otherwise 0."""
        self._log.write(data)
        if copy := self._copies[pipe]:
            copy.write(data)

    def close(self) -> None:
        for copy in filter(None, self._copies):
            copy.close()


class _Copy:
    """Feeds one writer, and says in the log if its file misses something."""

    def __init__(self, kind: str, ends: Sequence[int], log: OutputWriter) -> None:
        self._kind, self._log = kind, log
        self._pipe, self._link = ends
        self._backlog = bytearray()
        self._has_complained = False

    def write(self, data: bytes) -> None:
        if is_stalled := len(self._backlog) >= _BACKLOG_BYTES:
            self._complain("it takes no more")
        else:
            self._backlog += data
        self._flush(time.monotonic() + _PAUSE_SECONDS * (not is_stalled))
        self._hear(0)

    def close(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        self._flush(deadline)
        os.close(self._pipe)
        if self._backlog or not self._hear(max(0, deadline - time.monotonic())):
            self._complain("it takes no more")

    def _flush(self, deadline: float) -> None:
        while self._backlog:
            try:
                del self._backlog[: os.write(self._pipe, self._backlog)]
            except BlockingIOError:
                if (left := deadline - time.monotonic()) <= 0:
                    return
                select.select([], [self._pipe], [], left)
            except BrokenPipeError:
                self._backlog.clear()
                self._complain("its writer was killed")

    def _hear(self, seconds: float) -> bool:
        """Put the writer's complaint in the log, and return whether the writer has left."""
        with contextlib.suppress(ConnectionError):
            while select.select([self._link], [], [], seconds)[0]:
                if not (message := os.read(self._link, _MESSAGE_BYTES)):
                    break
                if message != _OPENED:
                    self._complain(message.decode())
            else:
                return False
        return True

    def _complain(self, cause: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            note = f"\ngim: the {self._kind} file is missing some output ({cause})\n"
            self._log.write(note.encode())


def _become_writer(spec: ExecSpec, source: int, link: int) -> NoReturn:
    low, high = sorted((source, link))
    for first, last in ((3, low), (low + 1, high), (high + 1, 2**31 - 1)):
        os.closerange(first, last)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It leaves when the supervisor does.
    if spec.account:
        user, group, groups = spec.account
        os.setgroups(groups)
        os.setgid(group)
        os.setuid(user)
    if spec.umask is not None:
        os.umask(spec.umask)
    _thread.start_new_thread(_leave_after_supervisor, (source,))
    if path := os.read(link, _MESSAGE_BYTES):
        try:
            # Without O_NONBLOCK, opening a FIFO that has no reader would wait for one.
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
            file = os.open(path, flags | os.O_TRUNC * spec.truncate, 0o666)
        except OSError as error:
            os.write(link, str(error.strerror).encode())
        else:
            os.set_blocking(file, True)
            os.write(link, _OPENED)
            _copy(source, file, link)
            os.close(file)  # A network file system sends the last data now.
    os._exit(0)


def _copy(source: int, file: int, link: int) -> None:
    """What the file refuses is dropped. A full disk may have room again later."""
    has_failed = False
    while data := os.read(source, _PIPE_BYTES):
        try:
            while data:
                data = data[os.write(file, data) :]
        except OSError as error:
            if not has_failed:
                has_failed = True
                os.write(link, str(error.strerror).encode())


def _leave_after_supervisor(source: int) -> None:
    """End the writer even if it is stuck on the file."""
    hang_up = select.poll()
    hang_up.register(source, select.POLLHUP)
    hang_up.poll()
    time.sleep(_LINGER_SECONDS)
    os._exit(1)
