"""The commands that ask and cancel, against a real server. Layouts are those of Slurm 22.05."""

import math
import time
from datetime import datetime

import pytest

from instance_manager import InvalidInput
from instance_manager.agent.isolation.limits import SPARE_MEMORY
from instance_manager.agent.isolation.verdict import out_of_memory
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.reservations import reserve
from instance_manager.slurm import ids, sacct, scancel, sinfo
from instance_manager.slurm.__main__ import run
from instance_manager.slurm.labels import JobFacts, to_labels
from instance_manager.slurm.queries import nodes, tables
from instance_manager.slurm.queries.job_fields import exit_text
from instance_manager.slurm.queries.jobs import Job
from instance_manager.slurm.queries.selection import JobFilter
from instance_manager.v1.fleet_service_pb2 import NodeStatus
from instance_manager.v1.pool_pb2 import PoolStatus
from instance_manager.v1.queue_service_pb2 import CreateReservationRequest
from instance_manager.v1.workload_pb2 import Workload
from tests.support.waiting import wait_until


@pytest.fixture
def client(shared_site, monkeypatch):
    monkeypatch.setenv("GIM_CREDENTIALS", str(shared_site.credentials))
    client = shared_site.client()
    yield client
    client.cancel_all(all_users=True, force=True)
    wait_until(lambda: not client.queue())


@pytest.fixture
def slurm(client, capsys):
    def call(line, *more, code=0):
        command, *arguments = line.split()
        returned, printed = run(command, [*arguments, *more]), capsys.readouterr()
        assert returned == code, printed.err
        return (printed.err if code else printed.out).splitlines()

    return call


def job(pools=("main",), **fields):
    return Job(Workload(**{"id": "7", **fields}), 100, lambda _: pools)


def test_default_tables_are_laid_out_as_slurms(client, slurm):
    held = client.submit("true", name="averylongname", hold=True, cpus=2)
    user = held.owner[:8]
    assert slurm("squeue") == [
        "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)",
        f"{held.id:>18}   default averylon {user:>8} PD       0:00      1 (JobHeldUser)",
    ]
    assert slurm(f"sacct -j {held.id}") == [
        "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode ",
        "------------ ---------- ---------- ---------- ---------- ---------- -------- ",
        f"{held.id:12} averylong+    default                     2    PENDING      0:0 ",
    ]
    assert slurm("sinfo") == [
        "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST",
        "default*     up   infinite      1   idle a",
    ]
    assert slurm("sinfo -N") == [
        "NODELIST   NODES PARTITION STATE ",
        "a              1  default* idle  ",
    ]


def test_an_array_is_folded_while_it_waits_and_its_members_have_two_ids(client, slurm):
    array = client.submit("sleep 60", array="0-5%1", name="sweep", gpus=1).id
    client.wait(f"{array}_0", until="running")
    assert slurm(f"scancel {array}_[2,4]") == []
    assert slurm("squeue -h --me -o %i|%t|%R") == [
        f"{array}_[1,3,5%1]|PD|(JobArrayTaskLimit)",
        f"{array}_0|R|a",
    ]
    assert slurm(f"sacct -o JobID,State,NodeList --parsable2 -j {array} -j 999999") == [
        "JobID|State|NodeList",
        f"{array}_0|RUNNING|a",
        f"{array}_[1,3,5%1]|PENDING|None assigned",
        f"{array}_2|CANCELLED|None assigned",
        f"{array}_4|CANCELLED|None assigned",
    ]
    decimal = ids.job_id(f"{array}_3")
    assert slurm(f"squeue -h -j {decimal} -o %i,%A") == [f"{array}_3,{decimal}"]
    assert slurm("sinfo -h -O GresUsed:0") == ["gpu:h100:1"]


def test_finished_jobs_are_found_by_name_state_and_time(client, slurm):
    failed = client.wait(client.submit(["sh", "-c", "exit 3"], name="run-1")).id
    client.wait(client.submit("true", name="run-2", labels={"a": "b"}))
    snakemake = "sacct -X --parsable2 --clusters all --noheader --format=JobIdRaw,State,ExitCode"
    period = "--starttime now-1hour --endtime now"
    assert slurm(f"{snakemake} {period} --name run-1") == [f"{failed}|FAILED|3:0"]
    assert slurm(f"{snakemake} {period} --name run-1,run-2 -s F") == [f"{failed}|FAILED|3:0"]
    assert len(slurm(f"{snakemake} {period} --name run-2")) == 1
    assert slurm(f"{snakemake} -S now-2hours -E now-1hour --name run-1") == []
    assert slurm("squeue --format=%i|%T --states=all -h --name run-1") == [f"{failed}|FAILED"]
    assert slurm("squeue -h --name run-1") == []
    assert client.history(since=time.time() + 1) == []


