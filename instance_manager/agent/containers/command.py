"""Turning a fresh child of the supervisor into Apptainer, which then runs the command.

Each container has a folder on the node for its /tmp, /var/tmp and home. Its image stays read-only,
as a writable layer would put a second FUSE program in the way of every read.
"""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Final, NoReturn

from instance_manager import syscalls
from instance_manager.agent.containers import mounts
from instance_manager.agent.containers.mounts import Bind, is_within
from instance_manager.agent.runtime import output_file
from instance_manager.agent.runtime.supervisor_protocol import (
    CANNOT_START,
    Container,
    ExecSpec,
    ExitRecord,
)

# After a reason that starts with this, the agent finds out whether the node is at fault.
CANNOT_SET_UP: Final = "cannot start it in a container: "
_FLAGS: Final = (
    # Root's containers too are set up without privileges, so there is one way to get right.
    "--userns",
    # Or root could undo a mount, or reach the node's files through Apptainer's entry in /proc.
    "--no-privs",
    "--cleanenv",
    "--no-eval",
    "--no-mount=home,cwd,tmp,hostfs",
)
# A file in the container's folder, which names the folder that the command started in.
START_FOLDER: Final = "start-folder"
_IMAGE: Final = "image.sif"
_SUBFOLDERS: Final = ("tmp", "var-tmp", "home", "empty")


class CannotSetUp(OSError):
    """The node could not make what a container needs."""

    def exit_record(self) -> ExitRecord:
        return ExitRecord(time.time(), CANNOT_START, f"{CANNOT_SET_UP}{self}")


def runtime_variables(runtime: str) -> dict[str, str]:
    """None of the user's variables reach Apptainer itself. It finds its helpers beside it, or on
    the agent's PATH."""
    folders = (str(Path(runtime).parent), *os.get_exec_path(), "/usr/sbin", "/sbin")
    return {"PATH": ":".join(folder for folder in folders if folder.startswith("/"))}


def make_folder(container: Container, account: tuple[int, int, list[int]] | None) -> None:
    """Make the container's folder. This comes before the switch of account.

    Apptainer opens an image by its real path, even if given a descriptor, and the cache is private.
    So another account gets the image as a mount that only this attempt's processes have.
    """
    folder = Path(container.folder)
    try:
        folder.mkdir(0o700)
        for name in _SUBFOLDERS:
            (folder / name).mkdir()
        (folder / "empty-file").touch()
        if account is None:
            (folder / _IMAGE).symlink_to(container.image_file)
            return
        (folder / _IMAGE).touch()
        for name in _SUBFOLDERS:
            os.chown(folder / name, *account[:2])
        syscalls.bind_privately(container.image_file, str(folder / _IMAGE))
        os.chown(folder, *account[:2])  # Last, or the account could redirect the steps above.
    except OSError as error:
        raise CannotSetUp(f"cannot prepare {folder.parent} for it ({error.strerror})") from None


def has_started(folder: Path) -> bool:
    """Whether Apptainer got as far as making its own folder. One that crashes says nothing."""
    return os.path.lexists(folder / "config")


