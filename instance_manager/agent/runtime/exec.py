"""Turning a freshly forked child of the supervisor into the attempt's command."""

import contextlib
import errno
import json
import os
import signal
import time
from pathlib import Path
from typing import NoReturn

from instance_manager.agent.containers.command import CannotSetUp, become_runtime, make_folder
from instance_manager.agent.runtime import marks, start_errors
from instance_manager.agent.runtime.supervisor_protocol import (
    CANNOT_START,
    NOT_FOUND,
    Container,
    ExecSpec,
    ExitRecord,
)


class _NoRoomForScratch(OSError):
    """The node's temporary directory is full, which is no fault of the command's."""


def become_command(spec: ExecSpec, output: int, go: int, failure: int) -> NoReturn:
    """Wait for a byte on `go`, then run the command or write an ExitRecord to `failure`."""
    code = CANNOT_START
    try:
        if os.read(go, 1):
            refusal = _start(spec, output)
            code = refusal.code or code
            os.write(failure, json.dumps(refusal).encode())
    finally:
        os._exit(code)


def _start(spec: ExecSpec, output: int) -> ExitRecord:
    """Returns only if the command cannot start."""
    try:
        if container := spec.container and Container(*spec.container):
            make_folder(container, spec.account)
        _set_up_process(spec, output)
        if container:
            become_runtime(spec, container, _enter_folder)
        variables = _variables_here(spec) | {"PWD": _enter_folder(spec)}
        if spec.umask is not None:
            os.umask(spec.umask)
        return _execute(spec.command, variables)
    except CannotSetUp as error:
        return error.exit_record()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        reason = f"cannot start {spec.command[0][:200]!r}: {cause}"
        node_fault = isinstance(error, _NoRoomForScratch)
        return ExitRecord(time.time(), CANNOT_START, reason, node_fault=node_fault)


def _execute(command: list[str], variables: dict[str, str]) -> ExitRecord:
    program = os.fsdecode(_raw(command[0]))
    file = start_errors.find_program(program, os.fsdecode(_raw(variables["PATH"])))
    try:
        start_errors.check_script(file)
        os.execvpe(
            program,
            [_raw(word) for word in command],
            {_raw(name): _raw(value) for name, value in variables.items()},
        )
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


def _set_up_process(spec: ExecSpec, output: int) -> None:
    marks.set_mark(spec.mark)
    if spec.oom_score_adj is not None:
        with contextlib.suppress(PermissionError):  # The agent itself may be held to a higher one.
            Path("/proc/self/oom_score_adj").write_text(str(spec.oom_score_adj))
    os.setsid()
    # Ignored and blocked signals pass through exec: Python's SIGPIPE, or nohup's SIGHUP.
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.dup2(output, 1)
    os.dup2(output, 2)
    if spec.account:
        user, group, groups = spec.account
        os.fchown(output, user, group)  # Or the command could not open /dev/stdout.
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
                raise ValueError(note) from None
            with contextlib.suppress(OSError):
                os.write(2, _raw(f"gim: {note}; running in {spec.scratch_dir}\n"))
    try:
        Path(spec.scratch_dir).mkdir(0o700)
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise _NoRoomForScratch(error.errno, "the node's temporary directory is full") from None
    os.chdir(spec.scratch_dir)
    return spec.scratch_dir


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
