"""The keywords of `submit` and its kin, for type checkers. request/ reads and checks them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypedDict

from instance_manager.v1.workload_pb2 import Workload

# A workload, its id, or its name.
Reference = Workload | str | int
# A number, or text with a unit, such as "2h" or "16GiB".
_Amount = str | float


class RunOptions(TypedDict, total=False):
    """The keywords of `run`, which has an `output` of its own."""

    kind: Literal["job", "service"] | None
    name: str | None
    gpus: _Amount | None
    gpu_memory: _Amount | None
    min_gpu_memory: _Amount | None
    gpu_uuids: Sequence[str] | None
    mix_gpu_models: bool | None
    layers: int | None
    min_gpu_layers: int | None
    cpus: _Amount | None
    memory: _Amount | None
    resources: Mapping[str, int] | Sequence[str] | None
    nodes: int | None
    exclusive: bool | None
    lead_only: bool | None
    replicas: int | None
    min_replicas: int | None
    max_replicas_per_node: int | None
    pool: str | None
    node_labels: Mapping[str, str] | None
    node: Sequence[str] | None
    exclude: Sequence[str] | None
    artifact: str | None
    draft_artifact: str | None
    time: _Amount | None
    warn_signal: str | None
    grace: _Amount | None
    retries: int | None
    priority: int | None
    project: str | None
    labels: Mapping[str, str] | Sequence[str] | None
    preemptible: bool | None
    hold: bool | None
    start: str | None
    after: Reference | Sequence[Reference] | None
    after_any: Reference | Sequence[Reference] | None
    after_failure: Reference | Sequence[Reference] | None
    singleton: bool | None
    array: str | int | Sequence[str | int] | None
    wait_for_nodes: bool | None
    strategy: str | None
    port: bool | None
    readiness: str | None
    serves: Sequence[str] | None
    callers: Sequence[str] | None
    public: bool | None
    drain_timeout: _Amount | None
    autoscale: Mapping[str, _Amount] | None
    gpu_indexes: bool | None
    rendezvous_port: bool | None
    job_token: bool | None
    image: str | None
    mount: Sequence[str] | None
    upload: str | Path | None
    keep: str | Path | Sequence[str | Path] | None
    interactive: bool | None
    tty: bool | None
    detach_timeout: _Amount | None
    working_dir: str | Path | None
    error: str | Path | None
    truncate: bool | None
    env: Mapping[str, str | None] | Sequence[str] | None
    inherit_env: bool | None


class WorkloadOptions(RunOptions, total=False):
    """The keys of a workload file, apart from `command`. None is the same as leaving one out."""

    output: str | Path | None


class WorkloadOverrides(WorkloadOptions, total=False):
    """The keys of a workload file, as `apply` overrides them."""

    command: Sequence[str] | None
