"""What callers do with workloads: submit, find, change and stop them."""

from collections.abc import Callable, Collection, Sequence
from typing import Final

from instance_manager.common.cancellation import FairLock, check_cancelled
from instance_manager.common.errors import InvalidInput, PermissionDenied, WrongState
from instance_manager.controller.autoscaling.counts import set_count_by_hand
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.auth import Caller, check_owner, submitted
from instance_manager.controller.commands.cancel import Cancellation
from instance_manager.controller.commands.defaults import (
    enforce_max_time,
    fill_defaults,
    keep_stored,
    set_time_limit,
)
from instance_manager.controller.commands.feasibility import SubmitFeasibility
from instance_manager.controller.commands.lookup import LookupResult, find, find_id
from instance_manager.controller.commands.resubmit import note_resubmit, renewed_dependencies
from instance_manager.controller.commands.submit import (
    Submissions,
    Submit,
    SubmitKey,
    begin_revision,
    check_priority,
    checked,
    live_service,
    repeated,
    resolved,
    stored_environment,
)
from instance_manager.controller.commands.time_limits import change_time_limit
from instance_manager.scheduler.queue.policy import QueuePolicy
from instance_manager.state.events import event
from instance_manager.state.formats import format_for_specs
from instance_manager.state.limits.records import check_earlier_specs
from instance_manager.state.purge import keep_for_dependant
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.specs import checked_spec, distinct_requests
from instance_manager.state.tables import Record, copy_of
from instance_manager.state.transactions import Transaction, merged
from instance_manager.state.workload_index import WorkloadIndex
from instance_manager.state.workload_lifecycle import (
    FINAL_STATES,
    conclude,
    is_active,
    is_lease,
    is_service,
    save_edit,
)
from instance_manager.v1.workload_pb2 import Workload, WorkloadSpec
from instance_manager.v1.workload_service_pb2 import UpdateWorkloadRequest

# A large submit lets other submits be checked between each so many of its specs.
_CHECKED_AT_ONCE: Final = 250
_MOST_NAMED: Final = 10

# Specs that use the file store, each with the service that it updates, if there is one.
_WithFiles = Sequence[tuple[WorkloadSpec, Workload | None]]


def check_lease(workload: Workload) -> None:
    if not is_lease(workload):
        raise WrongState(f"workload {workload.id} is not a lease; stop it with `gim cancel`")


def _no_file_store(specs: _WithFiles, caller: Caller) -> None:
    raise WrongState(
        "`upload` and `keep` need a file store, and a Controller has none; submit to a Server"
    )


def _is_waiting(workload: Workload) -> bool:
    if workload.HasField("outcome") or workload.state == Workload.RUNNING:
        return False
    return not any(map(is_active, workload.replicas))


def _owner_if_queued(workload: Workload) -> str | None:
    return workload.owner if workload.state in (Workload.QUEUED, Workload.HELD) else None


def _owner_and_name(workload: Workload) -> tuple[str, str]:
    return workload.owner, workload.spec.name


def _name_if_live(workload: Workload) -> tuple[str, str] | None:
    is_live = workload.spec.name and not workload.HasField("outcome")
    return _owner_and_name(workload) if is_live else None


