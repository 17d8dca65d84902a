"""Refusing, at submit, work that would wait for ever."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Final

from instance_manager.common.amounts import KINDS
from instance_manager.common.errors import InvalidInput, Unavailable
from instance_manager.common.units import format_duration
from instance_manager.controller.cluster import Cluster
from instance_manager.reconciler.autoscaler.scale_up import launchable_nodes, template_node
from instance_manager.reconciler.autoscaler.status import fixed_pools
from instance_manager.reconciler.config import FleetConfig
from instance_manager.scheduler.explain.feasibility import FeasibilityCheck
from instance_manager.state.restore_pause import is_paused
from instance_manager.state.snapshot import Snapshot
from instance_manager.state.tables import copy_of
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import WorkloadSpec

# Of a submit's specs that name models, only the first so many are looked at for warnings.
_MOST_LOOKED_AT: Final = 100
_MOST_WARNINGS: Final = 10
_WAIT: Final = "submit it with --wait-for-nodes (in a file, `wait_for_nodes: true`)"


def _first_unknown(snapshot: Snapshot, names: Iterable[str]) -> str:
    return next((name[:200] for name in names if name not in snapshot.nodes), "")


def _without_default_amounts(given: WorkloadSpec) -> WorkloadSpec:
    spec = copy_of(given)
    for kind in KINDS:
        if kind.label in spec.site.defaulted:
            setattr(spec.resources, kind.field, 0)
    return spec


def _without_container(given: WorkloadSpec) -> WorkloadSpec:
    spec = copy_of(given)
    spec.ClearField("image")
    spec.ClearField("mounts")
    return spec


class ShapeAwaited(Unavailable):
    """The work fits nothing that is known, but a cloud is about to say what a pool's machines have.
    Nothing was stored."""


class SubmitFeasibility:
    """Checks specs against the nodes and pools that exist. Safe from any thread."""

    def __init__(
        self,
        cluster: Cluster,
        applied: Callable[[], FleetConfig],
        newest: Callable[[], FleetConfig] | None = None,
    ) -> None:
        """`newest` gives what the config file says now, which may not have been applied yet."""
        self._cluster, self._applied, self._newest = cluster, applied, newest or applied
        self._check, self._lock = FeasibilityCheck(), threading.Lock()

    def check(self, specs: Sequence[WorkloadSpec], is_admin: bool) -> None:
        """Raises InvalidInput for a spec that no node or pool could hold, even when empty.

        It goes by the cluster's recent snapshot. Called with no specs, it only catches up with
        that, so that the next call is quick.
        """
        self._check_pools_exist({spec.pool for spec in specs})
        awaited = [name for name, pool in self._applied().pools.items() if pool.facts.awaits_shape]
        try:
            self._check_fit(specs, is_admin)
        except InvalidInput:
            # While the store is paused, no cloud is asked.
            if awaited and not is_paused(self._cluster.storage):
                raise ShapeAwaited(
                    f"it is not yet known what the machines of pool {awaited[0]} have; try again "
                    "in a few seconds"
                ) from None
            raise

    def _check_fit(self, specs: Sequence[WorkloadSpec], is_admin: bool) -> None:
        checked = [spec for spec in specs if not spec.wait_for_nodes]
        with self._lock:
            snapshot = self._cluster.snapshots.recent()
            templates = [template_node(snapshot, pool) for pool in self._applied().pools.values()]
            pinned = (name for spec in checked if spec.node_names for name in spec.node_names)
            if (snapshot.nodes or templates) and (absent := _first_unknown(snapshot, pinned)):
                raise InvalidInput(
                    f"there is no node {absent!r}; `gim nodes` lists them, and --wait-for-nodes "
                    "waits for it to join"
                )
            refusal = self._check.refusal(snapshot, templates, checked, is_admin)
            if refusal and any(spec.site.defaulted for spec in checked):
                bare = map(_without_default_amounts, checked)
                if not self._check.refusal(snapshot, templates, bare, is_admin):
                    raise InvalidInput(
                        f"no node or pool offers as much as the defaults add ({refusal}); "
                        "set --cpus and --memory yourself"
                    )
            if refusal and any(spec.image for spec in checked):
                plain = map(_without_container, checked)
                if not self._check.refusal(snapshot, templates, plain, is_admin):
                    raise InvalidInput(
                        f"no node or pool that fits it can run its container ({refusal}); ask an "
                        f"operator, or {_WAIT} to wait for a node that can"
                    )
            if (
                refusal
                and not is_admin
                and not self._check.refusal(snapshot, templates, checked, True)
            ):
                raise InvalidInput(
                    "the nodes that fit it take only admins' work; ask an operator to run their "
                    f"agents as root or with --allow-users, or {_WAIT}"
                )
            if refusal:
                self._check_time_fits(snapshot, templates, checked, is_admin)
        if refusal:
            raise InvalidInput(
                f"no node or pool offers that much ({refusal}); ask for less, or {_WAIT} to wait "
                "for a node that does"
            )

    def _check_time_fits(
        self, snapshot: Snapshot, templates: list[Node], specs: list[WorkloadSpec], is_admin: bool
    ) -> None:
        """Raises if only a pool's `max_time` stands in the way of a job, and gives that time."""
        terms_of = self._applied().queue.terms_of
        for spec in [spec for spec in specs if spec.site.excluded_pools][:_MOST_LOOKED_AT]:
            if not self._check.refusal(snapshot, templates, [spec], is_admin):
                continue
            shorter = copy_of(spec)
            shorter.ClearField("site")
            for name in sorted(spec.site.excluded_pools, key=lambda n: -terms_of(n).max_time):
                shorter.pool = name
                if not self._check.refusal(snapshot, templates, [shorter], is_admin):
                    raise InvalidInput(
                        f"it fits pool {name}, whose `max_time` is "
                        f"{format_duration(terms_of(name).max_time)}, and no pool that allows "
                        "more; give it a --time of at most that"
                    )
            return

    def warnings(self, specs: Sequence[WorkloadSpec], is_admin: bool) -> list[str]:
        """What to tell whoever has just submitted this work."""
        snapshot = self._cluster.snapshots.recent()
        if not (self._applied().pools or snapshot.nodes):
            return ["no node has joined yet, so it will wait for one"]
        # It is no error, or a script would stop working once its bad node had been removed.
        excluded = (name for spec in specs if spec.excluded_nodes for name in spec.excluded_nodes)
        unknown = _first_unknown(snapshot, excluded)
        found = [f"there is no node {unknown!r} to exclude; `gim nodes` lists them"] * bool(unknown)
        if any(spec.HasField("warn_signal") and not spec.time_limit_seconds for spec in specs):
            found.append("it has no time limit, so its warning signal will not come; set `time`")
        if with_models := [spec for spec in specs if spec.resources.gpu_models][:_MOST_LOOKED_AT]:
            with self._lock:
                snapshot = self._cluster.snapshots.recent()
                templates = list(launchable_nodes(self._applied(), snapshot))
                found += self._check.warnings(snapshot, templates, with_models, is_admin)
        return found[:_MOST_WARNINGS]

    def _check_pools_exist(self, names: set[str]) -> None:
        if unknown := names - {"", "default"}:
            config = self._newest()
            unknown -= config.pools.keys()
        if unknown and (
            unknown := unknown - fixed_pools(self._cluster.snapshots.get(), config).keys()
        ):
            raise InvalidInput(
                f"there is no pool {min(unknown)[:200]!r}; `gim pools` lists them, and the "
                "config file can declare one that no machine has joined yet"
            )
