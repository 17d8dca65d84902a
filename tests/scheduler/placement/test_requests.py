import pytest

from instance_manager import Workload
from instance_manager.common.units import GIB, MIB
from instance_manager.controller.commands.auth import Caller
from instance_manager.v1.node_pb2 import Gpu

every_strategy = pytest.mark.parametrize(
    "how", [{}, {"strategy": "binpack"}, {"strategy": "spread"}]
)


def claim(world, workload_id):
    return world.get(workload_id).replicas[0].parts[0].claim


def placed(world, ids):
    return sum(bool(world.nodes_of(workload_id)) for workload_id in ids)


@every_strategy
def test_claims_in_bytes_never_add_up_to_more_than_the_card(world, how):
    world.add_node("a", 1, size=46_068 * MIB)

    jobs = [world.submit(gpu_memory="2000M", **how) for _ in range(24)]

    assert placed(world, jobs) == 23
    assert world.reason(jobs[-1]) == "1 node: 68 MiB of GPU memory free, 1.95 GiB needed"


@every_strategy
def test_shares_round_down_so_that_they_add_up(world, how):
    world.add_node("a", 1, size=14_910 * MIB + 1)

    halves = [world.submit(gpus=0.5, **how) for _ in range(3)]

    assert placed(world, halves) == 2
    assert claim(world, halves[0]).gpus[0].memory_bytes == 7_455 * MIB


@every_strategy
def test_a_share_sits_on_one_gpu(world, how):
    world.add_node("a", 2)

    assert placed(world, [world.submit(gpus=0.6, **how) for _ in range(3)]) == 2


@every_strategy
def test_each_gpu_must_have_the_memory_on_its_own(world, how):
    world.add_node("a", 2, size=24 * GIB)
    world.submit(gpu_memory="4G")

    job = world.submit(gpus=2, gpu_memory="22G", **how)

    assert world.reason(job) == "1 node: 1 GPU with 22 GiB free, 2 needed"


@every_strategy
def test_whole_and_shared_claims_never_meet_on_a_gpu(world, how):
    world.add_node("a", 2)
    share, whole = world.submit(gpus=0.001, **how), world.submit(gpus=1, **how)

    assert world.gpus_of(share) != world.gpus_of(whole)
    assert world.gpus_of(world.submit(gpus=0.5, **how)) == world.gpus_of(share)
    assert world.gpus_of(world.submit(gpus=1, **how)) == []


@every_strategy
def test_a_gpu_of_unknown_memory_takes_only_whole_claims(world, how):
    world.add_node("a", 1, size=None)

    assert "memory unknown" in world.reason(world.submit(gpus=0.1, **how))
    assert world.gpus_of(world.submit(gpus=1, **how)) == ["a-0"]


@every_strategy
def test_gpus_that_other_processes_use_count_as_taken(world, how):
    taken = {"foreign_pids": [4242], "foreign_bytes": 70 * GIB}
    world.add_node("a", [taken] * 4 + [{}] * 4)

    assert world.gpus_of(world.submit(gpus=4, **how)) == ["a-4", "a-5", "a-6", "a-7"]
    assert world.gpus_of(world.submit(gpu_memory="11G", **how)) == []
    assert world.gpus_of(world.submit(gpu_memory="10G", **how)) == ["a-0"]


@every_strategy
def test_unified_memory_is_charged_to_ram_as_well(world, how):
    world.add_node("a", [{"unified_memory": True}], memory=100 * GIB, size=100 * GIB)
    world.submit(gpu_memory="40G", memory="20G", **how)

    assert world.nodes_of(world.submit(gpu_memory="41G", **how)) == []
    assert world.nodes_of(world.submit(memory="41G", **how)) == []
    assert world.nodes_of(world.submit(gpu_memory="30G", memory="10G", **how)) == ["a"]


@every_strategy
def test_a_model_is_matched_by_whole_words_in_any_case(world, how):
    world.add_node("a", 1, model="NVIDIA A100-SXM4-80GB")
    world.add_node("b", 1, model="NVIDIA A10")

    assert world.nodes_of(world.submit(gpus="a10:1", **how)) == ["b"]
    assert world.nodes_of(world.submit(gpus="a10:1", **how)) == []
    assert world.nodes_of(world.submit(gpus="t4|a100:1", **how)) == ["a"]


