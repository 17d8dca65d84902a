"""What callers do with workloads: submit, find, cancel and scale them."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Final, NamedTuple

from instance_manager.common.errors import (
    AlreadyExists,
    InvalidInput,
    NotFound,
    PermissionDenied,
    WrongState,
)
from instance_manager.controller.cluster import Cluster
from instance_manager.state.request_mix import learn
from instance_manager.state.snapshot import Snapshot, is_unreadable
from instance_manager.state.specs import (
    MAX_NAME_LENGTH,
    check_environment,
    checked_spec,
    is_workload_id,
    needs_restart,
)
from instance_manager.state.steps import Step, merged
from instance_manager.state.tables import (
    COUNTERS,
    ENVIRONMENTS,
    FINISHED,
    OWN_NAMES,
    SERVICE_NAMES,
    WORKLOADS,
    Record,
    copy_of,
    environment_key,
    own_name_key,
    version_of,
)
from instance_manager.state.workload_lifecycle import conclude, is_lease, is_service, save, settle
from instance_manager.v1.workload_pb2 import Environment, Workload, WorkloadSpec
from storage import ABSENT

MAX_SUBMISSIONS: Final = 10_000
_LAST_ID: Final = "last_workload_id"


class Caller(NamedTuple):
    name: str
    is_admin: bool
    instance_id: str = ""  # if it is a launched machine


def check_owner(caller: Caller, workload: Workload) -> None:
    if not caller.is_admin and caller.name != workload.owner:
        raise PermissionDenied(
            f"workload {workload.id} belongs to {workload.owner}; ask them or an admin"
        )


def _named_dir(environment: Environment) -> str:
    return environment.working_dir if environment.working_dir_required else ""


def check_lease(workload: Workload) -> None:
    if not is_lease(workload):
        raise WrongState(f"workload {workload.id} is not a lease; stop it with `gim cancel`")


class Workloads:
    def __init__(self, cluster: Cluster, strategies: Collection[str]) -> None:
        self._cluster, self._storage, self._strategies = cluster, cluster.storage, strategies
        # Submits all compare the id counter. Taking turns is cheaper than conflicting.
        self._submitting = threading.Lock()

    def submit(
        self,
        submissions: Sequence[tuple[WorkloadSpec, Environment]],
        caller: Caller,
        update_services: bool = False,
    ) -> list[Workload]:
        """Store all of them, or none."""
        checked = self._checked(submissions)

        def decide(snapshot: Snapshot) -> tuple[Step, list[Workload]]:
            counter = COUNTERS.get(self._storage, _LAST_ID)
            last_id = int(counter.value) if counter else 0
            results, created = [], []
            for spec, environment in checked:
                if existing := self._live_service(spec):
                    if not update_services:
                        raise AlreadyExists(
                            f"a service named {spec.name!r} exists; change it with `gim apply`, "
                            "or choose another name"
                        )
                    results.append(self._updated(existing, spec, environment, caller))
                else:
                    last_id += 1
                    created.append(spec)
                    results.append(self._created(str(last_id), spec, environment, caller))
            counted = Step(
                (COUNTERS.put(_LAST_ID, str(last_id)),),
                (COUNTERS.at(_LAST_ID, version_of(counter)),),
            )
            steps = [step for step, _ in results if step.writes]
            learned = learn(self._storage, last_id - len(created), created)
            return merged([counted, learned, *steps] if steps else []), [w for _, w in results]

        with self._submitting:
            return self._cluster.change(decide)

    def find(self, snapshot: Snapshot, reference: str, caller: Caller) -> Workload:
        """By id or name: the caller's live service, else their latest, else anyone's service."""
        return self._record(snapshot, reference, caller).value

    def _record(self, snapshot: Snapshot, reference: str, caller: Caller) -> Record[Workload]:
        workload_id = self._id_of(snapshot, reference, caller)
        if is_unreadable(snapshot, WORKLOADS, workload_id):
            raise WrongState(f"the record of workload {workload_id} is damaged; restore a backup")
        # The live table is asked before the other, which is the way that records move.
        record = workload_id and (
            snapshot.workloads.get(workload_id)
            or WORKLOADS.get(self._storage, workload_id)
            or FINISHED.get(self._storage, workload_id)
        )
        if not record:
            raise NotFound(f"there is no workload {reference[:200]!r}; `gim queue` lists them")
        return record

    def cancel(self, reference: str, caller: Caller) -> Workload:
        reason = f"cancelled by {caller.name}"
        return self._edit(reference, caller, lambda w: conclude(w, Workload.CANCELLED, reason))

    def release(self, reference: str, caller: Caller) -> Workload:
        def edit(draft: Workload) -> None:
            check_lease(draft)
            conclude(draft, Workload.SUCCEEDED, "released")

        return self._edit(reference, caller, edit)

    def scale(self, reference: str, replicas: int, caller: Caller) -> Workload:
        def edit(draft: Workload) -> None:
            if not is_service(draft) or draft.HasField("outcome"):
                raise WrongState(f"workload {draft.id} is not a live service, so it cannot scale")
            if 0 < replicas < (minimum := draft.spec.min_replicas):
                raise InvalidInput(
                    f"{replicas} is below the service's `min_replicas` of {minimum}; lower that in "
                    "its file and `gim apply` it"
                )
            draft.spec.replicas = replicas
            checked_spec(draft.spec)

        return self._edit(reference, caller, edit)

    def _edit(self, reference: str, caller: Caller, edit: Callable[[Workload], None]) -> Workload:
        def decide(snapshot: Snapshot) -> tuple[Step, Workload]:
            record = self._record(snapshot, reference, caller)
            check_owner(caller, record.value)
            draft = copy_of(record.value)
            edit(draft)
            if draft == record.value:
                return Step(), draft
            return save(record, draft, self._cluster.clock.time()), draft

        return self._cluster.change(decide)

    def _id_of(self, snapshot: Snapshot, reference: str, caller: Caller) -> str:
        if not 0 < len(reference) <= MAX_NAME_LENGTH:
            return ""
        if is_workload_id(reference):
            return reference
        service = SERVICE_NAMES.get(self._storage, reference)
        record = service and snapshot.workloads.get(service.value)
        if record and record.value.owner == caller.name:
            return record.value.id
        named = OWN_NAMES.get(self._storage, own_name_key(caller.name, reference)) or service
        return named.value if named else ""

    def _checked(
        self, submissions: Sequence[tuple[WorkloadSpec, Environment]]
    ) -> list[tuple[WorkloadSpec, Environment]]:
        if not 0 < len(submissions) <= MAX_SUBMISSIONS:
            raise InvalidInput(f"submit from 1 to {MAX_SUBMISSIONS:,} workloads at a time")
        checked = []
        for position, (spec, environment) in enumerate(submissions, 1):
            try:
                checked.append((checked_spec(spec), environment))
                check_environment(environment)
                if spec.strategy and spec.strategy not in self._strategies:
                    known = ", ".join(sorted(self._strategies))
                    raise InvalidInput(f"there is no strategy {spec.strategy!r}; use {known}")
            except InvalidInput as error:
                which = f"workload {position} of {len(submissions)}: " * (len(submissions) > 1)
                raise InvalidInput(f"{which}{error}") from None
        services = Counter(spec.name for spec, _ in checked if spec.kind == WorkloadSpec.SERVICE)
        if repeated := [name for name, count in services.items() if count > 1]:
            raise InvalidInput(f"two services are named {repeated[0]!r}; rename one")
        return checked

    def _live_service(self, spec: WorkloadSpec) -> Record[Workload] | None:
        named = spec.kind == WorkloadSpec.SERVICE and SERVICE_NAMES.get(self._storage, spec.name)
        record = WORKLOADS.get(self._storage, named.value) if named else None
        # It may have been cancelled between the two reads.
        return record if record and not record.value.HasField("outcome") else None

    def _created(
        self, workload_id: str, spec: WorkloadSpec, environment: Environment, caller: Caller
    ) -> tuple[Step, Workload]:
        now = self._cluster.clock.time()
        workload = Workload(id=workload_id, owner=caller.name, owner_is_admin=caller.is_admin)
        workload.spec.CopyFrom(spec)
        workload.submitted_at = now
        settle(workload, now)
        writes, relied_on = [WORKLOADS.put(workload_id, workload)], []
        if environment.ByteSize():
            writes.append(ENVIRONMENTS.put(environment_key(workload_id, 0), environment))
        if spec.name:
            writes.append(OWN_NAMES.put(own_name_key(caller.name, spec.name), workload_id))
        if is_service(workload):
            writes.append(SERVICE_NAMES.put(spec.name, workload_id))
            relied_on.append(SERVICE_NAMES.at(spec.name, ABSENT))
        return Step(tuple(writes), tuple(relied_on)), workload

    def _updated(
        self, record: Record[Workload], spec: WorkloadSpec, environment: Environment, caller: Caller
    ) -> tuple[Step, Workload]:
        check_owner(caller, record.value)
        draft, step = copy_of(record.value), Step()
        stored = ENVIRONMENTS.get(self._storage, environment_key(draft.id, draft.revision))
        before = stored.value if stored else Environment()
        # What is inherited differs from shell to shell, which is no reason to restart anything.
        if (
            needs_restart(draft.spec, spec)
            or _named_dir(before) != _named_dir(environment)
            or before.variables != environment.variables
        ):
            draft.earlier_specs[draft.revision].CopyFrom(draft.spec)
            draft.revision += 1
            step = Step((ENVIRONMENTS.put(environment_key(draft.id, draft.revision), environment),))
        draft.spec.CopyFrom(spec)
        if draft == record.value:
            return Step(), draft
        return merged([step, save(record, draft, self._cluster.clock.time())]), draft
