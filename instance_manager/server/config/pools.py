"""The parts of the config file that are about machines."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from instance_manager.common.amounts import parse_resources
from instance_manager.common.fake_gpus import fake_gpus
from instance_manager.common.yaml_files.models import Duration, Milli, Size, StrictModel
from instance_manager.providers.registry import NO_PROVIDERS, make_provider
from instance_manager.reconciler.config import FleetConfig, Pool, Timeouts
from instance_manager.server.config.defaults import TermsSection
from instance_manager.state.limits.maxima import MAX_AMOUNT
from instance_manager.v1.instance_pb2 import LaunchSettings

MAX_MACHINES = 100_000

_Machines = Annotated[int, Field(ge=0, le=MAX_MACHINES)]
_Money = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_FIXED_POOL_KEYS = frozenset({"name", "stop_over_claim", *TermsSection.model_fields})


class PoolSection(TermsSection):
    """One entry of `pools` in the config file."""

    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$")
    stop_over_claim: bool = False
    provider: str = ""
    settings: Mapping[str, Any] = {}
    gpus: str = ""
    cpus: Annotated[Milli, Field(le=MAX_AMOUNT)] = 0
    memory: Annotated[Size, Field(le=MAX_AMOUNT)] = 0
    resources: Annotated[Mapping[str, int], BeforeValidator(lambda v: parse_resources(v))] = {}
    labels: Mapping[Annotated[str, Field(pattern=r"^[^=]+$")], str] = {}
    min_machines: _Machines = 0
    max_machines: _Machines = 0
    idle_timeout: Duration = 300
    price_per_hour: _Money = 0

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        """The context holds the providers of a program that embeds the server."""
        if not self.provider:
            if extra := sorted(self.model_fields_set - _FIXED_POOL_KEYS):
                raise ValueError(f"`{extra[0]}` needs a `provider`; add one, or remove the key")
            return self
        if "max_machines" not in self.model_fields_set:
            raise ValueError("`max_machines` is missing; a pool with a provider needs a maximum")
        if self.min_machines > self.max_machines:
            raise ValueError("`min_machines` is above `max_machines`; lower it")
        fake_gpus(self.gpus or "none", "")
        make_provider(
            self.provider, self.settings, "checking", Path(), info.context or NO_PROVIDERS
        )
        return self

    def to_pool(self) -> Pool:
        gpus = fake_gpus(self.gpus or "none", "")
        launch = LaunchSettings(
            provider=self.provider,
            provider_settings_json=json.dumps(self.settings, sort_keys=True),
            gpus=self.gpus if gpus else "",
            gpu_count=len(gpus),
            cpu_milli=self.cpus,
            memory_bytes=self.memory,
            named_resources=self.resources,
            labels=self.labels,
            price_per_hour=self.price_per_hour,
        )
        return Pool(self.name, launch, self.min_machines, self.max_machines, self.idle_timeout)


class LimitsSection(StrictModel):
    """The config file's `limits`, which cap the launched machines of all pools together."""

    machines: Annotated[float, Field(ge=0)] = math.inf
    gpus: Annotated[float, Field(ge=0)] = math.inf
    cost_per_hour: Annotated[float, Field(ge=0)] = math.inf
    launches_at_once: Annotated[int, Field(ge=1, le=1_000)] = FleetConfig.launches_at_once
    replacements_at_once: Annotated[int, Field(ge=1)] = FleetConfig.replacements_at_once


_Positive = Annotated[Duration, Field(gt=0)]


class TimeoutsSection(StrictModel):
    """The config file's `timeouts` for launched machines. `Timeouts` explains each."""

    launch: _Positive = Timeouts.launch
    join: _Positive = Timeouts.join
    gpus: _Positive = Timeouts.gpus
    listing_lag: _Positive = Timeouts.listing_lag
    vanished: _Positive = Timeouts.vanished
    lost: _Positive = Timeouts.lost
    move: _Positive = Timeouts.move
    drain: _Positive = Timeouts.drain
    collect: _Positive = Timeouts.collect
    terminate: _Positive = Timeouts.terminate
    retention: _Positive = Timeouts.retention
