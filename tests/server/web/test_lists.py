"""The lists of running, waiting and finished work, on the real control loop."""

import random
from datetime import datetime
from types import SimpleNamespace

import pytest

from instance_manager.common.errors import InvalidInput
from instance_manager.controller.commands.auth import Caller
from instance_manager.server.queries.pools import PoolQueries
from instance_manager.server.queries.queue import QueueQueries
from instance_manager.server.web.lists import finished, hours, pages
from instance_manager.server.web.lists.workload_lists import ListQuery, WorkloadLists
from instance_manager.state.tables import finished_in
from instance_manager.v1.node_pb2 import GpuFault
from instance_manager.v1.workload_pb2 import Environment, WorkloadSpec
from tests.support.slow import seeds
from tests.support.world import ADMIN, KEY, World, inventory

ANN, BOB, EVE = (Caller(name, is_admin=False) for name in ("ann", "bob", "Eve"))


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    for module in (pages, finished):
        monkeypatch.setattr(module, "PAGE_ROWS", 4)


class Lists:
    def __init__(self, world):
        self._world, pools = world, PoolQueries(world.loop, None)
        self.queries = QueueQueries(world.loop, pools, world.scheduler())
        self._lists = WorkloadLists(world.loop.cluster, self.queries)
        self.summary = self._lists.summary

    def page(self, view, q="", page="", array=""):
        return self._lists.page(ListQuery(view, q, page, array))

    def rows(self, view, q="", array="", token=""):
        rows = (page := self.page(view, q, token, array))["rows"]
        return rows + (self.rows(view, q, array, page["next"]) if page["next"] else [])

    def ids(self, *query, **more):
        return [row["id"] for row in self.rows(*query, **more)]

    def why(self, key):
        with self.queries.locked_snapshot() as snapshot:
            return self.queries.explanation(snapshot, snapshot.workloads[key].value)


@pytest.fixture(scope="module")
def lab():
    """Work that waits for each cause. Ann has used the most, and Eve nothing."""
    world, ids = World(), SimpleNamespace()
    world.configure(user_quotas={"bob": {"gpus": 2}})
    world.add_node("a", 8, pool="serve", model="NVIDIA A100")
    world.add_node("b", 4)
    ids.partial = world.serve(gpus=1, replicas=12, min_replicas=1, pool="serve", caller=ANN)
    ids.array = world.submit(gpus=1, array="0-9%1", caller=BOB, name="sweep")
    lease = WorkloadSpec(kind="LEASE", resources={"gpus": 3})
    ids.lease = world.loop.workloads.submit([(lease, Environment())], ANN)[0].id
    ids.no_gpu = world.submit(name="x" * 100 + "-Tail", caller=EVE, labels={"team": "NLP"})
    ids.idle = world.serve("idle", replicas=0)
    ids.crashing = world.serve("crashing")
    world.advance(5)
    ids.held = world.submit(hold=True, project="vision")
    ids.later = world.submit(start="+2h", gpus="H100:1")
    ids.after = world.submit(after=ids.held)
    ids.ann = [world.submit(gpus=1 + n % 2, caller=ANN) for n in range(5)]
    ids.quota = world.submit(gpus=2, caller=BOB)
    ids.eve = [world.submit(gpus=1, caller=EVE) for _ in range(3)]
    ids.urgent = world.submit(gpus=1, caller=ANN, priority=5, pool="default")
    world.exit(ids.crashing, 1)
    return SimpleNamespace(world=world, ids=ids, lists=Lists(world))


def test_waiting_work_is_in_the_order_that_why_gives(lab):
    ids, rows = lab.ids, lab.lists.rows("waiting")
    queue = [ids.urgent, *ids.eve, ids.quota, ids.partial, *ids.ann]
    assert [(row["id"], row["position"]) for row in rows[:11]] == [
        (key, position) for position, key in enumerate(queue, 1)
    ]
    for row in rows:
        why = lab.lists.why(row["id"])
        assert (row["position"], row["reason"]) == (why.position, "; ".join(why.causes))
    assert [other.id for other in lab.lists.why(ids.ann[1]).ahead] == queue[:7]


