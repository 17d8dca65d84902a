"""The device filter, in the real kernel. /dev/zero is 1:5, /dev/full 1:7 and /dev/ptmx 5:2."""

import os
import stat
import subprocess
from pathlib import Path

import pytest

from instance_manager.agent.isolation import device_filter
from instance_manager.agent.isolation.device_filter import DeviceRule

ZERO, FULL, PTMX = NODES = "/dev/zero", "/dev/full", "/dev/ptmx"


@pytest.fixture
def group():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [mount[1] for mount in mounts if mount[2] == "cgroup2"]
    own = Path("/proc/self/cgroup").read_text().partition("0::")[2].strip()
    group = Path(f"{roots[0] if roots else '/nowhere'}{own}", f"gim-filter-{os.urandom(4).hex()}")
    try:
        try:
            group.mkdir()
            device_filter.attach(group, [])
        except OSError as error:
            pytest.skip(f"a device filter needs root and cgroup v2: {error.strerror}")
        yield group
    finally:
        for folder, _, _ in os.walk(group, topdown=False):
            Path(folder).rmdir()


def refused(group, nodes=NODES):
    script = 'echo $$ > "$0/cgroup.procs" && for node; do true < $node; done'
    done = subprocess.run(
        ["sh", "-c", script, group, *nodes], capture_output=True, text=True, env={"LC_ALL": "C"}
    )
    return [node for node in nodes if f"{node}: Operation not permitted" in done.stderr]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([], []),
        ([DeviceRule(False, 1, 5)], [ZERO]),
        ([DeviceRule(False, 1)], [ZERO, FULL]),
        ([DeviceRule(True, 1, 5), DeviceRule(False, 1)], [FULL]),
        ([DeviceRule(False, 1), DeviceRule(True, 1, 5)], [ZERO, FULL]),
        ([DeviceRule(False, 1, 0), DeviceRule(False, 5, 7), DeviceRule(False, 2, 5)], []),
        ([*(DeviceRule(False, 195, n) for n in range(250)), DeviceRule(False, 5, 2)], [PTMX]),
    ],
)
def test_the_first_rule_that_matches_decides(group, rules, expected):
    device_filter.attach(group, rules)
    assert refused(group) == expected


def test_a_group_beneath_can_deny_more_but_not_less(group):
    device_filter.attach(group, [DeviceRule(False, 1, 5)])
    (inner := group / "inner").mkdir()
    device_filter.attach(inner, [DeviceRule(True, 1, 5), DeviceRule(False, 1, 7)])
    assert refused(inner) == [ZERO, FULL]
    assert refused(group) == [ZERO]


def test_a_disk_with_the_same_numbers_is_left_alone(group, tmp_path):
    # Major 60 is kept for local use, so no driver is behind either node.
    os.mknod(disk := str(tmp_path / "disk"), stat.S_IFBLK | 0o600, os.makedev(60, 0))
    os.mknod(card := str(tmp_path / "card"), stat.S_IFCHR | 0o600, os.makedev(60, 0))
    if refused(group, [disk, card]) or os.statvfs(tmp_path).f_flag & os.ST_NODEV:
        pytest.skip("this machine refuses the stand-in nodes already")
    device_filter.attach(group, [DeviceRule(False, 60)])
    assert refused(group, [disk, card]) == [card]


def test_no_descriptor_is_kept_even_after_a_failure(group, tmp_path):
    before = set(Path("/proc/self/fd").iterdir())
    device_filter.attach(group, [DeviceRule(False, 1, 5)])
    with pytest.raises(OSError, match="Bad file descriptor"):
        device_filter.attach(tmp_path, [])
    assert set(Path("/proc/self/fd").iterdir()) == before
    assert refused(group) == [ZERO]
