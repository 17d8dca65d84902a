import pytest

from instance_manager import InvalidInput, PermissionDenied, Workload
from instance_manager.client.request import submission_of
from instance_manager.common.units import GIB
from instance_manager.common.yaml_files.models import validated
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.feasibility import SubmitFeasibility
from instance_manager.server.config.schema import Config
from instance_manager.v1.workload_pb2 import SiteSettings, WorkloadSpec
from instance_manager.v1.workload_service_pb2 import UpdateWorkloadRequest
from tests.support.world import ADMIN, submission

ADA, HOUR = Caller("ada", is_admin=False), 3600
DEFAULTS = {
    "cpus_per_gpu": 4,
    "memory_per_gpu": "32G",
    "time": "12h",
    "gpu_indexes": True,
    "rendezvous_port": True,
}
POOLS = [
    {"name": "debug", "defaults": {"cpus_per_gpu": 1, "gpu_indexes": False}, "max_time": "2h"},
    {"name": "long", "max_time": 0},
]


def configure(world, pools=POOLS, **queue):
    world.loop.configure(validated(Config, {"queue": queue, "pools": pools}).fleet())


@pytest.fixture
def world(world):
    loop = world.loop
    loop.workloads.feasibility = SubmitFeasibility(loop.cluster, lambda: loop.config)
    configure(world, defaults=DEFAULTS, max_time="3d")
    for pool in ("debug", "long"):
        world.add_node(pool, 4, pool=pool)
    return world


def submit(world, caller=ADA, key="", **options):
    entry = submission_of({"command": ["work"], "inherit_env": False, **options})
    given, declined = [(entry.spec, entry.environment)], [entry.declined_defaults]
    (made,) = world.loop.workloads.submit(given, caller, True, key, declined)
    world.settle()
    return world.get(made.id)


def values(spec):
    need = spec.resources
    amounts = need.cpu_milli / 1000, need.memory_bytes / GIB, spec.time_limit_seconds / HOUR
    return *amounts, spec.gpu_indexes, spec.rendezvous_port


def update(world, job, caller, hours):
    request = UpdateWorkloadRequest(workload=job.id, time_limit_seconds=hours * HOUR)
    return world.loop.workloads.update(request, caller)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gpus": 2}, (8, 64, 12, True, True)),
        ({"gpus": 0.25}, (1, 8, 12, True, True)),
        ({"gpu_uuids": "long-0,long-1,long-2"}, (12, 96, 12, True, True)),
        ({"gpu_memory": "10G"}, (0, 0, 12, True, True)),
        ({"gpus": "1g.5gb:1", "wait_for_nodes": True}, (0, 0, 12, True, True)),
        ({}, (0, 0, 12, False, True)),
        ({"gpus": 1, "nodes": 2}, (4, 32, 12, True, False)),
        ({"gpus": 1, "env": {"MASTER_PORT": "1234"}}, (4, 32, 12, True, False)),
        ({"gpus": 2, "cpus": 3, "time": "1h"}, (3, 64, 1, True, True)),
        ({"gpus": 2, "pool": "debug"}, (2, 64, 2, False, True)),
        ({"gpus": 1, "kind": "service", "name": "web"}, (4, 32, 0, True, True)),
        ({"gpus": 1, "cpus": 0, "memory": 0, "gpu_indexes": False}, (0, 0, 12, False, True)),
        ({"pool": "long", "time": 0, "rendezvous_port": False}, (0, 0, 0, False, False)),
    ],
)
def test_a_default_fills_only_what_was_left_out(world, options, expected):
    assert values(submit(world, **options).spec) == expected


def test_a_lease_gets_only_cpus_and_memory(world):
    spec, environment = submission(command=[], gpus=1)
    spec.kind = WorkloadSpec.LEASE
    (lease,) = world.loop.workloads.submit([(spec, environment)], ADA)
    assert values(lease.spec) == (4, 32, 0, False, False)


def test_without_such_config_a_spec_is_stored_as_it_came(world):
    configure(world, pools=[{"name": "debug"}])
    for options in ({}, {"kind": "service", "name": "web"}):
        spec = submit(world, gpus=1, **options).spec
        assert values(spec) == (0, 0, 0, False, False) and not spec.HasField("site")


def test_a_request_cannot_bring_its_own_site_settings(world):
    spec, environment = submission()
    spec.site.CopyFrom(SiteSettings(defaulted=["cpus"], excluded_pools=["long"]))
    (job,) = world.loop.workloads.submit([(spec, environment)], ADA)
    wanted = SiteSettings(defaulted=["time", "rendezvous_port"], excluded_pools=["debug"])
    assert job.spec.site == wanted


def test_a_dry_run_has_the_defaults_and_the_refusals_of_a_submit(world):
    preview = world.loop.workloads.preview
    assert preview([submission(gpus=2)], ADA).spec == submit(world, gpus=2).spec
    with pytest.raises(PermissionDenied):
        preview([submission(time="4d")], ADA)


def test_a_refusal_blames_the_defaults_only_if_they_are_the_cause(world):
    configure(world, defaults={"cpus_per_gpu": 20})
    with pytest.raises(InvalidInput, match=r"the defaults add .*80 needed.*set --cpus"):
        submit(world, gpus=4)
    with pytest.raises(InvalidInput, match="offers that much"):
        submit(world, gpus=5)


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"time": "73h"}, "this site is 3d"),
        ({"time": 0}, "this site is 3d"),
        ({"time": "121m", "pool": "debug"}, "pool debug is 2h"),
    ],
)
def test_only_an_admin_may_go_beyond_max_time(world, options, refusal):
    with pytest.raises(PermissionDenied, match=refusal):
        submit(world, **options)
    assert submit(world, ADMIN, **options).state == Workload.RUNNING


