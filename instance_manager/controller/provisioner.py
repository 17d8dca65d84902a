"""The calls to providers. They follow from stored state, can be repeated, and never hold up the
loop: each runs in a thread of its own, and leaves its result for a later pass."""

import functools
import json
import logging
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Final

from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import GimError
from instance_manager.controller.audit import Listings
from instance_manager.controller.clouds import Clouds
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.commands.tokens import instance_token
from instance_manager.providers.base import Launch, LaunchRefused, Machine, Provider, ProviderError
from instance_manager.providers.cloud import Cloud, Throttled, TransientError
from instance_manager.providers.registry import make_provider
from instance_manager.reconciler.config import FleetConfig, ProviderAccount, account_of
from instance_manager.reconciler.instance_counts import InstanceCounts
from instance_manager.reconciler.observations import (
    CallResult,
    Listing,
    Observations,
    is_machine_of,
    listing_of,
)
from instance_manager.state.instances.lifecycle import ENDING, LEAVING, STARTING
from instance_manager.state.snapshot import Snapshot
from instance_manager.v1 import cluster_pb2
from instance_manager.v1.instance_pb2 import Instance

log = logging.getLogger(__name__)

# Between listings while machines come or go, and while none does.
_BUSY_SECONDS: Final = 2.0
_QUIET_SECONDS: Final = 10.0
_TERMINATIONS_AT_ONCE: Final = 16
# Before a terminate call is repeated, after a failure that usually passes.
_REPEAT_SECONDS: Final = 5.0

Spawn = Callable[[Callable[[], None]], None]


def in_a_thread(call: Callable[[], None]) -> None:
    # A daemon, since a call that is cut short is simply made again by the next server.
    threading.Thread(target=call, daemon=True).start()


def provider_folder(cluster: Cluster, own: Path) -> Path:
    """The folder in which providers keep their files.

    It is the first server's if we can write there, so that a standby on the same host finds the
    machines that the `local` provider has launched.
    """

    def decide(record: cluster_pb2.Cluster) -> None:
        record.provider_folder = record.provider_folder or os.fsencode(own)

    first = cluster.amend(decide).provider_folder
    return Path(os.fsdecode(first)) if os.access(first, os.W_OK) else own


