"""Everything outside the agent's memory that its attempts depend on."""

import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from instance_manager.agent.attempts.collect import CollectStep
from instance_manager.agent.attempts.prepare import PrepareStep
from instance_manager.agent.containers.apptainer import Apptainer
from instance_manager.agent.isolation.tree import Tree
from instance_manager.agent.node_health import NodeHealth
from instance_manager.agent.runtime import exec_spec, readiness
from instance_manager.agent.runtime.driver import Driver
from instance_manager.agent.runtime.state_dir import AttemptRecord, StateDir
from instance_manager.agent.runtime.supervisor_protocol import ExecSpec
from instance_manager.agent.runtime.usage_totals import UsageTotals
from instance_manager.agent.settings import AgentSettings
from instance_manager.common import procfs
from instance_manager.v1.agent_pb2 import Assignment
from instance_manager.v1.node_pb2 import Gpu

_BuildExecSpec = Callable[
    [Assignment, AttemptRecord, Path, Mapping[str, int], AgentSettings, Iterable[Gpu]], ExecSpec
]


class _AgentClock(Protocol):
    def time(self) -> float: ...
    def monotonic(self) -> float: ...


@dataclass(frozen=True)
class AttemptDependencies:
    """The processes, disk, clock and network as the code in this package reaches them.

    The defaults are the real ones. The simulation replaces every field.
    """

    driver: Driver
    state_dir: StateDir
    health: NodeHealth
    # See InventoryMonitor.cuda_setup_fault.
    cuda_setup_fault: Callable[[Collection[str]], Awaitable[str]]
    # None where there are no cgroups, as in the simulation.
    tree: Tree | None = None
    apptainer: Apptainer | None = None
    clock: _AgentClock = time
    prepare_steps: Sequence[PrepareStep] = ()
    collect_step: CollectStep | None = None
    # See UsageSampler.totals.
    usage_totals: Callable[[str], UsageTotals | None] = lambda attempt_id: None
    boot_id: str = field(default_factory=procfs.boot_id)
    free_ports: Callable[[int, Collection[int]], list[int]] = exec_spec.free_ports
    build_exec_spec: _BuildExecSpec = exec_spec.build_exec_spec
    poll_readiness: Callable[[str, int, str], AsyncIterator[str]] = readiness.poll_readiness