class WorkloadCommands:
    """What callers do with workloads: submit, find, change, scale and cancel them.

    A command on an array applies to each of its members. Safe from any thread.
    """

    def __init__(self, cluster: Cluster, strategies: Collection[str]) -> None:
        self._cluster, self._storage, self._strategies = cluster, cluster.storage, strategies
        self.policy = QueuePolicy()
        # The server sets this. The embedded `Controller` leaves it unset, so work that fits no node
        # waits there: its program may offer a larger node at any time.
        self.feasibility: SubmitFeasibility | None = None
        # The server sets this too. It raises unless the file store can serve these specs.
        self.check_files: Callable[[_WithFiles, Caller], None] = _no_file_store
        # Submits all compare the id counter. Taking turns is cheaper than conflicting.
        self._submitting = FairLock()
        self._checking = FairLock()
        self._waiting = WorkloadIndex(_owner_if_queued)
        self._named, self._naming = WorkloadIndex(_name_if_live), FairLock()

    def checked(self, submissions: Submissions, caller: Caller) -> Submissions:
        return checked(submissions, caller, self._strategies, self.policy)

    def check_feasible(self, specs: Sequence[WorkloadSpec], is_admin: bool) -> None:
        if self.feasibility:
            self._cluster.snapshots.get()  # Once is enough for all the checks below.
            for first in range(0, len(specs) or 1, _CHECKED_AT_ONCE):
                with self._checking:
                    self.feasibility.check(specs[first : first + _CHECKED_AT_ONCE], is_admin)

    def warnings(self, specs: Sequence[WorkloadSpec], caller: Caller) -> list[str]:
        return self.feasibility.warnings(specs, caller.is_admin) if self.feasibility else []

    def submit(
        self,
        submissions: Submissions,
        caller: Caller,
        update_services: bool = False,
        key: str = "",
        declined: Sequence[Collection[str]] = (),
    ) -> list[Workload]:
        """Store all of them, or none.

        A repeat with the same key returns what the first call made. Its feasibility is not checked
        again, because the fleet may have changed since. Nor does the key cover the defaults.

        `declined` lists, for each submission, the options that take no default.
        """
        valid = self.checked(submissions, caller)
        return self._store(valid, caller, SubmitKey.of(key, valid), declined, update_services)

    def _store(
        self,
        valid: Submissions,
        caller: Caller,
        submit_key: SubmitKey,
        declined: Sequence[Collection[str]] | None,
        update_services: bool = False,
        resubmitted: Sequence[Workload] = (),
    ) -> list[Workload]:
        """Every way of making a workload comes through here.

        `declined` is None for stored specs, which have had their defaults.
        """
        if submit_key.text and (
            made := self._cluster.change(
                lambda snapshot: repeated(self._storage, snapshot, submit_key, caller)
            )
        ):
            return made
        # All that needs no new id is done first, as other submits wait for the rest.
        self._complete(valid, declined, caller)
        self.check_feasible(distinct_requests([spec for spec, _ in valid]), caller.is_admin)
        if with_files := [spec for spec, _ in valid if spec.upload or spec.keep]:
            updated = (self._updated(s, caller) if update_services else None for s in with_files)
            self.check_files(list(zip(with_files, updated, strict=True)), caller)
        ready, needed = resolved(self._storage, self._cluster.snapshots.get(), valid, caller)
        formats = Transaction(format_for_specs(spec for spec, _ in valid))

        def decide(snapshot: Snapshot) -> tuple[Transaction, list[Workload]]:
            submit = self._try(snapshot, caller)
            submit.resumed = resubmitted
            transaction, workloads = submit.decide(ready, update_services, submit_key)
            self._check_room_in_queue(snapshot, caller.name, len(submit.created))
            noted = note_resubmit(resubmitted, workloads[0].id)
            kept = keep_for_dependant(self._storage, snapshot, needed if submit.created else ())
            marked = [formats] if transaction.writes else []
            return merged([transaction, noted, kept, *marked]), workloads

        with self._submitting:
            return self._cluster.change(decide)

    def _updated(self, spec: WorkloadSpec, caller: Caller) -> Workload | None:
        if record := live_service(self._storage, spec):
            check_owner(caller, record.value)
        return record.value if record else None

    def _complete(
        self, valid: Submissions, declined: Sequence[Collection[str]] | None, caller: Caller
    ) -> None:
        """Write the config's defaults and time limits into the specs."""
        policy = self.policy
        for position, (spec, environment) in enumerate(valid):
            check_cancelled()
            if declined is None:
                keep_stored(spec, caller, policy)
            else:
                live = live_service(self._storage, spec)
                own = declined[position] if declined else ()
                fill_defaults(spec, environment, own, policy, live.value.spec if live else None)
            enforce_max_time(spec, caller, policy)
        if any(spec.HasField("site") for spec, _ in valid):
            self.checked(valid, caller)  # They have grown, perhaps beyond a limit on size.

    def preview(
        self, submissions: Submissions, caller: Caller, declined: Sequence[Collection[str]] = ()
    ) -> Workload:
        """The last workload that a submit would make, or that array's first member. Nothing is
        stored."""
        valid = self.checked(submissions, caller)
        self._complete(valid, declined, caller)
        self.check_feasible([valid[-1][0]], caller.is_admin)
        for spec, _ in valid:
            del spec.array[:]
        snapshot = self._cluster.snapshots.get()
        ready, _ = resolved(self._storage, snapshot, valid, caller)
        return self._try(snapshot, caller).decide(ready, True, SubmitKey())[1][-1]

    def _check_room_in_queue(self, snapshot: Snapshot, owner: str, more: int) -> None:
        # Nothing is counted while the whole queue is too short for the limit to matter.
        if not more or len(snapshot.workloads) + more <= (limit := self.policy.max_waiting):
            return
        if (count := len(self._waiting.at(snapshot).get(owner, ()))) + more > limit:
            raise InvalidInput(
                f"a user may have {limit:,} workloads waiting, and {owner} has {count:,}; "
                "submit these once others have started"
            )

    def _try(self, snapshot: Snapshot, caller: Caller) -> Submit:
        return Submit(self._storage, snapshot, caller, self._cluster.clock.time())

    def find(self, snapshot: Snapshot, reference: str, caller: Caller) -> Workload:
        return find(self._storage, snapshot, reference, caller).workload

    def resubmit(self, reference: str, caller: Caller, key: str) -> Workload:
        """The same command and environment, under a new id. Of an array: what did not succeed."""
        found = find(self._storage, snapshot := self._cluster.snapshots.get(), reference, caller)
        old, members = found.workload, [record.value for record in found.records]
        # The environment is its owner's secret, and the command would run as whoever asks. So an
        # admin who has the owner's name asks only as that user.
        caller = caller._replace(is_admin=caller.is_admin and submitted(caller, old))
        check_owner(caller, old)
        if old.state not in FINAL_STATES or is_lease(old):
            raise WrongState(f"workload {old.id} is not a job or service that has finished")
        spec = copy_of(old.spec)
        for field in ("dependencies", "start_at", "hold"):
            spec.ClearField(field)
        again = [m for m in members if m.state != Workload.SUCCEEDED] or members
        spec.array.extend(member.array_index for member in again if member.array_id)
        needs, warnings = renewed_dependencies(
            self._storage, snapshot, old.spec.dependencies, caller
        )
        spec.dependencies.extend(needs)
        environment = stored_environment(self._storage, members[0], members[0].revision)
        # The dependencies may differ in a repeat of the call, so the key is tied to the old id.
        submit_key = SubmitKey(key, old.id.encode())
        valid = self.checked([(spec, environment)], caller)
        try:
            made = copy_of(self._store(valid, caller, submit_key, None, resubmitted=again)[0])
        except (InvalidInput, PermissionDenied) as error:
            if " --" not in str(error):  # It advises no flag.
                raise
            advice = "a resubmit changes no option, so use `gim submit` for that"
            raise type(error)(f"{error}; {advice}") from None
        made.warnings.extend([*warnings[:_MOST_NAMED], *self.warnings([made.spec], caller)])
        return made

    def restart(self, reference: str, caller: Caller) -> Workload:
        """Roll the service over to a new revision with the same spec and environment."""

        def decide(snapshot: Snapshot) -> tuple[Transaction, Workload]:
            record = find(self._storage, snapshot, reference, caller).records[0]
            check_owner(caller, record.value)
            if not is_service(draft := copy_of(record.value)) or draft.HasField("outcome"):
                raise WrongState(
                    f"workload {reference[:200]} is not a live service; `gim resubmit` runs "
                    "finished work again"
                )
            environment = stored_environment(self._storage, draft, draft.revision)
            begun = begin_revision(self._storage, draft, environment)
            check_earlier_specs(draft)
            draft.restart_revision, now = draft.revision, self._cluster.clock.time()
            action = f"restarted, now at revision {draft.revision}"
            logged = event(now, caller.name, "workload", draft.id, action)
            return merged([save_edit(record, draft, now), begun, logged]), draft

        return self._cluster.change(decide)

    def name_warnings(self, workload: Workload) -> list[str]:
        """What to tell a caller who found this workload by its name."""
        with self._naming:
            named = self._named.at(self._cluster.snapshots.get())
            ids = {key.partition("_")[0] for key in named.get(_owner_and_name(workload), ())}
        if not (others := sorted(ids - {workload.id}, key=int)):
            return []
        shown = ", ".join(others[:_MOST_NAMED]) + " and more" * (len(others) > _MOST_NAMED)
        return [
            f"the name {workload.spec.name} means workload {workload.id}; "
            f"unfinished work with the same name: {shown}"
        ]

    def cancel(
        self, reference: str, caller: Caller, reason: str = "", force: bool = False
    ) -> Workload:
        """With `force`, raises WrongState after cancelling if an agent cannot skip the grace."""
        cancellation = Cancellation(caller, reason, force)
        cancelled = self._edit(reference, caller, cancellation.apply, cancellation.action, reason)
        cancellation.check_agents(self._cluster, f"workload {cancelled.id}")
        return cancelled

    def release(self, reference: str, caller: Caller) -> Workload:
        def edit(draft: Workload) -> None:
            check_lease(draft)
            conclude(draft, Workload.SUCCEEDED, "released")

        return self._edit(reference, caller, edit, "released")

    def update(self, request: UpdateWorkloadRequest, caller: Caller) -> Workload:
        """Members of an array that have started are left as they are."""
        if request.HasField("priority"):
            check_priority(request.priority, caller, self.policy)
        too_long_for: set[str] = set()  # The pools that the work is known to do without.

        def edit(draft: Workload) -> None:
            if not _is_waiting(draft):
                if draft.id == subject:
                    self._update_started(draft, request, caller)
                return
            # Its nomination was for its old priority and time limit, so it must preempt anew.
            del draft.promised_nodes[:]
            draft.victims.clear()
            if request.HasField("held"):
                draft.held = request.held
            if request.HasField("priority"):
                draft.spec.priority = request.priority
            if request.HasField("time_limit_seconds"):
                too_long_for.update(draft.spec.site.excluded_pools)
                set_time_limit(draft.spec, request.time_limit_seconds, caller, self.policy)
                if not too_long_for.issuperset(draft.spec.site.excluded_pools):
                    self.check_feasible([draft.spec], draft.owner_is_admin)
                    too_long_for.update(draft.spec.site.excluded_pools)
            checked_spec(draft.spec)

        fields = (f"{f.name} set to {value}" for f, value in request.ListFields() if f.has_presence)
        subject = find_id(self._storage, self._cluster.snapshots.get(), request.workload, caller)
        return self._edit(subject, caller, edit, ", ".join(fields), needs_waiting_member=True)

    def _update_started(
        self, draft: Workload, request: UpdateWorkloadRequest, caller: Caller
    ) -> None:
        is_live_job = draft.spec.kind == WorkloadSpec.JOB and not draft.HasField("outcome")
        changed = {field.name for field, _ in request.ListFields() if field.has_presence}
        if not is_live_job or changed != {"time_limit_seconds"}:
            rest = "only its time limit can be changed" if is_live_job else "it cannot be changed"
            raise WrongState(f"workload {draft.id} is not waiting, so {rest}")
        snapshot, seconds = self._cluster.snapshots.get(), request.time_limit_seconds
        change_time_limit(snapshot, draft, seconds, caller, self.policy)
        checked_spec(draft.spec)

    def scale(self, reference: str, replicas: int, caller: Caller) -> Workload:
        def edit(draft: Workload) -> None:
            if not is_service(draft) or draft.HasField("outcome"):
                raise WrongState(f"workload {draft.id} is not a live service, so it cannot scale")
            if 0 < replicas < (minimum := draft.spec.min_replicas):
                raise InvalidInput(
                    f"{replicas} is below the service's `min_replicas` of {minimum}; lower that in "
                    "its file and `gim apply` it"
                )
            if draft.spec.HasField("autoscale"):
                set_count_by_hand(draft, replicas, caller.name, self._cluster.clock.time())
            draft.spec.replicas = replicas
            checked_spec(draft.spec)

        return self._edit(reference, caller, edit, f"scaled to {replicas}")

    def _edit(
        self,
        reference: str,
        caller: Caller,
        edit: Callable[[Workload], None],
        action: str,
        reason: str = "",
        needs_waiting_member: bool = False,
    ) -> Workload:
        def decide(snapshot: Snapshot) -> tuple[list[Transaction], Transaction, Workload]:
            found, transactions, drafts = find(self._storage, snapshot, reference, caller), [], []
            check_owner(caller, found.records[0].value)
            is_array = found.id != found.records[0].value.id
            if (
                needs_waiting_member
                and is_array
                and not any(_is_waiting(w) for w, _ in found.records)
            ):
                raise WrongState(
                    f"array {found.id} is not waiting; to change the time limit of a member that "
                    "runs, name that member"
                )
            for record in found.records:
                check_cancelled()
                edit(draft := copy_of(record.value))
                if draft != record.value:
                    transactions.append(save_edit(record, draft, self._cluster.clock.time()))
                drafts.append(Record(draft, record.version))
            now = self._cluster.clock.time()
            logged = event(now, caller.name, "workload", found.id, action, reason)
            return transactions, logged, LookupResult(found.id, drafts).workload

        return self._cluster.change_each(decide)
