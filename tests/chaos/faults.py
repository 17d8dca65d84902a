"""What goes wrong. Each fault is a method of Faults."""

from collections import defaultdict

from tests.chaos.config import FPGAS
from tests.chaos.network import KEEPALIVE

_POINTS = (
    *("before a commit", "after a commit") * 3,
    *("before a provider call", "after a provider call", "after a listing"),
    *("after a read", "before a beat", "after a beat"),
)
# A held call cannot go on before those that were held after it.
_MOST_HELD = 3
_HOUR, _YEAR = 3_600, 365 * 86_400


class Faults:
    def __init__(self, world):
        self._world, self._timeline, self._dice = world, world.timeline, world.dice
        self._kinds = world.scenario.faults
        if not world.has_election:
            self._kinds = [*self._kinds, "race"]
        # By point: what strikes the next one to reach it.
        self._traps = defaultdict(list)
        self._slow_commits = self._dice.choice([0, 0.1, 0.5]) if world.has_election else 0.5
        self.disorder_until = self.replies_lost_until = 0

    def strike(self):
        getattr(self, self._dice.choice(self._kinds))()

    def stop(self):
        world = self._world
        self._traps.clear()
        world.store.refused_until.clear()
        self._slow_commits = self.disorder_until = self.replies_lost_until = 0
        world.store.down_until = world.cloud.failing_until = world.cloud.lagging_until = 0
        world.cloud.throttling_until = 0

    def spring(self, point, victim):
        """Returns whether a fault was waiting at the point."""
        if self._timeline.depth >= _MOST_HELD:
            return False
        if traps := self._traps.get(point):
            traps.pop()(victim, point)
            return True
        if point == "before a commit" and self._timeline.chance(self._slow_commits):
            self._timeline.hold([self._timeline.running], self._dice.uniform(0, 0.5))
        return False

    def _for(self, least, most):
        return self._timeline.now + self._dice.uniform(least, most)

    def _machine(self):
        """Those with work on them are the likelier."""
        machines = self._world.machines
        return self._dice.choices(machines, [1 + 2 * len(m.processes) for m in machines])[0]

    def _server(self):
        return self._dice.choice(list(self._world.servers.values()))

    def server_crash(self):
        def crash(server, point):
            self._timeline.note(f"server crash {point}", server.name)
            self._world.crash(server)

        self._traps[self._dice.choice(_POINTS)].append(crash)

    def server_stop(self):
        if server := self._server():
            self._timeline.note("server stopped", server.name)
            server.soon(server.ticks, self._world.crash, server, True)

    def freeze(self):
        def freeze(server, point):
            seconds = self._dice.uniform(3, 20)
            self._timeline.note(f"server frozen {point}", server.name, round(seconds))
            for end in server.ends:
                if (patience := self._dice.uniform(*KEEPALIVE)) < seconds:
                    self._timeline.after(patience, end.peer.hang_up)
            self._timeline.hold(server.threads, seconds)
            self._timeline.note("server woke", server.name)

        self._traps[self._dice.choice(_POINTS)].append(freeze)

    def clock_jump(self):
        """It is over well within the five minutes after which a server would believe it."""
        if server := self._server():
            clock = server.system_clock
            clock.jump = self._dice.choice([_YEAR, _YEAR, _HOUR, -_HOUR, -_YEAR])
            clock.jumped_until = self._for(10, 45)
            self._timeline.note(
                f"clock jumped {'ahead' if clock.jump > 0 else 'back'}", server.name
            )

    def race(self):
        """Two loops plan alike, so a plan needs its guards only if other work overtakes it."""

        def overtake(server, point):
            self._timeline.note("placement overtaken", server.name)
            self._world.users.overtake()
            self._timeline.hold([self._timeline.running], self._dice.uniform(1, 3))

        self._traps["before a placement"] = [overtake]

    def agent_crash(self):
        def crash(machine, point):
            if machine.agent:
                self._timeline.note(f"agent crash at {point}", machine.name)
                machine.agent.crash()
                seconds = self._dice.choice([0.1, 2, 25])
                self._timeline.within(0, seconds, self._world.start_agent, machine)

        if self._timeline.chance(0.5):
            crash(self._machine(), "rest")
        else:
            self._traps["an agent's step"].append(crash)

    def fewer_fpgas(self):
        """An agent is restarted with fewer, often while work for all of them is on its way."""

        def shrink(machine, point=""):
            if machine.agent and not machine.is_launched:
                self._timeline.note("FPGAs taken away", machine.name)
                self._declare(machine, self._dice.randrange(FPGAS))
                self._timeline.within(5, 30, self._declare, machine, FPGAS)

        if self._timeline.chance(0.3):
            shrink(self._machine())
        else:
            self._traps["an agent's step"].append(shrink)

    def _declare(self, machine, fpgas):
        if machine.agent:
            machine.agent.crash()
        machine.inventory.named_resources["fpga"] = fpgas
        self._timeline.within(0, 2, self._world.start_agent, machine)

    def supervisor_crash(self):
        if supervised := [p for p in self._machine().processes if p.is_supervised]:
            process = self._dice.choice(supervised)
            self._timeline.note("supervisor crash", process.attempt_id)
            process.kill_supervisor()

    def gpu_fault(self):
        if (machine := self._machine()).agent:
            gpu = self._dice.choice(machine.inventory.gpus)
            self._timeline.note("GPU fault", gpu.uuid)
            machine.break_gpu(gpu)
            self._timeline.within(5, 40, self._world.users.clear_gpu, gpu.uuid)

    def full_disk(self):
        """It often strikes just as work starts, before the agent can have noticed it."""

        def fill(machine, point=""):
            seconds = self._dice.uniform(3, 30)
            self._timeline.note("disk full", machine.name, round(seconds))
            machine.disk.full_until = max(machine.disk.full_until, self._timeline.now + seconds)
            self._world.health.disk_filled(machine, seconds)

        if self._timeline.chance(0.5):
            fill(self._machine())
        else:
            self._traps["an agent's step"].append(fill)

    def late_stop(self):
        """A job is drained or preempted between its exit and the report of that."""

        def stop(machine, point):
            self._cut_off(machine, self._for(4, 8))
            if self._timeline.chance(0.7):
                self._world.users.drain(machine.name, 0)
            else:
                self._world.users.overtake()

        self._traps["a job's success"].append(stop)

    def reboot(self):
        if (machine := self._machine()).is_on:
            self._timeline.note("machine rebooted", machine.name)
            machine.power_off()
            self._timeline.within(2, 40, self._world.power_on, machine)

    def machine_loss(self):
        world, machine = self._world, self._machine()
        if not machine.is_launched:
            self._timeline.note("own machine lost", machine.name)
            world.destroy(machine)
            world.add_own_machine()
        elif self._timeline.chance(0.5):
            self._timeline.note("launched machine hung", machine.name)
            machine.is_gone = True
            machine.power_off()
        else:
            self._timeline.note("launched machine vanished", machine.name)
            del world.cloud.machines[world.cloud.id_of(machine)]
            world.cloud.follow()

    def reclaim(self):
        """In a run with this fault, every terminated machine stays listed for a while."""
        cloud = self._world.cloud
        if cloud.hardware:
            state = self._dice.choice(["terminating", "terminating", "stopped"])
            cloud.set_state(self._dice.choice(sorted(cloud.hardware)), state)

    def partition(self):
        until, machines = self._for(3, 35), self._world.machines
        for machine in machines if self._timeline.chance(0.2) else [self._machine()]:
            self._cut_off(machine, until)

    def _cut_off(self, machine, until):
        self._timeline.note("partition", machine.name)
        machine.cut_off_until = until
        if machine.agent and machine.agent.end:
            machine.agent.end.cut()

    def gateway_change(self):
        self._world.gateways.disturb()

    def disorder(self):
        self.disorder_until = self._for(3, 12)

    def lost_replies(self):
        self.replies_lost_until = self._for(3, 12)

    def store_outage(self):
        server = self._server() if self._timeline.chance(0.5) else None
        self._timeline.note("server cut off from the store" if server else "store outage")
        (server.link if server else self._world.store).down_until = self._for(1, 12)

    def refused_record(self):
        workloads = self._world.records.workloads
        if live := sorted(key for key, workload in workloads.items() if not workload.finished_at):
            self._timeline.note("record refused", key := self._dice.choice(live))
            self._world.store.refused_until[key] = self._for(3, 15)

    def unknown_outcome(self):
        point = f"reply to a {self._dice.choice(['commit', 'commit', 'commit', 'beat'])}"
        self._traps[point] += [lambda server, point: None] * self._dice.randint(1, 3)

    def store_failover(self):
        def fail_over(*_):
            self._world.store.fail_over(self._dice.choice([0.05, 0.5, 3, 10]))

        if self._timeline.chance(0.5):
            self._traps[self._dice.choice(_POINTS)].append(fail_over)
        else:
            fail_over()
            self._world.store.down_until = self._for(0, 3)

    def provider_errors(self):
        self._world.cloud.failing_until = self._for(3, 25)

    def throttling(self):
        self._world.cloud.throttling_until = self._for(3, 25)

    def lagging_listings(self):
        self._world.cloud.lagging_until = self._for(10, 30)

    def pool_edit(self):
        self._timeline.note("pool edited")
        self._world.configure(self._dice.randint(1, 4), self._dice.choice([2, 4]))


KINDS = (
    *("server_crash", "server_stop", "freeze", "agent_crash", "supervisor_crash", "reboot"),
    *("machine_loss", "partition", "disorder", "lost_replies", "store_outage", "unknown_outcome"),
    *("store_failover", "provider_errors", "lagging_listings", "pool_edit", "race"),
    *("clock_jump", "gpu_fault", "refused_record", "full_disk", "late_stop"),
    *("reclaim", "throttling", "fewer_fpgas", "gateway_change"),
)
