"""Each owner's stored trees and chunks, and how much room they take."""

import contextlib
import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final

from instance_manager.common.cancellation import FairLock, check_cancelled
from instance_manager.common.errors import InvalidInput, NotFound
from instance_manager.common.units import format_size
from instance_manager.server.config.files import FilesSection
from instance_manager.server.files.checks import Contents, check_tree, contents_of, understated
from instance_manager.server.files.keys import CHUNKS, TREES, Owner, chunk_key, tree_key
from instance_manager.server.files.sharing import Sharing
from instance_manager.server.files.store import FileStore, FileStoreFull
from instance_manager.v1.files_pb2 import FileTree

log = logging.getLogger(__name__)

# Each object counts for at least this, or tiny ones could use up a disk's inodes.
_LEAST_BYTES: Final = 4_096
_REMEMBERED_CHUNKS: Final = 100_000
_REMEMBERED_SECONDS: Final = 86_400
_READ_AT_ONCE: Final = 4


@dataclass
class _Account:
    # Held while the owner's objects change, which keeps the total exact.
    lock: FairLock = field(default_factory=FairLock)
    # None until the objects have been listed, and after a change whose outcome is unknown.
    total: int | None = None
    deletions: int = 0
    # When each key was last stored or relied on, by the monotonic clock, the oldest first.
    used_at: dict[str, float] = field(default_factory=dict)

    def use(self, keys: Iterable[str]) -> None:
        now = time.monotonic()
        for key in keys:
            self.used_at.pop(key, None)
            self.used_at[key] = now
        if now - next(iter(self.used_at.values()), now) > 2 * _REMEMBERED_SECONDS:
            cutoff = now - _REMEMBERED_SECONDS
            self.used_at = {key: at for key, at in self.used_at.items() if at > cutoff}


