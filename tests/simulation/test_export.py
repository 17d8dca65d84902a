import csv
import json

import pytest

from instance_manager.common.units import GIB
from instance_manager.controller.commands.auth import Caller
from instance_manager.simulation.export.export import trace_of
from instance_manager.simulation.export.files import write_nodes, write_workloads
from instance_manager.simulation.export.losses import Loss
from instance_manager.simulation.export.workloads import Period
from instance_manager.simulation.fleet import scheduler_for
from instance_manager.simulation.replay import replay
from instance_manager.simulation.trace import read_nodes, read_stays
from tests.support.world import World

FILES = ("--nodes", "n.csv", "--workloads", "w.csv")


@pytest.fixture
def world():
    world = World()
    world.add_node("a", 2)
    return world


def run(world, seconds=10, **options):
    job = world.submit(**options)
    world.advance(seconds)
    for attempt_id in world.attempts_of(job):
        world.end_attempt(attempt_id, 0)
    world.settle()
    return job


def export(world, *ids, period=None, without=""):
    nodes = [
        record.value for name, record in sorted(world.snapshot.nodes.items()) if name != without
    ]
    return trace_of(nodes, list(map(world.get, ids)), period or Period())


def replayed(trace, folder):
    """By name: the wait and the node of each row that starts, after a trip through the files."""
    write_nodes(folder / "n.csv", trace.nodes)
    write_workloads(folder / "w.csv", trace.rows)
    nodes, (arrivals, stays) = read_nodes(folder / "n.csv"), read_stays(folder / "w.csv")
    return {
        arrivals[row].name: (at - stays[row].arrives_at, spot.node)
        for row, at, spot in replay(nodes, arrivals, stays, scheduler_for("pack", nodes, arrivals))
    }


def test_a_replay_of_plain_jobs_repeats_their_waits_and_their_backfill(world, tmp_path):
    long = world.submit(gpus=1, time="100s", name="long")
    large = world.submit(gpus=2, name="large")
    short = run(world, 20, gpus=1, time="30s", name="short")
    world.advance(40)
    world.exit(long)
    world.exit(large)

    trace = export(world, long, large, short)

    assert not trace.losses
    assert replayed(trace, tmp_path) == {
        "long#1": (0, "a"),
        "large#2": (60, "a"),
        "short#3": (0, "a"),
    }


@pytest.mark.parametrize(
    ("options", "gpus", "milli", "models"),
    [
        ({}, 0, 0, ()),
        ({"gpus": 0.25}, 1, 250, ()),
        ({"gpus": "a100:1"}, 1, 1000, ("A100 40GB", "A100 80GB")),
        ({"gpus": "a100-40gb|t4:1"}, 1, 1000, ("A100 40GB",)),
        ({"gpus": "mig:1"}, 1, 1000, ("A100 MIG 1g.5gb",)),
        ({"min_gpu_memory": "80G"}, 1, 1000, ("A100 80GB", "H100 80GB")),
        ({"gpus": 2, "gpu_memory": "60GiB"}, 2, 750, ("A100 80GB", "H100 80GB")),
    ],
)
def test_a_request_keeps_to_the_gpus_that_it_could_use(
    world, tmp_path, options, gpus, milli, models
):
    world.add_node("b", 1, model="A100", size=40 * GIB)
    world.add_node("c", 1, model="A100")
    world.add_node("d", [{"mig_parent": "card"}], model="A100 MIG 1g.5gb", size=5 * GIB)

    trace = export(world, run(world, **options))

    [arrival] = [row.arrival for row in trace.rows]
    assert (arrival.gpus, arrival.gpu_milli, arrival.models) == (gpus, milli, models)
    [(_, node)] = replayed(trace, tmp_path).values()
    assert not models or {one.name: one.model for one in trace.nodes}[node] in models


def test_each_attempt_of_each_part_is_a_row(world):
    world.add_node("b", 2)
    job = world.submit(gpus=1, nodes=2, retries=1, name="gang")
    began = int(world.clock.now)
    world.advance(5)
    world.exit(job, code=1)
    world.advance(60)
    world.exit(job, part=0)
    world.exit(job, part=1)

    trace = export(world, job)

    assert [(r.arrival.name, r.arrival.gpus, r.created_at - began) for r in trace.rows] == [
        ("gang#1 part 0", 1, 0),
        ("gang#1 part 1", 1, 0),
        ("gang#1 part 0 attempt 2", 1, 5),
        ("gang#1 part 1 attempt 2", 1, 5),
    ]
    assert [row.deleted_at - began for row in trace.rows] == [5, 5, 65, 65]
    assert trace.losses == {Loss.GANG: 1, Loss.RETRIED: 1}


def test_what_a_trace_cannot_hold_is_counted(world):
    world.add_node("gone", 4, model="T4", size=16 * GIB)
    service = world.serve(gpus=1)
    world.cancel(service)
    world.cancel(never := world.submit(hold=True))
    first = run(world, gpus="t4:4", caller=Caller("ada", is_admin=False))
    after = run(world, after=first, priority=1, node="a", strategy="spread", gpu_memory="1GiB")
    whole = run(world, exclusive=True, node="a")

    trace = export(world, service, never, first, after, whole, world.submit(), without="gone")

    once = "SERVICE NEVER_RAN GONE NO_NODE HELD PRIORITY STRATEGY BYTES AS_PLACED UNFINISHED"
    assert trace.losses == {Loss[name]: 1 for name in once.split()} | {
        Loss.OWNERS: 2,
        Loss.PINNED: 2,
    }
    assert [row.arrival.demand for row in trace.rows] == [1000, 4000, 12, 2000]


def test_a_node_with_mixed_gpus_is_divided_among_them(world):
    world.add_node("m", [{}, {}, {"model": "T4"}], cpus=9, named_resources={"fpga": 1})

    trace = export(world)

    assert [(n.name, n.cpu_milli, n.gpus, n.named) for n in trace.nodes[1:]] == [
        ("m (H100 80GB)", 6000, 2, ()),
        ("m (T4 80GB)", 3000, 1, (("fpga", 1),)),
    ]
    assert trace.losses == {Loss.MIXED: 1}


def test_a_period_takes_the_work_that_overlaps_it(world):
    began, jobs = world.clock.now, [run(world, 10) for _ in range(4)]

    trace = export(world, *jobs, period=Period(began + 15, began + 25))

    assert [row.arrival.name for row in trace.rows] == ["job#2", "job#3"]


def test_a_viewer_exports_a_fleet_and_replays_it_with_another_node(site):
    site.up("--name=007")
    site.out("run", "--gpus=4", "--name=mar", "--", "true")
    as_viewer = {"env": {**site.env, "GIM_CREDENTIALS": str(site.token("vi", "viewer"))}}
    (site.folder / "w.csv").write_text("mine")

    refused = site.gim("export-trace", *FILES, **as_viewer)
    assert refused.returncode == 1 and "w.csv exists" in refused.stderr
    assert (site.folder / "w.csv").read_text() == "mine" and not (site.folder / "n.csv").exists()
    assert site.gim("export-trace", *FILES, "--force", "--since=1h", **as_viewer).returncode == 0

    for file, name in (("n.csv", "'007"), ("w.csv", "'mar#1")):
        assert list(csv.reader((site.folder / file).read_text().splitlines()))[1][0] == name
    report = json.loads(site.out("simulate", *FILES, "--replay", "--add-node=007", "--json"))
    assert (report["gpus"], report["results"][0]["peak_percent"]) == (8, 50)
