"""A cgroup v2 device filter: a BPF program that the kernel asks before it opens a device node."""

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Final, NamedTuple

from instance_manager import syscalls

# The names are those of linux/bpf.h, less the prefix.
_PROG_LOAD: Final = 5
_PROG_ATTACH: Final = 8
_PROG_TYPE_CGROUP_DEVICE: Final = 15
_CGROUP_DEVICE: Final = 6
_F_ALLOW_MULTI: Final = 2
_DEVCG_DEV_CHAR: Final = 2

# Opcodes. Each takes a constant, where it takes an operand at all.
_LOAD_WORD: Final = 0x61
_AND: Final = 0x57
_JUMP_UNLESS_EQUAL: Final = 0x55
_MOVE: Final = 0xB7
_EXIT: Final = 0x95

# Registers. The kernel passes the request in the second, and reads the verdict from the first.
_VERDICT, _REQUEST, _TYPE, _MAJOR, _MINOR = range(5)


class DeviceRule(NamedTuple):
    """Allows or denies one character device or, with no minor number, all of a major number."""

    allow: bool
    major: int
    minor: int | None = None


def build_program(rules: Iterable[DeviceRule]) -> bytes:
    """The first rule that matches a device decides. A device that none matches is allowed."""
    program = [
        # The request is three words. The first has the kind of access in its upper half.
        _instruction(_LOAD_WORD, _TYPE, source=_REQUEST, offset=0),
        _instruction(_AND, _TYPE, constant=0xFFFF),
        _instruction(_LOAD_WORD, _MAJOR, source=_REQUEST, offset=4),
        _instruction(_LOAD_WORD, _MINOR, source=_REQUEST, offset=8),
    ]
    for rule in rules:
        block = _answer(rule.allow)
        for register, value in (_MINOR, rule.minor), (_MAJOR, rule.major), (_TYPE, _DEVCG_DEV_CHAR):
            if value is not None:
                skip = _instruction(_JUMP_UNLESS_EQUAL, register, offset=len(block), constant=value)
                block.insert(0, skip)
        program += block
    return b"".join(program + _answer(allow=True))


def attach(group: Path, rules: Iterable[DeviceRule]) -> None:
    """Filter the group and all groups beneath it, for as long as it exists. Raises OSError.

    The group holds the program, so it outlives this process. With ALLOW_MULTI, a device must pass
    every filter on the way up the tree: those of systemd or a container still apply, and one that
    a job attaches further down can only deny more.
    """
    program = _load(build_program(rules))
    try:
        folder = os.open(group, os.O_RDONLY | os.O_DIRECTORY)
        try:
            request = struct.pack("=IIII", folder, program, _CGROUP_DEVICE, _F_ALLOW_MULTI)
            syscalls.bpf(_PROG_ATTACH, request)
        finally:
            os.close(folder)
    finally:
        os.close(program)


def _load(program: bytes) -> int:
    code = ctypes.create_string_buffer(program, len(program))
    # The license matters only to programs that call the kernel's helpers.
    no_license = ctypes.create_string_buffer(1)
    addresses = ctypes.addressof(code), ctypes.addressof(no_license)
    # The gap leaves the verifier's log off. The name is what `bpftool cgroup tree` shows.
    request = struct.pack(
        "=IIQQ24x16s", _PROG_TYPE_CGROUP_DEVICE, len(program) // 8, *addresses, b"gim_gpus"
    )
    return syscalls.bpf(_PROG_LOAD, request)


def _answer(allow: bool) -> list[bytes]:
    return [_instruction(_MOVE, _VERDICT, constant=allow), _instruction(_EXIT)]


def _instruction(
    opcode: int, target: int = 0, *, source: int = 0, offset: int = 0, constant: int = 0
) -> bytes:
    # Every architecture in syscalls.bpf is little-endian.
    return struct.pack("<BBhi", opcode, source << 4 | target, offset, constant)
