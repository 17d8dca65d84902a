"""The guest is the machine that the other tests here take it for."""

import socket
from pathlib import Path


def test_the_guest_has_systemd_and_every_controller_and_no_network():
    assert Path("/proc/1/comm").read_text() == "systemd\n"
    controllers = Path("/sys/fs/cgroup/cgroup.controllers").read_text().split()
    assert {"cpu", "memory", "pids"} <= set(controllers)
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
