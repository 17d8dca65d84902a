"""The three promises, checked at each commit, answer, start of a process and listing."""

from collections import Counter, defaultdict

from instance_manager.common.units import GIB
from instance_manager.state.tables import CLUSTER, EVENTS, LEADER, NODES, TERM_KEY
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.node_pb2 import Node
from instance_manager.v1.workload_pb2 import Replica, Workload, WorkloadSpec
from tests.chaos.records import WORK_TABLES, claims_of, deciding_parts, is_instance_table

GPU_BYTES = 80 * GIB
_OPEN_TO_STANDBYS = (CLUSTER.name, LEADER.name, EVENTS.name)
_MOST_LISTINGS_UNRECORDED = 4


def overbooked(holds):
    """Of holds that each give bytes by GPU, where 0 is all of it: a GPU that cannot serve them."""
    by_gpu = defaultdict(list)
    for gpus in holds:
        for uuid, size in gpus.items():
            by_gpu[uuid].append(size or GPU_BYTES)
    return min((uuid for uuid, sizes in by_gpu.items() if sum(sizes) > GPU_BYTES), default="")


class Promises:
    def __init__(self, world):
        self._world, self._timeline, self._fail = world, world.timeline, world.timeline.fail
        self.records = world.records
        # The attempts that had a true reason to fail.
        self.harmed = set()
        self._answers = []
        self.begun, self._succeeded = set(), set()  # attempts, each with its node
        self.succeeded_unprompted = set()  # those whose supervisors know that nothing stopped them
        self._exited_0 = set()  # those too that did so on SIGTERM, with their work undone
        self._intended = set()  # every instance that has been stored
        self._noted = set()
        # Attempts that the store has given up, and work that was changed by commits that it lost.
        self._disowned, self.set_back = set(), set()

    # Nothing acknowledged is lost.

    def acknowledged(self, what, holds, crossed_a_failover):
        if holds(self.records):
            self._answers.append((what, holds))
        elif not crossed_a_failover:
            self._fail(f"{what} was acknowledged, and is not in the store")

    def lost(self, entries):
        """A failover excuses the answers that rested on the lost commits, and no others."""
        for table, key, _ in entries:
            self.records.refresh(table, key, is_failover=True)
        for table, key, entry in entries:
            if table in WORK_TABLES and entry:
                workload = Workload.FromString(entry.value)
                self._disowned.update(claims_of(workload).keys() - self.records.claims.keys())
                self.set_back.add((workload.spec.name, key))
        kept = [(what, holds) for what, holds in self._answers if holds(self.records)]
        if len(kept) < len(self._answers):
            self._timeline.note("answer lost in a failover")
        self._answers = kept
        self._check_claims()

    def _check_work(self, workload):
        name, is_job = workload.spec.name, workload.spec.kind == WorkloadSpec.JOB
        for replica in workload.replicas:
            if replica.stop_cause:
                cause = Replica.StopCause.Name(replica.stop_cause)
                self._note_once(f"replica stopped, {cause.lower()}", replica.attempt_id)
        if not is_job:
            return
        # Singletons share a name, and differ in their commands.
        named = (w for w in self.records.workloads.values() if w.spec.name == name)
        same = (w for w in named if w.spec.command == workload.spec.command)
        if len(ids := {w.array_id or w.id for w in same}) > 1:
            self._fail(f"{name} was submitted once, and stored as {sorted(ids)}")
        if not workload.HasField("outcome"):
            return
        self._note_once(f"job {Workload.State.Name(workload.outcome).lower()}", workload.id)
        attempts = [*workload.replicas, *workload.ended]
        is_set_back = (name, workload.id) in self.set_back
        # If a failover loses a stop, the exit code is all that the store has to go by.
        good = self._exited_0 if is_set_back else self._succeeded
        has_succeeded = any(deciding_parts(workload, replica) <= good for replica in attempts)
        if workload.outcome == Workload.SUCCEEDED and workload.spec.lead_only:
            self._note_once("job ended with its lead", workload.id)
        if workload.outcome == Workload.SUCCEEDED and not has_succeeded:
            self._fail(f"{name} is said to have succeeded, and no process of it did")
        is_harmed = any(replica.attempt_id in self.harmed for replica in attempts)
        is_harmed = is_harmed or "kept files" in workload.reason  # KeptFiles judges these.
        if workload.outcome == Workload.FAILED and not is_harmed and not is_set_back:
            self._fail(f"{name} failed though nothing harmed it: {workload.reason}")

    # No GPU is booked twice.

    def began(self, machine, process):
        self._timeline.note("process began", machine.name, process.name, process.attempt_id)
        if (key := (process.attempt_id, machine.name)) in self.begun:
            self._fail(f"attempt {process.attempt_id} began twice on {machine.name}")
        self.begun.add(key)
        if uuid := overbooked(each.gpus for each in machine.running()):
            self._fail(f"GPU {uuid} is used twice")
        self._check_claimed(machine, process)
        workload, replica = self.records.attempt_of(process)
        for oracle in (self._world.uploads, self._world.parts) if replica else ():
            oracle.began(machine, process, workload, replica)

    def exited(self, machine, process, code, unprompted):
        self._timeline.note("process exited", machine.name, process.name, process.attempt_id, code)
        key = process.attempt_id, machine.name
        if code == 0:
            self._exited_0.add(key)
        if process.has_done_its_work:
            self._succeeded.add(key)
            if unprompted:
                self.succeeded_unprompted.add(key)
        elif code == 0:
            self._timeline.note("process exited 0 on SIGTERM", process.name)

    def _check_claims(self):
        if uuid := overbooked(self.records.claims.values()):
            self._fail(f"GPU {uuid} is booked twice")
        for machine in self._world.machines:
            for process in machine.running():
                self._check_claimed(machine, process)

    def _check_claimed(self, machine, process):
        key = process.attempt_id, machine.name
        if self.records.claims.get(key) != process.gpus and key not in self._disowned:
            self._fail(f"attempt {key[0]} of {process.name} runs on {key[1]} with no claim")

    def check_writer(self, server, writes):
        term = self._world.store.tables[LEADER.name].get(TERM_KEY)
        if not self._world.has_election or (term and term.value.endswith(f" {server.name}")):
            return
        if tables := sorted({table for table, _, _ in writes}.difference(_OPEN_TO_STANDBYS)):
            self._fail(f"{server.name} wrote to {tables[0]}, and does not lead")

    # No machine is leaked.

    def launched(self, machine):
        self._timeline.note("machine launched", machine.id, machine.instance_id)
        if machine.instance_id not in self._intended:
            self._fail(f"machine {machine.id} was launched before its instance was stored")

    def listed(self, machines, unrecorded):
        """A machine may lack a record for a moment, but not after its leader has kept seeing it."""
        strays = [machine for machine in machines if not self.records.has_live_record(machine)]
        counts = Counter({machine: unrecorded[machine] + 1 for machine in strays})
        for machine, count in counts.items():
            self._note_once("machine without a record", machine.instance_id)
            if count > _MOST_LISTINGS_UNRECORDED:
                self._fail(f"machine {machine.id} is leaked: it has no live record")
        return counts

    def committed(self, server, keys):
        if not (keys := sorted(key for key in keys if key[0] != LEADER.name)):
            return
        records = self.records
        for table, key in keys:
            if table == NODES.name and key not in self._world.store.tables[table]:
                # Its machine is taken for gone, and may never join again.
                self._disowned.update(claim for claim in records.claims if claim[1] == key)
        before = records.before()
        shown = [self._take_in(table, key) for table, key in keys]
        self._timeline.note("commit", server.name, *filter(None, shown))
        self._check_write_offs((key for table, key in keys if is_instance_table(table)), before)
        records.note_changes(before)
        for oracle in self._world.oracles:
            oracle.committed(before)
        if changed := {key: None for table, key in keys if table in WORK_TABLES}:
            self._check_claims()
            for workload in filter(None, map(records.workloads.get, changed)):
                self._check_work(workload)
            for what, holds in self._answers:
                if not holds(records):
                    self._fail(f"{what} was acknowledged, and is no longer in the store")
        for leader in self._world.leaders():
            leader.wake()

    def _check_write_offs(self, keys, before):
        """Its work is placed again and no limit counts it, so it must be unable to come back."""
        for instance in filter(None, map(self.records.instances.get, keys)):
            key = instance.instance_id
            if not instance.shutting_down:
                continue
            self._note_once("machine written off", key)
            if any(node == key for _, node in before.claims):
                self._note_once("work taken from a machine that is shutting down", key)
            _, _, machine = self._world.cloud.machines.get(instance.cloud_instance_id, (0, 0, None))
            is_its_own = machine and machine.instance_id == instance.launch_request_id
            if is_its_own and machine.state != "terminating":
                self._fail(f"machine {machine.id} was written off, and could come back")

    def _take_in(self, table, key):
        """Returns the record in a few words, for the trace."""
        records = self.records
        records.refresh(table, key)
        if table in WORK_TABLES and (workload := records.workloads.get(key)):
            state = Workload.State.Name(workload.state)
            return f"{key}/{workload.spec.name}={state}{list(claims_of(workload))}"
        if table == NODES.name:
            state = Node.State.Name(records.nodes[key].state) if key in records.nodes else "REMOVED"
            self._note_once(f"node {state.lower()}", key)
            return f"node {key}={state}"
        if is_instance_table(table) and (instance := records.instances.get(key)):
            self._intended.add(key)
            status = Instance.InstanceStatus.Name(instance.status)
            if instance.HasField("launch"):
                self._note_once(f"instance {status.lower()}", key)
            return f"instance {key}={status}"
        return ""

    def _note_once(self, kind, subject):
        if (kind, subject) not in self._noted:
            self._noted.add((kind, subject))
            self._timeline.note(kind, subject)
