"""The calls to providers. They follow from stored state, can be repeated, and never hold up the
loop: each runs in a thread of its own, and leaves its result for a later pass."""

import dataclasses
import functools
import json
import logging
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Final

from instance_manager.common.credentials import Credentials
from instance_manager.common.errors import GimError
from instance_manager.controller.cluster import Cluster
from instance_manager.controller.tokens import instance_token
from instance_manager.providers.base import Launch, LaunchRefused, Provider
from instance_manager.providers.registry import make_provider
from instance_manager.reconciler.census import LEAVING, STARTING, Census
from instance_manager.reconciler.pools import Account, FleetConfig, account_of
from instance_manager.reconciler.sightings import Listing, Outcome, Sightings, listing_of
from instance_manager.state.snapshot import Snapshot
from instance_manager.v1.instance_pb2 import Instance

log = logging.getLogger(__name__)

# Between listings while machines come or go, and while none does.
_BUSY_SECONDS: Final = 2.0
_QUIET_SECONDS: Final = 10.0
_TERMINATIONS_AT_ONCE: Final = 16

Spawn = Callable[[Callable[[], None]], None]


def in_a_thread(call: Callable[[], None]) -> None:
    # A daemon, since a call that is cut short is simply made again by the next server.
    threading.Thread(target=call, daemon=True).start()


class Provisioner:
    """`sightings` and `act` belong to the loop's thread."""

    def __init__(
        self,
        cluster: Cluster,
        data_dir: Path,
        server: Credentials,
        wake: Callable[[], None],
        spawn: Spawn = in_a_thread,
        make: Callable[..., Provider] = make_provider,
    ) -> None:
        """`server` says how a new machine reaches us; its token is replaced by the machine's."""
        self._cluster, self._data_dir, self._server = cluster, data_dir, server
        self._wake, self._spawn, self._make = wake, spawn, make
        self._providers: dict[Account, Provider] = {}
        self._listings: dict[Account, Listing] = {}
        self._listed_at: dict[Account, float] = {}  # infinite while a listing is under way
        self._outcomes: dict[str, Outcome] = {}
        self._called: dict[str, int] = {}  # the version that each instance's call was made for
        self.listing_errors: dict[Account, str] = {}

    def sightings(self) -> Sightings:
        return Sightings(self._listings.copy(), self._outcomes.copy())

    def act(self, snapshot: Snapshot, census: Census, config: FleetConfig) -> None:
        owed = census.everywhere(Instance.REQUESTED, Instance.TERMINATING)
        instances = {key: snapshot.instances[key].value for key in owed}
        self._called = {
            key: version
            for key, version in self._called.items()
            if key in instances and instances[key].version == version
        }
        for key in self._outcomes.copy().keys() - self._called.keys():
            del self._outcomes[key]
        self._call_for([i for key, i in instances.items() if key not in self._called], instances)

        accounts = {*census.accounts, *(account_of(pool.launch) for pool in config.pools.values())}
        for known in (self._listings, self._listed_at, self.listing_errors, self._providers):
            for account in known.copy().keys() - accounts:
                del known[account]
        is_busy = any(census.count(pool, *STARTING, *LEAVING) for pool in census.pools())
        now = self._cluster.clock.monotonic()
        for account in accounts:
            last = self._listed_at.get(account, -math.inf)
            if now - last >= (_BUSY_SECONDS if is_busy else _QUIET_SECONDS):
                self._listed_at[account] = math.inf
                self._spawn(functools.partial(self._list, account))

    def _call_for(self, waiting: list[Instance], owed: dict[str, Instance]) -> None:
        def machine(instance: Instance) -> tuple[Account, str]:
            return account_of(instance.launch), instance.cloud_instance_id

        # Two records may name one machine, which is terminated once for both.
        callers = {machine(owed[key]): key for key in self._called}
        under_way = len(self._called.keys() - self._outcomes.copy().keys())
        for instance in waiting:
            key, call = instance.instance_id, self._launch
            if instance.status == Instance.TERMINATING:
                if (first := callers.setdefault(machine(instance), key)) != key:
                    if shared := self._outcomes.get(first):
                        self._called[key] = instance.version
                        self._outcomes[key] = shared._replace(version=instance.version)
                        self._wake()
                    continue
                if under_way >= _TERMINATIONS_AT_ONCE:
                    continue
                under_way, call = under_way + 1, self._terminate
            self._called[key] = instance.version
            self._spawn(functools.partial(self._note_outcome, call, instance))

    def _note_outcome(self, call: Callable[[Instance], str], instance: Instance) -> None:
        try:
            outcome = Outcome(instance.version, 0, machine_id=call(instance))
        except Exception as error:
            refused = isinstance(error, LaunchRefused)
            outcome = Outcome(instance.version, 0, error=_words(error), refused=refused)
        if self._called.get(instance.instance_id) == instance.version:
            finished = outcome._replace(finished_at=self._cluster.clock.time())
            self._outcomes[instance.instance_id] = finished
        self._wake()

    def _launch(self, instance: Instance) -> str:
        name, settings = instance.instance_id, instance.launch
        try:
            provider = self._provider(account_of(settings))
        except GimError as error:
            raise LaunchRefused(str(error)) from error
        token = instance_token(self._cluster, name)
        labels = (f"--label={key}={value}" for key, value in sorted(settings.labels.items()))
        launch = Launch(
            instance_id=name,
            pool=instance.instance_type,
            gpus=settings.gpus,
            cpu_milli=settings.cpu_milli,
            memory_bytes=settings.memory_bytes,
            credentials=dataclasses.replace(self._server, token=token).to_yaml(),
            agent_flags=("--name", name, "--pool", instance.instance_type, *labels),
        )
        return provider.launch(launch).id

    def _terminate(self, instance: Instance) -> str:
        self._provider(account_of(instance.launch)).terminate(instance.cloud_instance_id)
        return instance.cloud_instance_id

    def _list(self, account: Account) -> None:
        started_at = self._cluster.clock.time()
        try:
            self._listings[account] = listing_of(started_at, self._provider(account).machines())
            self.listing_errors.pop(account, None)
        except Exception as error:
            if self.listing_errors.get(account) != _words(error):
                log.error("cannot list the machines of %s: %s", account.provider, _words(error))
            self.listing_errors[account] = _words(error)
        self._listed_at[account] = self._cluster.clock.monotonic()
        self._wake()

    def _provider(self, account: Account) -> Provider:
        if not (provider := self._providers.get(account)):
            settings = json.loads(account.settings_json)
            made = self._make(account.provider, settings, self._cluster.id, self._data_dir)
            provider = self._providers.setdefault(account, made)
        return provider


def _words(error: Exception) -> str:
    return str(error) if isinstance(error, GimError) and str(error) else repr(error)
