"""Which nodes can take a part. Each filter also says, in numbers, why it refuses a node."""

import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import PurePosixPath
from typing import Final, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from instance_manager.common.amounts import MEMORY, ResourceKind
from instance_manager.common.capabilities import CONTAINERS
from instance_manager.common.nodes import pool_of
from instance_manager.common.units import format_size, plural
from instance_manager.scheduler.placement.user_filters import Filtering
from instance_manager.scheduler.resources.gpu_names import describe_kinds, without_whole_cards
from instance_manager.scheduler.resources.node import TAKEN, VACANT
from instance_manager.scheduler.resources.node_table import NO_GPU, Bools, Ints, NodeTable
from instance_manager.scheduler.resources.request import Request
from instance_manager.v1.node_pb2 import Inventory, Node

_PLENTY: Final = 2**31
_MAX_REMEMBERED: Final = 1_000
_MAX_USER_REASONS: Final = 5
_MAX_REFUSED: Final = 50_000


class NodeFit:
    """Works out which nodes and GPUs could take one request, given what is free now."""

    def __init__(self, table: NodeTable, request: Request) -> None:
        self.table, self.arrays, self.request = table, table.arrays, request

    @cached_property
    def nodes(self) -> Bools:
        passed = np.ones(len(self.table.names), bool)
        for check in _filters_for(self.request):
            passed &= check.passes(self)
        return self._accepted_by_users(passed) if self.request.filtering else passed

    def _accepted_by_users(self, among: Bools) -> Bools:
        """Work that was refused everywhere is offered only the nodes that have changed since."""
        table, request, changed_at = self.table, self.request, self.arrays.changed_at
        filtering = cast(Filtering, request.filtering)
        # Which slices will do, and which pools are given up, change while a node does not.
        may_remember = table.fast_paths and not (
            (table.has_slices and request.constraints.models) or filtering.given_up
        )
        if may_remember:
            among &= changed_at > table.refused_as_of.get(request, -1)
        failures, refused = filtering.chain.failure_count, self.refused_by_users(among)
        among[list(refused)] = False
        if (
            may_remember
            and refused
            and not among.any()
            and filtering.chain.failure_count == failures
        ):
            if len(table.refused_as_of) >= _MAX_REFUSED:
                table.refused_as_of.clear()
            table.refused_as_of[request] = int(changed_at.max())
        return among

    def refused_by_users(self, among: Bools) -> dict[int, str]:
        """By column, why users' filters refuse these nodes. They are slow, and so come last."""
        if not isinstance(filtering := self.request.filtering, Filtering) or not among.any():
            return {}
        return filtering.refusals(self.table, np.flatnonzero(among).tolist())

    @cached_property
    def eligible(self) -> Bools:
        """The nodes that the part may use at all, whether or not they are open or have room."""
        passed = np.ones(len(self.table.names), bool)
        for check in _ELIGIBILITY:
            if check.applies(self.request):
                passed &= check.passes(self)
        return passed

    @cached_property
    def gpu_bytes(self) -> Ints:
        """What the part would take of each GPU."""
        size, request = self.arrays.gpu_size, self.request
        if request.share:
            return np.maximum(size * request.share // 1000, 1)
        return np.full_like(size, request.gpu_bytes) if request.gpu_bytes else size

    @cached_property
    def named_gpus(self) -> Bools:
        """The GPUs that the part names by UUID, or else all."""
        if not (uuids := frozenset(self.request.constraints.uuids)):
            installed: Bools = self.arrays.gpu_kind != NO_GPU
            return installed
        named = np.zeros(self.arrays.gpu_kind.shape, bool)
        has_any = self.table.nodes_where(("uuids", uuids), lambda m: uuids & m.slots.keys())
        for column in np.flatnonzero(has_any):
            slots = self.table.infos[column].slots
            named[[slots[uuid] for uuid in uuids & slots.keys()], column] = True
        return named

    @cached_property
    def wanted_gpus(self) -> Bools:
        """The GPUs of a kind that the part accepts, free or not."""
        arrays, request, wanted = self.arrays, self.request, self.named_gpus
        if request.constraints.models or request.constraints.min_gpu_size:
            accepts = with_slices(self.table, request).constraints.accepts
            wanted = wanted & np.array([*map(accepts, arrays.kinds), False])[arrays.gpu_kind]
        # CUDA gives a process only one MIG device.
        return wanted & ~arrays.gpu_sliced if request.gpus > 1 else wanted

    @cached_property
    def free_gpus(self) -> Bools:
        """The wanted GPUs that have room."""
        arrays, request = self.arrays, self.request
        if request.whole:
            return self.wanted_gpus & arrays.gpu_idle
        free = self.wanted_gpus & (arrays.gpu_free >= self.gpu_bytes)
        if arrays.gpu_unified.any():
            ram = self.gpu_bytes * request.gpus + request.amounts.memory_bytes
            free &= (ram <= arrays.free[MEMORY]) | ~arrays.gpu_unified
        return free

    @cached_property
    def gpus(self) -> Bools:
        """The free GPUs to choose from: on each node, those of its most plentiful model."""
        mixed = self.arrays.mixed_models
        if self.request.gpus < 2 or self.request.constraints.mix_models or not mixed.any():
            return self.free_gpus
        names = [kind.model for kind in self.arrays.kinds]
        models = np.array([*map(names.index, names), NO_GPU])
        free, model = self.free_gpus[:, mixed], models[self.arrays.gpu_kind[:, mixed]]
        alike = ((model[:, None] == model[None]) & free[None]).sum(axis=1) * free
        best = np.take_along_axis(model, alike.argmax(axis=0)[None], axis=0)
        gpus = self.free_gpus.copy()
        gpus[:, mixed] &= model == best
        return gpus

    def most_parts(self) -> Ints:
        """For each node, an upper bound on how many such parts it could take."""
        arrays, request = self.arrays, self.request
        most: Ints = self.nodes * (1 if request.constraints.exclusive else _PLENTY)
        for kind, need in request.amounts.items():
            if need:
                most = np.minimum(most, arrays.free[kind] // need)
        for name, need in request.amounts.named:
            most = np.minimum(most, self.table.named.free(name) // need)
        if request.gpus:
            each = 1 if request.whole else arrays.gpu_free // self.gpu_bytes
            most = np.minimum(most, (self.free_gpus * each).sum(axis=0) // request.gpus)
        return most


def with_slices(table: NodeTable, request: Request) -> Request:
    """The request, allowed slices of each model of which it could never get a whole card.

    A card counts even if it is busy, closed or yet to be launched, so that what a name means does
    not change with the load. Cards on nodes that the request may not use do not count.
    """
    table, given = table.source or table, request.constraints
    if not (table.has_slices and given.models):
        return request
    if (allowed := table.slices_allowed.get(given)) is None:
        if len(table.slices_allowed) >= _MAX_REMEMBERED:
            table.slices_allowed.clear()
        fits = [NodeFit(each, request) for each in (table, table.elsewhere) if each]
        kinds = [
            kind for fit in fits for kind in fit.arrays.kinds_in(fit.named_gpus & fit.eligible)
        ]
        allowed = given._replace(as_slices=without_whole_cards(given.models, kinds))
        table.slices_allowed[given] = allowed
    return request._replace(constraints=allowed)


class Criterion(NamedTuple):
    """One built-in filter: a test that a node must pass, for the requests to which it applies."""

    applies: Callable[[Request], object]
    passes: Callable[[NodeFit], Bools]
    # Why it refuses the given columns, with the best figure among them.
    refusal: Callable[[NodeFit, Ints], str]


def _count(gpus: Bools) -> NDArray[np.uint8]:
    """A byte holds any node's count, and adding bytes is several times quicker."""
    counts: NDArray[np.uint8] = np.add.reduce(gpus.view(np.uint8), dtype=np.uint8)
    return counts


def _closed(fit: NodeFit, columns: Ints) -> str:
    def word(node: Node) -> str:
        silent = {Node.NOT_READY: "not ready", Node.LOST: "lost"}.get(node.state)
        closed = node.inventory.trouble and f"closed ({node.inventory.trouble})"
        return silent or ("cordoned" if node.cordoned else closed or "frozen by a damaged record")

    return " or ".join(sorted({word(fit.table.infos[column].node) for column in columns}))


def _in_pool(fit: NodeFit) -> Bools:
    pool = fit.request.constraints.pool
    return fit.table.nodes_where(("pool", pool), lambda m: pool_of(m.node.inventory) == pool)


def _allows_its_time(fit: NodeFit) -> Bools:
    pools = fit.request.constraints.excluded_pools
    return fit.table.nodes_where(
        ("not in", pools), lambda m: pool_of(m.node.inventory) not in pools
    )


def _too_long(fit: NodeFit, columns: Ints) -> str:
    pools = sorted({pool_of(fit.table.infos[column].node.inventory) for column in columns})
    return f"in pool {' or '.join(pools)}, whose `max_time` needs a shorter --time"


def _named(fit: NodeFit, names: tuple[str, ...]) -> Bools:
    named, columns = np.zeros(len(fit.table.names), bool), fit.table.columns
    named[[columns[name] for name in names if name in columns]] = True
    return named


def _not_named(fit: NodeFit, _: Ints) -> str:
    names = fit.request.constraints.nodes
    if absent := [name for name in names if name not in fit.table.columns]:
        return f"not named by --node, and the fleet has no node {absent[0]}"
    return "not named by --node"


def _labelled(fit: NodeFit) -> Bools:
    labels = fit.request.constraints.labels
    return fit.table.nodes_where(
        ("labels", labels), lambda m: all(m.node.inventory.labels.get(k) == v for k, v in labels)
    )


def _capable(fit: NodeFit) -> Bools:
    needed = frozenset(fit.request.constraints.capabilities)
    return fit.table.nodes_where(
        ("capabilities", needed), lambda m: needed.issubset(m.node.inventory.capabilities)
    )


def _lacks_capabilities(fit: NodeFit, columns: Ints) -> str:
    stated = [fit.table.infos[column].node.inventory.capabilities for column in columns]
    lacking = [
        c for c in fit.request.constraints.capabilities if any(c not in each for each in stated)
    ]
    if lacking == [CONTAINERS]:
        return "no working container runtime; install Apptainer there (`gim doctor` checks it)"
    return f"the agent does not support {' or '.join(lacking)}; upgrade it"


def _refused_mounts(sources: tuple[str, ...], inventory: Inventory) -> list[str]:
    """This goes by the paths as written. The agent checks again, once it has followed links."""
    allowed = inventory.allowed_mounts
    return [s for s in sources if not any(map(PurePosixPath(s).is_relative_to, allowed))]


def _allows_mounts(fit: NodeFit) -> Bools:
    sources = fit.request.constraints.mounts
    return fit.table.nodes_where(
        ("mounts", sources), lambda m: not _refused_mounts(sources, m.node.inventory)
    )


def _mount_not_allowed(fit: NodeFit, columns: Ints) -> str:
    inventories = (fit.table.infos[column].node.inventory for column in columns)
    sources = fit.request.constraints.mounts
    refused = {source for each in inventories for source in _refused_mounts(sources, each)}
    return f"the agent does not allow mounting {' or '.join(sorted(refused))} (see --allow-mount)"


def _too_few_gpus(fit: NodeFit, columns: Ints) -> str:
    request, constraints = fit.request, fit.request.constraints
    models, size = constraints.models, constraints.min_gpu_size
    kind = f"{' or '.join(models)} GPU" if models else "GPU"
    kind = f"named {kind}" if constraints.uuids else kind
    large = f" of {format_size(size)} or more" * bool(size)
    if most := int(_count(fit.wanted_gpus)[columns].max()):
        return f"{plural(most, kind)}{large} installed, {request.gpus} needed"
    return f"no {kind}s{large}{_what_there_is(fit, columns)}"


def _what_there_is(fit: NodeFit, columns: Ints) -> str:
    """A hint at what to ask for instead, from nodes that have no GPU of the kind asked for."""
    constraints, refused = fit.request.constraints, np.zeros(len(fit.table.names), bool)
    if constraints.uuids:
        return " (`gim gpus` lists the UUIDs)"
    refused[columns] = True
    kinds, lenient = (
        fit.arrays.kinds_in(refused),
        constraints._replace(as_slices=constraints.models),
    )
    if not constraints.models:  # Then it is the size that rules slices out.
        lenient = constraints._replace(models=("MIG",))
    if any(kind.sliced and lenient.accepts(kind) for kind in kinds):
        rule = "a part gets at most one" if fit.request.gpus > 1 else "name MIG to take one"
        return f" other than MIG slices ({rule})"
    is_nowhere = kinds and not (fit.wanted_gpus & fit.eligible).any()
    return f", only {describe_kinds(kinds)}" if is_nowhere else ""


def _too_few_free_gpus(fit: NodeFit, columns: Ints) -> str:
    request, most = fit.request, int(_count(fit.free_gpus)[columns].max())
    if request.whole:
        return f"{plural(most, 'GPU')} free, {request.gpus} needed"
    free = np.where(fit.wanted_gpus, fit.arrays.gpu_free, -1)[:, columns]
    best = np.unravel_index(free.argmax(), free.shape)
    need = format_size(int(fit.gpu_bytes[:, columns][best]))
    if not fit.arrays.gpu_size[:, columns].any():
        return "GPU memory unknown, so only whole GPUs can be taken"
    cause = _exclusive_gpus(fit, columns)
    if most:
        return f"{plural(most, 'GPU')} with {need} free, {request.gpus} needed{cause}"
    return f"{format_size(int(free[best]))} of GPU memory free, {need} needed{cause}"


def _exclusive_gpus(fit: NodeFit, columns: Ints) -> str:
    """A remark on the idle GPUs that offer no memory to shares because of their compute mode."""
    unshared = fit.wanted_gpus & fit.arrays.gpu_idle & (fit.arrays.gpu_free == 0)
    count = sum(
        fit.table.infos[columns[at]].node.inventory.gpus[slot].exclusive
        for slot, at in np.argwhere(unshared[:, columns]).tolist()
    )
    return (
        f" ({plural(count, 'GPU')} in exclusive-process mode can only be taken whole)"
        if count
        else ""
    )


# The nodes that a part may ever use.
_ELIGIBILITY: Final = (
    Criterion(
        lambda r: r.constraints.nodes,
        lambda fit: _named(fit, fit.request.constraints.nodes),
        _not_named,
    ),
    Criterion(
        lambda r: r.constraints.excluded,
        lambda fit: ~_named(fit, fit.request.constraints.excluded),
        lambda fit, _: "left out by --exclude",
    ),
    Criterion(
        lambda r: r.constraints.pool,
        _in_pool,
        lambda fit, _: f"not in pool {fit.request.constraints.pool}",
    ),
    Criterion(lambda r: r.constraints.excluded_pools, _allows_its_time, _too_long),
    Criterion(
        lambda r: r.constraints.labels,
        _labelled,
        lambda fit, _: f"not labelled {','.join(map('='.join, fit.request.constraints.labels))}",
    ),
    Criterion(lambda r: r.constraints.capabilities, _capable, _lacks_capabilities),
    Criterion(lambda r: r.constraints.mounts, _allows_mounts, _mount_not_allowed),
    Criterion(
        lambda r: not r.constraints.admin,
        lambda fit: ~fit.arrays.admins_only,
        lambda fit, columns: "the agent takes only admins' work (see --allow-users)",
    ),
)
_FILTERS: Final = (
    Criterion(lambda r: True, lambda fit: fit.arrays.is_open, _closed),
    Criterion(
        lambda r: r.gpus, lambda fit: _count(fit.wanted_gpus) >= fit.request.gpus, _too_few_gpus
    ),
    Criterion(
        lambda r: True,
        lambda fit: fit.arrays.occupancy != TAKEN,
        lambda fit, _: "taken whole by exclusive work",
    ),
    Criterion(
        lambda r: r.constraints.exclusive,
        lambda fit: fit.arrays.occupancy == VACANT,
        lambda fit, _: "in use, and --exclusive needs an empty node",
    ),
    Criterion(
        lambda r: r.constraints.most_gpus < math.inf,
        lambda fit: _count(fit.arrays.gpu_idle) <= fit.request.constraints.most_gpus,
        lambda fit, _: "--exclusive would take more GPUs than its quota leaves",
    ),
    Criterion(
        lambda r: r.gpus, lambda fit: _count(fit.free_gpus) >= fit.request.gpus, _too_few_free_gpus
    ),
    Criterion(
        lambda r: r.gpus > 1,
        lambda fit: _count(fit.gpus) >= fit.request.gpus,
        lambda fit, columns: "the GPUs with room differ in model; allow that with --mix-gpu-models",
    ),
)


def _enough_of(kind: ResourceKind, need: int) -> Criterion:
    def refusal(fit: NodeFit, columns: Ints) -> str:
        most = int(fit.arrays.free[kind][columns].max())
        return f"{kind.format(most)} {kind.noun} free, {kind.format(need)} needed"

    return Criterion(lambda _: need, lambda fit: fit.arrays.free[kind] >= need, refusal)


def _declares(name: str) -> Criterion:
    def passes(fit: NodeFit) -> Bools:
        return fit.table.nodes_where(
            ("declares", name), lambda m: name in m.node.inventory.named_resources
        )

    return Criterion(lambda _: True, passes, lambda fit, _: f"no resource named {name}")


def _enough_named(name: str, need: int) -> Criterion:
    def refusal(fit: NodeFit, columns: Ints) -> str:
        return f"{fit.table.named.free(name)[columns].max()} {name} free, {need} needed"

    return Criterion(lambda _: True, lambda fit: fit.table.named.free(name) >= need, refusal)


@lru_cache(maxsize=1024)
def _filters_for(request: Request) -> tuple[Criterion, ...]:
    """The filters that apply to the request.

    A node's refusal is blamed on the first filter that it fails, so lasting causes come first.
    """
    amounts = request.amounts
    checks = (
        *_ELIGIBILITY,
        *(_declares(name) for name, _ in amounts.named),
        *_FILTERS,
        *(_enough_of(kind, need) for kind, need in amounts.items()),
        *(_enough_named(name, need) for name, need in amounts.named),
    )
    return tuple(check for check in checks if check.applies(request))


def refusals(fit: NodeFit) -> list[str]:
    """Why nodes refuse the request, grouped by cause, the nearest misses first."""
    left, reasons = np.ones(len(fit.table.names), bool), []
    for check in _filters_for(fit.request):
        refused = np.flatnonzero(left & ~check.passes(fit))
        left[refused] = False
        if len(refused):
            reasons.append(f"{plural(len(refused), 'node')}: {check.refusal(fit, refused)}")
    counts = Counter(fit.refused_by_users(left).values()).most_common()
    shown = [f"{plural(count, 'node')}: {reason}" for reason, count in counts[:_MAX_USER_REASONS]]
    if others := sum(count for _, count in counts[_MAX_USER_REASONS:]):
        shown.append(f"{plural(others, 'node')}: refused by filters for other reasons")
    return shown + reasons[::-1]
