"""The `defaults` and `max_time` that the config file's `queue` and each of its pools may have."""

from typing import Annotated

from pydantic import Field

from instance_manager.common.yaml_files.models import Duration, Milli, Size, StrictModel
from instance_manager.scheduler.queue.policy import Terms
from instance_manager.state.limits.maxima import MAX_AMOUNT, MAX_GPUS_PER_NODE, MAX_SECONDS
from instance_manager.v1.workload_pb2 import SiteSettings

_PerGpu = Field(le=MAX_AMOUNT // MAX_GPUS_PER_NODE)
_TimeLimit = Annotated[Duration, Field(le=MAX_SECONDS)]


class DefaultsSection(StrictModel):
    """What a workload gets for the options that it leaves out."""

    cpus_per_gpu: Annotated[Milli, _PerGpu] = 0
    memory_per_gpu: Annotated[Size, _PerGpu] = 0
    time: _TimeLimit = 0
    gpu_indexes: bool = False
    rendezvous_port: bool = False


class TermsSection(StrictModel):
    """The keys that `queue` and a pool share. As elsewhere, a time of 0 is no limit."""

    defaults: DefaultsSection = DefaultsSection()
    max_time: _TimeLimit = 0

    def check_time(self, site: "TermsSection", where: str) -> None:
        if 0 < self.to_terms(site).max_time < self.defaults.time:
            raise ValueError(f"{where}: `defaults.time` is above `max_time`; lower it")

    def has_terms(self) -> bool:
        return not self.model_fields_set.isdisjoint(TermsSection.model_fields)

    def to_terms(self, site: "TermsSection") -> Terms:
        """Each key that this section leaves out is taken from the site's."""
        own = self.defaults.model_dump(exclude_unset=True)
        defaults = site.defaults.model_copy(update=own)
        max_time = (self if "max_time" in self.model_fields_set else site).max_time
        return Terms(
            SiteSettings.Defaults(
                cpu_milli_per_gpu=defaults.cpus_per_gpu,
                memory_bytes_per_gpu=defaults.memory_per_gpu,
                time_limit_seconds=min(filter(None, (defaults.time, max_time)), default=0),
                gpu_indexes=defaults.gpu_indexes,
                rendezvous_port=defaults.rendezvous_port,
            ),
            max_time,
        )
