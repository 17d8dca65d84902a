"""Real servers and agents, started as a user starts them."""

import contextlib
import os
import subprocess
import sys

import psutil

from instance_manager import Client
from instance_manager.common.credentials import load_credentials
from tests.support.waiting import wait_until

GIM = [sys.executable, "-m", "instance_manager"]


class Daemon(subprocess.Popen):
    def __init__(self, arguments, log, env):
        self.log = log
        with log.open("w") as file:
            super().__init__([*GIM, *map(str, arguments)], stderr=file, stdout=file, env=env)

    def wait_for(self, text):
        wait_until(lambda: text in self.log.read_text() or self.poll() is not None)
        assert self.poll() is None, self.log.read_text()
        return self

    def crash(self):
        self.kill()
        self.wait()


class Site:
    """A folder with one server's data, any number of agents', and the processes that use them."""

    def __init__(self, folder):
        self.folder, self.data = folder, folder / "server"
        self.credentials = self.data / "admin.yaml"
        self.env = {**os.environ, "GIM_CREDENTIALS": str(self.credentials)}
        self.env.pop("GIM_STORE", None)
        self._daemons, self._clients = [], []

    @property
    def address(self):
        """The same again after a restart."""
        known = self.credentials.exists()
        return load_credentials(self.credentials).addresses[0] if known else "127.0.0.1:0"

    def server(self, *flags, command="server"):
        arguments = [command, "--data-dir", self.data, "--listen", self.address, *flags]
        return self.start(*arguments).wait_for("is ready" if command == "up" else "listening")

    def up(self, *flags):
        return self.server("--fake-gpus", "H100:4", "--name", "a", *flags, command="up")

    def agent(self, name, *flags, gpus="H100:2"):
        joining = ["--credentials", self.data / "agent.yaml", "--name", name, "--fake-gpus", gpus]
        arguments = ["agent", "--data-dir", self.folder / name, *joining, *flags]
        return self.start(*arguments).wait_for("is ready")

    def start(self, *arguments):
        self._daemons.append(Daemon(arguments, self.folder / f"{len(self._daemons)}.log", self.env))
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
        options = {"env": self.env, "cwd": self.folder, "timeout": 60, **options}
        return subprocess.run(
            [*GIM, *map(str, arguments)], capture_output=True, text=True, **options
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