def test_history_is_read_past_its_first_page(client, monkeypatch):
    monkeypatch.setattr("instance_manager.client.calls.queue._FULL_PAGE", 2)
    array = client.submit("true", array="0-4", hold=True)
    client.cancel(array)
    listed = [member.id for member in client.history(limit=None, array=array)]
    assert sorted(listed) == list(array.members)


def test_users_text_forges_no_line_field_or_key(client, slurm):
    name = "x|y\n\x1b[2J JobState=FAILED"
    held = client.submit("true", hold=True, labels=to_labels(JobFacts(name=name))).id
    safe = r"x\x7cy\n\x1b[2J JobState=FAILED"
    assert slurm("squeue -h -o %j --name", name) == [safe]
    assert slurm(f"sacct -nP -j {held} -o JobName,State") == [f"{safe}|PENDING"]
    words = " ".join(slurm(f"scontrol show job {held}")).split()
    assert [word for word in words if word.startswith("JobState=")] == ["JobState=PENDING"]


def test_a_filter_cancels_neither_others_jobs_nor_services(client, slurm, shared_site):
    ann = shared_site.client(shared_site.token("ann"))
    hers = ann.submit("true", name="same", hold=True).id
    other = client.submit("true", name="other", hold=True).id
    service = client.submit("sleep 60", name="same", kind="service").id
    client.submit("true", name="same", array="0-2", hold=True)
    for empty in (["-u", ""], ["-n", ","], ["--me", ""], []):
        slurm("scancel", *empty, code=1)
    slurm("scancel -n same")
    assert [each.id for each in client.queue()] == [hers, other, service]
    slurm("scancel -u ann -t PD")
    assert [each.id for each in client.queue()] == [other, service]


def test_a_job_is_released_extended_signalled_and_requeued(client, slurm, tmp_path):
    script = "trap 'touch got' USR1; touch ready; while :; do sleep 0.05; done"
    key = client.submit(["sh", "-c", script], hold=True, time="10m", working_dir=str(tmp_path)).id
    slurm(f"scontrol update JobId={key} TimeLimit=UNLIMITED")
    assert slurm(f"squeue -hj {key} -o %l") == ["UNLIMITED"]
    slurm(f"scontrol update JobId={key} TimeLimit=10")
    slurm(f"scontrol release {key}")
    wait_until((tmp_path / "ready").exists)
    slurm(f"scontrol update JobId={key} TimeLimit=+1:00:00")
    assert slurm(f"squeue -hj {key} -o %l") == ["1:10:00"]
    slurm(f"scancel --batch {key} --signal SIGUSR1")
    wait_until((tmp_path / "got").exists)
    slurm(f"scontrol requeuehold {key}")
    expected = ["PENDING 1 JobHeldUser "]
    wait_until(lambda: slurm(f"squeue -hj {key} -O", "State: ,RestartCnt: ,Reason: ") == expected)


def test_unknown_ids_get_slurms_answers(slurm):
    unknown = ["slurm_load_jobs error: Invalid job id specified"]
    assert slurm("squeue -j 999999", code=1) == slurm("scontrol show job 999999", code=1) == unknown
    assert slurm("squeue -h -j 999998,999999") == slurm("sacct -n -j 999999") == []
    assert slurm("scancel 999999") == []
    assert "Invalid job id" in slurm("scancel -s USR1 999999", code=1)[0]
    assert slurm("scontrol requeue 999999", code=1) == ["Invalid job id specified for job 999999"]
    # Snakemake passes a pipe as arguments, and goes on without an account when that fails.
    slurm("sacct -nu me -o Account%256 | tail -1", code=1)


@pytest.mark.parametrize(
    ("outcome", "exit", "expected"),
    [
        ("FAILED", {"code": 139}, ("FAILED", "139:0")),
        ("FAILED", {"code": 143, "timed_out": True}, ("TIMEOUT", "0:15")),
        ("FAILED", {"reason": "its machine restarted"}, ("NODE_FAIL", "")),
        ("CANCELLED", {"code": 143}, ("CANCELLED", "0:15")),
    ],
)
def test_the_way_that_a_job_ended_gives_its_state_and_exit_code(outcome, exit, expected):
    ended = job(state=outcome, outcome=outcome, ended=[{"exit": exit, "failed_part": 0}])
    assert (ended.state, exit_text(ended)) == expected


