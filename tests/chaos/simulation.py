"""One seeded run: work and faults for a while, and then rest."""

import contextlib
import logging
import random
import secrets
import traceback
from collections import Counter
from typing import NamedTuple
from unittest import mock

from instance_manager.controller import set_aside
from instance_manager.state.ledger import compaction
from tests.chaos.settling import settle
from tests.chaos.timeline import Broken, Clock
from tests.chaos.world import World

_STORM_SECONDS = 30
_ACTS, _FAULTS = 8, 8
# When a run that purges has its second storm: the first one's work is then due to be purged.
_SECOND_STORM = 80


class Result(NamedTuple):
    seed: int
    failure: str
    counts: Counter
    trace: list

    def lines(self):
        return [f"{at:9.3f} {kind} {' '.join(map(str, more))}" for at, kind, more in self.trace]

    def complaint(self):
        replay = f"python -m tools.chaos --seeds {self.seed} --trace"
        return f"seed {self.seed}: {self.failure}\n  replay it with: {replay}"


def simulate(seed, **fixed):
    """`fixed` has fields of the Scenario, which the seed would otherwise choose."""
    world, failure = World(seed, fixed), ""
    with _seeded(seed, world.timeline), _errors_fail(world.timeline):
        try:
            world.start()
            _storm(world)
            if world.scenario.has_purges:
                world.timeline.run_for(_SECOND_STORM - _STORM_SECONDS)
                _storm(world)
            settle(world)
            world.timeline.check()
        except Broken as broken:
            failure = str(broken)
        except Exception:
            failure = traceback.format_exc()
        for machine in world.machines:
            machine.power_off()
    return Result(seed, failure, world.timeline.counts, world.timeline.trace)


def _storm(world):
    timeline = world.timeline
    for _ in range(_ACTS):
        # Early, so that the faults have work to strike.
        timeline.after(world.dice.triangular(0, _STORM_SECONDS, 0), world.users.act)
    for _ in range(_FAULTS):
        timeline.within(2, _STORM_SECONDS, world.faults.strike)
    timeline.within(10, _STORM_SECONDS, world.usage.check_report)
    timeline.run_for(_STORM_SECONDS)


@contextlib.contextmanager
def _seeded(seed, timeline):
    """The product's ids, the clock to which a store's version jumps, and pages of the ledger that
    are small enough for a run to fill."""
    ids = random.Random(f"ids {seed}")
    with (
        mock.patch.object(secrets, "token_bytes", ids.randbytes),
        mock.patch.object(secrets, "randbits", ids.getrandbits),
        mock.patch("gim_storage._history.time", Clock(timeline)),
        mock.patch.object(compaction, "PAGE_SPANS", 4),
    ):
        yield


class _Errors(logging.Handler):
    def __init__(self, timeline):
        super().__init__(logging.ERROR)
        self._timeline = timeline

    def emit(self, record):
        message = record.getMessage()
        # The simulated leader judges for itself what was set aside.
        if record.name != set_aside.log.name and not message.startswith("cannot list the machines"):
            self._timeline.fail(f"the server logged an error: {message}")


@contextlib.contextmanager
def _errors_fail(timeline):
    """Some errors are only logged."""
    log = logging.getLogger("instance_manager")
    with mock.patch.multiple(log, handlers=[_Errors(timeline)], propagate=False):
        yield
