"""The rarer kinds of work. Each run has only a few of them."""

from instance_manager.common.workloads.attempts import attempts_by_time
from instance_manager.controller.commands.requeue import requeue
from instance_manager.controller.commands.reservations import reserve
from instance_manager.v1.queue_service_pb2 import CreateReservationRequest
from instance_manager.v1.workload_service_pb2 import RequeueWorkloadRequest, UpdateWorkloadRequest
from tests.chaos.gateway import AUTOSCALED
from tests.chaos.holders import LEASE_SECONDS, LeaseHolder
from tests.chaos.processes import IGNORE_SIGTERM
from tests.chaos.readings import BUSY_AGES, LEAD_ALONE
from tests.chaos.users import ANN, CALLERS, IMPOSSIBLE, Users
from tests.support.world import ADMIN, submission

# The names of methods of SpecialUsers.
SPECIAL_ACTS = (
    *("lease", "reserve", "uneven_array", "impossible_job", "stubborn_job", "fpga_jobs"),
    *("batch_job", "lead_only_job", "singletons", "job_and_fallback", "timed_job", "pinned_job"),
    *("idle_job", "autoscaled_service"),
)


class SpecialUsers(Users):
    def fpga_jobs(self):
        """They need so little else that only the FPGAs keep them apart."""
        dice = self._dice
        shape = dice.choice([{"array": "0-2"}, {"array": "0-2", "priority": 5}, {"nodes": 2}])
        self.job(gpus=dice.choice([0, 0.3]), resources={"fpga": dice.choice([1, 1, 2])}, **shape)

    def batch_job(self):
        """It takes a whole node, or is soon requeued, or both."""
        name, is_exclusive = f"job{next(self._numbers)}", self._timeline.chance(0.6)
        self._submit("job", ADMIN, name=name, command=["work", "8", "0"], exclusive=is_exclusive)
        self._timeline.within(2, 10, self._requeue, name)

    def _requeue(self, name):
        request = RequeueWorkloadRequest(workload=name, idempotency_key=f"key-{name}")

        def change(loop):
            job = requeue(loop.cluster, request, ADMIN)
            if sum(r.stop_cause == r.REQUEUED for r in attempts_by_time(job)) > 1:
                self._timeline.fail(f"{name} was requeued twice by one call")

        self.ask("requeue", name, change)

    def uneven_array(self):
        """Its first member fails at once. Where history is purged, the other outlasts that."""
        seconds = 100 if self._world.scenario.has_purges else 8
        self.job("array", array="0-1", command=["work", f"1,{seconds}", "1,0"], time="0s")

    def stubborn_job(self):
        """It ignores SIGTERM and has a grace period of a century. Somebody soon wants it gone."""
        self.job(command=["work", "30", "0", IGNORE_SIGTERM], grace="36500d", time="0s")
        self._timeline.within(4, 15, self._force_out, *self._jobs[-1])

    def _force_out(self, name, caller):
        hosts = [m for m in self._world.machines if any(p.name == name for p in m.processes)]
        if hosts and self._timeline.chance(0.5):
            self.drain(hosts[0].name, 0)
        else:
            self.cancel(name, caller, force=True)

    def impossible_job(self):
        self._submit(IMPOSSIBLE, ADMIN, name=f"job{next(self._numbers)}", gpus=16)

    def lease(self):
        name, caller = f"lease{next(self._numbers)}", self._dice.choice(CALLERS)
        gpus, is_preemptible = self._dice.choice([0.3, 1, 2]), self._timeline.chance(0.3)
        spec, environment = submission(name=name, gpus=gpus, preemptible=is_preemptible)
        spec.kind, spec.lease_seconds = spec.LEASE, LEASE_SECONDS
        del spec.command[:]
        self._send("lease", caller, (spec, environment))
        self.holders[name] = LeaseHolder(self._world, name, caller)

    def reserve(self):
        dice = self._dice
        request = CreateReservationRequest(
            gpus=dice.choice([1, 2, 2]),
            start=self._timeline.now + dice.choice([0, 8, 25]),
            duration_seconds=dice.choice([10, 25]),
            **dice.choice([{"user": ANN.name}, {"project": "vision"}]),
        )

        def change(loop):
            made = reserve(loop.cluster, request).reservation
            return lambda records: records.has_had_reservation(made)

        self.ask("reservation", request.user or request.project, change)
        if request.start > self._timeline.now + 20:  # Short work may use its GPUs until then.
            self.job(command=["work", "3", "0"], time="5s", grace="1s", gpus=2)

    def lead_only_job(self):
        self.job("gang", nodes=2, gpus=self._dice.choice([0.3, 1]), lead_only=True)

    def singletons(self):
        for _ in range(2):
            command = ["work", "3", self._dice.choice("001"), f"v{next(self._numbers)}"]
            options = {"name": "single", "singleton": self._timeline.chance(0.8), "gpus": 0.3}
            self._submit("job", self._dice.choice([ADMIN, ADMIN, ANN]), command=command, **options)

    def job_and_fallback(self):
        self.job(command=["work", "3", self._dice.choice("011")])
        name, caller = self._jobs[-1]
        self._timeline.within(1, 4, lambda: self.job(after_failure=[name], caller=caller))

    def timed_job(self):
        """Its time limit is soon changed, and it may ask for a warning."""
        dice = self._dice
        shape = dice.choice([{}, {"nodes": 2}, {"nodes": 2, "lead_only": True}])
        warning = {"warn_signal": "USR1@8s"} if self._timeline.chance(0.8) else {}
        self.job(command=["work", "18", "0"], time="12s", gpus=0.3, **shape, **warning)
        self._timeline.within(
            4, 16, self._change_limit, *self._jobs[-1], dice.choice([0, 5, 16, 24])
        )

    def _change_limit(self, name, caller, seconds):
        request = UpdateWorkloadRequest(workload=name, time_limit_seconds=seconds)

        def change(loop):
            key = loop.workloads.update(request, caller).id
            return lambda records: any(
                job.spec.time_limit_seconds == seconds for job in records.members(key)
            )

        self.ask("change of a time limit", name, change)

    def pinned_job(self):
        """Services may hold all the GPUs of a named node for ever, so such a job asks for none."""
        names = sorted({self._dice.choice(self._world.machines).name for _ in range(2)})
        if self._timeline.chance(0.5):
            self.job(node=names, gpus=0, wait_for_nodes=True)
        else:
            self.job(exclude=names, gpus=self._dice.choice([0.3, 1]))

    def idle_job(self):
        """It runs until an operator cancels it, who does so only once its flag is right."""
        dice = self._dice
        shape = dice.choice([{}, {"nodes": 2}])
        flags = [LEAD_ALONE] * self._timeline.chance(0.4)
        command = ["work", "inf", "0", dice.choice(list(BUSY_AGES)), *flags]
        self.job(command=command, time="0s", gpus=0.3, **shape)

    def autoscaled_service(self):
        """Its callers and its gateways come and go."""
        dice, timeline, gateways = self._dice, self._timeline, self._world.gateways
        least = self._world.least_replicas
        self._submit(
            "service",
            ADMIN,
            kind="service",
            name=AUTOSCALED,
            command=["work", "inf", "0", f"v{next(self._numbers)}"],
            gpus=dice.choice([0.3, 1]),
            readiness="tcp",
            autoscale={"min": least, "max": 2, "target": 2, "idle_after": "12s"},
        )
        if timeline.chance(0.8):
            gateways.keep_one()
        for _ in range(2):
            timeline.within(0, 25, self._disturb_gateways)
        for requests in (dice.choice([1, 5]), dice.choice([0, 1, 5]), 0):
            timeline.within(0, 30, gateways.set_requests, requests)
        # By then a service with no callers may have been scaled to zero.
        timeline.within(25, 40, gateways.set_requests, 1)

    def _disturb_gateways(self):
        if not self._world.is_calm:
            self._world.gateways.disturb()
