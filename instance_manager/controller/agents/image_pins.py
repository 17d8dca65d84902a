"""Fixing the digest that a workload's image tag stands for.

Agents resolve tags, and the first digest that one reports is stored. It is kept under the key of
the environment, so an array's members share it, and each revision of a service has its own.
"""

import functools

from gim_storage import ABSENT, Storage
from instance_manager.common.images.reference import is_digest, parse_image
from instance_manager.state.specs import spec_at
from instance_manager.state.tables import IMAGE_PINS, WORKLOADS, Record
from instance_manager.state.transactions import Transaction
from instance_manager.state.workload_lifecycle import environment_key_of
from instance_manager.v1.workload_pb2 import Replica, Workload


class ImagePins:
    """Reads and proposes digests, for one pass of the loop or one batch of assignments."""

    def __init__(self, storage: Storage) -> None:
        self._stored = functools.cache(lambda key: IMAGE_PINS.get(storage, key))
        self._proposed: dict[str, Transaction] = {}

    def digest_for(self, workload: Workload, replica: Replica) -> str:
        """What this replica must run, or "" if its tag has not been resolved yet."""
        image = spec_at(workload, replica.revision).image
        if known := replica.image_digest or parse_image(image).digest:
            return known
        stored = self._stored(environment_key_of(workload, replica.revision))
        return stored.value if stored else ""

    def propose(self, record: Record[Workload], replica: Replica, digest: str) -> bool:
        """Take a digest that an agent reported, unless it is malformed. Returns whether the replica
        now waits for a digest to be committed."""
        key = environment_key_of(record.value, replica.revision)
        if is_digest(digest) and key not in self._proposed:
            conditions = IMAGE_PINS.at(key, ABSENT), WORKLOADS.at(record.value.id, record.version)
            self._proposed[key] = Transaction((IMAGE_PINS.put(key, digest),), conditions)
        return key in self._proposed

    @property
    def transactions(self) -> list[Transaction]:
        return list(self._proposed.values())