def test_max_time_is_the_default_where_there_is_no_other(world):
    configure(world, max_time="3d")
    assert submit(world).spec.time_limit_seconds == 72 * HOUR
    assert submit(world, time="3d").spec.site.defaulted == []


def test_a_job_that_names_no_pool_keeps_out_of_those_that_allow_less_time(world):
    assert world.nodes_of(submit(world, gpus=4).id) == ["long"]
    job = submit(world, gpus=4)
    assert "in pool debug, whose `max_time`" in world.reason(job.id)

    assert "time" not in update(world, job, ADA, 2).spec.site.defaulted
    world.settle()
    assert world.nodes_of(job.id) == ["debug"]


def test_lengthening_a_job_takes_it_out_of_a_pool_that_it_fitted(world):
    submit(world, gpus=4, pool="long")
    job = submit(world, gpus=4, time="1h", start="2030-01-01")
    assert update(world, job, ADA, 3).spec.site.excluded_pools == ["debug"]


def test_a_job_too_long_for_every_pool_is_refused(world):
    world.loop.fleet.remove("long")
    with pytest.raises(InvalidInput, match="fits pool debug, whose `max_time` is 2h"):
        submit(world)


def test_an_update_may_not_make_a_job_too_long_for_all_that_could_hold_it(world):
    job = submit(world, node="debug", time="1h", hold=True, array="0-2")
    with pytest.raises(InvalidInput, match="whose `max_time` is 2h"):
        update(world, job, ADA, 3)
    assert update(world, job, ADA, 2).spec.time_limit_seconds == 2 * HOUR


def test_a_resubmit_warns_if_it_will_get_a_slice(world):
    job = submit(world, gpus="H100:1")
    world.exit(job.id, 1)
    world.loop.fleet.remove("long")
    world.add_node("mig", [{"mig_parent": "card"}], model="H100 MIG 1g.10gb", size=10 * GIB)

    (warning,) = world.loop.workloads.resubmit(job.id, ADA, "").warnings
    assert "gets a MIG slice" in warning


def test_an_update_may_shorten_a_time_limit_but_not_lengthen_it_beyond_max_time(world):
    job = submit(world, hold=True)
    for hours in (73, 0):
        with pytest.raises(PermissionDenied, match="3d"):
            update(world, job, ADA, hours)
    for caller, hours in ((ADA, 72), (ADMIN, 100), (ADA, 90)):
        assert update(world, job, caller, hours).spec.time_limit_seconds == hours * HOUR


def test_a_repeated_key_gives_the_first_job_though_the_config_has_changed(world):
    first = submit(world, key="k", gpus=1, time="2d")
    configure(world, defaults={"cpus_per_gpu": 1}, max_time="1h")
    assert submit(world, key="k", gpus=1, time="2d").id == first.id


def test_a_resubmit_keeps_its_values_but_obeys_the_present_max_time(world):
    plain, chosen = submit(world, gpus=1, cpus=0), submit(world, time="9h")
    endless = submit(world, time=0, pool="long")
    for job in (plain, chosen, endless):
        world.exit(job.id, 1)
    configure(world, [{"name": "long"}], defaults={"cpus_per_gpu": 1}, max_time="5h")
    resubmit = world.loop.workloads.resubmit

    assert values(resubmit(plain.id, ADA, "").spec) == (0, 32, 5, True, True)
    assert resubmit(endless.id, ADA, "").spec.time_limit_seconds == 5 * HOUR
    with pytest.raises(PermissionDenied, match=r"5h.*--time.*use `gim submit`"):
        resubmit(chosen.id, ADA, "")


@pytest.mark.parametrize(("before", "after"), [(4, 2), (4, 0), (0, 2)])
def test_a_service_keeps_the_defaults_that_it_was_created_with(world, before, after):
    configure(world, defaults={"cpus_per_gpu": before})
    service = {"kind": "service", "name": "web"}
    first = submit(world, gpus=1, **service)
    configure(world, defaults={"cpus_per_gpu": after})

    assert submit(world, gpus=1, **service) == first
    assert values(submit(world, gpus=2, **service).spec)[0] == 2 * before
    assert values(submit(world, gpus=2, pool="long", **service).spec)[0] == 2 * after


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"queue": {"defaults": {"time": "2h"}, "max_time": "1h"}}, "queue: `defaults.time`"),
        (
            {"queue": {"max_time": "1h"}, "pools": [{"name": "a", "defaults": {"time": "2h"}}]},
            "pool a: `defaults.time` is above",
        ),
        ({"queue": {"defaults": {"cpu_per_gpu": 2}}}, "did you mean 'cpus_per_gpu'"),
        ({"queue": {"defaults": {"memory_per_gpu": "32"}}}, "not a size with a unit"),
        ({"queue": {"defaults": {"memory_per_gpu": "900T"}}}, "memory_per_gpu"),
        ({"queue": {"max_time": "99999d"}}, "max_time"),
    ],
)
def test_a_config_that_could_not_be_obeyed_is_refused(config, words):
    with pytest.raises(InvalidInput, match=words):
        validated(Config, config)
