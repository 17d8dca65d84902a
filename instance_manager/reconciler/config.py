"""What the operator wants of the fleet."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from instance_manager.common.fake_gpus import fake_gpus, fake_parent
from instance_manager.providers.cloud import Shape
from instance_manager.scheduler.queue.policy import QueuePolicy
from instance_manager.state.tables import copy_of
from instance_manager.v1.instance_pb2 import Instance, LaunchSettings


class ProviderAccount(NamedTuple):
    """A provider together with its settings. Machines are listed once for each account."""

    provider: str
    settings_json: str


def account_of(launch: LaunchSettings) -> ProviderAccount:
    return ProviderAccount(launch.provider, launch.provider_settings_json)


class CloudFacts(NamedTuple):
    """What the server has found out about a pool, which the config file does not say."""

    # Why it may launch nothing.
    closed: str = ""
    shape: Shape | None = None
    # Its cloud is about to say what its machines have.
    awaits_shape: bool = False


@dataclass(frozen=True)
class Pool:
    """A group of identical machines that the autoscaler launches and terminates."""

    name: str
    launch: LaunchSettings
    min_machines: int
    max_machines: int
    idle_timeout: float
    facts: CloudFacts = field(default=CloudFacts(), kw_only=True)

    @cached_property
    def launch_hash(self) -> str:
        """A hash of the launch settings. Machines that have another are replaced, so the price
        and whatever the cloud has said are left out."""
        launch = copy_of(self.launch)
        launch.ClearField("price_per_hour")
        launch.gpu_count = len(fake_gpus(launch.gpus or "none", ""))
        return hashlib.sha256(launch.SerializeToString(deterministic=True)).hexdigest()[:16]

    @property
    def shape(self) -> Shape:
        """What a new machine is expected to offer. An amount that is not known is 0."""
        own = Shape(self.launch.gpus, self.launch.cpu_milli, self.launch.memory_bytes)
        if not (told := self.facts.shape):
            return own
        return Shape(
            # A cloud cannot know that a machine's set-up cuts its cards into slices.
            own.gpus if fake_parent(own.gpus) else told.gpus,
            min(own.cpu_milli or told.cpu_milli, told.cpu_milli),
            min(own.memory_bytes or told.memory_bytes, told.memory_bytes),
        )


def with_facts(pool: Pool, facts: CloudFacts) -> Pool:
    informed = replace(pool, launch=copy_of(pool.launch), facts=facts)
    informed.launch.gpu_count = len(fake_gpus(informed.shape.gpus or "none", ""))
    return informed


class FleetSize(NamedTuple):
    """An amount of machines, GPUs and cost. It can describe the fleet, one machine or a limit."""

    machines: float = 0
    gpus: float = 0
    cost_per_hour: float = 0

    def plus(self, other: "FleetSize", times: int = 1) -> "FleetSize":
        # Rounded, so that adding a price and subtracting it again gives exactly what was there.
        return FleetSize(*(round(a + b * times, 9) for a, b in zip(self, other, strict=True)))

    def exceeds(self, limit: "FleetSize") -> bool:
        return any(a > b for a, b in zip(self, limit, strict=True))

    def is_eased_by_losing(self, machine: "FleetSize", limit: "FleetSize") -> bool:
        """Whether the machine counts towards a limit that is exceeded."""
        return any(part and a > b for part, a, b in zip(machine, self, limit, strict=True))

    def room_for(self, machine: "FleetSize", limit: "FleetSize") -> float:
        """How many more such machines stay within the limit."""
        amounts = zip(self, machine, limit, strict=True)
        counts = [
            (most - now + 1e-9) // each for now, each, most in amounts if each and most < math.inf
        ]
        return max(0, min(counts, default=math.inf))


def size_of(launch: LaunchSettings) -> FleetSize:
    return FleetSize(1, launch.gpu_count, launch.price_per_hour)


def counted_size(instance: Instance) -> FleetSize:
    """What the instance adds to the fleet. One that is shutting down holds up no successor."""
    return FleetSize() if instance.shutting_down else size_of(instance.launch)


@dataclass(frozen=True)
class Timeouts:
    """How long the reconciler waits for each thing, in seconds."""

    # For a launch call to answer.
    launch: float = 600
    # For the agent of a new machine to join.
    join: float = 900
    # For all of a machine's GPUs to be usable, as a driver can come up late.
    gpus: float = 90
    # For a new machine to show up in the provider's listing.
    listing_lag: float = 300
    # How long a machine must be missing from the listing, its agent silent, to count as gone.
    vanished: float = 30
    # For a lost node to come back while its machine is still listed.
    lost: float = 600
    # For the services on a leaving machine to find room elsewhere, once nothing else is left.
    move: float = 600
    # For the jobs on a leaving machine to finish.
    drain: float = 7 * 86_400
    # For a node to make progress in storing kept files, and for a leaving machine to send its logs.
    collect: float = 600
    # For a terminated machine to leave the listing, before the call is made again.
    terminate: float = 300
    # How long the record of a machine that has gone is kept.
    retention: float = 86_400


@dataclass(frozen=True)
class FleetConfig:
    """The part of the server's config that the control loop uses. A reload replaces it whole."""

    # The pools that have a provider, in the order of the config file.
    pools: Mapping[str, Pool] = field(default_factory=dict)
    # The pools of machines that join by themselves.
    fixed_pools: frozenset[str] = frozenset()
    # The pools in which work is stopped if it uses more GPU memory than it claimed.
    strict_pools: frozenset[str] = frozenset()
    limits: FleetSize = FleetSize(math.inf, math.inf, math.inf)  # noqa: RUF009
    launches_at_once: int = 10
    replacements_at_once: int = 2
    timeouts: Timeouts = Timeouts()
    queue: QueuePolicy = field(default_factory=QueuePolicy)
