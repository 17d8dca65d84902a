"""Past times as people type them, and the local time zone."""

import contextlib
import datetime
import os
import re
import time
from pathlib import Path
from typing import Final

from instance_manager.common.errors import InvalidInput
from instance_manager.common.units import parse_duration, parse_moment

_DAYS_BACK: Final = {"today": 0, "yesterday": 1}


def parse_past_time(text: str) -> float:
    """Seconds since the Unix epoch, from 7d, 7d ago, today, or whatever `parse_moment` takes.

    A time before the epoch gives 1, as 0 means no time at all in a request.
    """
    typed = text.strip().lower()
    if typed in _DAYS_BACK:
        day = datetime.date.today() - datetime.timedelta(days=_DAYS_BACK[typed])
        return parse_moment(day.isoformat())
    with contextlib.suppress(InvalidInput):
        # A duration must end with a unit, as 09:00:00 would be taken for nine hours.
        if ago := re.fullmatch(r"(?:(?:now)?\s*-)?([\d.][^:]*?[a-z])(?:\s+ago)?", typed):
            return max(1, time.time() - parse_duration(ago[1]))
        return max(1, parse_moment(text))
    raise InvalidInput(
        f"{text!r} is not a time; write it like 7d (ago), 2030-01-31 or 2030-01-31T09:00"
    )


def local_zone_name() -> str:
    """The IANA name of the zone that local times are in."""
    if time.tzname[0] == "UTC" and not time.timezone:
        return "UTC"
    setting = os.environ.get("TZ", "/etc/localtime").removeprefix(":")
    if not setting.startswith("/"):
        return setting
    if match := re.search(r"/zoneinfo[^/]*/(.+)", str(Path(setting).resolve())):
        return match[1]
    raise InvalidInput("the local time zone has no name; set one, as in TZ=Europe/Paris")
