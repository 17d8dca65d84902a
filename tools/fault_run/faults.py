"""What is done to the rig. Servers, Redis and agents each have a lane, so their faults overlap.

A fault is a context manager: it holds for the length of the block, and is then mended.
"""

import contextlib
import itertools
import random
import signal
import time
from collections import Counter

from instance_manager.common.errors import Unavailable
from tests.support.waiting import wait_until

# The replica may trail the primary by this much when a fault strikes.
_LAG_SECONDS = 1.0
_TRANSFER_SECONDS = 10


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


def _hang_up_on_clients(store):
    store.primary.client.client_kill_filter(_type="normal", skipme=True)


def _leader_in_a_transfer(rig):
    """Without a transfer to wait for, the fault is only a plain one."""
    leader = rig.leader()
    rig.files.await_transfer(_TRANSFER_SECONDS)
    return leader


def _agent_in_a_transfer(rig, dice, nodes_of):
    def find():
        with contextlib.suppress(Unavailable):
            return [node for job in client.queue() if job.spec.keep for node in nodes_of(job)]
        return []

    client = rig.site.client()
    with contextlib.suppress(TimeoutError):
        return rig.agents[int(wait_until(find, _TRANSFER_SECONDS, 0.1)[0].removeprefix("node-"))]
    return dice.choice(rig.agents)


def _fetching(job):
    return [p.node for replica in job.replicas for p in replica.parts if p.state == p.ASSIGNED]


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
        _agent_in_a_transfer(rig, dice, _fetching)
    ),
    "kill -9 an agent that owes kept files": lambda rig, dice: _killed(
        _agent_in_a_transfer(rig, dice, _collecting)
    ),
    "kill -9 an agent": lambda rig, dice: _killed(dice.choice(rig.agents)),
    "SIGSTOP an agent": lambda rig, dice: _frozen(dice.choice(rig.agents)),
}


class Faults:
    def __init__(self, rig, seed, stop, say):
        self._rig, self._seed, self._stop, self._say = rig, seed, stop, say
        self.counts = Counter()
        # The spans of time in which a Redis failover may have lost commits.
        self.failovers = []

    def lanes(self):
        return (
            lambda: self._lane(SERVER_FAULTS, rest=(8, 16)),
            lambda: self._lane(REDIS_FAULTS, rest=(6, 12), around=self._noting_failovers),
            lambda: self._lane(AGENT_FAULTS, rest=(2, 8)),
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
        store, began = self._rig.store, time.time()
        epoch = store.epoch
        yield
        store.settle()
        if store.epoch != epoch:
            self.failovers.append((began - _LAG_SECONDS, time.time()))