@every_strategy
def test_models_are_mixed_only_on_request_and_the_reason_says_how(world, how):
    world.add_node("a", [{"model": "A100"}, {"model": "L40S"}, {"model": "T4"}, {"model": "T4"}])

    assert world.gpus_of(world.submit(gpus=2, **how)) == ["a-2", "a-3"]
    assert "--mix-gpu-models" in world.reason(world.submit(gpus=2, **how))
    assert world.gpus_of(world.submit(gpus=2, mix_gpu_models=True, **how)) == ["a-0", "a-1"]


@every_strategy
def test_a_request_by_uuid_never_starts_short_and_names_the_holder(world, how):
    world.add_node("a", 4)
    holder = world.submit(gpu_uuids="a-1", **how)

    job = world.submit(gpu_uuids="a-1,a-2", **how)
    assert f"a-1 is held by workload {holder}" in world.reason(job)

    world.exit(holder)
    assert world.gpus_of(job) == ["a-1", "a-2"]


@every_strategy
def test_labels_and_pools_narrow_the_nodes(world, how):
    world.add_node("a", labels={"zone": "east"})
    world.add_node("b", labels={"zone": "west"}, pool="burst")

    assert world.nodes_of(world.submit(node_labels={"zone": "west"}, **how)) == ["b"]
    assert world.nodes_of(world.submit(pool="default", **how)) == ["a"]
    neither = world.submit(pool="burst", node_labels={"zone": "east"}, **how)
    assert world.reason(neither) == "1 node: not labelled zone=east; 1 node: not in pool burst"


def test_an_agent_that_cannot_switch_accounts_gets_only_admins_work(world):
    world.add_node("a", admins_only=True)

    assert "only admins" in world.reason(world.submit(caller=Caller("ada", is_admin=False)))
    assert world.nodes_of(world.submit()) == ["a"]


def test_refusals_are_grouped_by_cause_with_their_numbers(world):
    for name in "ab":
        world.add_node(name, 8, cpus=4)
    world.add_node("c", 8, memory=16 * GIB)
    world.add_node("d", 2)

    assert world.reason(world.submit(gpus=4, cpus=8, memory="32G")).split("; ") == [
        "1 node: 16 GiB of memory free, 32 GiB needed",
        "2 nodes: 4 CPUs free, 8 needed",
        "1 node: 2 GPUs installed, 4 needed",
    ]