@pytest.mark.parametrize("cause", ["REQUEUED", "PREEMPTED"])
def test_a_job_that_will_run_again_never_looks_finished(cause):
    stopping = job(replicas=[{"stop_cause": cause}])
    assert (stopping.state, stopping.recorded_state) == ("COMPLETING", "REQUEUED")
    waiting = job(ended=[{"stop_cause": cause, "parts": [{"node": "a", "started_at": 5}]}])
    assert (waiting.recorded_state, waiting.nodes, waiting.elapsed) == ("PENDING", [], 0)


def test_a_partition_cancels_no_job_that_could_run_in_another():
    either, pinned = job(pools=("a", "b")), job(id="8", spec={"pool": "a"})
    assert scancel.chosen([either, pinned], JobFilter(partitions=["a"]), set()) == [pinned]


def test_sacct_takes_its_period_from_the_other_options():
    now, eight = datetime(2030, 1, 2, 12).timestamp(), datetime(2030, 1, 2, 8).timestamp()
    assert sacct.window({}, now) == (now - 12 * 3600, math.inf)
    assert sacct.window({"jobs": "1"}, now) == (0, math.inf)
    assert sacct.window({"state": "R"}, now) == (now, math.inf)
    assert sacct.window({"state": "R", "starttime": "08:00"}, now) == (eight, eight + 1)
    with pytest.raises(InvalidInput, match="Invalid field"):
        sacct.columns_for({"format": "JobID,Nonsense"})


def test_sinfo_groups_nodes_that_look_alike():
    def host(name, state="READY", **fields):
        node = {"name": name, "state": state, "inventory": {"pool": "gpu"}, **fields}
        return nodes.host_of(NodeStatus(node=node))

    hosts = [host("n10"), host("n9"), host("n1", "LOST"), host("n2", cordoned=True)]
    pools = [PoolStatus(name="gpu", max_time_seconds=86_400), PoolStatus(name="spot")]
    columns = sinfo.columns_for({})
    rows = sinfo.rows_of(nodes.partitions_of(hosts, pools), {}, columns)
    assert list(tables.lines(columns, rows, False)) == [
        "gpu          up 1-00:00:00      1  down* n1",
        "gpu          up 1-00:00:00      1  drain n2",
        "gpu          up 1-00:00:00      2   idle n[9-10]",
        "spot         up        n/a      0    n/a ",
    ]


@pytest.mark.parametrize(
    ("parent", "limit", "own_ooms"),
    [("any", "1024", 1), ("any", "1024", 0), ("any", "max", 0), (SPARE_MEMORY, "max", 0)],
)
def test_each_of_an_agents_verdicts_on_memory_is_out_of_memory(tmp_path, parent, limit, own_ooms):
    (group := tmp_path / parent / "attempt").mkdir(parents=True)
    (group / "memory.events").write_text(f"oom {own_ooms}\noom_kill 1\n")
    (group / "memory.max").write_text(limit)
    exit = {"code": 137, "reason": out_of_memory(group)}
    ended = job(state="FAILED", outcome="FAILED", ended=[{"exit": exit, "failed_part": 0}])
    assert (ended.state, exit_text(ended)) == ("OUT_OF_MEMORY", "0:9")


def test_the_schedulers_own_words_give_the_pending_reasons(world):
    def reason(user="bob", **options):
        waiting = world.submit(caller=Caller(user, is_admin=False), **options)
        return job(state="QUEUED", reason=world.reason(waiting)).reason

    world.configure(user_quotas={"ada": {"gpus": 1}})
    world.add_node("a", 8)
    world.submit(gpus=1, caller=Caller("ada", is_admin=False))
    assert reason("ada", gpus=1) == "AssociationResourceLimit"
    large = world.submit(gpus=8, priority=100)
    assert reason(gpus=8) == "Resources"
    assert reason(gpus=1) == "Priority"
    world.cancel(large)
    request = CreateReservationRequest(user="eve", gpus=6, duration_seconds=3600)
    request.start = world.clock.now
    reserve(world.loop.cluster, request)
    assert reason(gpus=4) == "Reservation"
