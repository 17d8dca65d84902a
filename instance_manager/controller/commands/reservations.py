"""Reserving GPUs for a user or a project."""

from collections import defaultdict
from typing import Final

from instance_manager.common.errors import InvalidInput, NotFound, WrongState
from instance_manager.common.nodes import gpu_trouble
from instance_manager.common.units import plural
from instance_manager.controller.cluster import Cluster
from instance_manager.scheduler.resources.gpu_names import (
    accepts,
    describe_kinds,
    kind_of,
    without_whole_cards,
)
from instance_manager.state.events import SYSTEM, event
from instance_manager.state.limits.maxima import MAX_SECONDS
from instance_manager.state.snapshot import Snapshot, claims_on, reservations_of
from instance_manager.state.tables import COUNTERS, RESERVATIONS, version_of
from instance_manager.state.transactions import Transaction, bump_guard, merged
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.queue_pb2 import Reservation
from instance_manager.v1.queue_service_pb2 import CreateReservationReply, CreateReservationRequest

MAX_RESERVATIONS: Final = 1_000
_LAST_ID: Final = "last_reservation_id"


def reserve(
    cluster: Cluster, request: CreateReservationRequest, actor: str = SYSTEM
) -> CreateReservationReply:
    now = cluster.clock.time()
    start = request.start or now
    wanted = Reservation(user=request.user, project=request.project, start=max(start, now))
    wanted.end = start + request.duration_seconds
    if bool(request.user) == bool(request.project):
        raise InvalidInput("a reservation is for a user or for a project; give one of the two")
    if not request.gpus or not wanted.start < wanted.end <= now + MAX_SECONDS:
        raise InvalidInput(
            "a reservation needs GPUs, and a window that ends within the next 100 years"
        )

    def decide(snapshot: Snapshot) -> tuple[Transaction, CreateReservationReply]:
        if len(reservations_of(snapshot)) >= MAX_RESERVATIONS:
            raise InvalidInput(f"there are {MAX_RESERVATIONS:,} reservations already; cancel some")
        # Every new reservation moves the counter, so the snapshot must be as new as the counter.
        counter = COUNTERS.get(cluster.storage, _LAST_ID)
        unchanged = COUNTERS.at(_LAST_ID, min(version_of(counter), snapshot.version))
        number = int(counter.value) + 1 if counter else 1
        reply = _choose(snapshot, request, wanted)
        made = reply.reservation
        made.id = f"r{number}"
        writes = COUNTERS.put(_LAST_ID, str(number)), RESERVATIONS.put(made.id, made)
        guards = (bump_guard(snapshot, gpus.node) for gpus in made.gpus)
        action = f"{plural(request.gpus, 'GPU')} reserved for {request.user or request.project}"
        logged = event(now, actor, "reservation", made.id, action)
        return merged([Transaction(writes, (unchanged,)), *guards, logged]), reply

    return cluster.change(decide)


def _choose(
    snapshot: Snapshot, request: CreateReservationRequest, wanted: Reservation
) -> CreateReservationReply:
    """Pick the GPUs to reserve. It prefers those that will be free by the start, and then the
    fewest nodes."""
    others = (record.value for record in reservations_of(snapshot).values())
    overlapping = (r for r in others if r.start < wanted.end and wanted.start < r.end)
    taken = {
        uuid for reservation in overlapping for gpus in reservation.gpus for uuid in gpus.uuids
    }
    nodes = [node for name, (node, _) in snapshot.nodes.items() if request.node in ("", name)]
    kinds = {kind_of(gpu) for node in nodes for gpu in node.inventory.gpus}
    models = tuple(request.gpu_models)
    as_slices = without_whole_cards(models, kinds)
    allowed = {kind for kind in kinds if accepts(kind, models, as_slices=as_slices)}
    if kinds and not allowed:
        raise WrongState(
            f"no {' or '.join(models)[:200]} GPUs can be reserved, only {describe_kinds(kinds)}"
        )

    offers = []
    for node in nodes:
        name = node.name
        # A launched machine may be gone by then.
        if node.instance_id == name or node.state == Node.LOST:
            continue
        in_the_way = defaultdict(list)
        for claim in claims_on(snapshot, name):
            for uuid, _size in claim.gpus if claim.ends_by > wanted.start else ():
                in_the_way[uuid].append(claim.workload_id)
        uuids = [
            gpu.uuid
            for gpu in node.inventory.gpus
            if gpu.uuid not in taken and not gpu_trouble(node, gpu) and kind_of(gpu) in allowed
        ]
        clear = sum(uuid not in in_the_way for uuid in uuids)
        fit = (clear < request.gpus, abs(clear - request.gpus), node.cordoned, name)
        offers += [(uuid in in_the_way, fit, uuid, in_the_way.get(uuid, [])) for uuid in uuids]
    if len(offers) < request.gpus:
        raise WrongState(
            f"only {plural(len(offers), 'such GPU')} can be reserved for that window, and "
            f"{request.gpus} are asked for; `gim reservations` lists the others"
        )
    reply, by_node = CreateReservationReply(reservation=wanted), defaultdict(list)
    chosen = sorted(offers)[: request.gpus]
    for _busy, fit, uuid, _holders in chosen:
        by_node[fit[-1]].append(uuid)
    for name, uuids in by_node.items():
        reply.reservation.gpus.add(node=name, uuids=uuids)
    reply.overlapping_workloads.extend(sorted({key for *_, holders in chosen for key in holders}))
    return reply


def cancel_reservation(cluster: Cluster, reservation_id: str, actor: str = SYSTEM) -> Reservation:
    def decide(snapshot: Snapshot) -> tuple[Transaction, Reservation]:
        if not (record := reservations_of(snapshot).get(reservation_id)):
            raise NotFound(
                f"there is no reservation {reservation_id[:200]!r}; see `gim reservations`"
            )
        logged = event(cluster.clock.time(), actor, "reservation", reservation_id, "cancelled")
        return Transaction((RESERVATIONS.delete(reservation_id), *logged.writes)), record.value

    return cluster.change(decide)


def ended_reservations(snapshot: Snapshot, now: float) -> list[Transaction]:
    records = reservations_of(snapshot).items()
    return [
        Transaction((RESERVATIONS.delete(key),))
        for key, record in records
        if record.value.end <= now
    ]
