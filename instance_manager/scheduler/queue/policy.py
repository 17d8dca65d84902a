"""How a team shares the fleet."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from instance_manager.v1.workload_pb2 import SiteSettings, Workload

EVERYONE: Final = "*"


class Quota(NamedTuple):
    """The most that one user or project may run at once."""

    gpu_milli: float = math.inf
    running_jobs: float = math.inf


class QuotaScope(NamedTuple):
    """A user, project or array, against which running work is counted."""

    kind: str  # user, project or array
    name: str
    # An array carries its own limit on members that run at once.
    limit: int = 0

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


def scopes_of(workload: Workload) -> tuple[QuotaScope, ...]:
    scopes = _scopes(workload.owner, workload.spec.project)
    if workload.array_limit:
        scopes += (QuotaScope("array", workload.array_id, workload.array_limit),)
    return scopes


@functools.lru_cache(maxsize=4096)
def _scopes(owner: str, project: str) -> tuple[QuotaScope, ...]:
    """Shared, as a long queue would otherwise hold a copy for each workload."""
    return (QuotaScope("user", owner), *[QuotaScope("project", project)] * bool(project))


class Terms(NamedTuple):
    """What the site, or one pool, gives work by default, and the longest that a job may ask for."""

    defaults: SiteSettings.Defaults = SiteSettings.Defaults()
    max_time: float = 0  # in seconds; 0 is no limit


@dataclass(frozen=True)
class QueuePolicy:
    """The queue's settings from the config: quotas, fair share and limits."""

    # By "user" or "project", then by name. EVERYONE stands for each one that is not named.
    quotas: Mapping[str, Mapping[str, Quota]] = field(default_factory=dict)
    max_user_priority: int = 100
    usage_half_life: float = 7 * 86_400
    keep_finished: float = 30 * 86_400
    max_waiting: int = 200_000  # for each user
    # The longest grace period of work that others wait for, in seconds.
    max_grace: float = math.inf
    terms: Terms = field(default_factory=Terms)
    # Of the pools that have their own, with the site's already merged in.
    pool_terms: Mapping[str, Terms] = field(default_factory=dict)
    # Work whose GPUs have been idle for so many seconds is flagged. 0 means never.
    flag_idle_after: float = 30 * 60

    def terms_of(self, pool: str) -> Terms:
        return self.pool_terms.get(pool, self.terms)

    def quota_of(self, scope: QuotaScope) -> Quota | None:
        if scope.limit:
            return Quota(running_jobs=scope.limit)
        named = self.quotas.get(scope.kind)
        return named.get(scope.name) or named.get(EVERYONE) if named else None
