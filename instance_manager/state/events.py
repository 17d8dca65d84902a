"""Who changed what, and why. An event is stored in the commit that it tells of."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Final

from google.protobuf.message import DecodeError

from instance_manager.state.steps import Step
from instance_manager.state.tables import EVENTS
from instance_manager.v1.cluster_pb2 import Event
from storage import Storage

# The actor of whatever no caller asked for. No token's name has a bracket in it.
SYSTEM: Final = "(gim)"
KEPT_EVENTS: Final = 20_000
_MAX_TEXT: Final = 500


def event(now: float, actor: str, kind: str, name: str, action: str, reason: str = "") -> Step:
    told = Event(at=now, actor=actor, kind=kind, name=name[:_MAX_TEXT], action=action[:_MAX_TEXT])
    told.reason = reason[:_MAX_TEXT]
    # A key made of the content needs no counter, on which unrelated commits would conflict.
    key = hashlib.blake2b(told.SerializeToString(), digest_size=8).hexdigest()
    return Step((EVENTS.put(key, told),))


def latest_events(storage: Storage) -> Iterator[Event]:
    entries, _ = storage.get_all(EVENTS.name)
    for entry in sorted(entries.values(), key=lambda entry: -entry.version):
        with contextlib.suppress(DecodeError, TypeError):
            yield EVENTS.decode(*entry).value


def forget_events(storage: Storage) -> list[Step]:
    entries, _ = storage.get_all(EVENTS.name)
    old = sorted(entries, key=lambda key: -entries[key].version)[KEPT_EVENTS:]
    return [Step((EVENTS.delete(key),)) for key in old]
