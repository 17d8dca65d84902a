"""Linux calls that `os` and `signal` lack in a Python built for an old C library, as conda's is.

Supervisors load this module, so it uses only the standard library.
"""

import contextlib
import ctypes
import errno
import os
import signal
from typing import Final

_MFD_CLOEXEC: Final = 1
_M_TRIM_THRESHOLD: Final = -1
_M_MMAP_THRESHOLD: Final = -3
_CLONE_NEWNS: Final = 0x20000
_PR_CAPBSET_DROP: Final = 24
_PR_SET_NO_NEW_PRIVS: Final = 38
_CAPABILITY_VERSION_3: Final = 0x20080522
_MS_BIND: Final = 0x1000
_MS_REC_SLAVE: Final = 0x4000 | 0x80000
# glibc has functions for these only from 2.36 on. All architectures share the numbers.
_PIDFD_SEND_SIGNAL: Final = 424
_PIDFD_OPEN: Final = 434
# glibc has no function for this one, and its number depends on the architecture.
_BPF: Final = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
# The numbers of setgroups, setresgid and setresuid. glibc's functions change every thread at once.
_SET_IDS: Final = {
    "x86_64": (116, 119, 117),
    "aarch64": (159, 149, 147),
    "riscv64": (159, 149, 147),
    "ppc64le": (81, 169, 164),
}
_CLONE3: Final = 435
_CLONE_INTO_CGROUP: Final = 1 << 33

_libc: Final = ctypes.CDLL(None, use_errno=True)
# Its calls keep the interpreter's lock, as a fork must.
_libc_locked: Final = ctypes.PyDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return _call("syscall", *map(ctypes.c_long, (_PIDFD_OPEN, pid, 0)))


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _call("syscall", *map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)))


def syncfs(descriptor: int) -> None:
    _call("syncfs", descriptor)


def reuse_large_buffers() -> None:
    """Have glibc keep some freed memory. By default it gives each chunk's buffers back to the
    kernel, and faulting them in again takes half of a large transfer's CPU time."""
    with contextlib.suppress(OSError):  # Other C libraries have no such setting.
        _call("mallopt", _M_MMAP_THRESHOLD, 8 * 2**20)
        _call("mallopt", _M_TRIM_THRESHOLD, 16 * 2**20)


def bpf(command: int, attributes: bytes) -> int:
    if (machine := os.uname().machine) not in _BPF:
        raise OSError(errno.ENOSYS, f"gim does not know the bpf system call on {machine}")
    buffer = ctypes.create_string_buffer(attributes, len(attributes))
    number, size = ctypes.c_long(_BPF[machine]), ctypes.c_long(len(attributes))
    return _call("syscall", number, ctypes.c_long(command), buffer, size)


def switch_thread(user: int, group: int, groups: list[int]) -> None:
    """Give the calling thread alone this account's rights, in place of root's. Its real user stays,
    so the account can neither signal nor trace it."""
    if (machine := os.uname().machine) not in _SET_IDS:
        raise OSError(errno.ENOSYS, f"gim cannot change a thread's account on {machine}")
    set_groups, set_group, set_user = map(ctypes.c_long, _SET_IDS[machine])
    listed = (ctypes.c_uint32 * len(groups))(*groups)
    _call("syscall", set_groups, ctypes.c_long(len(groups)), listed)
    _call("syscall", set_group, *map(ctypes.c_long, (-1, group, -1)))
    _call("syscall", set_user, *map(ctypes.c_long, (-1, user, -1)))


def bind_privately(source: str, target: str) -> None:
    """Mount `source` on `target` for this process and its descendants alone. The mount goes when
    they do, and they still see the mounts that the machine makes later."""
    _call("unshare", _CLONE_NEWNS)
    _call("mount", None, b"/", None, ctypes.c_ulong(_MS_REC_SLAVE), None)
    _call("mount", os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(_MS_BIND), None)


def setns(namespace: int) -> None:
    _call("setns", namespace, 0)


def drop_capabilities() -> None:
    """Give up every capability for good, so that not even root regains one by running a program."""
    _call("prctl", *map(ctypes.c_ulong, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    try:
        for number in range(64):
            _call("prctl", *map(ctypes.c_ulong, (_PR_CAPBSET_DROP, number, 0, 0, 0)))
    except OSError as error:
        if error.errno != errno.EINVAL:  # This is the answer past the kernel's last capability.
            raise
    _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)())


def fork_into_cgroup(folder: int) -> int:
    """Fork a child that is born in the cgroup whose folder is open as this descriptor.

    No fork handlers run, so it is only for a process with one thread, whose child soon calls exec.
    """
    # The fields of clone_args that are set are flags, exit_signal and cgroup.
    fields = (ctypes.c_uint64 * 11)(_CLONE_INTO_CGROUP, 0, 0, 0, signal.SIGCHLD, *[0] * 5, folder)
    size = ctypes.c_long(ctypes.sizeof(fields))
    return _call("syscall", ctypes.c_long(_CLONE3), fields, size, library=_libc_locked)


def _call(function: str, *arguments: object, library: ctypes.CDLL = _libc) -> int:
    if not hasattr(library, function):
        raise OSError(errno.ENOSYS, f"the C library has no {function}")
    result: int = getattr(library, function)(*arguments)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