def test_work_that_room_would_not_help_follows_with_its_cause(lab):
    ids, now = lab.ids, lab.world.clock.now
    rows = lab.lists.rows("waiting")[11:]
    assert [(row["id"], row["more"], row["cause"], row["position"]) for row in rows] == [
        (f"{ids.array}_1", 8, "array-limit", 0),
        (ids.crashing, 0, "restart-backoff", 0),
        (ids.later, 0, "start-time", 0),
        (ids.after, 0, "dependency", 0),
        (ids.held, 0, "held", 0),
    ]
    assert (rows[1]["notBefore"], rows[2]["models"]) == (now + 1, ["H100"])
    assert rows[2]["notBefore"] == lab.world.get(ids.later).spec.start_at > now


def test_the_page_and_pressure_count_each_cause(lab):
    others = dict.fromkeys(["quota", "restart-backoff", "start-time", "dependency", "held"], 1)
    assert lab.lists.summary()["waiting"] == {"room": 10, "array-limit": 9, **others}
    others = dict.fromkeys(["Quota", "RestartBackoff", "BeginTime", "Dependency", "JobHeldUser"], 1)
    # The service that lacks some replicas is running, by the rules of `pressure`.
    expected = {"Resources": 9, "JobArrayTaskLimit": 9, **others}
    assert lab.lists.queries.pressure().blocked_reasons == expected


@pytest.mark.parametrize(("limit", "running"), [(1, 0), (3, 0), (3, 1)])
def test_only_as_many_members_wait_for_room_as_their_limit_allows(world, limit, running):
    world.add_node("a", 1)
    if not running:
        world.submit(gpus=1)
    array, behind = world.submit(gpus=1, array=f"0-9%{limit}"), world.submit(gpus=1)
    lists, allowed = Lists(world), limit - running
    rows = lists.rows("waiting")
    assert [(row["id"], row["more"], row["cause"], row["position"]) for row in rows] == [
        (f"{array}_{running}", allowed - 1, "room", 1),
        (behind, 0, "room", allowed + 1),
        (f"{array}_{limit}", 9 - limit, "array-limit", 0),
    ]
    assert [lists.why(row["id"]).position for row in rows] == [1, allowed + 1, 0]
    assert len(lists.why(behind).ahead) == allowed
    assert rows[2]["reason"].startswith(f"over the limit of array {array}: {running} of {limit}")
    assert lists.summary()["waiting"] == {"room": allowed + 1, "array-limit": 10 - limit}
    expected = {"Resources": allowed + 1, "JobArrayTaskLimit": 10 - limit}
    assert lists.queries.pressure().blocked_reasons == expected


def test_every_workload_is_in_a_list(lab):
    ids, running = lab.ids, lab.lists.rows("running")
    expected = [ids.partial, f"{ids.array}_0", ids.lease, ids.no_gpu, ids.idle]
    assert [row["id"] for row in running] == expected
    shown = {key: running[0][key] for key in ("readyReplicas", "replicas", "nodes", "models")}
    assert shown == {"readyReplicas": 8, "replicas": 12, "nodes": ["a"], "models": ["NVIDIA A100"]}
    members = lab.lists.ids("waiting", array=ids.array)
    assert {*expected, *members, *lab.lists.ids("waiting")} == set(lab.world.snapshot.workloads)


def test_each_word_of_the_filter_finds_what_it_names(lab):
    ids, first = lab.ids, f"{lab.ids.array}_0"
    cases = {
        ("waiting", "owner:eve"): ids.eve,
        ("waiting", "owner:ev"): [],
        ("waiting", "EV"): ids.eve,
        ("waiting", "10"): [],
        ("waiting", ids.held): [ids.held],
        ("waiting", f"{ids.array}_7"): [f"{ids.array}_7"],
        ("waiting", "is:held"): [ids.held],
        ("waiting", "project:vision owner:"): [ids.held],
        ("waiting", "model:h100"): [ids.later],
        ("waiting", "is:service owner:ann"): [ids.partial],
        ("running", "10"): [],
        ("running", ids.array): [first],
        ("running", "x" * 100 + "-tail"): [ids.no_gpu],
        ("running", "label:team=nlp"): [ids.no_gpu],
        ("running", "label:team"): [ids.no_gpu],
        ("running", "label:team=n"): [],
        ("running", "model:a100"): [ids.partial],
        ("running", "model:a10"): [],
        ("running", "node:b is:claimed"): [first, ids.lease],
        ("running", "pool:default is:lease"): [ids.lease],
        ("running", "is:idle"): [ids.idle],
        ("running", "owner"): [],
    }
    assert {query: lab.lists.ids(*query) for query in cases} == cases
    assert lab.lists.page("waiting", "owner:ann")["total"] == 7


