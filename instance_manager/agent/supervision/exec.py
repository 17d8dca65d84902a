"""Turning a freshly forked child of the supervisor into the attempt's command, or into a task."""

import contextlib
import errno
import fcntl
import json
import os
import resource
import signal
import termios
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final, NamedTuple, NoReturn

from instance_manager.agent.containers import entering
from instance_manager.agent.containers.command import CannotSetUp, become_runtime, make_folder
from instance_manager.agent.runtime import marks, output_file
from instance_manager.agent.runtime.supervisor_protocol import (
    CANNOT_START,
    NOT_FOUND,
    Container,
    ExecSpec,
    ExitRecord,
)
from instance_manager.agent.runtime.task_protocol import Durable
from instance_manager.agent.supervision import start_errors

# As the launcher had it. A supervisor with many tasks raises its own.
_OPEN_FILES: Final = resource.getrlimit(resource.RLIMIT_NOFILE)
# The signals that a supervisor handles, and those that it was born to handle or ignore.
HANDLED_SIGNALS: Final = (signal.SIGCHLD, signal.SIGTERM)
_CHANGED_SIGNALS: Final = {
    number
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    if number in HANDLED_SIGNALS or signal.getsignal(number) != signal.SIG_DFL
}
_DEFAULT_TERM: Final = "xterm"
_ADVICE: Final = "to send a folder along with the job, use --upload DIR"


class Stdio(NamedTuple):
    """The descriptors that become a command's standard streams. An input of 0 is empty."""

    input: int
    output: int
    error: int
    is_terminal: bool = False


class _NoRoomForScratch(OSError):
    """The node's temporary directory is full, which is no fault of the command's."""


def become_command(spec: ExecSpec, stdio: Stdio, go: int, failure: int) -> NoReturn:
    """Wait for a byte on `go`, then run the command or write an ExitRecord to `failure`."""
    _become(lambda: _start(_with_term(spec, stdio), stdio), go, failure)


def become_task(
    spec: ExecSpec, command_pid: int, stdio: Stdio, go: int, failure: int, durable: Durable | None
) -> NoReturn:
    """Like `become_command`, for a further command in an attempt that already runs its own."""

    def start() -> ExitRecord:
        try:
            _set_up_process(spec, stdio)
            # Starting may take long, and others wait for the supervisor's descriptors to close.
            os.closerange(3, failure)
            os.closerange(failure + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)  # noqa: PTH208
            if durable:
                resource.setrlimit(resource.RLIMIT_NOFILE, _OPEN_FILES)
            return _join(_with_term(spec, stdio), command_pid, durable)
        except (OSError, ValueError) as error:
            return _cannot_start(spec, error)

    _become(start, go, failure)


def _become(start: Callable[[], ExitRecord], go: int, failure: int) -> NoReturn:
    code = CANNOT_START
    try:
        if os.read(go, 1):
            refusal = start()
            code = refusal.code or code
            os.write(failure, json.dumps(refusal).encode())
    finally:
        os._exit(code)


def _with_term(spec: ExecSpec, stdio: Stdio) -> ExecSpec:
    if stdio.is_terminal and not spec.variables.get("TERM"):
        return spec._replace(variables=spec.variables | {"TERM": _DEFAULT_TERM})
    return spec


def _join(spec: ExecSpec, command_pid: int, durable: Durable | None) -> ExitRecord:
    """Run in the place where the attempt's own command started. Returns only if it cannot."""
    if spec.container:
        variables = entering.enter(spec, Container(*spec.container), command_pid)
    elif durable and os.path.isdir(_raw(durable.working_dir)):  # noqa: PTH112
        os.chdir("/")  # The attempt's own folder may be missing here.
        variables = spec.variables | {"PWD": "/"}
    else:
        fell_back = not spec.working_dir_required and Path(spec.scratch_dir).is_dir()
        folder = spec.scratch_dir if fell_back else spec.working_dir or spec.scratch_dir
        try:
            os.chdir(_raw(folder))
        except OSError as error:
            raise ValueError(f"cannot enter {folder!r} ({error.strerror})") from None
        variables = _variables_here(spec) | {"PWD": folder}
    if spec.umask is not None:
        os.umask(spec.umask)
    if durable:
        variables["PWD"] = _redirect(durable, variables["PWD"])
    return _execute(spec.command, variables)


def _redirect(durable: Durable, folder: str) -> str:
    """Enter the task's folder, open its files, and return the folder that it is in."""
    note = ""
    try:
        os.chdir(_raw(durable.working_dir or folder))
        folder = durable.working_dir or folder
    except OSError as error:
        note = f"cannot enter {durable.working_dir!r} ({error.strerror}); running in {folder}"
    writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_TRUNC * durable.truncate
    for standard, path in enumerate((durable.input, durable.output, durable.error)):
        try:
            if path:
                os.dup2(os.open(_raw(path), writing if standard else os.O_RDONLY, 0o666), standard)
        except OSError as error:
            raise ValueError(f"cannot open {path!r} ({error.strerror})") from None
    if note:
        os.write(2, _raw(f"gim: {note}\n"))
    return folder


