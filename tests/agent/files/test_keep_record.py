"""Opening a job's folder, whose path the job can change."""

import asyncio
import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from instance_manager.agent.files.account import AccountThread
from instance_manager.agent.files.keep_record import KeepRecord
from instance_manager.common.trees.folders import RootFolder

ACCOUNT = None if os.geteuid() else (65534, 65534, [])


@pytest.fixture
def top():
    """A folder that any account may enter, as `tmp_path` is not. It has the file outer/inner/f."""
    with tempfile.TemporaryDirectory() as name:
        (inner := Path(name, "outer", "inner")).mkdir(parents=True)
        (inner / "f").touch()
        for folder in (Path(name), inner.parent, inner):
            folder.chmod(0o755)
        yield Path(name)


def listed_through(link, target):
    def listed():
        with contextlib.closing(KeepRecord(str(link), ["."], ACCOUNT, {}).open_folder()) as root:
            return os.listdir(root.folder(b""))  # noqa: PTH208

    async def as_account():
        async with AccountThread(ACCOUNT) as thread:
            return await thread.run(listed)

    link.symlink_to(target)
    return asyncio.run(as_account())


def test_a_link_is_followed_through_folders_that_can_only_be_entered(top):
    (top / "outer").chmod(0o111)

    assert listed_through(top / "work", "outer/inner") == ["f"]


@pytest.mark.parametrize("target", ["/proc/self/fd/{}", "/proc/thread-self/fd/{}", "/proc/self/fd"])
def test_a_link_does_not_reach_what_the_agent_has_open_for_another_job(top, target):
    with contextlib.closing(RootFolder(top / "outer" / "inner")) as others:
        (top / "outer").chmod(0)

        with pytest.raises(PermissionError):
            listed_through(top / "work", target.format(others.folder(b"")))
