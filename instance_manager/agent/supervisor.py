"""The launcher: a program that forks a supervisor for each ExecSpec that the agent sends.

That spares each attempt an interpreter's start-up, and since all code is loaded by then, upgrading
the package disturbs nothing. An agent of an earlier release starts this module by name after an
upgrade in place, so it must keep its name and accept that agent's ExecSpec. What a supervisor does
is in supervision/attempt.py.
"""

import contextlib
import ctypes
import gc
import json
import os
import signal
import socket
from typing import Final

from instance_manager.agent.runtime import output_file
from instance_manager.agent.runtime.supervisor_protocol import BEGAN, ExecSpec
from instance_manager.agent.supervision.attempt import Supervisor

_PR_SET_NAME: Final = 15
_PR_SET_CHILD_SUBREAPER: Final = 36

_prctl: Final = ctypes.CDLL(None).prctl


def _supervise(spec_file: int, control: int, started: int) -> None:
    os.setsid()
    _prctl(_PR_SET_NAME, b"gim-supervisor", 0, 0, 0)
    # Holding the agent's output open would keep its reader waiting after the agent has exited.
    nothing = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(nothing, standard)
    for descriptor in (control, started):
        os.set_inheritable(descriptor, False)
    try:
        spec = ExecSpec(**json.loads(os.read(spec_file, os.fstat(spec_file).st_size)))
        os.close(spec_file)
        if spec.output_file:
            spec = spec._replace(output_ends=output_file.start_writer(spec))
        if spec.error_file:
            spec = spec._replace(error_ends=output_file.start_writer(spec))
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        supervisor = Supervisor(spec, control)
        began = supervisor.start()
    except OSError as error:
        _report_error(started, error)
        return
    if began:
        with contextlib.suppress(BrokenPipeError):
            os.write(started, BEGAN)
    os.close(started)
    supervisor.watch()
    supervisor.finish()


def _report_error(started: int, error: OSError) -> None:
    with contextlib.suppress(OSError):
        os.write(started, b"%d" % (error.errno or 0))


def _run_launcher() -> None:
    """Fork a supervisor for each message on standard input, until the agent closes it."""
    _prctl(_PR_SET_NAME, b"gim-launcher", 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # This imports a module on first use, which might be unreadable after a switch of account.
    os.get_exec_path()
    gc.freeze()  # Or a supervisor's first collection would copy the pages of all that is loaded.
    agent = socket.socket(fileno=0)
    while descriptors := socket.recv_fds(agent, 1, 3)[1]:
        try:
            if not os.fork():
                try:
                    _supervise(*descriptors)
                finally:
                    os._exit(0)
        except OSError as error:
            _report_error(descriptors[-1], error)
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    _run_launcher()