def _start(spec: ExecSpec, stdio: Stdio) -> ExitRecord:
    """Returns only if the command cannot start."""
    try:
        if container := spec.container and Container(*spec.container):
            make_folder(container, spec.account)
        _set_up_process(spec, stdio)
        if container:
            become_runtime(spec, container, _enter_folder)
        variables = _variables_here(spec) | {"PWD": _enter_folder(spec)}
        output_file.open_in(variables["PWD"], spec)
        if spec.umask is not None:
            os.umask(spec.umask)
        return _execute(spec.command, variables)
    except CannotSetUp as error:
        return error.exit_record()
    except (OSError, ValueError) as error:
        return _cannot_start(spec, error)


def _cannot_start(spec: ExecSpec, error: Exception) -> ExitRecord:
    cause = error.strerror if isinstance(error, OSError) else error
    reason = f"cannot start {spec.command[0][:200]!r}: {cause}"
    node_fault = isinstance(error, _NoRoomForScratch)
    return ExitRecord(time.time(), CANNOT_START, reason, node_fault=node_fault)


def _execute(command: list[str], variables: dict[str, str]) -> ExitRecord:
    program = os.fsdecode(_raw(command[0]))
    file = start_errors.find_program(program, os.fsdecode(_raw(variables["PATH"])))
    try:
        start_errors.check_script(file)
        words = [_raw(word) for word in command]
        environment = {_raw(name): _raw(value) for name, value in variables.items()}
        if file:  # This spares a second search. If it fails, a later folder of PATH may yet do.
            with contextlib.suppress(OSError):
                os.execve(file, words, environment)
        os.execvpe(program, words, environment)
    except OSError as error:
        # One folder of PATH that the owner cannot search is enough to give a PermissionError.
        is_missing = error.errno in (errno.ENOENT, errno.ENOTDIR) or not (file or "/" in program)
        reason = start_errors.explain(program, file, error)
        return ExitRecord(time.time(), NOT_FOUND if is_missing else CANNOT_START, reason)


def _variables_here(spec: ExecSpec) -> dict[str, str]:
    variables = dict(spec.variables)
    for name, path, value in spec.fallbacks:
        if not os.access(_raw(path), os.X_OK):
            variables[name] = value
            if not value:
                del variables[name]
    return variables


def _set_up_process(spec: ExecSpec, stdio: Stdio) -> None:
    marks.set_mark(spec.mark)
    if spec.oom_score_adj is not None:
        with contextlib.suppress(PermissionError):  # The agent itself may be held to a higher one.
            Path("/proc/self/oom_score_adj").write_text(str(spec.oom_score_adj))
    os.setsid()
    # Ignored and blocked signals pass through exec: Python's SIGPIPE, or nohup's SIGHUP.
    signal.set_wakeup_fd(-1)
    for number in _CHANGED_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    streams = stdio.input, stdio.output, stdio.error
    for standard, descriptor in enumerate(streams):
        os.dup2(descriptor, standard)
    if stdio.is_terminal:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    if spec.account:
        user, group, groups = spec.account
        for descriptor in {*streams} - {0}:  # Or the command could not open /dev/stdout.
            os.fchown(descriptor, user, -1 if stdio.is_terminal else group)
        os.setgroups(groups)
        os.setgid(group)
        os.setuid(user)


def _enter_folder(spec: ExecSpec) -> str:
    """Change to the working folder, or else to a new scratch folder, and return its path. This runs
    after privileges are dropped, so it reaches only what the owner may."""
    if spec.working_dir:
        try:
            os.chdir(_raw(spec.working_dir))
            return spec.working_dir
        except OSError as error:
            note = f"cannot enter {spec.working_dir!r} on this node ({error.strerror})"
            if spec.working_dir_required:
                raise ValueError(
                    note + f"; {_ADVICE}" * (not spec.working_dir.startswith(spec.scratch_dir))
                ) from None
            with contextlib.suppress(OSError):
                os.write(2, _raw(f"gim: {note}; {_ADVICE}; running in {spec.scratch_dir}\n"))
    try:
        Path(spec.scratch_dir).mkdir(0o700, exist_ok=True)  # It may hold kept files already.
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise _NoRoomForScratch(error.errno, "the node's temporary directory is full") from None
    os.chdir(spec.scratch_dir)
    return spec.scratch_dir


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
