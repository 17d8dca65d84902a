"""Turning submissions into stored workloads."""

import functools
import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Final, NamedTuple, Self

from gim_storage import ABSENT, Storage
from instance_manager.common.cancellation import check_cancelled
from instance_manager.common.errors import AlreadyExists, InvalidInput, PermissionDenied
from instance_manager.controller.autoscaling.counts import replace_spec
from instance_manager.controller.commands.auth import Caller, check_owner, submitted
from instance_manager.controller.commands.lookup import find, find_id, summary
from instance_manager.controller.commands.models import claim_models
from instance_manager.controller.commands.resubmit import inherit_kept_files
from instance_manager.scheduler.queue.policy import QueuePolicy
from instance_manager.state.events import event
from instance_manager.state.limits.maxima import MAX_SUBMISSIONS
from instance_manager.state.limits.records import check_earlier_specs
from instance_manager.state.request_mix import learn
from instance_manager.state.revisions import fallback_revision
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.specs import (
    check_environment,
    checked_spec,
    needs_restart,
    spec_at,
)
from instance_manager.state.tables import (
    ARRAYS,
    COUNTERS,
    ENVIRONMENTS,
    IMAGE_PINS,
    OWN_NAMES,
    SERVICE_NAMES,
    SUBMIT_KEYS,
    WORKLOADS,
    Record,
    copy_of,
    environment_key,
    own_name_key,
    version_of,
)
from instance_manager.state.transactions import Transaction, merged
from instance_manager.state.workload_lifecycle import environment_key_of, is_service, save, settle
from instance_manager.v1.queue_pb2 import WorkloadIds
from instance_manager.v1.workload_pb2 import Environment, Labels, Workload, WorkloadSpec

# Each member of an array has its own copy, and cancelling them all must fit one commit.
MAX_SUBMIT_BYTES: Final = 32 * 2**20
# A service may be updated without end, so it keeps only the latest keys.
UPDATE_KEYS_KEPT: Final = 32
_EVENTS_PER_SUBMIT: Final = 100
_LAST_ID: Final = "last_workload_id"

Submissions = Sequence[tuple[WorkloadSpec, Environment]]


def check_priority(priority: int, caller: Caller, policy: QueuePolicy) -> None:
    if priority > policy.max_user_priority and not caller.is_admin:
        raise PermissionDenied(
            f"only an admin may set a priority above {policy.max_user_priority}; lower it"
        )


def checked(
    submissions: Submissions, caller: Caller, strategies: Collection[str], policy: QueuePolicy
) -> Submissions:
    if not 0 < sum(len(spec.array) or 1 for spec, _ in submissions) <= MAX_SUBMISSIONS:
        raise InvalidInput(f"submit from 1 to {MAX_SUBMISSIONS:,} workloads at a time")
    result = []
    for position, (spec, environment) in enumerate(submissions, 1):
        check_cancelled()
        try:
            result.append((checked_spec(spec), environment))
            check_environment(environment)
            if spec.strategy and spec.strategy not in strategies:
                known = ", ".join(sorted(strategies))
                raise InvalidInput(f"there is no strategy {spec.strategy!r}; use {known}")
        except InvalidInput as error:
            which = f"workload {position} of {len(submissions)}: " * (len(submissions) > 1)
            raise InvalidInput(f"{which}{error}") from None
        check_priority(spec.priority, caller, policy)
    if sum(_stored_size(spec) for spec, _ in result) > MAX_SUBMIT_BYTES:
        raise InvalidInput(
            f"the specs, counting each member of an array, are over {MAX_SUBMIT_BYTES >> 20} MiB; "
            "submit fewer at a time, or put a long command in a script"
        )
    services = Counter(spec.name for spec, _ in result if spec.kind == WorkloadSpec.SERVICE)
    if twice := [name for name, count in services.items() if count > 1]:
        raise InvalidInput(f"two services are named {twice[0]!r}; rename one")
    return result


def _stored_size(spec: WorkloadSpec) -> int:
    if not (members := len(spec.array)):
        return spec.ByteSize()
    return members * (spec.ByteSize() - WorkloadSpec(array=spec.array).ByteSize())


class Resolved(NamedTuple):
    """A submission whose dependencies on stored workloads have been turned into ids."""

    spec: WorkloadSpec
    environment: Environment
    # The positions of the dependencies that name earlier submissions, which have no id yet.
    unresolved: Sequence[int]


