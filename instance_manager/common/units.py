"""Sizes, durations and counts, as people type and read them."""

import contextlib
import datetime
import re
import time
from collections.abc import Iterable
from decimal import Decimal
from typing import Final

from instance_manager.common.errors import InvalidInput

MIB: Final = 2**20
GIB: Final = 2**30
HOUR_SECONDS: Final = 3_600

_NUMBER: Final = r"(?:\d{1,18}(?:\.\d*)?|\.\d+)"
# GB is read as GiB, as Slurm, docker and the labels on GPUs read it.
_SIZE_UNITS: Final = {"": 1, "k": 2**10, "m": MIB, "g": GIB, "t": 2**40}
_TIME_UNITS: Final = {"d": 86_400, "h": HOUR_SECONDS, "m": 60, "s": 1}
# Weeks are read, but never written.
_TYPED_TIME_UNITS: Final = {"w": 7 * 86_400, **_TIME_UNITS}
_TIME_TERM: Final = (
    rf"({_NUMBER})\s*(w(?:eeks?)?|d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)"
)

# Linux's signals, in order. A client's own system may number them otherwise.
_SIGNALS: Final = (
    "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP "
    "TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"
)
_SIGNALS_BY_EXIT_CODE: Final = dict(enumerate(_SIGNALS.split(), 129))


def parse_size(text: str) -> int:
    """Bytes, from 512M, 20G, 20GB or 20GiB."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([kmgt])(?:i?b?)|b)", text.strip().lower())
    if match:
        return int(Decimal(match[1]) * _SIZE_UNITS[match[2] or ""])
    if text.strip() == "0":
        return 0
    raise InvalidInput(f"{text!r} is not a size with a unit; write it like 512M or 20G")


def parse_duration(text: str) -> float:
    """Seconds, from 90s, 2h, 1h30m, or Slurm's HH:MM:SS and D-HH:MM:SS."""
    typed = text.strip().lower()
    if clock := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}):([0-5]\d):([0-5]\d)", typed):
        counts = zip(clock.groups("0"), _TIME_UNITS.values(), strict=True)
        return float(sum(int(count) * unit for count, unit in counts))
    if re.fullmatch(rf"(?:{_TIME_TERM}\s*)+", typed):
        terms = re.findall(_TIME_TERM, typed)
        return sum(float(count) * _TYPED_TIME_UNITS[unit[0]] for count, unit in terms)
    if typed == "0":
        return 0.0
    raise InvalidInput(
        f"{text!r} is not a duration with a unit; write it like 90s, 1h30m or 1-12:00:00"
    )


def parse_moment(text: str) -> float:
    """Seconds since the Unix epoch, from now, +2h, now+2h or an ISO date and time."""
    if later := re.fullmatch(r"(?:now)?\s*\+(.+)|now", text.strip().lower()):
        return time.time() + parse_duration(later[1] or "0")
    with contextlib.suppress(ValueError, OverflowError):
        if re.match(r"\d{4}-\d\d-\d\d", text.strip()):
            return datetime.datetime.fromisoformat(text.strip()).timestamp()
    raise InvalidInput(f"{text!r} is not a time; write it like +2h or 2030-01-31T09:00")


def parse_milli(text: str) -> int:
    """Thousandths, from 2 or 0.5."""
    if not re.fullmatch(_NUMBER, text.strip()) or (milli := Decimal(text) * 1000) % 1:
        raise InvalidInput(
            f"{text!r} is not a count with at most three decimals; write it like 2 or 0.5"
        )
    return int(milli)


def format_size(size: int) -> str:
    unit, name = (GIB, "GiB") if size >= GIB else (MIB, "MiB")
    return f"{round(size / unit, 2):g} {name}"


def format_file_size(size: int) -> str:
    """Unlike memory, files are often too small to count in MiB."""
    return format_size(size) if size >= MIB else f"{size:,} bytes"


def format_duration(seconds: float) -> str:
    """The two largest units: 45s, 3m20s, 2d4h."""
    left = max(0, round(seconds))
    terms: list[str] = []
    for name, unit in _TIME_UNITS.items():
        count, left = divmod(left, unit)
        if count or terms:
            terms.append(f"{count}{name}" if count else "")
    return "".join(terms[:2]) or "0s"


def format_exit_code(code: int) -> str:
    """With the signal that a shell reports by this code: 137 (SIGKILL)."""
    name = _SIGNALS_BY_EXIT_CODE.get(code)
    return f"{code} (SIG{name})" if name else str(code)


def format_ending(returncode: int) -> str:
    """How a child process ended, from the `returncode` that Python gives it."""
    if returncode >= 0:
        return f"exited with code {format_exit_code(returncode)}"
    name = _SIGNALS_BY_EXIT_CODE.get(128 - returncode)
    return f"got signal {-returncode}" + f" (SIG{name})" * bool(name)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def in_words(items: Iterable[str], conjunction: str) -> str:
    """A list as a sentence has it: "a, b or c"."""
    *first, last = list(items) or [""]
    return f"{', '.join(first)} {conjunction} {last}" if first else last
