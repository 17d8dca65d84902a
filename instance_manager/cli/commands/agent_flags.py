"""Turning the flags of `up`, `agent` and `doctor` into an agent's settings."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from instance_manager.agent.settings import ISOLATION_KINDS, AgentSettings
from instance_manager.cli.commands.arguments import parse_pairs
from instance_manager.common.amounts import parse_resources
from instance_manager.common.errors import InvalidInput
from instance_manager.common.fake_gpus import fake_gpus
from instance_manager.common.images.reference import is_registry
from instance_manager.common.paths import data_folder, full_path
from instance_manager.common.units import MIB, parse_duration, parse_milli, parse_size


def agent_settings(
    data_dir: Path | None, credentials: Path | None, flags: Mapping[str, Any]
) -> AgentSettings:
    """Parse and check the flags, so that a mistake is refused before anything has started."""
    if flags["fake_gpus"]:
        fake_gpus(flags["fake_gpus"], "")
    home = data_folder(data_dir)
    settings = AgentSettings(
        home / "agent",
        credentials or home / "agent.yaml",
        name=flags["name"],
        fake_gpus=flags["fake_gpus"],
        pool=flags["pool"],
        labels=parse_pairs(flags["label"], "--label"),
        address=flags["address"],
        allow_users=flags["allow_users"],
        gpu_reserve_bytes=parse_size(flags["gpu_reserve"]),
        exclude_gpus=_split(flags["exclude_gpu"]),
        ignore_processes=_split(flags["ignore_process"]),
        artifact_dirs=tuple(full_path(path) for path in flags["artifact_dir"] or ()),
        log_cap_bytes=parse_size(flags["log_cap"]),
        cpu_milli=parse_milli(flags["cpus"]) if flags["cpus"] else None,
        memory_bytes=parse_size(flags["memory"]) if flags["memory"] else None,
        resources=parse_resources(flags["resource"] or ()),
        probe_seconds=parse_duration(flags["probe_every"]),
        ignore_xids=_xids(flags["ignore_xid"], "--ignore-xid"),
        quarantine_xids=_xids(flags["quarantine_xid"], "--quarantine-xid"),
        mps=flags["mps"],
        image_cache_bytes=parse_size(flags["image_cache"]),
        scratch_dir=flags["scratch_dir"] and full_path(flags["scratch_dir"]),
        upload_cache_bytes=parse_size(flags["upload_cache"]),
        insecure_registries=_split(flags["insecure_registry"]),
        isolate=_isolation(flags["isolate"]),
        apptainer=flags["apptainer"] and full_path(flags["apptainer"]),
        private_paths=(home,),  # A server may keep its store and tokens there.
        allowed_mounts=tuple(full_path(path) for path in flags["allow_mount"] or ()),
    )
    if both := set(settings.ignore_xids) & set(settings.quarantine_xids):
        raise InvalidInput(f"Xid {min(both)} is in --ignore-xid and --quarantine-xid; choose one")
    if settings.log_cap_bytes < MIB:
        raise InvalidInput("--log-cap is under 1M; raise it")
    if not settings.image_cache_bytes:
        raise InvalidInput("--image-cache is zero; write a size such as 50G")
    if not all(map(is_registry, settings.insecure_registries)):
        raise InvalidInput("--insecure-registry takes a HOST or HOST:PORT, with no http://")
    if not settings.probe_seconds:
        raise InvalidInput("--probe-every is zero; write a time such as 5s")
    return settings


def _isolation(entries: list[str] | None) -> tuple[str, ...]:
    for word in (words := _split(entries)):
        if word not in (*ISOLATION_KINDS, "all"):
            raise InvalidInput(
                f"--isolate has no {word!r}; write any of {','.join(ISOLATION_KINDS)}, or all"
            )
    return tuple(kind for kind in ISOLATION_KINDS if kind in words or "all" in words)


def _xids(entries: list[str] | None, flag: str) -> tuple[int, ...]:
    for word in (words := _split(entries)):
        if not re.fullmatch(r"[0-9]{1,9}", word):
            raise InvalidInput(f"{word!r} is not an Xid; write numbers, as in {flag} 63,92")
    return tuple(map(int, words))


def _split(entries: list[str] | None) -> tuple[str, ...]:
    return tuple(word.strip() for entry in entries or () for word in entry.split(","))