@every_strategy
@pytest.mark.parametrize("count", [4, 16])
def test_gpus_come_from_the_best_connected_set(world, how, count):
    def link(a, b):
        return Gpu.NVLINK if a % 2 and b % 2 else Gpu.PCIE_SWITCH if a % 2 == b % 2 else Gpu.SYSTEM

    world.add_node("a", [{"links": [link(a, b) for b in range(count)]} for a in range(count)])

    job = world.submit(gpus=count // 2, **how)

    assert world.gpus_of(job) == [f"a-{index}" for index in range(1, count, 2)]


@every_strategy
def test_a_gang_that_does_not_fit_holds_nothing_and_names_fragmentation(world, how):
    for name in "abc":
        world.add_node(name, 8)
    world.submit(gpu_uuids="a-0")
    world.submit(gpu_uuids="b-0")

    gang = world.submit(gpus=8, nodes=2, **how)

    assert (world.get(gang).state, world.nodes_of(gang)) == (Workload.QUEUED, [])
    assert world.reason(gang).split("; ") == [
        "room on 1 of the 2 nodes that a replica spans",
        "2 nodes: 7 GPUs free, 8 needed",
        "22 GPUs are free in all, but fragmented",
    ]


@every_strategy
def test_several_gangs_are_arranged_so_that_all_fit(world, how):
    for name, gpus in {"a": 1, "b": 1, "c": 1, "d": 3}.items():
        world.add_node(name, gpus, cpus=gpus)

    job = world.submit(gpus=1, cpus=1, nodes=2, replicas=3, **how)

    assert sorted(world.nodes_of(job)) == list("abcddd")


@every_strategy
def test_two_members_of_a_job_share_a_node_on_disjoint_gpus(world, how):
    world.add_node("a", 4)

    assert sorted(world.gpus_of(world.submit(gpus=2, replicas=2, **how))) == [
        f"a-{index}" for index in range(4)
    ]


def test_a_model_that_fits_is_not_offloaded(world):
    world.add_node("a", 1, size=24 * GIB)
    world.add_node("b", 1, size=80 * GIB)

    job = world.submit(gpu_memory="40G", layers=40, min_gpu_layers=10)

    assert world.nodes_of(job) == ["b"]
    assert world.starts[0].environment.variables["GIM_GPU_LAYERS"] == "40"


@every_strategy
def test_as_many_layers_as_fit_go_on_the_gpu_and_the_rest_into_ram(world, how):
    world.add_node("small", 1, size=16 * GIB)
    world.add_node("large", 1, size=24 * GIB + 5)
    world.add_node("larger-but-short-of-ram", 1, size=30 * GIB, memory=4 * GIB)

    job = world.submit(gpu_memory="40G", memory="1G", layers=40, min_gpu_layers=10, **how)

    assert (claim(world, job).gpus[0].memory_bytes, claim(world, job).memory_bytes) == (
        24 * GIB,
        17 * GIB,
    )
    assert world.starts[0].environment.variables["GIM_GPU_LAYERS"] == "24"
    assert world.starts[0].offloaded_bytes == 16 * GIB


def test_offload_stops_at_the_fewest_layers_allowed(world):
    world.add_node("a", 1, size=9 * GIB)
    model = {"gpu_memory": "40G", "layers": 40}

    assert "9 GiB of GPU memory free, 10 GiB" in world.reason(
        world.submit(**model, min_gpu_layers=10)
    )
    assert world.nodes_of(world.submit(**model)) == []
    assert world.gpus_of(world.submit(**model, min_gpu_layers=0)) == ["a-0"]
    on_cpu = world.submit(**model, min_gpu_layers=0)
    assert (world.gpus_of(on_cpu), claim(world, on_cpu).memory_bytes) == ([], 40 * GIB)


def test_priority_goes_first_and_then_age(world):
    jobs = [world.submit(gpus=1, priority=priority) for priority in (0,) * 9 + (5, 0, 5)]

    world.add_node("a", 4)

    assert [job for job in jobs if world.nodes_of(job)] == ["1", "2", "10", "12"]


def test_the_best_connected_set_may_be_of_the_rarer_model(world):
    def links(a):
        return [Gpu.NVLINK if max(a, b) < 2 else Gpu.SYSTEM for b in range(5)]

    world.add_node("a", [{"model": "A100" if a < 2 else "T4", "links": links(a)} for a in range(5)])

    assert world.gpus_of(world.submit(gpus=2)) == ["a-0", "a-1"]
    assert world.gpus_of(world.submit(gpus=2)) == ["a-2", "a-3"]


def test_replicas_that_must_start_together_share_the_layers_that_fit(world):
    world.add_node("a", 1)

    service = world.serve(gpu_memory="60G", layers=60, min_gpu_layers=30, replicas=2)

    assert [replica.gpu_layers for replica in world.get(service).replicas] == [50, 30]


def test_offloading_that_lacks_ram_says_how_much(world):
    world.add_node("a", 1, memory=8 * GIB)

    job = world.submit(gpu_memory="100G", layers=100, min_gpu_layers=20)

    assert world.reason(job) == (
        "with 80 of 100 layers on GPUs, 1 node: 8 GiB of memory free, 20 GiB needed"
    )


def test_work_follows_a_change_of_labels_on_nodes_that_have_joined(world):
    world.add_node("a", 1, labels={"rack": "1"})
    world.add_node("b", 1)
    world.exit(world.submit(node_labels={"rack": "1"}))
    world.add_node("a", 1)
    job = world.submit(node_labels={"rack": "1"})
    assert world.nodes_of(job) == []
    world.add_node("b", 1, labels={"rack": "1"})
    assert world.nodes_of(job) == ["b"]


@every_strategy
def test_an_exclusive_gpu_takes_only_whole_claims(world, how):
    world.add_node("a", [{"exclusive": True}, {}, {"exclusive": True}])

    assert [world.gpus_of(world.submit(gpus=0.4, **how)) for _ in range(2)] == [["a-1"]] * 2
    assert "2 GPUs in exclusive-process mode" in world.reason(world.submit(gpus=0.4, **how))
    assert world.gpus_of(world.submit(gpus=2, **how)) == ["a-0", "a-2"]
