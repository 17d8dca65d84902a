"""Having Apptainer turn a downloaded image into the single file, a SIF, that it runs."""

import asyncio
import errno
import os
import pwd
import stat
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Final

from instance_manager.agent import subprocesses
from instance_manager.agent.containers.command import runtime_variables
from instance_manager.agent.images.errors import UnusableHere, plain

LAYOUT: Final = "layout"
_OUTPUT_KEPT: Final = 4_096
# The agent's data folder is closed to `nobody`, who sees the work here, in a mount of its own.
_MOUNT_POINT: Final = "/var/tmp"
_MOUNT: Final = f'mount -n --bind . {_MOUNT_POINT} && cd {_MOUNT_POINT} && exec "$@"'


async def unpack(apptainer: Path, folder: Path, target: Path) -> None:
    """Build `target` from the image in `folder`/LAYOUT, using the folder for temporary files.

    Layers are untrusted, so a root agent has `nobody` unpack them, with no network. The job's own
    account will not do, as its user could then alter an image that others go on to run.
    """
    confine = await asyncio.to_thread(_hand_over, folder)
    home = _MOUNT_POINT if confine else str(folder)
    variables = {
        **runtime_variables(str(apptainer)),
        **dict.fromkeys(("HOME", "TMPDIR", "APPTAINER_TMPDIR", "APPTAINER_CONFIGDIR"), home),
    }
    # What a failure leaves behind shows whether the disk was full.
    flags = ("--disable-cache", "--no-cleanup")
    command = [*confine, str(apptainer), "--silent", "build", *flags, "built.sif", f"oci:{LAYOUT}"]
    output = b""
    async with subprocesses.tethered(
        command, env=variables, cwd=folder, stdout=DEVNULL, stderr=PIPE, umask=0o022
    ) as process:
        while process.stderr and (more := await process.stderr.read(_OUTPUT_KEPT)):
            output = (output + more)[-_OUTPUT_KEPT:]
        code = await process.wait()
    if code:
        said = output.decode(errors="replace").rpartition("FATAL:")[2].replace(home, "")
        if "no space left on device" in output.decode(errors="replace").lower():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        # Each layer of Apptainer puts its own words in front, so the cause comes last.
        cause = plain(": ".join(said.split(": ")[-3:])) or f"exit code {code}"
        raise UnusableHere(f"Apptainer cannot unpack it: {cause}")
    await asyncio.to_thread(_take_back, folder / "built.sif", target)


def _hand_over(folder: Path) -> list[str]:
    """Give the folder to the account that unpacks, and return what runs a command as it."""
    if os.geteuid() != 0:
        return []
    try:
        nobody = pwd.getpwnam("nobody")
    except KeyError:
        raise UnusableHere("this node has no account `nobody` to unpack it") from None
    for path in (*folder.rglob("*"), folder):
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    return [
        *("unshare", "--mount", "--net", "sh", "-c", _MOUNT, "sh", "setpriv", "--no-new-privs"),
        *(f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups"),
    ]


def _take_back(built: Path, target: Path) -> None:
    """Move the file out of the other account's reach, and only then check it and make it ours."""
    built.rename(target)
    found = target.lstat()
    if not stat.S_ISREG(found.st_mode) or found.st_nlink != 1:
        raise UnusableHere("Apptainer built no plain file from it")
    os.chown(target, os.geteuid(), os.getegid())
    target.chmod(0o444)
    with target.open("rb") as file:
        os.fsync(file.fileno())
