"""What an operator chooses about an agent."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from instance_manager.common.units import GIB, MIB

ISOLATION_KINDS: Final = ("gpus", "memory", "cpus")


@dataclass(frozen=True)
class AgentSettings:
    """The configuration of one agent. Most fields are set by the flags of `gim agent`."""

    data_dir: Path
    credentials: Path
    # Default: the host name.
    name: str = ""
    # GPUs declared in place of NVML's: "H100:8", "A100:1,L40S:1", "A10:2:24G", or "none".
    fake_gpus: str = ""
    pool: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    # Where other machines reach this one. Default: the local address that faces the server.
    address: str = ""
    # An agent that is not root runs all work as itself. This lets it take non-admins' work too.
    allow_users: bool = False
    # Kept free on each GPU, beyond the driver's own reserve.
    gpu_reserve_bytes: int = 0
    # GPUs that are not offered, by index or UUID.
    exclude_gpus: tuple[str, ...] = ()
    # Programs, such as Xorg, that do not make a GPU count as taken.
    ignore_processes: tuple[str, ...] = ()
    # Searched for models, besides the Hugging Face cache.
    artifact_dirs: tuple[Path, ...] = ()
    # The most output kept for one attempt. The oldest is dropped first.
    log_cap_bytes: int = 64 * MIB
    # Offered in place of what is detected.
    cpu_milli: int | None = None
    memory_bytes: int | None = None
    # The time between readings of the driver, and how long one may take.
    probe_seconds: float = 5.0
    probe_deadline_seconds: float = 30.0
    # Xids that never, or always, quarantine a GPU, whatever NVIDIA's catalog says.
    ignore_xids: tuple[int, ...] = ()
    quarantine_xids: tuple[int, ...] = ()
    # Work reaches the GPUs through MPS, so those in exclusive-process mode can still be shared.
    mps: bool = False
    # How many it has of each named resource, such as {"fpga": 2}.
    resources: Mapping[str, int] = field(default_factory=dict)
    # The claims to enforce, out of ISOLATION_KINDS.
    isolate: tuple[str, ...] = ()
    # The program that runs containers. Default: `apptainer`, if it is on PATH.
    apptainer: Path | None = None
    # Containers may mount these paths, and whatever is beneath them.
    allowed_mounts: tuple[Path, ...] = ()
    # No container sees these, nor `data_dir` and `credentials`.
    private_paths: tuple[Path, ...] = ()
    # The most that cached images may take of the disk.
    image_cache_bytes: int = 50 * GIB
    # Registries, as HOST or HOST:PORT, that may be reached without TLS.
    insecure_registries: tuple[str, ...] = ()
    # Where attempts' scratch folders are made. Default: the temporary directory.
    scratch_dir: Path | None = None
    # The most that cached uploads may take of the disk.
    upload_cache_bytes: int = 10 * GIB

    @property
    def node_name(self) -> str:
        return self.name or socket.gethostname()