@pytest.mark.parametrize(
    "query",
    [
        ("all",),
        ("waiting", " ".join("abcdefghijk")),
        ("waiting", "x" * 1001),
        ("waiting", "", "", "sweep"),
        *(("waiting", "", token) for token in ("x", "7", "[0,0,0,Infinity,0]", "[" * 5000)),
        ("finished", "", "x"),
        ("finished", "7", "x"),
    ],
    ids=lambda query: str(query)[:40],
)
def test_a_bad_query_is_refused(lab, query):
    with pytest.raises(InvalidInput):
        lab.lists.page(*query)


def test_the_lists_follow_a_change_of_a_gpus_health(world):
    world.add_node("a", 1)
    lists, job = Lists(world), world.submit(gpus=1)
    assert lists.ids("running", "is:quarantined") == []
    world.loop.join("a", KEY, inventory("a", [{"fault": GpuFault(id="1", reason="Xid 79")}]))
    assert lists.ids("running", "is:quarantined") == [job]
    world.loop.fleet.cordon("a", True)
    assert lists.ids("running", "is:cordoned") == [job]


@pytest.mark.parametrize("seed", seeds(8, quick=()))
def test_lists_that_follow_changes_agree_with_fresh_ones_and_with_why(world, seed):
    def submit(**options):
        caller, gpus = draw.choice([ANN, BOB, EVE]), draw.choice([1, 2])
        world.submit(caller=caller, gpus=gpus, priority=draw.choice([0, 0, 1]), **options)

    def some(is_placed):
        live = sorted(world.snapshot.workloads.items())
        return [key for key, (one, _) in live if bool(one.replicas) == is_placed][:5] or [""]

    def end():
        if key := draw.choice(some(is_placed=True)):
            world.exit(key, draw.choice([0, 1]), world.get(key).replicas[0].index)

    draw, lists = random.Random(seed), Lists(world)
    world.configure(user_quotas={"bob": {"gpus": 3}})
    world.add_node("a", 6)
    changes = [
        submit,
        lambda: submit(hold=True),
        lambda: submit(retries=3, preemptible=True),
        lambda: submit(array="0-3%2", replicas=2, min_replicas=1),
        lambda: submit(start=str(datetime.fromtimestamp(world.clock.now + 3))),
        lambda: submit(kind="service", name=f"s{draw.random()}", replicas=3, min_replicas=1),
        lambda: (key := draw.choice(some(is_placed=False))) and world.cancel(key),
        *[end, lambda: world.advance(2)] * 2,
    ]
    for _ in range(30):
        draw.choice(changes)()
        fresh, listed = Lists(world), set()
        for view in ("running", "waiting"):
            rows = lists.rows(view)
            assert rows == fresh.rows(view)
            for row in rows:
                listed.update(lists.ids(view, array=row["arrayId"]) if row["more"] else [row["id"]])
        assert listed == set(world.snapshot.workloads)
        assert [row["position"] for row in rows] == [lists.why(row["id"]).position for row in rows]


def test_work_that_is_set_aside_is_listed_as_waiting(world, monkeypatch):
    lists, job = Lists(world), world.submit(gpus=1)
    monkeypatch.setattr(lists.queries, "_set_aside", lambda: {job: "set aside"})
    assert [(row["cause"], row["reason"]) for row in lists.rows("waiting")] == [
        ("other", "set aside")
    ]