def resolved(
    storage: Storage, snapshot: Snapshot, submissions: Submissions, caller: Caller
) -> tuple[list[Resolved], set[str]]:
    """Look up each name once, and also return the ids that were found. The specs are changed in
    place. Raises NotFound."""
    ids = set()

    @functools.cache
    def id_of(reference: str) -> str:
        ids.add(key := find_id(storage, snapshot, reference, caller))
        return key

    result, names = [], set()
    for spec, environment in submissions:
        unresolved = []
        for position, needed in enumerate(spec.dependencies[:]):
            check_cancelled()
            if (reference := needed.workload) in names:
                unresolved.append(position)
            else:
                needed.workload = id_of(reference)
        if spec.name:
            names.add(spec.name)
        result.append(Resolved(spec, environment, unresolved))
    return result, ids


class SubmitKey(NamedTuple):
    """A submit's idempotency key, with a digest of the work that it was given for."""

    text: str = ""
    digest: bytes = b""

    @classmethod
    def of(cls, text: str, submissions: Submissions) -> Self:
        return cls(text, _digest(submissions) if text else b"")


def repeated(
    storage: Storage, snapshot: Snapshot, key: SubmitKey, caller: Caller
) -> tuple[Transaction, list[Workload]]:
    """What an earlier submit with this key made; no workloads if there was none."""
    stored_key = own_name_key(caller.name, key.text)
    if not key.text or not (earlier := SUBMIT_KEYS.get(storage, stored_key)):
        return Transaction(), []
    if earlier.value.digest != key.digest:
        raise AlreadyExists("that idempotency key was used for other work; choose a new one")
    # The first try may be one that the replicas never confirmed. A write waits for them.
    again = Transaction(
        (SUBMIT_KEYS.put(stored_key, earlier.value),),
        (SUBMIT_KEYS.at(stored_key, earlier.version),),
    )
    return again, [find(storage, snapshot, i, caller).workload for i in earlier.value.ids]


def live_service(storage: Storage, spec: WorkloadSpec) -> Record[Workload] | None:
    """The service that this spec would update."""
    named = spec.kind == WorkloadSpec.SERVICE and SERVICE_NAMES.get(storage, spec.name)
    record = WORKLOADS.get(storage, named.value) if named else None
    # It may have been cancelled between the two reads.
    return record if record and not record.value.HasField("outcome") else None


def next_id(storage: Storage) -> int:
    return _id_after(COUNTERS.get(storage, _LAST_ID))


def _id_after(counter: Record[str] | None) -> int:
    return int(counter.value) + 1 if counter else 1


