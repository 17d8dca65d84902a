"""A World whose pools launch machines in a cloud that is a dictionary."""

import dataclasses
import itertools
import math
from collections import Counter
from pathlib import Path

from instance_manager import GimError, Instance, Machine, NoCapacity, Provider
from instance_manager.common.amounts import parse_resources
from instance_manager.common.credentials import Credentials
from instance_manager.common.fake_gpus import fake_gpus
from instance_manager.common.yaml_files.models import validated
from instance_manager.controller import provisioner
from instance_manager.controller.provisioner import Provisioner
from instance_manager.providers import cloud as remote
from instance_manager.reconciler.autoscaler.status import PoolStatusReader
from instance_manager.server.config.schema import Config
from tests.support.world import KEY, World, inventory

SETTINGS = {"launch": ["launch"], "list": ["list"], "terminate": ["terminate"]}


def pool(name="burst", region=None, **keys):
    """Any provider would do, as the cloud stands in for it. `region` makes another account."""
    settings = SETTINGS | ({"list": ["list", region]} if region else {})
    shape = {"gpus": "H100:2", "max_machines": 4, "idle_timeout": "60s"}
    return {"name": name, "provider": "command", "settings": settings, **shape, **keys}


def declared_by(launch):
    """The named resources that an agent with the launch's flags declares."""
    flags = (flag.partition("=") for flag in launch.agent_flags)
    return parse_resources([value for name, _, value in flags if name == "--resource"])


class Cloud:
    def __init__(self):
        self.machines = {}  # by id: the cluster, the region and the Machine
        self.launches = {}  # by instance id, as an idempotency key is remembered
        self.calls = Counter()
        # By call, or by "launch POOL": errors for the next calls to raise.
        self.errors = {}
        self.unlisted = set()
        self.creates_nothing = 0
        self.reuses_ids = False  # as a rack does, whose machines are its slots
        self.capacity = math.inf
        self.lingers = False  # A terminated machine stays listed, until a test removes it.
        self.shape = None
        self.around_call = lambda call: call()

    def provider(self, name, settings, cluster_id, data_dir):
        return CloudProvider(self, cluster_id, settings["list"][1:])

    def next_id(self):
        ids = (f"m{n}" for n in itertools.count(0 if self.reuses_ids else len(self.launches)))
        return next(each for each in ids if each not in self.machines)

    def set_state(self, machine_id, state):
        cluster, region, machine = self.machines[machine_id]
        self.machines[machine_id] = cluster, region, dataclasses.replace(machine, state=state)

    def pools(self):
        return Counter(machine.pool for _, _, machine in self.machines.values())


class CloudProvider(Provider):
    def __init__(self, cloud, cluster_id, region):
        self.cloud, self.place = cloud, (cluster_id, region)

    def _call(self, names, action):
        self.cloud.calls[names[0]] += 1
        for name in names:
            if self.cloud.errors.get(name):
                raise self.cloud.errors[name].pop(0)
        return self.cloud.around_call(action)

    def launch(self, launch):
        def create():
            cloud, key = self.cloud, launch.instance_id
            if key not in cloud.launches:
                if len(cloud.machines) >= cloud.capacity:
                    raise NoCapacity("full")
                machine = Machine(cloud.next_id(), key, launch.pool)
                cloud.launches[key] = launch, machine
                if cloud.creates_nothing:
                    cloud.creates_nothing -= 1
                else:
                    cloud.machines[machine.id] = (*self.place, machine)
            assert cloud.launches[key][0] == launch
            return cloud.launches[key][1]

        return self._call(["launch", f"launch {launch.pool}"], create)

    def machines(self):
        ours = [
            m
            for cluster, region, m in self.cloud.machines.values()
            if (cluster, region) == self.place
        ]
        return self._call(["list"], lambda: [m for m in ours if m.id not in self.cloud.unlisted])

    def terminate(self, machine_id):
        def destroy():
            if self.cloud.machines.get(machine_id, ())[:2] == self.place:
                self._remove(machine_id)

        self._call(["terminate"], destroy)

    def _remove(self, machine_id):
        if self.cloud.lingers:
            self.cloud.set_state(machine_id, "terminating")
        else:
            del self.cloud.machines[machine_id]


