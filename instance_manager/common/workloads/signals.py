"""Signals as users write them. They travel by name, as systems number them differently."""

import re
import signal
from typing import Final

from instance_manager.common.errors import InvalidInput
from instance_manager.common.units import parse_duration
from instance_manager.v1.workload_pb2 import Signal, WarnSignal

# Linux's signals, which the client's own system may not all have.
_NAMES: Final = (
    "HUP|INT|QUIT|ILL|TRAP|ABRT|BUS|FPE|KILL|USR1|SEGV|USR2|PIPE|ALRM|TERM|CHLD|CONT|STOP|TSTP"
    r"|TTIN|TTOU|URG|XCPU|XFSZ|VTALRM|PROF|WINCH|IO|PWR|SYS|RTMAX|RTMIN(\+([1-9]|[12][0-9]))?"
)
_TARGETS: Final = {name.lower(): number for name, number in Signal.Target.items()}


def parse_signal(value: str | int, to: str = "command") -> Signal:
    """From USR1, SIGUSR1, or the number that this machine gives it."""
    if to not in _TARGETS:
        raise InvalidInput(f"a signal cannot go to {to!r}; use {', '.join(_TARGETS)}")
    text = str(value).strip().upper()
    name = _name_here(int(text)) if re.fullmatch("[0-9]{1,3}", text) else text.removeprefix("SIG")
    check_signal(parsed := Signal(name=name.encode(errors="replace").decode(), to=_TARGETS[to]))
    return parsed


def parse_warn_signal(value: object) -> WarnSignal:
    """From USR1@90s or tasks:USR1@90s."""
    if not (parts := re.fullmatch(r"(?:(\w+):)?([^:@]+)@(.+)", str(value).strip())):
        raise InvalidInput("write a signal and how long before the limit, such as USR1@90s")
    sent = parse_signal(parts[2], parts[1] or "command")
    return WarnSignal(signal=sent, lead_seconds=parse_duration(parts[3]))


def check_signal(given: Signal) -> None:
    if not re.fullmatch(_NAMES, given.name):
        raise InvalidInput(f"{given.name[:50]!r} is not a signal; use a name such as USR1 or TERM")


def target_name(given: Signal) -> str:
    return Signal.Target.Name(given.to).lower()


def number_here(name: str) -> int:
    """This machine's number for a name that has been checked."""
    base, _, offset = name.partition("+")
    return signal.Signals[f"SIG{base}"] + int(offset or 0)


def _name_here(number: int) -> str:
    if number in list(signal.Signals):
        return signal.Signals(number).name.removeprefix("SIG")
    offset = number - getattr(signal, "SIGRTMIN", number)
    return f"RTMIN+{offset}" if offset > 0 and number in signal.valid_signals() else str(number)
