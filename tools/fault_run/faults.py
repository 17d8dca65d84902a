"""What is done to the rig. Servers, Redis, agents and serving each have a lane, so faults overlap.

A fault is a context manager: it holds for the length of the block, and is then mended.
"""

import contextlib
import itertools
import random
import signal
import time
from collections import Counter

import psutil

from instance_manager.common.errors import Unavailable
from tests.support.processes import processes_in
from tests.support.waiting import wait_until
from tools.fault_run.serving import REPLICA

# The replica may trail the primary by this much when a fault strikes.
_LAG_SECONDS = 1.0
_TRANSFER_SECONDS = 10
_RESTART_SECONDS = 180


@contextlib.contextmanager
def _killed(member):
    member.process.kill()
    member.process.wait()
    yield
    member.start()


@contextlib.contextmanager
def _frozen(member):
    member.process.send_signal(signal.SIGSTOP)
    yield
    member.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def _silenced(relay):
    relay.flowing.clear()
    yield
    relay.cut()
    relay.flowing.set()


@contextlib.contextmanager
def _cut(cut):
    """Several times, so that some cut falls between a request and its reply."""
    for _ in range(10):
        cut()
        time.sleep(0.2)
    yield


@contextlib.contextmanager
def _killed_ahead_of_its_replica(store):
    replica = store.replica.client
    replica.config_set("masterauth", "wrong")  # Keeps it from catching up.
    store.primary.client.client_kill_filter(_type="slave")
    time.sleep(3)
    with _killed(store.primary):
        replica.config_set("masterauth", "")
        yield


@contextlib.contextmanager
def _gateway_killed(rig):
    began = time.time()
    with _killed(rig.gateway):
        yield
    wait_until(rig.gateway.is_serving, _RESTART_SECONDS, 0.1)
    rig.outages.append((began, time.time()))


@contextlib.contextmanager
def _replica_killed(rig, dice):
    replica = dice.choice(wait_until(lambda: _replicas(rig), _RESTART_SECONDS, 0.5))
    began = time.time()
    with contextlib.suppress(psutil.NoSuchProcess):
        replica.kill()
        wait_until(lambda: not replica.is_running() or replica.status() == psutil.STATUS_ZOMBIE)
    rig.outages.append((began, time.time()))
    yield


def _replicas(rig):
    return processes_in(rig.site.folder, REPLICA)


def _hang_up_on_clients(store):
    store.primary.client.client_kill_filter(_type="normal", skipme=True)


def _leader_in_a_transfer(rig):
    """Without a transfer to wait for, the fault is only a plain one."""
    leader = rig.leader()
    rig.files.await_transfer(_TRANSFER_SECONDS)
    return leader


def _agent_of(rig, dice, nodes_of):
    def find():
        with contextlib.suppress(Unavailable):
            return [node for job in client.queue() for node in nodes_of(job)]
        return []

    client = rig.site.client()
    with contextlib.suppress(TimeoutError):
        return rig.agents[int(wait_until(find, _TRANSFER_SECONDS, 0.1)[0].removeprefix("node-"))]
    return dice.choice(rig.agents)


def _fetching(job):
    parts = [part for replica in job.replicas if job.spec.upload for part in replica.parts]
    return [part.node for part in parts if part.state == part.ASSIGNED]


def _hosting(kind):
    """The last node of each running job of that user's."""

    def nodes_of(job):
        is_wanted = job.spec.name.startswith(kind) and job.state == job.RUNNING
        return [replica.parts[-1].node for replica in job.replicas if is_wanted]

    return nodes_of


def _collecting(job):
    return [owed.node for owed in job.owed]


