"""gim, a GPU instance manager. The names in `__all__` are the public API; the rest may change.

Each name loads on first use, so that a program which only wants the store never imports gRPC or
NumPy.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from instance_manager.client.client import Client
    from instance_manager.common.errors import (
        AlreadyExists,
        GimError,
        InvalidInput,
        NotFound,
        PermissionDenied,
        Unauthenticated,
        Unavailable,
        WrongState,
    )
    from instance_manager.v1.instance_pb2 import Instance
    from instance_manager.v1.workload_pb2 import Workload
    from storage import (
        InMemoryStorage,
        RedisStorage,
        Storage,
        StorageError,
        StoreStatus,
        VersionedValue,
        open_storage,
    )

__all__ = [
    "AlreadyExists",
    "Client",
    "GimError",
    "InMemoryStorage",
    "Instance",
    "InvalidInput",
    "NotFound",
    "PermissionDenied",
    "RedisStorage",
    "Storage",
    "StorageError",
    "StoreStatus",
    "Unauthenticated",
    "Unavailable",
    "VersionedValue",
    "Workload",
    "WrongState",
    "open_storage",
]

# Searched in order, so the modules that are slow to import come last.
_HOMES = (
    "instance_manager.common.errors",
    "storage",
    "instance_manager.v1.instance_pb2",
    "instance_manager.v1.workload_pb2",
    "instance_manager.client.client",
)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for home in _HOMES if name in __all__ else ():
            if found := getattr(importlib.import_module(home), name, None):
                globals()[name] = found
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