def test_the_next_page_begins_in_place_while_the_queue_and_usage_move(world):
    world.add_node("a", 1)
    world.submit(gpus=1, caller=ANN)
    jobs = [world.queue(gpus=1, caller=ANN) for _ in range(3)]
    array = world.queue(gpus=1, caller=ANN, array="0-2")
    rest = [world.queue(gpus=1, caller=ANN) for _ in range(6)]
    world.advance(5)
    first = (lists := Lists(world)).page("waiting")
    assert [row["id"] for row in first["rows"]] == [*jobs, f"{array}_0"]

    for gone in (*jobs[:2], f"{array}_0"):
        world.cancel(gone)
    world.submit(gpus=1, caller=EVE)
    world.advance(60)
    assert lists.ids("waiting", token=first["next"]) == rest


def test_the_overviews_queue_is_cut_short_and_hides_no_owner(world):
    def shown():
        return [(row["id"], row["more"]) for row in lists.summary()["queue"]["rows"]]

    lists, array = Lists(world), world.queue(array="0-11")
    flood = [world.queue() for _ in range(110)]
    last = world.queue(caller=EVE)
    assert shown() == [(f"{array}_0", 11), *((job, 0) for job in flood[:99]), (last, 0)]

    for gone in (f"{array}_0", f"{array}_1", last):
        world.cancel(gone)
    assert shown() == [(f"{array}_2", 9), *((job, 0) for job in flood[:99])]


def cancelled(world, **options):
    world.loop.workloads.cancel(job := world.queue(**options), ADMIN)
    return job


def test_finished_work_is_listed_latest_first_with_an_array_in_one_row(world):
    world.add_node("a", 1)
    world.exit(failed := world.submit(gpus=1), 3)
    array, jobs = cancelled(world, array="0-5"), [cancelled(world) for _ in range(5)]
    *latest, folded, first = (lists := Lists(world)).rows("finished")
    assert [row["id"] for row in latest] == jobs[::-1]
    assert (folded["arrayId"], folded["more"]) == (array, 5)
    assert (first["exitCode"], first["nodes"], first["models"]) == (3, ["a"], ["H100"])
    assert lists.ids("finished", "is:failed node:a") == [failed]
    assert lists.ids("finished", array=array) == [f"{array}_{n}" for n in range(6)]
    assert lists.ids("finished", f"{array}_4") == [f"{array}_4"]


def test_a_search_of_finished_work_stops_at_its_bound_and_goes_on_from_there(world, monkeypatch):
    wanted = cancelled(world, name="needle", caller=EVE)
    for _ in range(4):
        world.clock.now += 2 * 3600
        for _ in range(5):
            cancelled(world)
    monkeypatch.setattr(finished, "BUDGET", 250)
    lists = Lists(world)
    for query in ("needle", "owner:eve"):
        first = lists.page("finished", query)
        assert (first["rows"], first["total"], bool(first["next"])) == ([], None, True)
        assert lists.ids("finished", query) == [wanted]
    assert len(set(everything := lists.ids("finished"))) == len(everything) == 21
    assert lists.page("finished", wanted)["total"] == 1


def test_a_busy_hour_is_read_whole_only_once_and_then_followed(world, monkeypatch):
    def get_all(table):
        tables.append(table)
        return real(table)

    tables, real, lists = [], world.storage.get_all, Lists(world)
    jobs = [cancelled(world) for _ in range(9)]
    hour = finished_in(int(world.clock.now // 3600))
    monkeypatch.setattr(hours, "KEPT_FROM", 5)
    monkeypatch.setattr(finished, "_LISTED_AT_ONCE", 2)
    monkeypatch.setattr(world.storage, "get_all", get_all)
    assert lists.ids("finished") == jobs[::-1]

    jobs.append(cancelled(world))
    world.storage.commit([hour.delete(jobs.pop(3))])
    assert lists.ids("finished") == jobs[::-1]
    assert tables.count(hour.name) == 1


def test_the_map_is_given_every_running_id_that_matches_unfolded_and_unpaged(lab):
    ids = lab.ids
    assert lab.lists.page("ids", "label:team=nlp") == {"ids": [ids.no_gpu]}
    everything = lab.lists.page("ids")["ids"]
    assert len(everything) > pages.PAGE_ROWS
    assert f"{ids.array}_0" in everything
    assert ids.held not in everything