class Submit:
    """Builds the transaction for one submit call from one snapshot.

    It gives the workloads their ids. After a conflict the caller makes a new one.
    """

    def __init__(self, storage: Storage, snapshot: Snapshot, caller: Caller, now: float) -> None:
        self._storage, self._snapshot, self._caller, self._now = storage, snapshot, caller, now
        self._counter = COUNTERS.get(storage, _LAST_ID)
        self._first_id = _id_after(self._counter)
        self.created: list[WorkloadSpec] = []
        self._names: dict[str, str] = {}  # given in this submit, for later ones to depend on
        # Until a workload has taken it. The stored key is forgotten with that workload.
        self._key, self._only_updates = "", False
        self._former_models: dict[str, Sequence[str]] = {}  # by the id of each updated service
        # For a resubmit: the earlier runs, whose kept files the new ones start from.
        self.resumed: Sequence[Workload] = ()

    def decide(
        self, submissions: Sequence[Resolved], update_services: bool, key: SubmitKey
    ) -> tuple[Transaction, list[Workload]]:
        if (again := repeated(self._storage, self._snapshot, key, self._caller))[1]:
            return again
        self._key = key.text
        self._only_updates = all(live_service(self._storage, each.spec) for each in submissions)
        results = [self._one(submission, update_services) for submission in submissions]
        workloads, transactions = (
            [w for _, w in results],
            [transaction for transaction, _ in results if transaction.writes],
        )
        models = {w.id: w.spec.serves for w in workloads if is_service(w)}
        if (claimed := claim_models(self._storage, self._former_models, models)).writes:
            transactions.append(claimed)
        if key.text and not self._key:
            made = WorkloadIds(ids=[workload.id for workload in workloads], digest=key.digest)
            stored_key = own_name_key(self._caller.name, key.text)
            transactions.append(Transaction((SUBMIT_KEYS.put(stored_key, made),)))
        new = [
            w.id for transaction, w in results if transaction.writes and int(w.id) >= self._first_id
        ]
        # One event for each of a large batch would push all the others out.
        if len(new) > _EVENTS_PER_SUBMIT:
            transactions.append(
                self._event(new[0], f"submitted, with {len(new) - 1:,} more to {new[-1]}")
            )
        else:
            transactions += (self._event(workload_id, "submitted") for workload_id in new)
        counted = Transaction(
            (COUNTERS.put(_LAST_ID, str(self._first_id + len(self.created) - 1)),),
            (COUNTERS.at(_LAST_ID, version_of(self._counter)),),
        )
        learned = learn(self._storage, self._first_id - 1, self.created)
        return merged([counted, learned, *transactions] if transactions else []), workloads

    def _one(self, submission: Resolved, update_services: bool) -> tuple[Transaction, Workload]:
        check_cancelled()
        spec, environment, unresolved = submission
        if unresolved:
            dependencies = (spec := copy_of(spec)).dependencies
            for needed in map(dependencies.__getitem__, unresolved):
                needed.workload = self._names[needed.workload]
        if not (existing := live_service(self._storage, spec)):
            return self._create(spec, environment)
        if not update_services:
            raise AlreadyExists(
                f"a service named {spec.name!r} exists; change it with `gim apply`, "
                "or choose another name"
            )
        self._names.setdefault(spec.name, existing.value.id)
        self._former_models[existing.value.id] = existing.value.spec.serves
        return self._update(existing, spec, environment)

    def _create(self, spec: WorkloadSpec, environment: Environment) -> tuple[Transaction, Workload]:
        key, caller = str(self._first_id + len(self.created)), self._caller
        workload = Workload()
        workload.id, workload.owner, workload.owner_is_admin = key, caller.name, caller.is_admin
        workload.spec.CopyFrom(spec)
        workload.submitted_at, workload.held = self._now, spec.hold
        workload.awaits_dependencies = bool(spec.dependencies) or spec.singleton
        settle(workload, self._now)
        members = _members(workload) if spec.array else [workload]
        if spec.keep:
            inherit_kept_files(members, self.resumed)
        members[0].submit_key, self._key = self._key, ""
        self.created += [workload.spec] * len(members)
        writes, conditions = [WORKLOADS.put(member.id, member) for member in members], []
        if spec.array:
            writes.append(ARRAYS.put(key, WorkloadIds(ids=[member.id for member in members])))
        if environment.ByteSize():
            writes.append(ENVIRONMENTS.put(environment_key(key, 0), environment))
        if spec.name:
            self._names[spec.name] = key
            writes.append(OWN_NAMES.put(own_name_key(caller.name, spec.name), key))
        if is_service(workload):
            writes.append(SERVICE_NAMES.put(spec.name, key))
            conditions.append(SERVICE_NAMES.at(spec.name, ABSENT))
        return Transaction(tuple(writes), tuple(conditions)), summary(
            members
        ) if spec.array else workload

    def _update(
        self, record: Record[Workload], spec: WorkloadSpec, environment: Environment
    ) -> tuple[Transaction, Workload]:
        check_owner(self._caller, record.value)
        draft, transaction = copy_of(record.value), Transaction()

        def differs(revision: int) -> bool:
            chosen = _chosen(stored_environment(self._storage, draft, revision))
            return needs_restart(spec_at(draft, revision), spec) or chosen != _chosen(environment)

        if differs(draft.revision):
            if not submitted(self._caller, draft):
                # An admin's own shell is none of the owner's business.
                own = stored_environment(self._storage, draft, draft.revision)
                environment = _in_shell_of(own, environment)
            # Going back to a version leaves alone the replicas that still run it.
            since_restart = (r for r in draft.earlier_specs if r >= draft.restart_revision)
            same = {revision for revision in since_restart if not differs(revision)}
            transaction = begin_revision(self._storage, draft, environment)
            if same:
                taken = take_over(self._storage, draft, same, bool(spec.image))
                transaction = merged([transaction, taken])
            check_earlier_specs(draft)
        if draft.spec.labels != spec.labels:
            draft.former_labels.CopyFrom(Labels(labels=draft.spec.labels))
        replace_spec(draft, spec, self._now)
        if draft == record.value:
            return Transaction(), draft
        logged = self._event(draft.id, f"applied, now at revision {draft.revision}")
        forgotten = self._give_key_to(draft)
        return merged([transaction, save(record, draft, self._now), logged, forgotten]), draft

    def _give_key_to(self, service: Workload) -> Transaction:
        """Without its key, a repeat would undo whatever has been done to the service since. The
        transaction deletes the key that this one pushes out."""
        if not (self._key and self._only_updates):
            return Transaction()
        keys, self._key = [*service.update_keys, own_name_key(self._caller.name, self._key)], ""
        service.update_keys[:] = keys[-UPDATE_KEYS_KEPT:]
        return Transaction(tuple(map(SUBMIT_KEYS.delete, keys[:-UPDATE_KEYS_KEPT])))

    def _event(self, workload_id: str, action: str) -> Transaction:
        return event(self._now, self._caller.name, "workload", workload_id, action)


