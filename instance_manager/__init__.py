"""gim, a GPU instance manager. The names in `__all__` are the public API; the rest may change.

Each name loads on first use, so that a program which only wants the store never imports gRPC or
NumPy.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gim_storage import (
        InMemoryStorage,
        RedisStorage,
        SqliteStorage,
        Storage,
        StorageError,
        StoreStatus,
        VersionedValue,
        open_storage,
    )
    from instance_manager.agent.custom import open_channels
    from instance_manager.client.async_client import AsyncClient, AsyncLease
    from instance_manager.client.client import Client
    from instance_manager.client.gateway_link import GatewayLink
    from instance_manager.client.lease import Lease
    from instance_manager.client.options import WorkloadOptions
    from instance_manager.client.streams.durable import Task
    from instance_manager.client.watch import WatchUpdate
    from instance_manager.common.errors import (
        AlreadyExists,
        Conflict,
        GimError,
        InvalidInput,
        NotFound,
        PermissionDenied,
        Unauthenticated,
        Unavailable,
        WrongState,
    )
    from instance_manager.controller.embedded import Controller
    from instance_manager.providers.base import (
        Launch,
        LaunchRefused,
        Machine,
        NoCapacity,
        Provider,
        ProviderError,
    )
    from instance_manager.providers.cloud_init import cloud_init_script
    from instance_manager.providers.contract import check_provider
    from instance_manager.providers.redact import redact
    from instance_manager.scheduler.placement.scorer import Scorer
    from instance_manager.scheduler.placement.scoring import Maxima
    from instance_manager.scheduler.placement.user_filters import Filter
    from instance_manager.scheduler.placement.views import Candidate, Candidates
    from instance_manager.scheduler.scheduler import Scheduler
    from instance_manager.server.embedded import Server
    from instance_manager.state.instances.lifecycle import IllegalTransition
    from instance_manager.state.instances.manager import InstanceManager
    from instance_manager.state.instances.ray_autoscaler import ray_autoscaler
    from instance_manager.state.instances.storage import InstanceStorage
    from instance_manager.state.snapshot import Snapshot, SnapshotCache
    from instance_manager.v1.instance_pb2 import Instance, InstanceUpdateEvent
    from instance_manager.v1.workload_pb2 import Workload

__all__ = [
    "AlreadyExists",
    "AsyncClient",
    "AsyncLease",
    "Candidate",
    "Candidates",
    "Client",
    "Conflict",
    "Controller",
    "Filter",
    "GatewayLink",
    "GimError",
    "IllegalTransition",
    "InMemoryStorage",
    "Instance",
    "InstanceManager",
    "InstanceStorage",
    "InstanceUpdateEvent",
    "InvalidInput",
    "Launch",
    "LaunchRefused",
    "Lease",
    "Machine",
    "Maxima",
    "NoCapacity",
    "NotFound",
    "PermissionDenied",
    "Provider",
    "ProviderError",
    "RedisStorage",
    "Scheduler",
    "Scorer",
    "Server",
    "Snapshot",
    "SnapshotCache",
    "SqliteStorage",
    "Storage",
    "StorageError",
    "StoreStatus",
    "Task",
    "Unauthenticated",
    "Unavailable",
    "VersionedValue",
    "WatchUpdate",
    "Workload",
    "WorkloadOptions",
    "WrongState",
    "check_provider",
    "cloud_init_script",
    "open_channels",
    "open_storage",
    "ray_autoscaler",
    "redact",
]

# The names that are not found here come from `gim_storage`.
_HOMES = {
    ".common.errors": (
        "AlreadyExists",
        "Conflict",
        "GimError",
        "InvalidInput",
        "NotFound",
        "PermissionDenied",
        "Unauthenticated",
        "Unavailable",
        "WrongState",
    ),
    ".v1.instance_pb2": ("Instance", "InstanceUpdateEvent"),
    ".v1.workload_pb2": ("Workload",),
    ".state.instances.lifecycle": ("IllegalTransition",),
    ".state.instances.storage": ("InstanceStorage",),
    ".state.instances.manager": ("InstanceManager",),
    ".state.instances.ray_autoscaler": ("ray_autoscaler",),
    ".state.snapshot": ("Snapshot", "SnapshotCache"),
    ".scheduler.placement.views": ("Candidate", "Candidates"),
    ".scheduler.placement.user_filters": ("Filter",),
    ".scheduler.placement.scorer": ("Scorer",),
    ".scheduler.placement.scoring": ("Maxima",),
    ".scheduler.scheduler": ("Scheduler",),
    ".controller.embedded": ("Controller",),
    ".client.client": ("Client",),
    ".providers.base": (
        "Launch",
        "LaunchRefused",
        "Machine",
        "NoCapacity",
        "Provider",
        "ProviderError",
    ),
    ".providers.cloud_init": ("cloud_init_script",),
    ".providers.contract": ("check_provider",),
    ".providers.redact": ("redact",),
    ".client.async_client": ("AsyncClient", "AsyncLease"),
    ".client.options": ("WorkloadOptions",),
    ".client.streams.durable": ("Task",),
    ".client.watch": ("WatchUpdate",),
    ".client.gateway_link": ("GatewayLink",),
    ".client.lease": ("Lease",),
    ".server.embedded": ("Server",),
    ".agent.custom": ("open_channels",),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = next((home for home, names in _HOMES.items() if name in names), "gim_storage")
        globals()[name] = getattr(importlib.import_module(home, __name__), name)
        return globals()[name]
