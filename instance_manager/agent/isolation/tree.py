"""The agent's tree of cgroups, which holds one group for each attempt."""

import contextlib
import errno
import hashlib
import logging
import os
import subprocess
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path, PurePath
from typing import Final

from instance_manager.agent.inventory import host
from instance_manager.agent.inventory.readings import PhysicalGpu
from instance_manager.agent.isolation import cgroup, device_filter, devices, limits, root, systemd
from instance_manager.agent.isolation.devices import DeviceNode
from instance_manager.agent.isolation.limits import Claimed, Limits, NodeSize
from instance_manager.agent.isolation.root import CannotIsolate
from instance_manager.agent.runtime.state_dir import AttemptRecord
from instance_manager.agent.settings import AgentSettings
from instance_manager.common.files import write_private

_log: Final = logging.getLogger(__name__)
_TRIAL: Final = "trial"
_SWEEP_SECONDS: Final = 3
_CURES: Final = {
    errno.EACCES: root.DELEGATE,
    errno.EPERM: root.DELEGATE,
    errno.EROFS: "mount the cgroup tree writable, as `docker run --privileged` does",
    errno.EAGAIN: "raise cgroup.max.descendants and cgroup.max.depth of the groups above it",
}
_GENERAL_CURE: Final = "start the agent in a cgroup v2 group of its own, on a standard kernel"
_FILTER_CURE: Final = (
    "give the agent CAP_SYS_ADMIN and the bpf call, as `docker run --privileged` does, on a kernel "
    "with CONFIG_CGROUP_BPF, and in a cgroup whose own filter allows more beneath it"
)


class _FilterRefused(OSError):
    """The kernel would not load or attach a device filter."""


class Tree:
    """Makes the group of each attempt, and keeps unclaimed work to what is unclaimed.

    An agent that isolates nothing has one too, which only tidies up after earlier runs. Every
    method but `group_for` blocks, and may be called from any thread.
    """

    def __init__(self, settings: AgentSettings, node_key: str) -> None:
        self._settings, self._kinds = settings, settings.isolate
        self.isolates = bool(settings.isolate)
        # No other agent has this name, even one whose data folder is a copy of this one's.
        identity = os.fsencode(f"{node_key} {settings.data_dir.resolve()}")
        self._name = f"gim-{hashlib.sha256(identity).hexdigest()[:16]}"
        self.scope = systemd.Scope(self._name, root.LEAF)
        self._path = Path()
        self._capacity = NodeSize(0, 0, 0, 0)
        self._claims: dict[str, Claimed] = {}
        self._pools: dict[PurePath, Limits] = {}
        self._lock = threading.Lock()
        # The trees of earlier runs, which may have been started in other cgroups.
        self._trees_file = settings.data_dir / "cgroups"
        self._trees: set[Path] = set()

    def open(self, unfinished: Collection[AttemptRecord]) -> None:
        """Remove the groups of no unfinished attempt, and set the tree up. Raises CannotIsolate."""
        self._claims = {record.attempt_id: _claim_of(record) for record in unfinished}
        with contextlib.suppress(OSError):
            listed = map(Path, os.fsdecode(self._trees_file.read_bytes()).split("\n"))
            self._trees = {path for path in listed if path.name == self._name and path.exists()}
        keep = {Path(record.group) for record in unfinished}
        for tree in self._trees:
            _sweep(tree, keep)
        self.check()

    def check(self) -> None:
        """Set the tree up again, and prove that a process can be put in a group with limits."""
        if not self._kinds:
            return
        root.check_account(self._kinds)
        try:
            with self._lock:
                self._set_up()
            self._try_a_group()
        except OSError as error:
            if isinstance(error, _FilterRefused):
                raise CannotIsolate(["gpus"], _describe(error), _FILTER_CURE) from error
            cure = _CURES.get(error.errno or 0, _GENERAL_CURE)
            raise CannotIsolate(self._kinds, _describe(error), cure) from error

    def close(self) -> None:
        """Remove what no attempt needs any more."""
        for tree in self._trees:
            _prune(tree)
        self.scope.close()

    def group_for(self, attempt_id: str, claim: Claimed) -> str:
        """Name the group that a new attempt will have, or return "" if it will have none."""
        return str(self._path / limits.place(self._kinds, attempt_id, claim)) if self._kinds else ""

    def admit(self, record: AttemptRecord, cards: Collection[PhysicalGpu] = ()) -> None:
        """Take the claim from unclaimed work, and make the group that the record names."""
        if not self._kinds:
            return
        try:
            with self._lock:
                self._claims[record.attempt_id] = _claim_of(record)
                self._limit_pools()
            if record.group:
                own = devices.own_nodes(record.gpus, cards) if "gpus" in self._kinds else ()
                self._make_group(Path(record.group), _claim_of(record), own)
        except OSError as error:
            raise OSError(error.errno, _describe(error)) from error

    def release(self, record: AttemptRecord) -> None:
        """Remove the attempt's group, which is empty, and give its claim to unclaimed work."""
        try:
            with self._lock:
                if self._claims.pop(record.attempt_id, None) is not None and self._kinds:
                    self._limit_pools()
        except OSError as error:
            _log.warning("cannot give unclaimed work more room: %s", _describe(error))
        if record.group:
            _remove(Path(record.group))
        for tree in self._trees - {self._path}:
            _prune(tree)

    @contextlib.contextmanager
    def trial_group(self, own: Collection[DeviceNode] = ()) -> Iterator[Path]:
        """Make a group like that of an attempt whose GPUs have these nodes, and then remove it."""
        group = self._path / _TRIAL
        _remove(group)
        try:
            self._make_group(group, Claimed(cpu_milli=1000, memory_bytes=2**30), own)
            yield group
        finally:
            _remove(group)

    def _make_group(self, group: Path, claim: Claimed, own: Collection[DeviceNode]) -> None:
        cgroup.make(group)
        cgroup.write(group, limits.attempt_limits(self._kinds, claim, self._capacity))
        if "gpus" in self._kinds:
            _filter_devices(group, own)

    def _set_up(self) -> None:
        top = root.choose_root(self._kinds, self.scope)
        root.check_controllers(top, self._kinds)
        self._path = top / self._name
        self._trees.add(self._path)
        with contextlib.suppress(OSError):  # A full disk does not keep an agent from starting.
            write_private(self._trees_file, b"\n".join(map(os.fsencode, self._trees)))
        cgroup.make(self._path)
        if not (self._path / "cgroup.kill").exists():
            cause = f"Linux {os.uname().release} has no cgroup.kill"
            raise CannotIsolate(self._kinds, cause, "upgrade to Linux 5.14 or later")
        controllers = root.controllers_for(self._kinds)
        root.pass_down(top, controllers)
        self._capacity = self._measure()
        self._pools = {}
        for pool in limits.pool_limits(self._kinds, (), self._capacity):
            cgroup.make(self._path / pool)
            root.pass_down(self._path / pool, controllers)
        self._limit_pools()

    def _measure(self) -> NodeSize:
        counts_swap = (self._path / "memory.swap.max").exists()
        if "memory" in self._kinds and not counts_swap and host.has_swap():
            cause = "the kernel does not count each cgroup's use of swap"
            raise CannotIsolate(["memory"], cause, "boot with swapaccount=1, or turn swap off")
        kernel = Path("/proc/sys/kernel")
        most_tasks = [cgroup.read(kernel, "pid_max"), cgroup.read(kernel, "threads-max")]
        most_tasks += [cgroup.read(group, "pids.max") for group in self._path.parents]
        return NodeSize(
            cpu_milli=self._settings.cpu_milli or host.cpu_milli(),
            memory_bytes=self._settings.memory_bytes or host.memory_bytes(),
            machine_memory_bytes=host.memory_bytes(),
            tasks=min(int(most) for most in most_tasks if most.isdecimal()),
            counts_swap=counts_swap,
        )

    def _limit_pools(self) -> None:
        """A lower memory.max returns once the kernel has reclaimed or killed enough to meet it."""
        wanted = limits.pool_limits(self._kinds, self._claims.values(), self._capacity)
        for pool, values in wanted.items():
            if values != self._pools.get(pool):
                self._pools.pop(pool, None)
                cgroup.write(self._path / pool, values)
                self._pools[pool] = values

    def _try_a_group(self) -> None:
        with (
            self.trial_group() as group,
            subprocess.Popen(["/bin/sh"], stdin=subprocess.PIPE) as child,
        ):
            cgroup.write(group, {"cgroup.procs": child.pid})


