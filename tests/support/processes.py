"""Real servers and agents, started as a user starts them."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile

import psutil
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from instance_manager import Client
from instance_manager.common.channels import grpc, open_channel
from instance_manager.common.credentials import Credentials, load_credentials
from tests.support.fork_server import ForkedProcess
from tests.support.waiting import PATIENCE, wait_until

GIM = [sys.executable, "-m", "instance_manager"]


class _Logged:
    """What tests do with a process that runs in the background and writes to the file `log`."""

    def wait_for(self, text):
        wait_until(lambda: text in self.log.read_text() or self.poll() is not None)
        assert self.poll() is None, self.log.read_text()
        return self

    def crash(self):
        self.kill()
        self.wait()

    def freeze(self):
        self.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.send_signal(signal.SIGCONT)


class Daemon(_Logged, subprocess.Popen):
    """A background `gim` in a new interpreter."""

    def __init__(self, arguments, log, env, program=GIM):
        self.log = log
        with log.open("w") as file:
            super().__init__([*program, *map(str, arguments)], stderr=file, stdout=file, env=env)


class ForkedDaemon(_Logged, ForkedProcess):
    """A background `gim` from the fork server."""

    def __init__(self, arguments, log, env, server_options):
        self.log = log
        with log.open("w") as file:
            super().__init__(arguments, file, file, env, server_options=server_options)


class Site:
    """A folder with one server's data, any number of agents', and the processes that use them."""

    def __init__(self, folder, prefix=(), forks=False):
        """`prefix` goes before each `gim` command. With `forks`, they come from the fork server."""
        self.forks = forks
        # Fields of `ServerSettings` that have no flag. Only forked servers can be given them.
        self.server_options = {}
        self._program = [*prefix, *GIM]
        self.folder, self.data = folder, folder / "server"
        self.credentials = self.data / "admin.yaml"
        self.env = {**os.environ, "GIM_CREDENTIALS": str(self.credentials)}
        self.env.pop("GIM_STORE", None)
        self._daemons, self._clients = [], []

    @property
    def address(self):
        return address_of(self.data)

    def server(self, *flags, command="server"):
        arguments = [command, "--data-dir", self.data, "--listen", self.address, *flags]
        return self.start(*arguments).wait_for("is ready" if command == "up" else "listening")

    def standby(self, *flags):
        """A second server. Returns once the first one's credentials list it."""
        data = self.folder / "standby"
        arguments = ["server", "--data-dir", data, "--listen", address_of(data), *flags]
        server = self.start(*arguments).wait_for("listening")
        wait_until(lambda: address_of(data) in load_credentials(self.credentials).addresses)
        return server

    def up(self, *flags):
        return self.server("--fake-gpus", "H100:4", "--name", "a", *flags, command="up")

    def agent(self, name, *flags, gpus="H100:2"):
        joining = ["--credentials", self.data / "agent.yaml", "--name", name, "--fake-gpus", gpus]
        arguments = ["agent", "--data-dir", self.folder / name, *joining, *flags]
        return self.start(*arguments).wait_for("is ready")

    def start(self, *arguments):
        log = self.folder / f"{len(self._daemons)}.log"
        if self._can_fork():
            self._daemons.append(ForkedDaemon(arguments, log, self.env, self.server_options))
        else:
            assert not self.server_options
            self._daemons.append(Daemon(arguments, log, self.env, self._program))
        return self._daemons[-1]

    def client(self, credentials=None):
        self._clients.append(Client(credentials or self.credentials))
        return self._clients[-1]

    def token(self, name, role="user"):
        """A new credentials file."""
        file = self.folder / f"{name}.{role}.yaml"
        file.write_text(self.client().create_token(name, role=role))
        return file

    def gim(self, *arguments, **options):
        options = {"env": self.env, "cwd": self.folder, "timeout": 60 * PATIENCE, **options}
        if self._can_fork() and options.keys() == {"env", "cwd", "timeout"}:
            return _run_forked(arguments, **options)
        return subprocess.run(
            [*self._program, *map(str, arguments)], capture_output=True, text=True, **options
        )

    def out(self, *arguments):
        done = self.gim(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def close(self):
        for client in self._clients:
            client.close()
        for daemon in self._daemons:
            daemon.crash()
        # Work outlives its agent. Ours is what stands in this folder, which no other test uses.
        for process in processes_in(self.folder):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _can_fork(self):
        return self.forks and self._program == GIM


def _run_forked(arguments, env, cwd, timeout):
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = ForkedProcess(arguments, stdout, stderr, env, cwd)
        try:
            code = process.wait(timeout)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(process.args, code, stdout.read(), stderr.read())


def address_of(data):
    """A server's own, which is the same again after a restart."""
    file = data / "admin.yaml"
    return load_credentials(file).addresses[0] if file.exists() else "127.0.0.1:0"


def health(address, service=""):
    """Whether the server says that it is serving, or None if it does not answer."""
    with open_channel(grpc, Credentials((address,), ""), address) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        with contextlib.suppress(grpc.RpcError):
            reply = check(HealthCheckRequest(service=service).SerializeToString(), timeout=2)
            return HealthCheckResponse.FromString(reply).status == HealthCheckResponse.SERVING
    return None


def processes_in(folder, word=None):
    """Other processes that stand in the folder or name a path in it, and have the given word."""
    found = []
    for pid in set(psutil.pids()) - {os.getpid()}:
        # Older releases of psutil let the OSError through when a process ends as it is read.
        with contextlib.suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            words = process.cmdline()
            is_inside = any(f"{p}/".startswith(f"{folder}/") for p in (process.cwd(), *words))
            if is_inside and word in (None, *words):
                found.append(process)
    return found


def until_exists(path):
    """A command that runs until the test creates the file."""
    return ["sh", "-c", 'echo $$; while [ ! -e "$0" ]; do sleep 0.02; done; echo done', str(path)]


def assert_one_line_error(done, *words):
    assert done.returncode != 0
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert all(word in done.stderr for word in words), done.stderr