class RemoteProvider(CloudProvider, remote.Cloud):
    launch_limit = remote.RateLimit("everywhere", 5, 2)

    def shape(self):
        return self._call(["shape"], lambda: self.cloud.shape)


class RemoteCloud(Cloud):
    """Its pools are a real cloud's, apart from those in the region "rack"."""

    def provider(self, name, settings, cluster_id, data_dir):
        region = settings["list"][1:]
        return (CloudProvider if region == ["rack"] else RemoteProvider)(self, cluster_id, region)


class CloudWorld(World):
    def __init__(
        self, *pools, storage=None, cloud=None, addresses=("server:1",), scheduler=None, **config
    ):
        self.cloud = cloud or Cloud()
        self.addresses = addresses
        self.boots = True
        self.outlives_state = False  # Agents answer whatever the cloud says of their machines.
        self.reported = {}  # what new machines' agents report, where it is not as promised
        self.config = validated(Config, {"pools": list(pools), **config}).fleet()
        super().__init__(storage, scheduler=scheduler)

    def restart(self):
        super().restart()
        server, make = Credentials(self.addresses, ""), self.cloud.provider
        self.loop.configure(self.config)
        self.loop.provisioner = Provisioner(
            self.loop.cluster, Path(), lambda: server, self._woken, lambda call: call(), make
        )

    def reconfigure(self, *pools, **config):
        self.config = validated(Config, {"pools": list(pools), **config}).fleet()
        self.loop.configure(self.config)
        self.settle()

    def skip(self, seconds, step=10):
        """Like `advance`, but in fixed steps, so a timer may fire up to one step late."""
        for _ in range(0, seconds, step):
            self.clock.now += step
            self.settle()

    def _seconds_to_next_timer(self):
        """The provisioner lists machines at one of two intervals after its last listing."""
        listings = (
            listed_at + interval - self.clock.now
            for listed_at in self.loop.provisioner._listed_at.values()
            for interval in (provisioner._BUSY_SECONDS, provisioner._QUIET_SECONDS)
        )
        return min([super()._seconds_to_next_timer(), *(wait for wait in listings if wait > 0)])

    def _woken(self):
        self.is_woken = True

    def settle(self):
        self.is_woken = True
        while self.is_woken:
            self.is_woken = False
            self._follow_machines()
            super().settle()
            assert not any(self.loop._problems.values())
            assert self.may_set_aside or not self.loop.set_aside.reasons()

    def _follow_machines(self):
        """An agent joins from each machine that there is, and falls silent when that goes."""
        machines = (machine for _, _, machine in self.cloud.machines.values())
        alive = {m.instance_id for m in machines if m.state == "up" or self.outlives_state}
        for name, (launch, _) in self.cloud.launches.items():
            if name in alive and name not in self.attempts and self.boots:
                shape = {
                    "gpus": len(fake_gpus(launch.gpus or "none", "")),
                    "named_resources": declared_by(launch),
                    **self.reported,
                }
                try:
                    self.loop.join(name, KEY, inventory(name, **shape))
                except GimError:
                    continue
                self.attempts[name] = {}
            elif name not in alive and name in self.attempts and name not in self.silent:
                self.silent.add(name)
                self.loop.hung_up(name)

    def instances(self):
        records = self.snapshot.instances.values()
        return sorted((record.value for record in records), key=lambda i: i.cloud_instance_id)

    def statuses(self):
        name = Instance.InstanceStatus.Name
        return Counter(name(i.status).removeprefix("RAY_") for i in self.instances())

    def pool_status(self, name="burst"):
        errors = self.loop.provisioner.listing_errors
        statuses = PoolStatusReader().statuses(self.snapshot, self.loop.config, errors)
        return next(status for status in statuses if status.name == name)

    def outlook(self, workload_id):
        workloads, config = [self.get(workload_id)], self.loop.config
        return PoolStatusReader().outlooks(
            self.snapshot, config, workloads, self.clock.now, self.loop.filters
        )[0]

    def machine_of(self, workload_id):
        return self.snapshot.instances[self.nodes_of(workload_id)[0]].value.cloud_instance_id
