"""Which device nodes an attempt may open.

Everything of NVIDIA's that reaches a GPU is denied, and then the attempt's own nodes are allowed.
So a card that is excluded, lost or added later is denied without the agent knowing of it.
"""

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager.agent.inventory.readings import GpuDevice, PhysicalGpu
from instance_manager.agent.isolation.device_filter import DeviceRule

# Linux reserves this major number for NVIDIA's cards, and for two nodes that belong to no card:
# nvidia-modeset and nvidiactl. nvidia-uvm and the NVSwitches have other major numbers.
_NVIDIA_MAJOR: Final = 195
_COMMON_MINORS: Final = (254, 255)
# On these machines, the driver does not go through /dev/nvidiaN.
_OTHER_PLATFORMS: Final = {"dxg": "WSL", "nvgpu": "a Jetson", "nvhost-gpu": "a Jetson"}
_GPU_NODES: Final = ("nvidia[0-9]*", "nvidia-caps/*", "dxg", "nvgpu/*/*", "nvhost-*gpu")
# Containers hide a card by mounting /dev/null over its node. Denying that would break every job.
_NULL: Final = os.makedev(1, 3)
_ROOT: Final = Path("/")


class UnknownNodes(OSError):
    """The device nodes of a GPU cannot be found, so it cannot be isolated. The message says why."""


class DeviceNode(NamedTuple):
    """A character device, and where programs look for it."""

    path: Path
    major: int
    minor: int


def rules_for(own: Collection[DeviceNode], root: Path = _ROOT) -> list[DeviceRule]:
    """The filter of an attempt that may open these nodes, and no other GPU's."""
    majors = [_NVIDIA_MAJOR, *_capability_majors(root)]
    return [
        *(DeviceRule(True, node.major, node.minor) for node in own),
        *(DeviceRule(True, _NVIDIA_MAJOR, minor) for minor in _COMMON_MINORS),
        *(DeviceRule(False, major) for major in majors),
        *(DeviceRule(False, n.major, n.minor) for n in gpu_nodes(root) if n.major not in majors),
    ]


def gpu_nodes(root: Path = _ROOT) -> list[DeviceNode]:
    """The nodes of all the machine's GPUs and MIG capabilities, whether offered or not."""
    paths = sorted(path for pattern in _GPU_NODES for path in (root / "dev").glob(pattern))
    return [*filter(None, map(_node_at, paths)), *_graphics_nodes("*:*", root)]


def own_nodes(
    uuids: Collection[str], cards: Iterable[PhysicalGpu], root: Path = _ROOT
) -> list[DeviceNode]:
    """The nodes that these GPUs need. A fake GPU is on no card, and has none.

    Raises UnknownNodes.
    """
    return [
        node
        for card in cards
        for device in card["devices"]
        if device["uuid"] in uuids
        for node in _nodes_of(card, device, root)
    ]


def obstacles(cards: Iterable[PhysicalGpu], root: Path = _ROOT) -> Mapping[str, str]:
    """Why each GPU that cannot be isolated cannot, by UUID."""
    reasons = {}
    for card in cards:
        for device in card["devices"]:
            try:
                _nodes_of(card, device, root)
            except UnknownNodes as error:
                reasons[device["uuid"]] = str(error)
    return reasons


def _nodes_of(card: PhysicalGpu, device: GpuDevice, root: Path) -> list[DeviceNode]:
    for name, platform in _OTHER_PLATFORMS.items():
        if (root / "dev" / name).exists():
            raise UnknownNodes(f"on {platform}, GPUs are reached through /dev/{name}")
    # A history that an earlier agent saved has no minor numbers.
    if (minor := card.get("minor")) is None:
        raise UnknownNodes("the driver does not give its minor number")
    if not (node := _node_at(root / f"dev/nvidia{minor}")):
        raise UnknownNodes(f"its device node /dev/nvidia{minor} is missing")
    nodes = [node]
    if address := card["pci_address"]:
        domain, _, rest = address.partition(":")
        nodes += _graphics_nodes(f"{int(domain, 16):04x}:{rest}.*", root)
    if device["uuid"] != card["uuid"]:
        instance = f"gpu{minor}/mig/gi{device['gpu_instance']}"
        compute = f"{instance}/ci{device['compute_instance']}"
        nodes += [_capability(instance, root), _capability(compute, root)]
    return nodes


def _capability(name: str, root: Path) -> DeviceNode:
    """The node that grants a MIG GPU instance or compute instance."""
    file = f"proc/driver/nvidia/capabilities/{name}/access"
    if not (found := re.search(r"^DeviceFileMinor: (\d+)", _text(root / file), re.MULTILINE)):
        raise UnknownNodes(f"/{file} does not name its MIG capability's node")
    path = root / f"dev/nvidia-caps/nvidia-cap{found[1]}"
    if node := _node_at(path):
        return node
    # The driver's libraries make these nodes when they first need them.
    for major in _capability_majors(root):
        return DeviceNode(path, major, int(found[1]))
    raise UnknownNodes("/proc/devices does not list nvidia-caps")


def _capability_majors(root: Path) -> list[int]:
    """The driver is given this number when it loads."""
    listed = re.findall(r"^ *(\d+) nvidia-caps$", _text(root / "proc/devices"), re.MULTILINE)
    return [int(major) for major in listed]


def _graphics_nodes(pci_pattern: str, root: Path) -> list[DeviceNode]:
    """The nodes in /dev/dri of NVIDIA's cards. Their major number is other makers' too."""
    files = (root / "sys/bus/pci/drivers/nvidia").glob(f"{pci_pattern}/drm/*/dev")
    return [
        DeviceNode(root / "dev/dri" / file.parent.name, int(numbers[1]), int(numbers[2]))
        for file in sorted(files)
        if (numbers := re.match(r"(\d+):(\d+)", _text(file)))
    ]


def _node_at(path: Path) -> DeviceNode | None:
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        if stat.S_ISCHR(status.st_mode) and status.st_rdev != _NULL:
            return DeviceNode(path, os.major(status.st_rdev), os.minor(status.st_rdev))
    return None


def _text(path: Path) -> str:
    """Other errors are raised, since taking them for an absent driver would deny too little."""
    try:
        return path.read_text()
    except FileNotFoundError:
        return ""