def stored_environment(storage: Storage, workload: Workload, revision: int) -> Environment:
    stored = ENVIRONMENTS.get(storage, environment_key_of(workload, revision))
    return stored.value if stored else Environment()


def begin_revision(storage: Storage, service: Workload, environment: Environment) -> Transaction:
    """Make the draft's replicas outdated. The transaction stores the new ones' environment."""
    # An empty one is stored too, so that a roll-back can tell it from one that has been deleted.
    old = environment_key(service.id, service.revision)
    writes = () if ENVIRONMENTS.get(storage, old) else (ENVIRONMENTS.put(old, Environment()),)
    service.earlier_specs[service.revision].CopyFrom(service.spec)
    service.revision += 1
    service.revisions.began_idle = not service.ready_replicas
    key = environment_key(service.id, service.revision)
    return Transaction((*writes, ENVIRONMENTS.put(key, environment)))


def take_over(storage: Storage, service: Workload, same: set[int], has_image: bool) -> Transaction:
    """Give the draft's latest revision the replicas of these earlier ones, which are no different
    from it. The transaction gives it their image's digest too."""
    for replica in (r for r in service.replicas if r.revision in same):
        replica.revision = service.revision
    if fallback_revision(service) in same:
        service.revisions.stable = service.revision
    if not has_image:
        return Transaction()
    pin = IMAGE_PINS.get(storage, key := environment_key(service.id, max(same)))
    latest = environment_key(service.id, service.revision)
    writes = (IMAGE_PINS.put(latest, pin.value),) if pin else ()
    return Transaction(writes, (IMAGE_PINS.at(key, version_of(pin)),))


def _members(array: Workload) -> list[Workload]:
    indexes, members = sorted(set(array.spec.array)), []
    array.array_id, array.array_limit = array.id, array.spec.array_limit
    del array.spec.array[:]
    for index in indexes:
        members.append(member := copy_of(array))
        member.id, member.array_index = f"{array.id}_{index}", index
    return members


def _in_shell_of(earlier: Environment, environment: Environment) -> Environment:
    """The new environment, with what the earlier one took from its submitter's shell."""
    result = copy_of(environment)
    result.inherited[:] = earlier.inherited
    result.umask, result.umask_uid = earlier.umask, earlier.umask_uid
    if not earlier.HasField("umask"):
        result.ClearField("umask")
    return result


def _chosen(environment: Environment) -> tuple[str, dict[str, str]]:
    """The folder and variables that the user set on purpose.

    Inherited variables differ from shell to shell, so they are left out when two submissions are
    compared.
    """
    folder = environment.working_dir if environment.working_dir_required else ""
    return folder, dict(sorted(variables.items())) if (variables := environment.variables) else {}


def _digest(submissions: Submissions) -> bytes:
    digest = hashlib.sha256()
    for spec, environment in submissions:
        if spec.start_at:  # One given as "in an hour" moves from one try to the next.
            (spec := copy_of(spec)).ClearField("start_at")
        digest.update(spec.SerializeToString(deterministic=True))
        digest.update(repr(_chosen(environment)).encode())
    return digest.digest()
