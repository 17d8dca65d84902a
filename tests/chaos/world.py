"""The servers, machines, store and cloud of one run."""

import itertools

from instance_manager.controller.cluster import Cluster
from tests.chaos.agents import Agent
from tests.chaos.cloud import FaultyCloud
from tests.chaos.config import FPGAS, LONG_KEEP, MOST_MACHINES, SHORT_KEEP, fleet_config
from tests.chaos.faults import Faults
from tests.chaos.gateway import FakeGateways
from tests.chaos.machines import SimulatedMachine
from tests.chaos.oracles.autoscaling import Autoscaling
from tests.chaos.oracles.health import Health
from tests.chaos.oracles.history import History
from tests.chaos.oracles.idle import IdleGpus
from tests.chaos.oracles.images import Images
from tests.chaos.oracles.kept import KeptFiles
from tests.chaos.oracles.leases import Leases
from tests.chaos.oracles.parts import Parts
from tests.chaos.oracles.placements import Placements
from tests.chaos.oracles.promises import Promises
from tests.chaos.oracles.resources import NamedResources
from tests.chaos.oracles.retries import Retries
from tests.chaos.oracles.services import Services
from tests.chaos.oracles.stops import Stops
from tests.chaos.oracles.uploads import Uploads
from tests.chaos.oracles.usage import Usage
from tests.chaos.records import Records
from tests.chaos.scenario import draw_scenario
from tests.chaos.servers import Server
from tests.chaos.special_work import SpecialUsers
from tests.chaos.store import Store
from tests.chaos.timeline import Timeline


class World:
    def __init__(self, seed, fixed):
        self.timeline = timeline = Timeline(seed)
        self.dice = dice = timeline.dice
        self.scenario = scenario = draw_scenario(dice)._replace(**fixed)
        self.has_election = scenario.has_election
        # In the other runs, agents send none, as those of the first release.
        self.has_readings = "idle_job" in scenario.acts
        self.keep_finished = SHORT_KEEP if scenario.has_purges else LONG_KEEP
        self.is_calm = False
        # The longest that a woken loop takes to begin its pass.
        self.pass_delay = dice.choice([0.5, 2, 3])
        self.least_machines = dice.choice([0, 0, 1])
        self.least_replicas = dice.choice([0, 0, 1])  # of the autoscaled service
        self.store = Store(self)
        self.records = Records(self.store.tables)
        self.history, self.health, self.stops = History(self), Health(self), Stops(self)
        self.images = Images(self)
        self.kept = KeptFiles(self)
        self.gateways, self.services = FakeGateways(self), Services(self)
        self.autoscaling, self.idle_gpus = Autoscaling(self), IdleGpus(self)
        self.uploads, self.parts, self.usage = Uploads(self), Parts(self), Usage(self)
        self.resources = NamedResources(self)
        # Besides the promises, each of these judges every commit.
        self.oracles = (
            Placements(self),
            Leases(self),
            Retries(self),
            self.history,
            self.health,
            self.resources,
            self.kept,
            self.services,
            self.autoscaling,
            self.idle_gpus,
            self.uploads,
            self.parts,
            self.usage,
        )
        self.promises, self.users = Promises(self), SpecialUsers(self)
        self.cloud, self.faults = FaultyCloud(self), Faults(self)
        self.machines, self._own_names = [], (f"own{n}" for n in itertools.count())
        # By name. One that is down is None.
        self.servers = dict.fromkeys("ab" if not self.has_election or timeline.chance(0.8) else "a")

    def start(self):
        # No failover loses the cluster itself: that is another cluster, which needs an operator.
        Cluster(self.store.storage)
        self.store.tables.update(self.store.storage._read(None)[0])
        self.configure(MOST_MACHINES, 2)
        for name in self.servers:
            self._start_server(name)
        for _ in range(self.dice.choice([1, 2, 3, 3])):
            self.add_own_machine()
        if self.scenario.has_gateway:
            self.gateways.start_one()

    def configure(self, most, gpus):
        queue = self.keep_finished, self.scenario.has_quotas
        self.config, self.gpus_launched = (
            fleet_config(self.least_machines, most, gpus, *queue),
            gpus,
        )
        for leader in self.leaders():
            leader.loop.configure(self.config)

    def leaders(self):
        return [server.leader for server in self.servers.values() if server and server.leader]

    def crash(self, server, cleanly=False):
        server.stop() if cleanly else server.crash()
        if self.servers.get(server.name) is server:
            self.servers[server.name] = None
            self.timeline.within(0, self.dice.choice([1, 15]), self._start_server, server.name)

    def _start_server(self, name):
        if name in self.servers:
            self.servers[name] = Server(self, name)

    def add_own_machine(self):
        self.add(SimulatedMachine(self, next(self._own_names), 2, {"fpga": FPGAS}))

    def add(self, machine):
        self.machines.append(machine)
        self.timeline.within(0, 3, self.power_on, machine)

    def destroy(self, machine):
        self.timeline.note("machine gone", machine.name)
        machine.is_gone = True
        machine.power_off()
        self.machines.remove(machine)

    def power_on(self, machine):
        if not machine.is_gone:
            machine.is_on, machine.boots = True, machine.boots + 1
            self.start_agent(machine)

    def start_agent(self, machine):
        if machine.is_on and not machine.agent:
            machine.agent = Agent(self, machine)
