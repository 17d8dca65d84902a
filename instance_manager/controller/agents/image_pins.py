"""Fixing the digest that a workload's image tag stands for.

Agents resolve tags, and the first digest that one reports is stored. It is kept under the key of
the environment, so an array's members share it, and each revision of a service has its own.
"""

from gim_storage import ABSENT, Storage
from instance_manager.common.images.reference import is_digest, parse_image
from instance_manager.state.specs import spec_at
from instance_manager.state.tables import IMAGE_PINS
from instance_manager.state.transactions import Transaction
from instance_manager.state.workload_lifecycle import environment_key_of
from instance_manager.v1.workload_pb2 import Replica, Workload


class ImagePins:
    """Reads and proposes digests, for one pass of the loop or one batch of assignments."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._stored: dict[str, str] = {}
        # By key: the workload that proposed a digest, and that digest.
        self._proposed: dict[str, tuple[str, str]] = {}

    def digest_for(self, workload: Workload, replica: Replica) -> str:
        """What this replica must run, or "" if its tag has not been resolved yet."""
        image = spec_at(workload, replica.revision).image
        if known := replica.image_digest or parse_image(image).digest:
            return known
        if (key := environment_key_of(workload, replica.revision)) not in self._stored:
            stored = IMAGE_PINS.get(self._storage, key)
            self._stored[key] = stored.value if stored else ""
        return self._stored[key]

    def propose(self, workload: Workload, replica: Replica, digest: str) -> str | None:
        """Offer a digest that an agent reported for a tag that has none stored. Returns the one to
        use, which is "" if there is none yet, or None if another member of the array is about to
        commit its own."""
        key = environment_key_of(workload, replica.revision)
        if is_digest(digest):
            self._proposed.setdefault(key, (workload.id, digest))
        proposer, chosen = self._proposed.get(key, (workload.id, ""))
        return chosen if proposer == workload.id else None

    def proposed_by(self, workload: Workload) -> Transaction:
        """What must be committed together with the workload."""
        if not self._proposed:
            return Transaction()
        own = {key: digest for key, (by, digest) in self._proposed.items() if by == workload.id}
        return Transaction(
            tuple(IMAGE_PINS.put(key, digest) for key, digest in own.items()),
            tuple(IMAGE_PINS.at(key, ABSENT) for key in own),
        )
