"""The work that users submit, and what they and operators then do. Each call is repeated until
it is answered."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from instance_manager.common.errors import GimError, InvalidInput, Unavailable
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.rollback import roll_back
from instance_manager.controller.commands.submit import UPDATE_KEYS_KEPT
from tests.chaos.images import IMAGE
from tests.chaos.processes import CRASH, EXIT_0_ON_SIGTERM
from tests.chaos.uploads import MISSING_TREE, TREE
from tests.support.world import ADMIN, submission

# The names of methods of Users. Each is as likely as it is frequent here.
USUAL_ACTS = (
    *["job"] * 4,
    "gang",
    "array",
    "urgent_job",
    "apply",
    "apply",
    "scale",
    "withdraw",
    "drain_any",
)

ANN = Caller("ann", is_admin=True)
CALLERS = (ADMIN, ANN)
IMPOSSIBLE = "impossible job"
# Few enough to leave room for jobs, so that all work can finish.
_MOST_REPLICAS = {"web": 3, "api": 1}


@dataclass
class Call:
    kind: str
    name: str
    change: Callable
    is_answered: bool = False


class Users:
    def __init__(self, world):
        self._world, self._timeline, self._dice = world, world.timeline, world.dice
        self._numbers = itertools.count()
        self._jobs = []
        self._calls_for = Counter()  # the submits and roll-backs, by the workload's name
        self.unanswered = 0
        self.holders = {}  # by the name of the lease
        self.cleared_gpus = set()

    def act(self):
        getattr(self, self._dice.choice(self._world.scenario.acts))()

    def overtake(self):
        if self._timeline.chance(0.3):
            self.drain_any()
        else:
            self.job("array", array="0-2", priority=20, gpus=2, command=["work", "3", "0"])

    def ask(self, kind, name, change):
        """`change` takes the control loop, and may return a test of what its answer promises."""
        self.unanswered += 1
        self._try(Call(kind, name, change))

    def cancel(self, name, caller=ADMIN, force=False):
        def change(loop):
            key = loop.workloads.cancel(name, caller, force=force).id
            return lambda records: records.has_outcome(key)

        self.ask("forced cancel" if force else "cancel", name, change)

    def clear_gpu(self, uuid):
        self.cleared_gpus.add(uuid)
        self.ask("clearing", uuid, lambda loop: loop.fleet.clear_gpu(uuid))

    def _try(self, call):
        if not call.is_answered:
            servers = list(filter(None, self._world.servers.values()))
            # Clients follow the leader, or whichever server takes itself for that.
            if servers := [server for server in servers if server.leader]:
                server = self._dice.choice(servers)
                server.soon(server.calls, self._serve, server, call)
            self._timeline.within(1, 4, self._try, call)

    def _serve(self, server, call):
        world, kind, name = self._world, call.kind, call.name
        if not (leader := server.acting_leader()):
            return
        failovers = world.store.failovers
        try:
            holds = call.change(leader.loop)
        except Unavailable:
            return
        except GimError as error:
            self._timeline.note("call refused", kind, name, str(error))
            if kind == IMPOSSIBLE:
                self._timeline.note("impossible job refused", name)
            elif isinstance(error, InvalidInput) and kind != "reservation":
                self._timeline.fail(f"the {kind} of {name} was refused: {error}")
        else:
            self._timeline.note(f"{kind} acknowledged", name)
            if kind == IMPOSSIBLE:
                self._timeline.fail(f"{name} was accepted, though no node or pool could hold it")
            if callable(holds):
                what = f"the {kind} of {name}"
                world.promises.acknowledged(what, holds, world.store.failovers != failovers)
        if self._timeline.now < world.faults.replies_lost_until and self._timeline.chance(0.7):
            self._timeline.note("reply lost", kind, name)
        elif not call.is_answered:
            call.is_answered, self.unanswered = True, self.unanswered - 1

    def _submit(self, what, caller, upload="", **options):
        spec, environment = submission(**{"grace": "2s"} | options)
        spec.upload = upload
        self._send(what, caller, (spec, environment))

    def _send(self, what, caller, given):
        key, name = f"key-{next(self._numbers)}", given[0].name
        self._calls_for[name] += 1

        def change(loop):
            workload = loop.workloads.submit([given], caller, True, key)[0]
            # A service remembers only so many keys.
            if self._calls_for[name] <= min(workload.revision, UPDATE_KEYS_KEPT):
                self._timeline.fail(f"{name} was updated twice by one call")
            ids = list(workload.members) or [workload.id]
            return lambda records: all(records.has_had(i, given[0]) for i in ids)

        self.ask(what, name, change)

    def job(self, kind="job", **options):
        dice, name = self._dice, f"job{next(self._numbers)}"
        caller = dice.choice(CALLERS)
        caller = options.pop("caller", caller)
        if self._jobs and "after_failure" not in options and self._timeline.chance(0.15):
            earlier, caller = self._jobs[-1]
            options[dice.choice(["after", "after_any", "after_failure"])] = [earlier]
        self._jobs.append((name, caller))
        usual = {
            "command": ["work", str(dice.choice([1, 3, 8, 20])), dice.choice("0000001")],
            "gpus": dice.choice([0.3, 0.6, 1, 1, 2, 2]),
            "retries": dice.choice([0, 0, 1]),
            "preemptible": dice.random() < 0.6,
            "time": dice.choice(["0s", "0s", "0s", "15s"]),
            **dice.choice([{}, {}, {"project": "vision"}]),
        }
        usual["command"] += [EXIT_0_ON_SIGTERM] * self._timeline.chance(0.3)
        if self._timeline.chance(0.25):
            usual["image"] = IMAGE
        if self._timeline.chance(0.3):
            usual["keep"] = "out"
        if self._timeline.chance(0.25):
            usual["upload"] = dice.choice([*[TREE] * 6, MISSING_TREE])
        if caller == ANN and "nodes" in options:
            options["gpus"] = 1  # More would never fit her quota.
        self._submit(kind, caller, name=name, **usual | options)

    def gang(self):
        self.job("gang", nodes=2, gpus=self._dice.choice([1, 2]))

    def array(self):
        self.job("array", array=self._dice.choice(["0-1", "0-2", "0-2%1"]))

    def urgent_job(self):
        self.job(priority=10, gpus=2, preemptible=False)

    def apply(self):
        name = self._dice.choice(list(_MOST_REPLICAS))
        self._apply(name)
        if self._timeline.chance(0.3):
            self._timeline.within(8, 14, self._apply, name, CRASH)
            if self._timeline.chance(0.5):
                self._timeline.within(14, 24, self._roll_back, name)

    def _roll_back(self, name):
        key = f"key-{next(self._numbers)}"

        def change(loop):
            service = roll_back(loop.cluster, name, ADMIN, key)
            if service.revisions.rollback_keys[:].count(key) > 1:
                self._timeline.fail(f"{name} was rolled back twice by one call")
            return lambda records: records.has_had(service.id, service.spec)

        if not self._world.is_calm:
            self._calls_for[name] += 1
            self.ask("roll-back", name, change)

    def _apply(self, name, *flags):
        dice = self._dice
        if self._world.is_calm:
            return
        self._submit(
            "service",
            ADMIN,
            kind="service",
            name=name,
            command=["work", "inf", "0", f"v{next(self._numbers)}", "--idle", *flags],
            gpus=dice.choice([0.3, 1]),
            replicas=dice.randint(1, _MOST_REPLICAS[name]),
            **dice.choice([{}, {"readiness": "tcp"}]),
            **dice.choice([{}, {}, {"image": IMAGE}, {"upload": TREE}]),
        )

    def scale(self):
        replicas = self._dice.randint(0, _MOST_REPLICAS["web"])

        def change(loop):
            key = loop.workloads.scale("web", replicas, ADMIN).id
            return lambda records: records.has_had_replicas(key, replicas)

        self.ask("scale", "web", change)

    def withdraw(self):
        self.cancel(*self._dice.choice([*self._jobs[-4:], ("api", ADMIN)]))

    def drain_any(self):
        self.drain(self._dice.choice(self._world.machines).name, self._dice.choice([None, 0, 5]))

    def drain(self, name, seconds):
        self.ask("drain", name, lambda loop: loop.fleet.drain(name, seconds))
