"""The part of the config file that is about sharing the fleet."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import Field

from instance_manager.common.yaml_files.models import Duration, Milli, StrictModel
from instance_manager.scheduler.queue.policy import QueuePolicy, Quota
from instance_manager.server.config.defaults import TermsSection
from instance_manager.server.config.pools import PoolSection


class QuotaSection(StrictModel):
    """One user's or project's quota in the config file."""

    gpus: Milli | None = None
    running_jobs: Annotated[int, Field(ge=0)] | None = None

    def to_quota(self) -> Quota:
        return Quota(
            *(math.inf if most is None else most for most in (self.gpus, self.running_jobs))
        )


class QueueSection(TermsSection):
    """The config file's `queue`: quotas, priorities, defaults and how long history is kept."""

    user_quotas: Mapping[str, QuotaSection] = {}
    project_quotas: Mapping[str, QuotaSection] = {}
    max_user_priority: int = QueuePolicy.max_user_priority
    usage_half_life: Annotated[Duration, Field(gt=0)] = QueuePolicy.usage_half_life
    # Long enough for whoever waits for a workload, or depends on it, to learn how it ended.
    keep_finished: Annotated[Duration, Field(ge=60)] = QueuePolicy.keep_finished
    max_waiting_per_user: Annotated[int, Field(ge=1)] = QueuePolicy.max_waiting
    max_grace: Duration = QueuePolicy.max_grace
    flag_idle_after: Duration = QueuePolicy.flag_idle_after

    def to_policy(self, pools: Iterable[PoolSection]) -> QueuePolicy:
        sections = {"user": self.user_quotas, "project": self.project_quotas}
        quotas = {
            kind: {name: section.to_quota() for name, section in named.items()}
            for kind, named in sections.items()
            if named
        }
        return QueuePolicy(
            quotas,
            self.max_user_priority,
            self.usage_half_life,
            self.keep_finished,
            self.max_waiting_per_user,
            self.max_grace,
            self.to_terms(self),
            {pool.name: pool.to_terms(self) for pool in pools if pool.has_terms()},
            self.flag_idle_after,
        )
