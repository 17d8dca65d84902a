"""A store that was restored from a backup may not know of every machine, so it starts paused."""

from typing import Final

from instance_manager.state.tables import TextTable
from storage import Storage, Write

_PAUSES: Final = TextTable("pauses")
_RESTORED: Final = "restored"


def pause() -> Write:
    return _PAUSES.put(_RESTORED, "")


def is_paused(storage: Storage) -> bool:
    return _PAUSES.get(storage, _RESTORED) is not None


def resume(storage: Storage) -> bool:
    """Returns whether it was paused."""
    return is_paused(storage) and storage.commit([_PAUSES.delete(_RESTORED)]).success
