"""A store's format, which keeps an older release from opening records that it would misread.

A new store has the first format, so that going back to an older release stays possible until a
newer feature is used. The commit that stores such a record includes `raise_format`. That write is
an ordinary entry, and so it also reaches backups. Each back end copies the number to the place
where every release looks for it.

This module is for gim's own packages, and is not part of the public API.
"""

from collections.abc import Iterable
from typing import Final

from gim_storage._types import Write

FIRST_FORMAT: Final = 1
# The highest that this release reads. docs/store.md says what each one adds.
NEWEST_FORMAT: Final = 3
FORMATS_TABLE: Final = "gim:formats"


def raise_format(number: int) -> Write:
    """Each number has a key of its own, so no write can lower the format."""
    return Write(FORMATS_TABLE, str(number), "")


def format_of(keys: Iterable[str]) -> int:
    """The format of a store with these keys in its table of formats."""
    return max(map(int, keys), default=FIRST_FORMAT)
