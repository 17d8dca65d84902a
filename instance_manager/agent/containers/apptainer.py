"""The node's container runtime: finding it, trying it out, and giving it attempts to run."""

import asyncio
import contextlib
import logging
import os
import pwd
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Final

from instance_manager.agent.containers import mounts
from instance_manager.agent.containers.command import (
    CANNOT_SET_UP,
    has_started,
    runtime_variables,
)
from instance_manager.agent.containers.image_config import read_config
from instance_manager.agent.containers.variables import container_variables
from instance_manager.agent.node_health import describe
from instance_manager.agent.runtime import exec_spec, log_files
from instance_manager.agent.runtime.launcher import Launcher
from instance_manager.agent.runtime.process_driver import ProcessDriver
from instance_manager.agent.runtime.state_dir import AttemptRecord, StateDir
from instance_manager.agent.runtime.supervisor_protocol import (
    CANNOT_START,
    NOT_FOUND,
    Container,
    ExecSpec,
    ExitRecord,
)
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.errors import GimError
from instance_manager.v1.agent_pb2 import Assignment

_log: Final = logging.getLogger(__name__)
NOT_INSTALLED: Final = "Apptainer is not on PATH"
_TRIAL: Final = "container-trial"
_TRIAL_SECONDS: Final = 60
_RETRY_PERIODS: Final = 12
# The trial's image is empty, and borrows the node's own `true`.
_BORROWED: Final = ("/usr", "/bin", "/lib", "/lib64")
_COMPLAINT: Final = re.compile(r"(FATAL|ERROR):   |ERROR  : ")
_MISSING_PROGRAM: Final = re.compile(
    r'"(.*)": executable file not found in \$PATH|stat (.*): no such file or directory'
)


