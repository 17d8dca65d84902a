"""Once the faults have stopped, everything must come to rest."""

from collections import Counter

from gim_storage import StorageError
from instance_manager.controller.audit import findings
from instance_manager.reconciler.config import account_of
from instance_manager.state.workload_lifecycle import FINAL_STATES
from instance_manager.v1.instance_pb2 import Instance
from instance_manager.v1.workload_pb2 import Workload, WorkloadSpec
from tests.chaos.config import MOST_MACHINES
from tests.chaos.records import ENDED, quarantined
from tests.chaos.timeline import Broken

# A pool's longest rest after the failures of one run fits in this.
PATIENCE = 2_000
_LOOK_SECONDS = 3
_GANG_NODES = 2


class Restless(Broken):
    pass


def settle(world):
    world.timeline.note("faults stopped")
    world.is_calm = True
    world.faults.stop()
    world.configure(MOST_MACHINES, world.gpus_launched)
    if not world.has_election and (second := world.servers.pop("b")):
        second.crash()
    try:
        _wait(world, _unfinished_work)
    except Restless:
        if (short := _machines_short_for_a_gang(world)) <= 0:
            raise
        # No service is moved to make room, so a gang that needs whole machines needs more.
        world.configure(MOST_MACHINES + short, world.gpus_launched)
        _wait(world, _unfinished_work)
    world.timeline.note("work settled")
    for workload in _live(world):
        world.users.cancel(workload.id)
    _wait(world, _leftovers)
    world.timeline.note("fleet emptied")
    world.usage.check_report()
    if world.scenario.has_purges:
        _wait(world, lambda world: world.history.leftovers())
        world.timeline.note("history emptied")
        world.usage.check_report()


def _wait(world, problems):
    for _ in range(PATIENCE // _LOOK_SECONDS):
        world.timeline.run_for(_LOOK_SECONDS)
        _tidy(world)
        if not (problem := next(problems(world), "") or next(_disagreements(world), "")):
            return
    raise Restless(f"it never came to rest: {problem}")


def _machines_short_for_a_gang(world):
    most = MOST_MACHINES + sum(not machine.is_launched for machine in world.machines)
    return _GANG_NODES - most + sum(bool(machine.processes) for machine in world.machines)


def _tidy(world):
    """All that the manual leaves to an operator: ending drains, clearing GPUs, removing machines
    that died, restarting gateways, and cancelling the jobs that would never end."""
    if world.users.unanswered:
        return
    machines = {machine.name for machine in world.machines}
    for name, node in sorted(world.records.nodes.items()):
        instance = world.records.instances.get(node.instance_id)
        if name.startswith("own") and name not in machines:
            world.users.ask("removal", name, lambda loop, name=name: loop.fleet.remove(name))
        elif node.cordoned and instance and instance.status == Instance.RUNNING:
            world.users.ask("uncordon", name, lambda loop, n=name: loop.fleet.cordon(n, False))
        for uuid in sorted(quarantined(node)):
            world.users.clear_gpu(uuid)
    for workload in _live(world):
        spec = workload.spec
        is_endless = spec.kind == WorkloadSpec.JOB and "inf" in spec.command
        is_stranded = spec.node_names and machines.isdisjoint(spec.node_names)
        if workload.HasField("outcome"):
            continue
        if is_stranded or (is_endless and world.idle_gpus.is_rightly_flagged(workload)):
            world.users.cancel(workload.id)
        elif spec.HasField("autoscale"):
            world.gateways.keep_one()
            world.autoscaling.send_served_callers_away(spec)


def _live(world):
    return [w for w in world.records.workloads.values() if w.state not in FINAL_STATES]


def _unfinished_work(world):
    wanted = Counter()
    for workload in _live(world):
        spec = workload.spec
        if spec.kind != WorkloadSpec.SERVICE or workload.HasField("outcome"):
            yield f"{spec.name} is {Workload.State.Name(workload.state)}"
        elif workload.ready_replicas != spec.replicas:
            yield f"{spec.name} has {workload.ready_replicas} of {spec.replicas} replicas ready"
        elif spec.HasField("autoscale"):
            yield from world.autoscaling.leftovers(spec)
        wanted[spec.name, *spec.command] += spec.replicas
    running = Counter((p.name, *p.command) for m in world.machines for p in m.processes)
    if running != wanted:
        yield f"the processes are {dict(running)}, and should be {dict(+wanted)}"


def _leftovers(world):
    yield from _unfinished_work(world)
    yield from (f"{workload.spec.name} is still live" for workload in _live(world))
    yield from (f"attempt {key} still has a claim on {node}" for key, node in world.records.claims)
    yield from (f"{w.spec.name} is owed files" for w in world.records.workloads.values() if w.owed)
    yield from world.health.leftovers()
    yield from world.uploads.leftovers()
    if len(world.cloud.machines) > world.least_machines:
        yield f"the idle pool keeps the machines {sorted(world.cloud.machines)}"
    instances = world.records.instances
    for key, instance in instances.items():
        if instance.status not in (Instance.RUNNING, *ENDED):
            yield f"instance {key} is {Instance.InstanceStatus.Name(instance.status)}"
    nodes, machines = set(world.records.nodes), {m.name for m in world.machines}
    if nodes != machines:
        yield f"the nodes are {sorted(nodes)}, and the machines {sorted(machines)}"


def _disagreements(world):
    if world.users.unanswered:
        yield "a call is unanswered"
    leaders = [s.acting_leader() for s in world.servers.values() if s and s.acting_leader()]
    if len(leaders) != 1:
        yield f"{len(leaders)} servers lead"
    else:
        yield from _findings(world, leaders[0])


def _findings(world, leader):
    """What `gim check` would print."""
    try:
        snapshot = leader.loop.cluster.snapshots.get()
    except StorageError as error:
        return [str(error)]
    machines = [machine for _, _, machine in world.cloud.machines.values()]
    listings = {account_of(pool.launch): machines for pool in world.config.pools.values()}
    found = findings(snapshot, leader.connections.reports(), listings)
    return sorted(f"{finding.subject}: {finding.detail}" for finding in found)
