"""Where logs, and each owner's trees and chunks, are in the file store."""

import hashlib
import re
from typing import Final, NewType

from instance_manager.v1.workload_pb2 import Workload

TREES: Final = "trees"
CHUNKS: Final = "chunks"
LOGS: Final = "logs"

# The part of a key that says whose object it is.
Owner = NewType("Owner", str)


def owner_named(name: str, is_admin: bool) -> Owner:
    """A user's token may bear an admin's name, and must not reach that admin's files."""
    readable = re.sub(r"[^A-Za-z0-9]", "_", name)[:32]
    unique = hashlib.sha256(name.encode()).hexdigest()[:16]
    return Owner(f"{'admin' if is_admin else 'user'}-{readable}-{unique}")


def owner_of(workload: Workload) -> Owner:
    return owner_named(workload.owner, workload.owner_is_admin)


def tree_key(owner: Owner, tree_id: str) -> str:
    return f"{TREES}/{owner}/{tree_id}"


def chunk_key(owner: Owner, sha256: bytes) -> str:
    return f"{CHUNKS}/{owner}/{sha256.hex()}"