class Provisioner:
    """Makes the launch, terminate and list calls that the instance records ask for.

    The results wait in `observations` for the reconciler's next pass. That method and `act` belong
    to the loop's thread.
    """

    def __init__(
        self,
        cluster: Cluster,
        data_dir: Path,
        server: Callable[[], Credentials],
        wake: Callable[[], None],
        spawn: Spawn = in_a_thread,
        make: Callable[..., Provider] = make_provider,
    ) -> None:
        """`server` says how a new machine reaches us; its token is replaced by the machine's."""
        self._cluster, self._data_dir, self._server = cluster, data_dir, server
        self._wake, self._spawn, self._make = wake, spawn, make
        self._providers: dict[ProviderAccount, Provider] = {}
        self._listings: dict[ProviderAccount, Listing] = {}
        self._listed_at: dict[ProviderAccount, float] = {}  # infinite while a listing is under way
        self._results: dict[str, CallResult] = {}
        self._called: dict[str, int] = {}  # the version that each instance's call was made for
        # The instances whose machines were in no listing when their terminate call was made.
        self._unlisted: set[str] = set()
        self.listing_errors: dict[ProviderAccount, str] = {}
        self.clouds = Clouds(self._provider, server, cluster.clock)

    def observations(self) -> Observations:
        return Observations(self._listings.copy(), self._results.copy())

    def act(self, snapshot: Snapshot, counts: InstanceCounts, config: FleetConfig) -> None:
        pending = counts.everywhere(Instance.REQUESTED, Instance.TERMINATING)
        instances = {key: snapshot.instances[key].value for key in pending}
        self._called = {
            key: version
            for key, version in self._called.items()
            if key in instances
            and instances[key].version == version
            and not self._is_due_again(instances[key])
        }
        for key in self._results.copy().keys() - self._called.keys():
            del self._results[key]
        self._unlisted &= self._called.keys() - self._results.copy().keys()
        if instances.keys() - self._called.keys():
            # A leader that was frozen since it took the snapshot finds out here that it is none.
            self._cluster.check_identity()
        self._start_terminations(instances, snapshot, counts)
        self._start_launches(instances)
        for call in self.clouds.due_calls(self._wake):
            self._spawn(call)

        accounts = {*counts.accounts, *(account_of(pool.launch) for pool in config.pools.values())}
        for known in (self._listings, self._listed_at, self.listing_errors, self._providers):
            for account in known.copy().keys() - accounts:
                del known[account]
        is_busy = any(counts.count(pool, *STARTING, *LEAVING) for pool in counts.pools())
        now = self._cluster.clock.monotonic()
        for account in accounts:
            last = self._listed_at.get(account, -math.inf)
            if now - last >= (_BUSY_SECONDS if is_busy else _QUIET_SECONDS):
                self._listed_at[account] = math.inf
                self._spawn(functools.partial(self._list, account))

    def list_now(self, snapshot: Snapshot, config: FleetConfig) -> Listings:
        """Blocks, and is safe from any thread."""
        records = (record.value for record in snapshot.instances.values())
        launches = [instance.launch for instance in records if instance.HasField("launch")]
        listings: dict[ProviderAccount, list[Machine] | str] = {}
        for account in set(map(account_of, launches + [p.launch for p in config.pools.values()])):
            try:
                listings[account] = list(self._provider(account).machines())
            except Exception as error:
                listings[account] = _error_text(error)
        return listings

    def _is_due_again(self, instance: Instance) -> bool:
        result = self._results.get(instance.instance_id)
        if not result or not result.transient or instance.status != Instance.TERMINATING:
            return False
        return self._cluster.clock.time() >= result.finished_at + _REPEAT_SECONDS

    def _start_terminations(
        self, pending: dict[str, Instance], snapshot: Snapshot, counts: InstanceCounts
    ) -> None:
        def machine(instance: Instance) -> tuple[ProviderAccount, str, str]:
            tag = instance.launch_request_id
            return account_of(instance.launch), instance.cloud_instance_id, tag

        # Two records may name one machine, which is terminated once for both.
        callers = {machine(pending[key]): key for key in self._called}
        under_way = len(self._called.keys() - self._results.copy().keys())
        called = [pending[key] for key in self._called]
        launching = {i.launch.provider for i in called if i.status == Instance.REQUESTED}
        for key, instance in pending.items():
            if instance.status != Instance.TERMINATING or key in self._called:
                continue
            if (first := callers.setdefault(machine(instance), key)) != key:
                if shared := self._results.get(first):
                    self._answer(instance, shared._replace(version=instance.version))
                continue
            listing = self._listings.get(account := account_of(instance.launch))
            if not listing and account not in self.listing_errors:
                continue  # The first listing is on its way.
            listed = listing.machines.get(instance.cloud_instance_id) if listing else None
            if _id_may_be_reused(instance, listed, snapshot, counts):
                self._answer(instance, CallResult(instance.version, self._cluster.clock.time()))
            # The id of an unlisted machine may be free, and a launch may be taking it just now.
            elif under_way < _TERMINATIONS_AT_ONCE and (
                listed or instance.launch.provider not in launching
            ):
                under_way += 1
                if not listed:
                    self._unlisted.add(key)
                self._start(self._terminate, instance)

    def _start_launches(self, pending: dict[str, Instance]) -> None:
        held = {pending[key].launch.provider for key in self._unlisted if key not in self._results}
        for key, instance in pending.items():
            is_due = instance.status == Instance.REQUESTED and key not in self._called
            is_free = is_due and instance.launch.provider not in held
            if is_free and self.clouds.take_launch_token(account_of(instance.launch)):
                self._start(self._launch, instance)

    def _start(self, call: Callable[[Instance], str], instance: Instance) -> None:
        self._called[instance.instance_id] = instance.version
        self._spawn(functools.partial(self._call_provider, call, instance))

    def _answer(self, instance: Instance, result: CallResult) -> None:
        """Record a result for the instance without calling its provider."""
        self._called[instance.instance_id] = instance.version
        self._results[instance.instance_id] = result
        self._wake()

    def _call_provider(self, call: Callable[[Instance], str], instance: Instance) -> None:
        try:
            result = CallResult(instance.version, 0, machine_id=call(instance))
        except Exception as error:
            result = CallResult(
                instance.version,
                0,
                error=_error_text(error),
                refused=isinstance(error, LaunchRefused),
                transient=isinstance(error, TransientError),
                throttled=isinstance(error, Throttled),
            )
        if self._called.get(instance.instance_id) == instance.version:
            finished = result._replace(finished_at=self._cluster.clock.time())
            self._results[instance.instance_id] = finished
        self._wake()

    def _launch(self, instance: Instance) -> str:
        name, settings = instance.instance_id, instance.launch
        try:
            provider = self._provider(account_of(settings))
        except GimError as error:
            raise LaunchRefused(str(error)) from error
        # It may have been requested while the server had another address.
        if isinstance(provider, Cloud) and (why := self.clouds.why_closed()):
            raise LaunchRefused(why)
        token, server = instance_token(self._cluster, name), self._server()
        labels = (f"--label={key}={value}" for key, value in sorted(settings.labels.items()))
        named = (f"--resource={key}={n}" for key, n in sorted(settings.named_resources.items()))
        launch = Launch(
            instance_id=name,
            pool=instance.instance_type,
            gpus=settings.gpus,
            cpu_milli=settings.cpu_milli,
            memory_bytes=settings.memory_bytes,
            # In one order, so that another leader repeats the launch exactly.
            credentials=Credentials(tuple(sorted(server.addresses)), token, server.ca).to_yaml(),
            agent_flags=("--name", name, "--pool", instance.instance_type, *labels, *named),
        )
        machine = provider.launch(launch)
        if not hasattr(machine, "id"):
            raise ProviderError(f"launch returned a {type(machine).__name__}, not a Machine")
        return machine.id

    def _terminate(self, instance: Instance) -> str:
        self._provider(account_of(instance.launch)).terminate(instance.cloud_instance_id)
        return instance.cloud_instance_id

    def _list(self, account: ProviderAccount) -> None:
        started_at = self._cluster.clock.time()
        try:
            self._listings[account] = listing_of(started_at, self._provider(account).machines())
            self.listing_errors.pop(account, None)
        except Exception as error:
            if self.listing_errors.get(account) != _error_text(error):
                log.error(
                    "cannot list the machines of %s: %s", account.provider, _error_text(error)
                )
            self.listing_errors[account] = _error_text(error)
        self._listed_at[account] = self._cluster.clock.monotonic()
        self._wake()

    def _provider(self, account: ProviderAccount) -> Provider:
        if not (provider := self._providers.get(account)):
            settings = json.loads(account.settings_json)
            made = self._make(account.provider, settings, self._cluster.id, self._data_dir)
            provider = self._providers.setdefault(account, made)
        return provider


def _id_may_be_reused(
    instance: Instance, listed: Machine | None, snapshot: Snapshot, counts: InstanceCounts
) -> bool:
    """Whether the provider may have given this instance's machine id to a newer machine, which
    terminating the id would then destroy.

    Listings can lag, so another live record with the same machine id also counts as evidence.
    """
    if listed and not is_machine_of(instance, listed):
        return True
    own = account_of(instance.launch)
    # Other settings of the provider may reach the same machines.
    accounts = [own] if listed else [a for a in counts.accounts if a.provider == own.provider]
    keys = (key for a in accounts for key in counts.machines[a].get(instance.cloud_instance_id, ()))
    others = (snapshot.instances[key].value for key in keys)
    return any(
        other.status not in ENDING and other.launch_request_id != instance.launch_request_id
        for other in others
    )


def _error_text(error: Exception) -> str:
    return str(error) if isinstance(error, GimError) and str(error) else repr(error)
