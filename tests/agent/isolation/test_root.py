from pathlib import Path

import pytest

from instance_manager.agent.isolation import root

V1 = "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu"


def v2(top, folder):
    return f"46 36 0:42 {top} {folder} rw shared:4 - cgroup2 cgroup2 rw"


@pytest.mark.parametrize(
    ("mounts", "own", "expected"),
    [
        ([v2("/", "/sys/fs/cgroup")], "/a/b.service", "/sys/fs/cgroup/a/b.service"),
        ([V1, v2("/", "/sys/fs/cgroup/unified")], "/", "/sys/fs/cgroup/unified"),
        ([v2("/docker/c1", "/sys/fs/cgroup")], "/docker/c1/x", "/sys/fs/cgroup/x"),
        ([v2("/", r"/my\040groups"), v2("/other", "/b")], "/x", "/my groups/x"),
        ([v2("/../..", "/sys/fs/cgroup")], "/", None),
        ([v2("/", "/sys/fs/cgroup")], "/../x", None),
        ([V1], "/", None),
    ],
)
def test_a_group_is_found_through_the_mount_that_holds_it(mounts, own, expected):
    found = root.find_group("\n".join(mounts), f"1:cpu:/elsewhere\n0::{own}\n")
    assert found == (expected and Path(expected))


def test_a_missing_controller_is_named_with_the_cure(tmp_path):
    (tmp_path / "cgroup.controllers").write_text("memory pids\n")
    root.check_controllers(tmp_path, ["gpus", "memory"])

    with pytest.raises(root.CannotIsolate, match=r"^cannot isolate cpus: .*\(cpu\); \w+"):
        root.check_controllers(tmp_path, ["gpus", "memory", "cpus"])
