"""The server's config file."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, model_validator

from instance_manager.common.channels import split_address
from instance_manager.common.errors import InvalidInput
from instance_manager.common.yaml_files.models import Duration, StrictModel, validated
from instance_manager.common.yaml_files.reading import read_documents
from instance_manager.controller.loop import LOST_AFTER_SECONDS, NOT_READY_AFTER_SECONDS
from instance_manager.reconciler.config import FleetConfig, FleetSize, Timeouts
from instance_manager.scheduler.placement.scoring import Maxima
from instance_manager.server.config.files import FilesSection
from instance_manager.server.config.given import Given
from instance_manager.server.config.logs import LogsSection
from instance_manager.server.config.plugins import installed_filters, installed_scoring_keys
from instance_manager.server.config.pools import LimitsSection, PoolSection, TimeoutsSection
from instance_manager.server.config.queue import QueueSection


class TlsFiles(StrictModel):
    """PEM files. Without `ca`, clients trust their system's authorities."""

    certificate: Path
    key: Path
    ca: Path | None = None


_Maximum = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class ScoringSection(StrictModel):
    """The config file's `scoring`: the most points that each scorer can give."""

    # The other keys are those of installed scorers.
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Maximum]

    placement: _Maximum = Maxima.placement
    locality: _Maximum = Maxima.locality
    scale_down_status: _Maximum = Maxima.scale_down_status
    scale_down_offload: _Maximum = Maxima.scale_down_offload
    scale_down_placement: _Maximum = Maxima.scale_down_placement
    scale_down_total: Annotated[_Maximum, Field(gt=0)] | None = Maxima.scale_down_total

    @classmethod
    def more_keys(cls) -> set[str]:
        return installed_scoring_keys()

    def built_in(self) -> Maxima:
        return Maxima(**self.model_dump(exclude=set(self.installed())))

    def installed(self) -> dict[str, float]:
        return self.__pydantic_extra__


class Config(StrictModel):
    """The whole of the server's config file."""

    # The addresses written into the credentials files. Default: worked out from --listen.
    advertise: tuple[str, ...] = ()
    tls: TlsFiles | None = None
    not_ready_after: Duration = Field(NOT_READY_AFTER_SECONDS, gt=0)
    lost_after: Duration = Field(LOST_AFTER_SECONDS, gt=0)
    scoring: ScoringSection = ScoringSection.model_validate({})
    filters: tuple[str, ...] = ()  # the installed ones to use, in order
    pools: tuple[PoolSection, ...] = ()
    queue: QueueSection = QueueSection()
    limits: LimitsSection = LimitsSection()
    timeouts: TimeoutsSection = TimeoutsSection()
    files: FilesSection = FilesSection()
    logs: LogsSection = LogsSection()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for address in self.advertise:
            split_address(address)
        if self.lost_after < self.not_ready_after:
            raise ValueError("`lost_after` is shorter than `not_ready_after`; lengthen it")
        for name in self.filters:
            if name not in (known := installed_filters()):
                hint = f"use one of {', '.join(sorted(known))}, or " * bool(known)
                raise ValueError(f"there is no filter {name!r}; {hint}install its plug-in")
        names = [pool.name for pool in self.pools]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two pools are named {repeated[0]}; rename one")
        self.queue.check_time(self.queue, "queue")
        for pool in self.pools:
            pool.check_time(self.queue, f"pool {pool.name}")
        return self

    def fleet(self) -> FleetConfig:
        limits = self.limits
        return FleetConfig(
            {pool.name: pool.to_pool() for pool in self.pools if pool.provider},
            frozenset(pool.name for pool in self.pools if not pool.provider),
            frozenset(pool.name for pool in self.pools if pool.stop_over_claim),
            FleetSize(limits.machines, limits.gpus, limits.cost_per_hour),
            limits.launches_at_once,
            limits.replacements_at_once,
            Timeouts(**self.timeouts.model_dump()),
            self.queue.to_policy(self.pools),
        )


def read_config(path: Path | None) -> Any:
    """The file's content, not yet checked. It is empty if there is no file."""
    documents = read_documents(path) if path else []
    if len(documents) > 1:
        raise InvalidInput(f"{path} holds several documents; join them into one")
    return documents[0] if documents else {}


def checked_config(content: Any, path: Path | None, given: Given) -> Config:
    """The file's config, with the given pools after its own."""
    config = validated(Config, content, str(path), given.providers)
    if not given.pools:
        return config
    # Each is checked alone first, so that its errors do not blame the file.
    for number, pool in enumerate(given.pools):
        validated(PoolSection, pool, f"pools.{number}", given.providers)
    both = {**content, "pools": [*content.get("pools", ()), *given.pools]}
    return validated(
        Config, both, f"{path} with the program's pools" if path else "", given.providers
    )
