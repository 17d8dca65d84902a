"""Counts, sizes, time limits and dates, as Slurm writes them."""

import re
from datetime import datetime, timedelta
from typing import Final

from instance_manager import InvalidInput

_KIB: Final = {"k": 1, "": 2**10, "m": 2**10, "g": 2**20, "t": 2**30}
_SECONDS: Final = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}
_NAMED_HOURS: Final = {"midnight": 0, "noon": 12, "fika": 15, "teatime": 16}
_DATES: Final = ("%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y", "%m/%d", "%m.%d", "%m%d")


def count(text: str, option: str, least: int = 1) -> int:
    if not re.fullmatch(r"\s*\+?[0-9]{1,9}", text, re.ASCII) or int(text) < least:
        raise InvalidInput(f'Invalid numeric value "{text}" for --{option}.')
    return int(text)


def mebibytes(text: str, option: str = "mem") -> int:
    """A bare number is MiB. K, M, G and T are powers of 1024, with or without a B."""
    if not (size := re.fullmatch(r"\s*([0-9]{1,15})(?:([kmgt])b?)?", text.lower())):
        raise InvalidInput(f"Invalid --{option} specification '{text}'; write 4000, 500M or 16G")
    return -(-int(size[1]) * _KIB[size[2] or ""] // 2**10)


def minutes(text: str, option: str = "time") -> int:
    """From M, M:S, H:M:S, D-, D-H, D-H:M or D-H:M:S, rounded up. 0 means no limit."""
    if text.lower() in ("-1", "infinite", "unlimited"):
        return 0
    text += "0" * bool(re.fullmatch("[0-9]+-", text))
    if not (time := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)):
        raise InvalidInput(
            f"Invalid --{option} specification '{text}'; write minutes, H:M:S or D-H:M:S"
        )
    fields = [int(field) for field in time[2].split(":")]
    scales = (3600, 60, 1) if time[1] or len(fields) == 3 else (60, 1)
    seconds = sum(field * scale for field, scale in zip(fields, scales, strict=False))
    return int(time[1] or 0) * 1440 - (-seconds // 60)


def duration_text(seconds: float) -> str:
    """As [D-]HH:MM:SS."""
    days, rest = divmod(int(seconds), 86_400)
    return f"{f'{days}-' if days else ''}{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def moment(text: str, now: datetime, *, past: bool = False) -> datetime:
    """From now+1hour, 16:00, noon, tomorrow, 2030-01-20T12:34 and the like, in local time.

    A time of day alone is the next one, or with `past`, today's.
    """
    try:
        found = _moment(text.strip().lower(), now.replace(microsecond=0), past)
        found.astimezone()  # This fails on the calendar's first and last days.
        return found
    except (ValueError, OverflowError, OSError):
        raise InvalidInput(
            f"Invalid time specification '{text}'; write now+1hour, 16:00 or 2030-01-20T12:34"
        ) from None


def _moment(text: str, now: datetime, past: bool) -> datetime:
    if offset := re.fullmatch(rf"now(?:\s*([+-]\d+)\s*(?:({'|'.join(_SECONDS)})s?)?)?", text):
        seconds = int(offset[1] or 0) * _SECONDS[offset[2] or "second"]
        return datetime.fromtimestamp(now.timestamp() + seconds)
    for name, hour in _NAMED_HOURS.items():
        text = text.replace(name, f"{hour}:00")
    since_midnight = timedelta()
    if clock := re.search(r"[t-]?(\d\d?):(\d\d)(?::(\d\d))?\s*([ap]m)?", text):
        hour = int(clock[1]) % 12 + 12 * (clock[4] == "pm") if clock[4] else int(clock[1])
        at = datetime.min.replace(hour=hour, minute=int(clock[2]), second=int(clock[3] or 0))
        since_midnight, text = at - datetime.min, text.replace(clock[0], "", 1).strip()
    today = now.replace(hour=0, minute=0, second=0)
    if clock and not text:
        is_over = today + since_midnight < now and not past
        return today + timedelta(days=is_over) + since_midnight
    if text in ("today", "tomorrow"):
        return today + timedelta(days=text == "tomorrow") + since_midnight
    for layout in _DATES:
        has_year = "%y" in layout.lower()
        if text.isdecimal() and len(text) != len(layout):
            continue
        try:
            day = datetime.strptime(
                *((text, layout) if has_year else (f"{text} {now.year}", f"{layout} %Y"))
            )
        except ValueError:
            continue
        if not has_year and not past and day < today:
            day = day.replace(year=day.year + 1)
        return day + since_midnight
    raise ValueError(text)
