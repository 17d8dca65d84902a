"""A machine with stand-in cards, for programs that run in a mount namespace of their own."""

import os
import shutil
import stat
import subprocess

import pytest

from tests.agent.stand_in import StandIn, new_slice

# Cards 0 and 1 are /dev/zero and /dev/full by other names. No driver is behind major 60.
CAPS = 60
NODES = {
    "null": (1, 3),
    "urandom": (1, 9),
    "nvidia0": (1, 5),
    "nvidia1": (1, 7),
    "nvidia2": (1, 8),
    "nvidiactl": (195, 255),
    "nvidia-uvm": (61, 0),
    **{f"nvidia-caps/nvidia-cap{minor}": (CAPS, minor) for minor in (1, 12, 13, 21, 22)},
}
_CAPABILITIES = {"gi1": 12, "gi1/ci0": 13, "gi2": 21, "gi2/ci0": 22}
# The program is left holding a card open, as if whatever started it had been careless.
_ENTER = """set -e
for path in dev proc/driver proc/devices; do mount -n --bind "$0/$path" /$path; done
exec "$@" 9< /dev/nvidia0"""


class Machine:
    """Three cards, whose indexes follow neither minor numbers nor buses. The last uses MIG."""

    def __init__(self, folder):
        self.root = folder / "root"
        self.prefix = ["unshare", "--mount", "sh", "-c", _ENTER, str(self.root)]
        self.driver = StandIn(folder, cards=3)
        slices = [new_slice(2**33, gpu_instance=n, compute_instance=0) for n in (1, 2)]
        self.driver.set(0, minor=1, bus=9)
        self.driver.set(1, minor=0)
        self.driver.set(2, minor=2, slices=slices)
        self.uuids = [*self.driver.uuids[:2], *(each["uuid"] for each in slices)]
        for name, minor in _CAPABILITIES.items():
            file = self.root / f"proc/driver/nvidia/capabilities/gpu2/mig/{name}/access"
            file.parent.mkdir(parents=True)
            file.write_text(f"DeviceFileMinor: {minor}\n")
        (self.root / "proc/devices").write_text(f"195 nvidia\n{CAPS:3} nvidia-caps\n")
        try:
            for name, numbers in NODES.items():
                self.add_node(name, *numbers)
        except PermissionError:
            pytest.skip("stand-in cards need mknod")
        if not shutil.which("unshare") or subprocess.run([*self.prefix, "true"]).returncode:
            pytest.skip("stand-in cards need a mount namespace, and a folder that allows devices")

    def add_node(self, name, major, minor):
        path = self.root / "dev" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        os.mknod(path, stat.S_IFCHR | 0o666, os.makedev(major, minor))