def become_runtime(
    spec: ExecSpec, container: Container, enter: Callable[[ExecSpec], str]
) -> NoReturn:
    """Run Apptainer in place of this process. `enter` changes to a plain job's folder.

    Raises ValueError or OSError if the job is at fault, and CannotSetUp if the node is.
    """
    folder, variables = Path(container.folder), dict(spec.variables)
    if not os.access(folder, os.X_OK):
        raise CannotSetUp(f"other accounts cannot reach {folder.parent}; set the agent's TMPDIR")
    binds = mounts.named_binds(container)
    start, own = _working_folder(spec, container, binds, enter)
    home = home_of(variables)
    variables.pop("HOME", None)
    with contextlib.suppress(OSError):  # Only `gim exec` needs it.
        (folder / START_FOLDER).write_bytes(_raw(start))
    output_file.open_in(own[0].source if own else spec.working_dir, spec)
    private = _private_binds(container, home, start, [*own, *binds])
    # Of two with one target, the later is kept.
    binds = [*{bind.target: bind for bind in (*private, *own, *binds)}.values()]
    binds += mounts.covers(binds, container.hidden, f"{folder}/empty", f"{folder}/empty-file")
    if spec.umask is not None:
        os.umask(spec.umask)
    command = [
        *(container.runtime, "--silent", "exec", *_FLAGS, *["--nv"] * container.has_gpus),
        *(f"--home={home}", f"--cwd={start}"),
        *_mount_flags(binds),
        *(str(folder / _IMAGE), *spec.command),
    ]
    # The variables may be secrets, so they stay off the command line.
    given = {f"APPTAINERENV_{name}": value for name, value in variables.items()}
    given |= runtime_variables(container.runtime) | {"APPTAINER_CONFIGDIR": f"{folder}/config"}
    try:
        os.execve(container.runtime, [*map(_raw, command)], {k: _raw(v) for k, v in given.items()})
    except OSError as error:
        if error.errno == errno.E2BIG:
            raise
        raise CannotSetUp(f"cannot run {container.runtime} ({error.strerror})") from None


def home_of(variables: Mapping[str, str]) -> str:
    return os.path.normpath(f"/{variables.get('HOME', '/tmp').lstrip('/')}")


def _private_binds(container: Container, home: str, start: str, others: list[Bind]) -> list[Bind]:
    """Empty folders to write in. The home gets none if it is mounted, or the image needs it."""
    folder, targets = container.folder, [bind.target for bind in others]
    binds = [Bind(f"{folder}/tmp", "/tmp"), Bind(f"{folder}/var-tmp", "/var/tmp")]
    starts_in_images_home = is_within(start, home) and not is_within(start, *targets)
    is_needed = starts_in_images_home or mounts.hides_image(home, container.image_paths)
    if not (is_needed or is_within(home, *targets) or home == "/tmp"):
        binds.append(Bind(f"{folder}/home", home))
    return binds


def _working_folder(
    spec: ExecSpec, container: Container, named: list[Bind], enter: Callable[[ExecSpec], str]
) -> tuple[str, list[Bind]]:
    """Where the command starts, and the mount of the job's folder if it needs one."""
    wanted = os.path.normpath(spec.working_dir) if spec.working_dir else ""
    real, start = os.path.realpath(wanted or "/"), container.image_working_dir
    # A folder that is mounted already keeps that mount's source and mode.
    if any(is_within(wanted, bind.target) for bind in named):
        is_there = spec.working_dir_required or any(
            is_within(wanted, bind.target)
            and is_within(real, bind.source)
            and os.access(real, os.X_OK)
            for bind in named
        )
        if is_there and not is_within(real, *container.hidden):
            return start or wanted, []
        obstacle = "this node lacks it or a mount takes its place"
    elif is_within(real, *container.hidden):
        obstacle = "it is among gim's own files"
    elif any(mounts.hides_image(path, container.image_paths) for path in (wanted, real)):
        obstacle = "it would hide the image's own files"
    elif start and is_within(start, wanted):
        obstacle = "it would hide the image's working folder"
    else:
        obstacle = ""
    if spec.working_dir_required and (obstacle or not os.path.lexists(wanted)):
        return wanted, []  # The user means the image's folder of that name.
    if obstacle:
        if wanted:
            note = f"{wanted!r} is not mounted, as {obstacle}; running in "
            os.write(2, _raw(f"gim: {note}{start or spec.scratch_dir}\n"))
        spec = spec._replace(working_dir="")
    entered = os.path.normpath(enter(spec))
    return start or entered, [Bind(os.path.realpath(entered), entered)]


def _mount_flags(binds: Iterable[Bind]) -> list[str]:
    """Outer mounts come first. Apptainer reads each flag as a line of CSV."""
    flags = []
    for source, target, read_only in sorted(binds, key=lambda bind: bind.target.count("/")):
        fields = ("type=bind", f"src={source}", f"dst={target}", *["ro"] * read_only)
        flags.append("--mount=" + ",".join('"' + f.replace('"', '""') + '"' for f in fields))
    return flags


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
