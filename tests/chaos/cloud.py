"""The tests' cloud, with machines that boot agents, calls that fail, listings that lag, and
shutdowns that take long."""

from collections import Counter

from instance_manager import NoCapacity, ProviderError
from instance_manager.common.fake_gpus import fake_gpus
from instance_manager.providers import cloud as remote
from tests.chaos.machines import SimulatedMachine
from tests.support.cloud import Cloud, CloudProvider, declared_by

# Below the `listing_lag` timeout, as the manual asks.
_LONGEST_LAG = 9
# Far above the `terminate` timeout.
_LONGEST_SHUTDOWN = 60


class FaultyCloud(Cloud):
    def __init__(self, world):
        super().__init__()
        self.world, self.reuses_ids = world, world.timeline.chance(0.3)
        self.hardware = {}  # by machine id
        self.made_at = {}  # by machine id and instance id
        self.ghosts = []  # machines that are gone, and still listed
        self.failing_until = self.lagging_until = self.throttling_until = 0
        self.lingers = "reclaim" in world.scenario.faults

    def provider_for(self, server, name, settings, cluster_id, data_dir):
        kind = PacedProvider if "throttling" in self.world.scenario.faults else FaultyProvider
        return kind(self, cluster_id, server)

    def id_of(self, machine):
        return next(key for key, (_, each) in self.hardware.items() if each is machine)

    def set_state(self, machine_id, state):
        """Its agent and its processes live on for a moment."""
        if self.machines[machine_id][2].state in (state, "terminating"):
            return
        super().set_state(machine_id, state)
        timeline, (_, machine) = self.world.timeline, self.hardware[machine_id]
        timeline.note(f"machine {state}", machine.name)
        timeline.within(0, 10, _switch_off, machine)
        if state == "terminating":
            timeline.within(10, _LONGEST_SHUTDOWN, self._finish_shutdown, machine)

    def _finish_shutdown(self, machine):
        if machine in self.world.machines:
            del self.machines[self.id_of(machine)]
            self.follow()

    def follow(self):
        """Bring the hardware in line with the machines that calls have made and removed."""
        world, timeline = self.world, self.world.timeline
        is_lagging = timeline.now < self.lagging_until
        for key, (listed, machine) in list(self.hardware.items()):
            if key not in self.machines:
                del self.hardware[key]
                world.destroy(machine)
                if is_lagging:
                    self.ghosts.append(listed)
                    timeline.within(1, _LONGEST_LAG, self.ghosts.remove, listed)
        for key, (_, _, listed) in self.machines.items():
            if key not in self.hardware:
                launch = self.launches[listed.instance_id][0]
                gpus, named = len(fake_gpus(launch.gpus, "")), declared_by(launch)
                machine = SimulatedMachine(world, listed.instance_id, gpus, named, is_launched=True)
                self.hardware[key] = listed, machine
                self.made_at[key, listed.instance_id] = timeline.now
                world.promises.launched(listed)
                world.add(machine)
                if is_lagging:
                    self.unlisted.add(key)
                    timeline.within(1, _LONGEST_LAG, self.unlisted.discard, key)


def _switch_off(machine):
    machine.is_gone = True
    machine.power_off()


class FaultyProvider(CloudProvider):
    def __init__(self, cloud, cluster_id, server):
        super().__init__(cloud, cluster_id, [])
        self._server, self._timeline = server, cloud.world.timeline
        # By machine: how many of this leader's listings in a row showed it with no live record.
        self._unrecorded = Counter()

    def machines(self):
        cloud = self.cloud
        ghosts = [machine for machine in cloud.ghosts if machine.id not in cloud.machines]
        if ghosts or cloud.unlisted:
            self._timeline.note("listing lagged")
        listed = super().machines()
        self._unrecorded = cloud.world.promises.listed(listed, self._unrecorded)
        return ghosts + listed

    def _call(self, names, action):
        def act():
            result = action()
            self.cloud.follow()
            return result

        name, timeline = names[0], self._timeline
        point = "listing" if name == "list" else "provider call"
        self._server.reach(f"before a {point}")
        if timeline.now < self.cloud.throttling_until and timeline.chance(0.7):
            timeline.note("call throttled", name)
            raise remote.Throttled("slow down")
        if timeline.now < self.cloud.failing_until and timeline.chance(0.7):
            self._fail(name, act)
        result = act()
        if name in ("launch", "terminate"):
            timeline.note(f"{name} call", self._server.name)
        self._server.reach(f"after a {point}")
        return result

    def _fail(self, name, act):
        fate = self._timeline.dice.choice(["dropped", "applied", "applied late", "refused"])
        self._timeline.note(f"provider error, {'dropped' if name == 'list' else fate}", name)
        if fate == "refused" and name == "launch":
            raise NoCapacity("full")
        if fate == "applied":
            act()
        elif fate == "applied late":
            self._timeline.within(1, 20, act)
        raise self._timeline.dice.choice([ProviderError, remote.TransientError])("it failed")


class PacedProvider(FaultyProvider, remote.Cloud):
    """Its launches wait for a token, so faults can strike between a request and its call."""

    launch_limit = remote.RateLimit("everywhere", 1, 0.5)

    def shape(self):
        return self._call(["shape"], lambda: None)