class Apptainer:
    """Knows whether containers work on this node, and describes attempts that run in one.

    `on_change` is told the runtime's name and version while it works, and "" while it does not.
    """

    def __init__(
        self, settings: AgentSettings, launcher: Launcher, on_change: Callable[[str], None]
    ) -> None:
        self.program = ""
        # Why containers do not work, or "" if they do.
        self.problem = NOT_INSTALLED
        self._settings, self._launcher, self._on_change = settings, launcher, on_change
        self._trial: asyncio.Task[None] | None = None

    async def check(self) -> None:
        """Run a trial container, or wait for the one that is under way."""
        if self._trial is None or self._trial.done():
            self._trial = asyncio.create_task(self._check())
        await self._trial

    async def watch(self) -> None:
        """Notice, until cancelled, when the runtime has been installed or mended."""
        while True:
            await asyncio.sleep(_RETRY_PERIODS * self._settings.probe_seconds)
            if self.problem:
                await self.check()

    def contain(self, spec: ExecSpec, assignment: Assignment, record: AttemptRecord) -> ExecSpec:
        """Rewrite a plain attempt's spec. This blocks. Raises GimError if the job is at fault."""
        image, settings = read_config(Path(record.image_file)), self._settings
        if not (command := spec.command or image.command):
            raise GimError("its image has no command of its own; give one after `--`")
        named = [(m.source, m.target or m.source, m.read_only) for m in assignment.mounts]
        allowed = [os.path.realpath(path) for path in settings.allowed_mounts]
        if assignment.upload:  # All of the copy is mounted, wherever in it the command starts.
            copy = Path(record.scratch_dir)
            named.append((str(copy), str(copy), False))
            allowed.append(str(copy.parent.resolve() / copy.name))
        seen = [target for _, target, _ in named]
        if not mounts.hides_image(spec.working_dir or "/", image.variables):
            seen.append(spec.working_dir)
        elif (
            assignment.keep
            and spec.working_dir_required
            and not mounts.is_within(spec.working_dir, *seen)
        ):
            raise GimError(
                f"cannot keep files of {spec.working_dir!r}, as mounting it would hide the image's "
                "own files; start in another folder, or use --upload DIR"
            )
        by_name = assignment.environment.variables
        keeps_folder = spec.command or spec.working_dir_required or image.working_dir == "/"
        container = Container(
            runtime=self.program,
            image_file=record.image_file,
            folder=str(_folder_of(record)),
            has_gpus=bool(record.gpus),
            mounts=named,
            allowed=allowed,
            hidden=[
                os.path.realpath(path)
                for path in (settings.data_dir, settings.credentials, *settings.private_paths)
            ],
            image_paths={k: image.variables.get(k, "") for k in ("PATH", "LD_LIBRARY_PATH")},
            image_working_dir="" if keeps_folder else image.working_dir,
        )
        variables = container_variables(spec.variables, by_name, image.variables, seen)
        return spec._replace(command=command, variables=variables, container=container)

    async def explain(self, left: ExitRecord, record: AttemptRecord, folder: Path) -> ExitRecord:
        """Tell Apptainer's failures from the command's. `folder` holds the attempt's output."""
        if not left.code or not left.unprompted:
            return left
        if left.reason and not left.reason.startswith(CANNOT_SET_UP):
            return left
        complaint = left.reason.removeprefix(CANNOT_SET_UP)
        if not complaint:
            complaint = await asyncio.to_thread(_last_complaint, folder)
        if missing := _MISSING_PROGRAM.fullmatch(complaint):
            program = (missing[1] or missing[2] or "")[:200]
            reason = f"the program {program!r} was not found in the container; check its name"
            return left._replace(code=NOT_FOUND, reason=reason)
        if not complaint and await asyncio.to_thread(has_started, _folder_of(record)):
            return left
        await self.check()
        if self.problem:
            reason = f"its node cannot run containers: {self.problem}"
            return left._replace(code=CANNOT_START, reason=reason, node_fault=True)
        if complaint:
            return left._replace(code=CANNOT_START, reason=CANNOT_SET_UP + complaint)
        return left

    async def _check(self) -> None:
        version, problem = "", NOT_INSTALLED
        if found := self._settings.apptainer or shutil.which("apptainer"):
            self.program = os.path.realpath(found)
            try:
                version, problem = await self._try_out(), ""
            except (OSError, subprocess.SubprocessError) as error:
                problem = describe(error)
        if problem and problem != self.problem:
            _log.warning("this node takes no work with an image: %s", problem)
        self.problem = problem
        self._on_change(version)

    async def _try_out(self) -> str:
        """Run a container as an attempt would, and return the runtime's name and version."""
        root = self._settings.data_dir / _TRIAL
        state_dir, own = StateDir(root), Path(exec_spec.new_scratch_dir(_TRIAL))
        driver, folder = ProcessDriver(state_dir, self._launcher), state_dir.folder(_TRIAL)
        try:
            await asyncio.to_thread(_remove_trial, root)  # A killed agent may have left one.
            folder.path.mkdir(0o700, parents=True)
            (root / "container").symlink_to(own)
            os.mkfifo(folder.control, 0o600)
            version = await asyncio.to_thread(self._build_trial_image, root)
            await driver.start(self._trial_spec(folder.path, root / "image.sif", own))
            if supervisor := driver.attach(_TRIAL):
                with contextlib.closing(supervisor):
                    await supervisor.wait()
            if (left := state_dir.exit_record(_TRIAL)) and left.code == 0:
                return version
            complaint = (left and left.reason) or _last_complaint(folder.path)
            who = " as `nobody`" if os.geteuid() == 0 else ""
            raise OSError(f"a trial container{who} failed: {complaint or 'it gave no reason'}")
        finally:
            await asyncio.to_thread(_remove_trial, root)

    def _build_trial_image(self, root: Path) -> str:
        (root / "empty").mkdir()
        self._call(root, "build", "image.sif", "empty")
        (root / "image.sif").chmod(0o444)  # As in the cache, whatever the agent's umask.
        return self._call(root, "--version").replace(" version", "")

    def _call(self, folder: Path, *arguments: str) -> str:
        own = dict.fromkeys(("TMPDIR", "APPTAINER_CACHEDIR", "APPTAINER_CONFIGDIR"), str(folder))
        try:
            done = subprocess.run(
                [self.program, "--silent", *arguments],
                cwd=folder,
                env=runtime_variables(self.program) | own,
                capture_output=True,
                errors="replace",
                timeout=_TRIAL_SECONDS,
                check=False,
            )
        except OSError as error:
            raise OSError(f"cannot run {self.program} ({error.strerror})") from None
        if done.returncode:
            raise OSError(done.stderr or f"{self.program} exited with code {done.returncode}")
        return done.stdout.strip()

    def _trial_spec(self, folder: Path, image_file: Path, own: Path) -> ExecSpec:
        account = None
        if os.geteuid() == 0:
            with contextlib.suppress(KeyError):
                nobody = pwd.getpwnam("nobody")
                account = nobody.pw_uid, nobody.pw_gid, [nobody.pw_gid]
        borrowed = [(path, path, True) for path in _BORROWED if Path(path).exists()]
        return ExecSpec(
            folder=str(folder),
            command=["true"],
            variables={"PATH": os.defpath},
            working_dir="",
            scratch_dir=exec_spec.new_scratch_dir(_TRIAL),
            account=account,
            mark=0,
            time_limit_seconds=_TRIAL_SECONDS,
            grace_seconds=0,
            log_cap_bytes=2**20,
            agent_reads_memory=True,
            container=Container(self.program, str(image_file), str(own), False, borrowed, ["/"]),
        )


def remove_folder(record: AttemptRecord) -> None:
    """Delete what an attempt's container wrote outside its mounts. This blocks."""
    _remove(_folder_of(record))


def _folder_of(record: AttemptRecord) -> Path:
    """The mark is random, so no other account can take this name first."""
    return Path(tempfile.gettempdir(), f"gim-container-{record.attempt_id}-{record.mark:x}")


def _remove_trial(root: Path) -> None:
    with contextlib.suppress(OSError):
        _remove((root / "container").readlink())
    shutil.rmtree(root, ignore_errors=True)


def _remove(folder: Path) -> None:
    """Unlike shutil.rmtree, these programs cope with read-only folders and with any depth."""
    opening = [("chmod", "-R", "u+rwX")] if os.geteuid() else []
    for command in (*opening, ("rm", "-rf", "--one-file-system")):
        with contextlib.suppress(OSError):
            subprocess.run(
                [*command, folder], env={"PATH": os.defpath}, capture_output=True, check=False
            )


def _last_complaint(folder: Path) -> str:
    """Apptainer's error, if that is all of the output: a command that ran may print the like."""
    try:
        start, output = log_files.tail(folder, 8192)
    except OSError:
        return ""
    text = re.sub(r"\x1b\[\d*m|(?m:^gim: .*\n)", "", output.decode(errors="replace"))
    if start or not _COMPLAINT.match(text.lstrip()):
        return ""
    return " ".join(text.partition(":")[2].split())[:400]
