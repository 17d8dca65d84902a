"""The keys of a workload, with the type, the default and the rules of each."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Final, Literal, NamedTuple

from instance_manager.client.request import values
from instance_manager.client.request.values import Array, Gpus
from instance_manager.common.errors import InvalidInput
from instance_manager.common.images.reference import parse_image
from instance_manager.common.units import parse_duration, parse_milli, parse_moment, parse_size
from instance_manager.common.workloads.signals import parse_warn_signal
from instance_manager.common.yaml_files.records import (
    REQUIRED,
    CheckedBy,
    ParsedBy,
    read_record,
    type_of,
)
from instance_manager.v1.workload_pb2 import Mount, Readiness, WarnSignal

_INT32_END: Final = 2**31


def _require(holds: object, expected: str) -> None:
    if not holds:
        raise ValueError(f"input should be {expected}")


def _check_count(count: int, least: int = 0) -> None:
    _require(count < _INT32_END, f"less than {_INT32_END}")
    _require(count >= least, f"greater than or equal to {least}")


def _check_priority(priority: int) -> None:
    _require(priority < _INT32_END, f"less than {_INT32_END}")
    _require(priority > -_INT32_END, f"greater than {-_INT32_END}")


def _check_target(target: float) -> None:
    _require(math.isfinite(target), "a finite number")
    _require(target > 0, "greater than 0")


def _check_not_empty(items: tuple[str, ...]) -> None:
    if not items:
        raise ValueError("value should have at least 1 item after validation, not 0")


_IS_DURATION: Final = ParsedBy(lambda value: parse_duration(str(value)))
_Duration = Annotated[float, _IS_DURATION]
_OptionalDuration = Annotated[float | None, _IS_DURATION]
_Size = Annotated[int, ParsedBy(lambda value: parse_size(str(value)))]
_Milli = Annotated[int, ParsedBy(lambda value: parse_milli(str(value)))]
_Count = Annotated[int, CheckedBy(_check_count)]
_OptionalCount = Annotated[int | None, CheckedBy(_check_count)]
_Names = Annotated[tuple[str, ...], ParsedBy(values.parse_names)]
_References = Annotated[tuple[str, ...], ParsedBy(values.parse_references)]


class AutoscaleRequest(NamedTuple):
    """The keys under `autoscale`."""

    min: _Count = 1
    max: _Count = REQUIRED
    target: Annotated[float, CheckedBy(_check_target)] = REQUIRED
    idle_after: _OptionalDuration = None


class WorkloadRequest(NamedTuple):
    """One workload as a user writes it. The keys are the flags' names in snake case."""

    kind: Annotated[Literal["job", "service"], ParsedBy(lambda v: str(v).lower())] = "job"
    name: str = ""
    command: Annotated[tuple[str, ...], ParsedBy(values.parse_command)] = ()
    gpus: Annotated[Gpus, ParsedBy(values.parse_gpus)] = Gpus()
    gpu_memory: _Size = 0
    min_gpu_memory: _Size = 0
    gpu_uuids: Annotated[tuple[str, ...], ParsedBy(values.comma_separated)] = ()
    mix_gpu_models: bool = False
    layers: _Count = 0
    min_gpu_layers: _OptionalCount = None
    cpus: _Milli = 0
    memory: _Size = 0
    resources: Annotated[Mapping[str, int], ParsedBy(values.parse_part_resources)] = {}
    nodes: Annotated[int, CheckedBy(lambda count: _check_count(count, least=1))] = 1
    exclusive: bool = False
    lead_only: bool = False
    replicas: _OptionalCount = None
    min_replicas: _Count = 0
    max_replicas_per_node: _Count = 0
    pool: str = ""
    node_labels: Mapping[str, str] = {}
    node: Annotated[_Names, CheckedBy(_check_not_empty)] = ()
    exclude: _Names = ()
    artifact: str = ""
    draft_artifact: str = ""
    time: _Duration = 0
    warn_signal: Annotated[WarnSignal | None, ParsedBy(parse_warn_signal)] = None
    grace: _OptionalDuration = None
    retries: _Count = 0
    priority: Annotated[int, CheckedBy(_check_priority)] = 0
    project: str = ""
    labels: Annotated[Mapping[str, str], ParsedBy(values.parse_labels)] = {}
    preemptible: bool = False
    hold: bool = False
    start: Annotated[float, ParsedBy(lambda value: parse_moment(str(value)))] = 0
    after: _References = ()
    after_any: _References = ()
    after_failure: _References = ()
    singleton: bool = False
    array: Annotated[Array, ParsedBy(values.parse_array)] = Array()
    wait_for_nodes: bool = False
    strategy: str = ""
    port: bool = False
    readiness: Annotated[Readiness | None, ParsedBy(values.parse_readiness)] = None
    serves: _Names = ()
    callers: _Names = ()
    public: bool = False
    drain_timeout: _OptionalDuration = None
    autoscale: AutoscaleRequest | None = None
    gpu_indexes: bool = False
    rendezvous_port: bool = False
    job_token: bool = False
    image: Annotated[str, CheckedBy(parse_image)] = ""
    mount: Annotated[tuple[Mount, ...], ParsedBy(values.parse_mounts)] = ()
    upload: Annotated[Path | None, ParsedBy(values.parse_folder)] = None
    keep: Annotated[tuple[str, ...], ParsedBy(values.parse_kept_paths)] = ()
    interactive: bool = False
    tty: bool = False
    detach_timeout: _Duration = 3600
    working_dir: Path | None = None
    output: Path | None = None
    error: Path | None = None
    truncate: bool = False
    env: Annotated[Mapping[str, str], ParsedBy(values.parse_variables)] = {}
    inherit_env: bool = True


def read_request(content: Any) -> WorkloadRequest:
    """Raises InvalidInput, which names the first key that is wrong."""
    # An empty item would be dropped, and the workload would run without what it stood for.
    for key, value in content.items() if isinstance(content, dict) else ():
        is_list = type_of(WorkloadRequest.__annotations__.get(key)) == tuple[str, ...]
        if is_list and key != "command" and value and values.has_empty_item(value):
            raise InvalidInput(f"{key!r} has an empty item; give it a value or remove it")
    request: WorkloadRequest = read_record(WorkloadRequest, content)
    return request
