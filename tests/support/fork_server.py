"""Starting `gim` by forking a process that has already imported it.

Importing takes most of a command's time, and nearly a second of a server's. A forked `gim` is
still a process of its own that runs the real `main`, with its own variables, folder, streams,
signals and exit code. It differs in its entry in the process list, in what is imported
already, and in skipping the interpreter's clean-up at exit. Tests of those, and all benchmarks,
start a new interpreter.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import stat
import struct
import subprocess
import sys
from pathlib import Path

_PRELOADED = (
    "instance_manager.cli.main",
    "instance_manager.cli.foreground",
    "instance_manager.cli.commands.agent_flags",
    "instance_manager.cli.output.queue",
    "instance_manager.cli.output.tables",
    "instance_manager.cli.streams.attach",
    "instance_manager.client.client",
    "instance_manager.client.files.download",
    "instance_manager.client.files.upload",
    "instance_manager.client.request",
    "instance_manager.gateway.daemon",
    "instance_manager.server.server",
    "instance_manager.server.web.site",
    "encodings.idna",
    "gim_storage._redis",
    "grpc._channel",
    "platformdirs",
    "typer.rich_utils",
)
_NUMBER = struct.Struct("i")


class ForkedProcess:
    """A forked `gim`, with the methods of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, stdout, stderr, env, cwd=None, server_options=None, stdin=None):
        """`server_options` are fields of `ServerSettings` for which there is no flag. A `stdin`
        that is a terminal becomes the controlling one."""
        self.args, self.returncode = [str(word) for word in arguments], None
        self._link, theirs = socket.socketpair()
        with theirs, Path(os.devnull).open() as nothing:
            descriptors = [each.fileno() for each in (theirs, stdin or nothing, stdout, stderr)]
            socket.send_fds(_fork_server(), [b"."], descriptors)
        self._link.sendall(pickle.dumps((self.args, env, cwd or Path.cwd(), server_options)))
        self.pid = self._read_number()

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._link], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._read_number()
            self._link.close()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _read_number(self):
        return _NUMBER.unpack(self._link.recv(_NUMBER.size, socket.MSG_WAITALL))[0]


@functools.cache
def _fork_server():
    """Start the server, and return the socket that it reads. It exits when this process does."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", __name__]
        subprocess.run(command, stdin=theirs, cwd=Path(__file__).parents[2], check=True)
    return ours


def _serve():
    """Fork for each request, and send the test the child's id and later its exit code.

    This returns only in a child, with the request and the descriptors of its standard streams.
    """
    requests, links = socket.socket(fileno=os.dup(0)), {}
    endings, alarm = socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if endings in select.select([requests, endings], [], [])[0]:
            endings.recv(4096)
            _report_exits(links)
            continue
        if not (descriptors := socket.recv_fds(requests, 1, 4)[1]):
            os._exit(0)
        link, standard = socket.socket(fileno=descriptors[0]), descriptors[1:]
        if not (pid := os.fork()):
            break
        links[pid] = link
        _send_number(link, pid)
        for descriptor in standard:
            os.close(descriptor)

    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for each in (requests, endings, alarm, *links.values()):
        each.close()
    with link, link.makefile("rb") as reader:
        return pickle.load(reader), standard


def _report_exits(links):
    while links:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if not pid:
            return
        with links.pop(pid) as link:
            _send_number(link, os.waitstatus_to_exitcode(status))


def _send_number(link, number):
    with contextlib.suppress(ConnectionError):
        link.sendall(_NUMBER.pack(number))


def _preload():
    for name in _PRELOADED:
        importlib.import_module(name)
    # Typer builds a command from its signature, which need not be done again for each start.
    typer = importlib.import_module("typer.main")
    typer.get_command = functools.cache(typer.get_command)
    list(typer.get_command(sys.modules["instance_manager.cli.main"].app).commands.values())
    gc.freeze()


def _run_gim(server_options):
    from instance_manager.cli.main import main
    from instance_manager.server import server

    if server_options:
        server.ServerSettings = functools.partial(server.ServerSettings, **server_options)
    try:
        main()
    except SystemExit as ending:
        # The interpreter still waits for threads, but does not free all that was preloaded.
        sys.stdout.flush()
        atexit.register(os._exit, ending.code or 0)


def _main():
    _preload()
    if os.fork():  # The test's process learns that the imports worked, and has nothing to reap.
        os._exit(0)

    (arguments, env, cwd, server_options), standard = _serve()
    for number, descriptor in enumerate(standard):
        os.dup2(descriptor, number)
        os.close(descriptor)
    if not stat.S_ISREG(os.fstat(1).st_mode):  # The inherited objects may try to seek.
        sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
    if os.isatty(0):
        os.login_tty(os.dup(0))
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    _run_gim(server_options)


if __name__ == "__main__":
    _main()
