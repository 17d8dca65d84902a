"""Two network namespaces with a cable between them. The host's own gets nothing."""

import contextlib
import secrets
import shutil
import subprocess
from typing import NamedTuple

import pytest


class Host(NamedTuple):
    namespace: str
    ip: str

    @property
    def prefix(self):
        """What goes before a command to run it there, under the same process id."""
        return ["ip", "netns", "exec", self.namespace]


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@contextlib.contextmanager
def two_hosts():
    if not shutil.which("ip"):
        pytest.skip("needs `ip`, from iproute2")
    first, second = (Host(f"gim-{secrets.token_hex(6)}", f"192.0.2.{n}") for n in (1, 2))
    with contextlib.ExitStack() as stack:
        try:
            for host in (first, second):
                _ip(f"netns add {host.namespace}")
                stack.callback(_ip, f"netns delete {host.namespace}")
            _ip(f"-n {first.namespace} link add eth0 type veth peer eth0 netns {second.namespace}")
            subprocess.run([*first.prefix, "true"], check=True, capture_output=True)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        for host in (first, second):
            _ip(f"-n {host.namespace} address add {host.ip}/24 dev eth0")
            _ip(f"-n {host.namespace} link set eth0 up")
            _ip(f"-n {host.namespace} link set lo up")
        yield first, second