class Trees:
    """Stores and reads trees for one term of a leader. Every method blocks, and is thread-safe.

    A stored tree's object is written again whenever it is stored or submitted, so its time in the
    file store is its last use. The chunks of a transfer that is under way have no stored tree yet.
    They are remembered here, and `delete` spares them.
    """

    def __init__(self, store: FileStore, sharing: Sharing, limits: FilesSection) -> None:
        self.store, self.sharing, self.limits = store, sharing, limits
        self._accounts: dict[Owner, _Account] = {}
        # By key, for the chunks that were checked lately, so that they need not be read again.
        self._contents: dict[str, Contents] = {}
        self._remembering = threading.Lock()
        # These count as missing, so that the next upload of the same content mends them.
        self._damaged: set[str] = set()

    def used_bytes(self, owner: Owner) -> int:
        with self._locked(owner) as account:
            return self._total(owner, account)

    def known_totals(self) -> dict[Owner, int]:
        """The totals of the owners who have been counted in this term. It does not block."""
        accounts = list(self._accounts.items())
        return {owner: total for owner, one in accounts if (total := one.total) is not None}

    def find_missing(self, owner: Owner, tree: FileTree, is_kept: bool) -> list[int]:
        """The positions of the chunks that must be sent. Raises if they would not be accepted."""
        self._check(tree, is_kept)
        with self._locked(owner) as account:
            missing = self._missing(owner, account, tree)
            sizes = [tree.chunks[index].size for index in missing]
            if sizes:
                self._check_total(owner, account, sum(map(charge, [*sizes, tree.ByteSize()])))
        self.store.check_room(sum(sizes))
        return missing

    def put_chunks(self, owner: Owner, chunks: Mapping[bytes, bytes]) -> None:
        """`chunks` are by the hashes that their sender states."""
        for sha256, chunk in chunks.items():
            self._remember(chunk_key(owner, sha256), contents_of(chunk, sha256))
        with self._locked(owner) as account:
            self._put(owner, account, {chunk_key(owner, h): data for h, data in chunks.items()})

    def put_tree(self, owner: Owner, tree: FileTree, is_kept: bool) -> str:
        """Returns its id, once it and all its chunks are durable."""
        self._check(tree, is_kept)
        encoded = tree.SerializeToString()
        tree_id = hashlib.sha256(encoded).hexdigest()
        with self._locked(owner) as account:
            self._check_whole(owner, account, tree)
            deletions = account.deletions
        if self.store.size(tree_key(owner, tree_id)) is None:
            self._check_contents(owner, tree)
        self.sharing.claim()
        with self._locked(owner) as account:
            if account.deletions != deletions:
                self._check_whole(owner, account, tree)
            if tree.chunks:
                self.store.sync(f"{CHUNKS}/{owner}")
            self._put(owner, account, {tree_key(owner, tree_id): encoded})
        return tree_id

    def use_upload(self, owner: Owner, tree_id: str) -> None:
        """Check that a tree is whole and may be an upload, and count that as a use of it."""
        with self._locked(owner) as account:
            tree = self.get_tree(owner, tree_id)
            self._check(tree, is_kept=False)
            self._check_whole(owner, account, tree)
            self._put(owner, account, {tree_key(owner, tree_id): tree.SerializeToString()})

    def check_can_keep(self, owner: Owner) -> None:
        """Refuse now what could only fail once its work is done."""
        self.sharing.check_writable()
        self.store.check_room(_LEAST_BYTES)
        self.sharing.claim()
        with self._locked(owner) as account:
            self._check_total(owner, account, _LEAST_BYTES)

    def get_tree(self, owner: Owner, tree_id: str) -> FileTree:
        if not re.fullmatch("[0-9a-f]{64}", tree_id):
            raise InvalidInput("a tree's id is 64 hexadecimal digits, as PutTree returns it")
        (encoded,) = self._read({tree_key(owner, tree_id): bytes.fromhex(tree_id)})
        return FileTree.FromString(encoded)

    def get_chunks(self, owner: Owner, hashes: Sequence[bytes]) -> list[bytes]:
        wanted = {chunk_key(owner, sha256): sha256 for sha256 in hashes}
        found = dict(zip(wanted.values(), self._read(wanted), strict=True))
        return [found[sha256] for sha256 in hashes]

    def delete(
        self,
        owner: Owner,
        keys: Iterable[str],
        unless_used_since: float,
        confirm: Callable[[], Callable[[], None]] = lambda: lambda: None,
    ) -> list[str]:
        """Delete these trees and chunks, except any that a call has stored or relied on since that
        time, which is by `time.monotonic` and at most a day ago. Returns those deleted.

        `confirm` is called once nothing more can delay the deleting, and returns its guard.
        """
        with self._locked(owner) as account:
            never = float("-inf")
            unused = [key for key in keys if account.used_at.get(key, never) < unless_used_since]
            total, account.total = account.total, None
            sizes = self.store.sizes(unused) if total is not None else ()
            account.deletions += 1
            if unused:
                self.store.delete(unused, confirm())
                for kind in (TREES, CHUNKS):
                    self.store.remove_prefix(f"{kind}/{owner}")
            if total is not None:
                account.total = total - sum(charge(size) for size in sizes if size is not None)
        return unused

    @contextlib.contextmanager
    def _locked(self, owner: Owner) -> Iterator[_Account]:
        account = self._accounts.setdefault(owner, _Account())
        with account.lock:
            yield account

    def _check(self, tree: FileTree, is_kept: bool) -> None:
        limits = self.limits
        if is_kept:
            check_tree(tree, Contents(limits.max_keep_files, limits.max_keep), "max_keep")
            # Its job was accepted, so its results are stored even if a server has joined since.
            self.sharing.check_readable()
        else:
            check_tree(tree, Contents(limits.max_upload_files, limits.max_upload), "max_upload")
            self.sharing.check_writable()

    def _missing(self, owner: Owner, account: _Account, tree: FileTree) -> list[int]:
        first: dict[str, int] = {}
        for index, ref in enumerate(tree.chunks):
            first.setdefault(chunk_key(owner, ref.sha256), index)
        account.use(first)
        return [
            index
            for (key, index), size in zip(first.items(), self.store.sizes(list(first)), strict=True)
            if size != tree.chunks[index].size or key in self._damaged
        ]

    def _check_whole(self, owner: Owner, account: _Account, tree: FileTree) -> None:
        if self._missing(owner, account, tree):
            raise NotFound("some of these files are not in the file store; upload them again")

    def _check_contents(self, owner: Owner, tree: FileTree) -> None:
        entries = file_bytes = 0
        for first in range(0, len(tree.chunks), _READ_AT_ONCE):
            check_cancelled()
            hashes = [ref.sha256 for ref in tree.chunks[first : first + _READ_AT_ONCE]]
            known = {h: c for h in hashes if (c := self._contents.get(chunk_key(owner, h)))}
            unknown = [sha256 for sha256 in hashes if sha256 not in known]
            for sha256, chunk in zip(unknown, self.get_chunks(owner, unknown), strict=True):
                known[sha256] = contents_of(chunk, sha256)
                self._remember(chunk_key(owner, sha256), known[sha256])
            entries += sum(known[sha256].entries for sha256 in hashes)
            file_bytes += sum(known[sha256].file_bytes for sha256 in hashes)
        if entries > tree.entries or file_bytes > tree.file_bytes:
            raise understated()

    def _remember(self, key: str, contents: Contents) -> None:
        with self._remembering:
            if len(self._contents) >= _REMEMBERED_CHUNKS:
                self._contents = dict(list(self._contents.items())[_REMEMBERED_CHUNKS // 2 :])
            self._contents[key] = contents

    def _read(self, hashes: Mapping[str, bytes]) -> list[bytes]:
        found = []
        for key, data in zip(hashes, self.store.get_many(list(hashes)), strict=True):
            if data is None:
                self.sharing.check_readable()
                raise NotFound(
                    "the files are not in the file store; they were pruned or have expired"
                )
            if hashlib.sha256(data).digest() != hashes[key]:
                self._damaged.add(key)
                log.error("%s/%s is damaged", self.store.location, key)
                raise NotFound("the files are damaged in the file store; store them again")
            found.append(data)
        return found

    def _put(self, owner: Owner, account: _Account, objects: Mapping[str, bytes]) -> None:
        account.use(objects)
        replaced = [size for size in self.store.sizes(list(objects)) if size is not None]
        added = sum(charge(len(data)) for data in objects.values()) - sum(map(charge, replaced))
        if added > 0:
            self._check_total(owner, account, added)
        self.store.check_room(added)  # A refusal here spares a listing.
        total, account.total = account.total, None
        self.store.put_many(objects)
        account.total = None if total is None else total + added
        self._damaged.difference_update(objects)

    def _total(self, owner: Owner, account: _Account) -> int:
        if account.total is None:
            listings = (self.store.list(f"{kind}/{owner}") for kind in (TREES, CHUNKS))
            account.total = sum(charge(item.size) for listing in listings for item in listing)
        return account.total

    def _check_total(self, owner: Owner, account: _Account, added: int) -> None:
        total, most = self._total(owner, account), self.limits.max_per_user
        if total + added > most:
            raise FileStoreFull(
                f"you have {format_size(total)} of files stored, and {format_size(added)} more "
                f"would pass your limit of {format_size(most)}; delete those of finished workloads "
                "with `gim prune`, or ask an admin to raise `files.max_per_user`"
            )


def charge(size: int) -> int:
    """What an object of this size counts for in its owner's total."""
    return max(size, _LEAST_BYTES)