def _filter_devices(group: Path, own: Collection[DeviceNode]) -> None:
    rules = devices.rules_for(own)
    try:
        device_filter.attach(group, rules)
    except OSError as error:
        cause = f"the kernel refuses a device filter ({error.strerror})"
        raise _FilterRefused(error.errno, cause) from error


def _claim_of(record: AttemptRecord) -> Claimed:
    return Claimed(record.cpu_milli, record.memory_bytes)


def _describe(error: OSError) -> str:
    if error.filename:
        return f"{error.strerror} for the cgroup path {error.filename}"
    return error.strerror or str(error)


def _split(pool: Path) -> tuple[list[Path], list[Path]]:
    """Return the pools in and including this one, deepest first, and the other groups in them."""
    pools, others = [], []
    with contextlib.suppress(OSError):
        for child in filter(Path.is_dir, pool.iterdir()):
            inner = _split(child) if child.name in limits.POOLS else ([], [child])
            pools += inner[0]
            others += inner[1]
    return [*pools, pool], others


def _sweep(tree: Path, keep: Collection[Path]) -> None:
    for group in _split(tree)[1]:
        if group not in keep:
            _remove(group)
    _prune(tree)


def _prune(tree: Path) -> None:
    """Remove the tree if it holds no attempt's group."""
    pools, others = _split(tree)
    with contextlib.suppress(OSError):
        for pool in () if others else pools:
            pool.rmdir()


def _remove(group: Path) -> None:
    """Kill what is in the group, and remove it. One that stays is tried again at the next start."""
    deadline = time.monotonic() + _SWEEP_SECONDS
    try:
        while cgroup.is_populated(group) and time.monotonic() < deadline:
            cgroup.kill(group)
            time.sleep(0.01)
        cgroup.remove(group)
    except OSError as error:
        _log.warning("cannot remove the cgroup %s: %s", group, error.strerror)
