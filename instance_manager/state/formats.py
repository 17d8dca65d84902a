"""Which records an earlier release would misread, and so raise the store's format."""

from collections.abc import Iterable
from typing import Final

from gim_storage import Write
from gim_storage.formats import NEWEST_FORMAT, raise_format
from instance_manager.common.capabilities import server_capabilities_for
from instance_manager.v1.workload_pb2 import Workload, WorkloadSpec

_FORMAT_2: Final = (raise_format(2),)
_FORMAT_3: Final = (raise_format(3),)
# An earlier server would revoke a member's tokens, and leave their keys.
FORMAT_FOR_API_KEYS: Final = _FORMAT_3
# The capabilities of specs that a server of an earlier format has. All others need the newest.
_EARLIER_FORMATS: Final = dict.fromkeys(
    ("min-gpu-memory", "named-resources", "node-names", "site-defaults", "workload-labels"), 2
)


def format_for_specs(specs: Iterable[WorkloadSpec]) -> tuple[Write, ...]:
    """What must be committed together with these specs."""
    needed = {name for spec in specs for name in server_capabilities_for(spec)}
    formats = [_EARLIER_FORMATS.get(name, NEWEST_FORMAT) for name in needed]
    return (raise_format(max(formats)),) if formats else ()


def format_for_edit(workload: Workload) -> tuple[Write, ...]:
    """What must be committed together with a caller's change to this workload."""
    if any(replica.requeued_by for replica in workload.replicas[:]):
        return _FORMAT_3
    is_changed = any(
        replica.killed or replica.HasField("changed_time_limit_seconds")
        for replica in workload.replicas[:]
    )
    return format_for_specs([workload.spec]) or (_FORMAT_2 if is_changed else ())
