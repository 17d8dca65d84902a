import pytest

from instance_manager import Controller, InMemoryStorage, InvalidInput, Workload
from instance_manager.common.units import GIB
from instance_manager.controller.commands.auth import Caller
from instance_manager.controller.commands.feasibility import SubmitFeasibility
from tests.support.cloud import CloudWorld, pool
from tests.support.world import ADMIN, inventory, submission


@pytest.fixture
def world(world):
    loop = world.loop
    loop.workloads.feasibility = SubmitFeasibility(loop.cluster, lambda: loop.config)
    world.add_node("small", 1)
    world.add_node("large", 4, pool="rack")
    return world


@pytest.mark.parametrize(
    ("options", "refusal"),
    [({"gpus": 4}, "no node or pool offers that much"), ({"pool": "rack"}, "there is no pool")],
)
def test_a_resubmit_is_refused_where_a_submit_is(world, options, refusal):
    job = world.submit(**options)
    world.exit(job, 1)
    world.loop.fleet.remove("large")

    with pytest.raises(InvalidInput, match=refusal):
        world.submit(**options)
    with pytest.raises(InvalidInput, match=refusal):
        world.loop.workloads.resubmit(job, ADMIN, "")


def test_a_refusal_tells_a_lack_of_runtime_from_a_lack_of_room(world):
    with pytest.raises(InvalidInput, match=r"can run its container .*install Apptainer"):
        world.submit(gpus=4, image="busybox", mount="/data")
    with pytest.raises(InvalidInput, match="offers that much"):
        world.submit(gpus=5, image="busybox")


def test_a_repeated_call_is_answered_though_the_fleet_has_shrunk_since(world):
    (first,) = world.loop.workloads.submit([submission(gpus=4)], ADMIN, key="k")
    world.loop.fleet.remove("large")
    assert world.loop.workloads.submit([submission(gpus=4)], ADMIN, key="k")[0].id == first.id


def test_an_embedded_controller_queues_work_for_nodes_that_it_has_yet_to_be_offered():
    controller = Controller(InMemoryStorage())
    controller.offer("small", inventory("small", 1))
    assert controller.submit(*submission(gpus=4)).state == Workload.QUEUED


def warnings(world, **options):
    return world.loop.workloads.warnings([submission(**options)[0]], ADMIN)


def test_a_refusal_lists_the_models_that_exist(world):
    world.add_node("old", 1, model="Tesla T4", size=15 * GIB)

    for options in ({"gpus": "A100:1"}, {"min_gpu_memory": "96G"}):
        with pytest.raises(InvalidInput, match=r"only H100 \(80 GiB\), Tesla T4 \(16 GiB\)"):
            world.submit(**options)


def test_a_name_that_matches_different_cards_warns_and_names_them(world):
    world.add_node("old", 1, model="Quadro RTX 6000", size=24 * GIB)
    world.add_node("new", 1, model="NVIDIA RTX 6000 Ada Generation", size=45 * GIB)
    world.add_node("same", 1, model="NVIDIA RTX 6000 Ada Generation", size=47 * GIB)
    world.add_node("real", 1, model="NVIDIA H100 80GB HBM3", size=79 * GIB)

    (warning,) = warnings(world, gpus="RTX_6000:1")

    assert "NVIDIA RTX 6000 Ada Generation (48 GiB), Quadro RTX 6000 (24 GiB)" in warning
    assert not warnings(world, gpus="RTX_6000:1", min_gpu_memory="48G")
    assert not warnings(world, gpus="RTX_6000:1", exclude="old")
    assert not warnings(world, gpus="RTX6000Ada|H100:1")


def test_a_model_that_will_get_a_slice_warns(world):
    world.add_node("mig", [{"mig_parent": "card"}], model="A100 MIG 1g.5gb", size=5 * GIB)

    (warning,) = warnings(world, gpus="A100:1")
    assert "gets a MIG slice: A100 MIG 1g.5gb (5 GiB)" in warning
    assert not warnings(world, gpus="1g.5gb:1")

    for most, count in ((1, 0), (0, 1)):
        world.loop.configure(CloudWorld(pool(gpus="A100:1", max_machines=most)).config)
        assert len(warnings(world, gpus="A100:1")) == count

    world.add_node("whole", 1, model="A100")
    assert not warnings(world, gpus="A100:1")


def test_a_size_that_only_slices_have_is_refused_with_the_way_to_get_one(world):
    world.add_node("mig", [{"mig_parent": "card"}], model="A100 MIG 1g.5gb", size=5 * GIB)

    with pytest.raises(InvalidInput, match=r"other than MIG slices \(name MIG to take one\)"):
        world.submit(node="mig", min_gpu_memory="4G")
    assert world.submit(node="mig", min_gpu_memory="4G", gpus="MIG:1")


def test_an_unknown_node_is_refused_unless_it_is_awaited_or_excluded(world):
    with pytest.raises(InvalidInput, match="there is no node 'lrage'"):
        world.submit(node="small,lrage")

    assert world.submit(node="lrage", wait_for_nodes=True)
    assert world.submit(exclude="lrage")
    assert "no node 'lrage' to exclude" in warnings(world, exclude="lrage")[0]


@pytest.mark.parametrize(
    "options", [{"node": "small"}, {"exclude": "large"}, {"node": "small,large", "nodes": 2}]
)
def test_work_that_its_own_nodes_could_never_hold_is_refused(world, options):
    with pytest.raises(InvalidInput, match="1 GPU installed, 2 needed"):
        world.submit(gpus=2, **options)


@pytest.mark.parametrize(("gpus", "advice"), [(8, "ask an operator"), (9, "ask for less")])
def test_work_that_only_an_admin_could_run_is_sent_to_an_operator(world, gpus, advice):
    world.add_node("largest", 8, admins_only=True)

    with pytest.raises(InvalidInput, match=advice):
        world.submit(gpus=gpus, caller=Caller("ada", is_admin=False))


def test_one_job_that_fits_nowhere_is_found_among_many_alike(world):
    sweep = [submission(command=["train", str(n)], name=f"run-{n}", gpus=1) for n in range(20)]
    sweep[13][0].resources.gpus = 64

    with pytest.raises(InvalidInput, match="no node or pool offers that much"):
        world.loop.workloads.submit(sweep, ADMIN)