SERVER_FAULTS = {
    "kill -9 the leader as chunks arrive": lambda rig, _: _killed(_leader_in_a_transfer(rig)),
    "kill -9 the leader": lambda rig, _: _killed(rig.leader()),
    "SIGSTOP the leader": lambda rig, _: _frozen(rig.leader()),
    "cut the leader's connections": lambda rig, _: _cut(rig.leader().relay.cut),
    "silence the leader's connections": lambda rig, _: _silenced(rig.leader().relay),
}
REDIS_FAULTS = {
    "kill -9 the primary": lambda rig, _: _killed(rig.store.primary),
    "cut off the replica, kill -9 the primary": lambda rig, _: _killed_ahead_of_its_replica(
        rig.store
    ),
    "SIGSTOP the primary": lambda rig, _: _frozen(rig.store.primary),
    "cut the primary's connections": lambda rig, _: _cut(lambda: _hang_up_on_clients(rig.store)),
    "kill -9 a Sentinel": lambda rig, dice: _killed(dice.choice(rig.store.sentinels)),
}
AGENT_FAULTS = {
    "kill -9 an agent that fetches an upload": lambda rig, dice: _killed(
        _agent_of(rig, dice, _fetching)
    ),
    "kill -9 an agent that owes kept files": lambda rig, dice: _killed(
        _agent_of(rig, dice, _collecting)
    ),
    "kill -9 the agent of an exec": lambda rig, dice: _killed(
        _agent_of(rig, dice, _hosting("exec"))
    ),
    "kill -9 the agent of an srun task": lambda rig, dice: _killed(
        _agent_of(rig, dice, _hosting("sbatch"))
    ),
    "kill -9 the agent of a container": lambda rig, dice: _killed(
        _agent_of(rig, dice, _hosting("container"))
    ),
    "kill -9 an agent": lambda rig, dice: _killed(dice.choice(rig.agents)),
    "SIGSTOP an agent": lambda rig, dice: _frozen(dice.choice(rig.agents)),
}
SERVING_FAULTS = {
    "kill -9 the gateway": lambda rig, _: _gateway_killed(rig),
    "kill -9 a replica": lambda rig, dice: _replica_killed(rig, dice),
    "SIGSTOP the gateway": lambda rig, _: _frozen(rig.gateway),
}


class Faults:
    def __init__(self, rig, seed, stop, say):
        self._rig, self._seed, self._stop, self._say = rig, seed, stop, say
        self.counts = Counter()
        # The spans of time in which a Redis failover may have lost commits.
        self.failovers = []
        self._settled_at = time.time()

    def lanes(self):
        rig = self._rig
        return (
            lambda: self._lane(SERVER_FAULTS, (8, 16), lambda: self._awaiting_starts(rig.servers)),
            lambda: self._lane(REDIS_FAULTS, (6, 12), self._noting_failovers),
            lambda: self._lane(AGENT_FAULTS, (2, 8), lambda: self._awaiting_starts(rig.agents)),
            lambda: self._lane(SERVING_FAULTS, (8, 16)),
        )

    def note(self, name, detail=""):
        self._say(f"{name}{detail}")
        self.counts[name] += 1

    def _lane(self, faults, rest, around=contextlib.nullcontext):
        dice = random.Random(f"{self._seed} {list(faults)}")
        # In rounds, so that a short run meets every kind.
        rounds = (dice.sample(list(faults), len(faults)) for _ in itertools.count())
        for name in itertools.chain.from_iterable(rounds):
            if self._stop.wait(dice.uniform(*rest)):
                return
            # On both sides of the time after which a standby, or Sentinel, steps in.
            seconds = dice.uniform(1, 8)
            with around(), faults[name](self._rig, dice):
                self.note(name, f" ({seconds:.1f} s)")
                self._stop.wait(seconds)

    @contextlib.contextmanager
    def _noting_failovers(self):
        self.look_for_failover()
        yield
        self.look_for_failover()

    def look_for_failover(self):
        """Also between faults, as a slow machine can make the Sentinels give a primary up."""
        store = self._rig.store
        epoch = store.epoch
        store.settle()
        if store.epoch != epoch:
            self.failovers.append((self._settled_at - _LAG_SECONDS, time.time()))
        self._settled_at = time.time()

    @contextlib.contextmanager
    def _awaiting_starts(self, members):
        """On a slow machine, the next fault would otherwise strike before they are back."""
        yield
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: self._stop.is_set() or self._rig.have_started(members), 60, 0.2)
